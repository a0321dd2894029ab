"""A spec with one call of it, and the comparison of a backend with `reference_layers`."""

import copy
import types
from dataclasses import dataclass

import torch

import commutant
from commutant.benchmark.timing import compute_relative_error
from commutant.subgraphs import FindSubgraphs
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.types.families import list_families
from commutant_compiler.types.index_sets import get_argument_name, get_declared_group, get_edge_inputs
from tests.fuzz import reference_layers
from tests.fuzz.call_shapes import CallShapes
from tests.fuzz.specs import SPEC_FAMILIES, generate_spec

# TF32 rounds operands by up to 5e-4, so it fails the float32 tolerance.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4}
# An ill-conditioned result may also differ by the effect of this many ULPs in the inputs and weights.
INPUT_ROUNDINGS = 16


@dataclass(frozen=True)
class FuzzCase:
    """Its repr reproduces the case. `seed` determines the sizes, the graph and all tensor values."""

    spec: dict
    seed: int
    padded: bool = False
    training: bool = False
    frozen: bool = False  # some inputs and weights have no gradient
    derivatives: int = 1
    dtype: torch.dtype = torch.float64


def random_trial(random, family=None):
    spec = generate_spec(random, family or random.choice(list(SPEC_FAMILIES)))
    # Least squares on nearly equal values amplifies rounding errors beyond the float32 tolerance.
    use_float32 = "least_squares" not in str(spec) and random.random() < 0.3
    return FuzzCase(
        spec,
        random.randrange(2**16),
        padded=random.random() < 0.6,
        training=random.random() < 0.5,
        frozen=random.random() < 0.3,
        # PyTorch's embedding has no second derivative for an empty input.
        derivatives=1 + (random.random() > 0.85 and "labels" not in spec["inputs"]),
        dtype=torch.float32 if use_float32 else torch.float64,
    )


def assert_matches_reference(case, backend):
    call = _ModelCall(case, max_length=4)
    _assert_close(call.run_on_backend(backend), call.run_reference(), call)


def assert_package_matches_the_definitions(case, package):
    call = _ModelCall(case, max_length=4)
    expected, modules = (
        call.run_reference(),
        dict.fromkeys(call.model._plan.execution_plan.modules, reference_layers.CUSTOM_MODULE),
    )
    call.model = package.Model(modules=modules).to(case.dtype).train(case.training)
    _assert_close(call.run_on_backend("auto"), expected, call)


def assert_matches_torch_backend_at_large_sizes(case, backend):
    """At sizes that fill several tiles and threads, for which the reference layers are too slow."""
    call = _ModelCall(case, max_length=19)
    _assert_close(call.run_on_backend(backend), call.run_on_backend("torch"), call)


def _measure_errors(actual, expected):
    assert actual.keys() == expected.keys()
    # An analytically zero result, such as the gradient of a bias before a norm, is only rounding error.
    floor = max([1.0, *(tensor.abs().max().item() for tensor in expected.values() if tensor.numel())]) / 100
    return {name: compute_relative_error([actual[name]], [expected[name]], floor) for name in expected}


def _assert_close(actual, expected, call):
    tolerance = TOLERANCES[call.case.dtype]
    mismatches = {
        name: error for name, error in _measure_errors(actual, expected).items() if error > tolerance
    }
    if mismatches and call.case.dtype == torch.float32:
        rounding_errors = _measure_errors(call.perturb().run_reference(), call.run_reference())
        mismatches = {
            name: error for name, error in mismatches.items() if error > tolerance + rounding_errors[name]
        }
    assert not mismatches, mismatches


class _ModelCall:
    def __init__(self, case, max_length):
        self.case, self.generator = case, torch.Generator().manual_seed(case.seed)
        modules = {"own": reference_layers.CUSTOM_MODULE} if "own" in _find_module_names(case.spec) else {}
        self.model = commutant.compile(case.spec, modules=modules).to(case.dtype).train(case.training)
        self.graph = graph = self.model.graph
        self.edges = get_edge_inputs(graph.group)
        self.shapes = (
            self._sample_graph_shapes(max_length) if self.edges else self._sample_dense_shapes(max_length)
        )
        self.state = {}
        for name, tensor in self.model.state_dict().items():
            noise = self._sample_normal(tensor.shape) / max(tensor.shape[:-1].numel(), 1) ** 0.5
            self.state[name] = (
                noise.exp().to(case.dtype).double()
                if "running_var" in name
                else noise.to(case.dtype).double()
            )
        self.inputs = {
            name: self._sample_input(name, value_type) for name, value_type in graph.inputs.items()
        }
        float_inputs = [
            name for name, x in self.inputs.items() if x.is_floating_point() and self._is_given(name)
        ]
        self._differentiable_inputs = [name for name in float_inputs if not graph.inputs[name].values]
        names = [*self._differentiable_inputs, *dict(self.model.named_parameters())]
        self.leaves = [name for name in names if not case.frozen or self._sample_integer(0, 1)]
        self.seed = self._sample_integer(0, 2**30)
        if searched_families := [
            family
            for family in list_families(graph.group)
            if family.name in case.spec.get("families", {}) or family.kind == "domains"
        ]:
            data = types.SimpleNamespace(**self._build_arguments(self.inputs) | {"x": self.inputs["x"][0]})
            self.shapes.domains = {
                f.name: FindSubgraphs(self.model).domains(data, f.name) for f in searched_families
            }

    def perturb(self):
        """A copy whose weights and differentiable inputs differ by a few float32 roundings."""

        def perturb_tensor(x):
            return x * (1 + INPUT_ROUNDINGS * 2.0**-24 * self._sample_normal(x.shape))

        perturbed = copy.copy(self)
        perturbed.state = {name: perturb_tensor(x) for name, x in self.state.items()}
        perturbed.inputs = self.inputs | {
            name: perturb_tensor(self.inputs[name]) for name in self._differentiable_inputs
        }
        return perturbed

    def _sample_integer(self, low, high):
        return int(self._sample_integers(low, high, ()))

    def _sample_integers(self, low, high, shape):
        return torch.randint(low, high + 1, shape, generator=self.generator)

    def _sample_size(self, high):
        """Mostly 2 or more, and sometimes 1 or 0."""
        return (
            self._sample_integer(max(2, high // 2), max(2, high))
            if self._sample_integer(0, 7)
            else self._sample_integer(0, 1)
        )

    def _sample_normal(self, shape):
        return torch.randn(shape, generator=self.generator).double()

    def _sample_dense_shapes(self, max_length):
        group = self.graph.group
        axes = group.select_dynamic_axes(group.axes)
        max_order = max(len(node.type.axes) for node in self.graph.nodes)
        max_length = min(max_length, 9) if max(max_order, len(axes)) > 2 else max_length
        shapes = CallShapes(
            group,
            self._sample_size(2 if max_length < 5 else 5),
            {axis: self._sample_size(max_length - (len(axes) > 1)) for axis in axes},
        )
        for axis in axes if self.case.padded else ():
            outer = [axis]
            while hasattr(group[outer[0]], "outer"):
                outer.insert(0, group[outer[0]].outer)
            if len(axes) == 1 or self._sample_integer(0, 3):
                draws = self._sample_integers(0, shapes.extents[axis], (2, *shapes.get_shape(outer[:-1])))
                shapes.sizes[axis] = draws.amax(0)
        return shapes

    def _sample_graph_shapes(self, max_length):
        """With self-loops, duplicates, isolated nodes, and empty graphs in a batch."""
        group = self.graph.group
        declared_group, searched_families = get_declared_group(group), "families" in self.case.spec
        node_count = (
            self._sample_size(max_length + 1)
            if max_length < 5
            else self._sample_size(max_length * (1 if searched_families else 4))
        )
        extents = {
            axis: max(self._sample_size(max_length - 1), 1)
            for axis in declared_group.select_dynamic_axes(declared_group.axes)
        } | {"n": node_count}
        is_batched = self.case.padded and not self.graph.mixing and "m" not in declared_group.axes
        extents["graphs"] = self._sample_integer(2, 4) if is_batched else 1
        shapes = CallShapes(group, self._sample_integer(1, 2), extents)
        # One graph has most of the nodes, so that it has subgraphs.
        graph_of = self._sample_integers(-2, extents["graphs"] - 1, (node_count,)).clamp(min=0)
        graph_of = shapes.graph_of["n"] = graph_of.sort().values
        for axis, edges in self.edges.items():
            edge_count = self._sample_size(3 * node_count) if node_count else 0
            endpoints = torch.stack(
                [
                    self._sample_integers(0, max(shapes.get_extent(end) - 1, 0), (edge_count,))
                    for end in edges.ends
                ]
            )
            if axis == "members":  # no domain is empty
                extents["m"] = len(used := endpoints[1].unique())
                endpoints[1] = torch.searchsorted(used, endpoints[1])
            shapes.add_edges(
                axis,
                endpoints[:, graph_of[endpoints[0]] == graph_of[endpoints[1]]] if is_batched else endpoints,
            )
        return shapes

    def _is_given(self, name):
        return name not in self.edges or self.edges[name].valued

    def _sample_input(self, name, value_type):
        shape, valid_mask = (
            self.shapes.get_shape(value_type.axes),
            self.shapes.get_valid_mask(value_type.axes),
        )
        if value_type.categories:
            return self._sample_integers(0, value_type.categories - 1, shape).where(valid_mask[..., 0], 0)
        if value_type.values:  # with ties and missing values
            x = self._sample_integers(-1, 3, (*shape, 1)).double()
            return x.where(x >= 0, torch.nan).where(valid_mask, 0)
        x = self._sample_normal((*shape, value_type.channels)).where(valid_mask, 0)
        return x if self._is_given(name) else torch.ones_like(x)

    def _build_arguments(self, inputs):
        shapes, group = self.shapes, self.graph.group
        if not self.edges:
            return {**inputs, "sizes": shapes.sizes or None}
        declared_group = get_declared_group(group)
        arguments = {name: x for name, x in inputs.items() if name not in self.edges}
        for axis, edges in self.edges.items():
            parts = {"index": shapes.edges[axis][:2]}
            parts |= {"type": shapes.edges[axis][2]} if edges.ends[2:] else {}
            parts |= {"attr": inputs[axis]} if edges.valued else {}
            arguments |= {get_argument_name(group, axis, part): tensor for part, tensor in parts.items()}
        sizes = {
            axis: shapes.extents[axis] for axis in declared_group.select_dynamic_axes(declared_group.axes)
        }
        return arguments | {
            "sizes": sizes,
            "batch": shapes.graph_of["n"],
            "num_graphs": shapes.extents["graphs"],
        }

    def run_reference(self):
        tensors = {
            name: x.clone().requires_grad_(name in self.leaves)
            for name, x in (self.inputs | self.state).items()
        }
        inputs = [
            x.where(self.shapes.get_valid_mask(value_type.axes), 0)
            if (x := tensors[name]).is_floating_point()
            else x
            for name, value_type in self.graph.inputs.items()
        ]
        outputs = reference_layers.evaluate(self.graph, self.shapes, inputs, tensors, self.case.training)
        return self._collect_results(outputs, tensors)

    def run_on_backend(self, backend):
        """The padding holds NaN, or labels that are out of range."""
        self.model.backend, inputs = backend, {}
        self.model.load_state_dict(self.state)
        for name, x in self.inputs.items():
            valid_mask = self.shapes.get_valid_mask(self.graph.inputs[name].axes)
            padded = (
                x.to(self.case.dtype).where(valid_mask, torch.nan)
                if x.is_floating_point()
                else x.where(valid_mask[..., 0], -7)
            )
            inputs[name] = padded.requires_grad_(name in self.leaves)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in self.leaves)
        outputs = self.model(**self._build_arguments(inputs))
        outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(self.graph.outputs, outputs)
        return self._collect_results(outputs, inputs | self.model.state_dict(keep_vars=True))

    def _collect_results(self, outputs, tensors):
        """The outputs, the running statistics and the derivatives, by name."""
        results = outputs | {name: tensor for name, tensor in tensors.items() if "running_" in name}
        leaves, generator = [tensors[name] for name in self.leaves], torch.Generator().manual_seed(self.seed)
        tensors_to_differentiate = outputs.values()
        for order in range(1, self.case.derivatives + 1 if leaves else 0):
            loss = sum(
                (y * torch.randn(y.shape, generator=generator)).sum() for y in tensors_to_differentiate
            )
            if loss.requires_grad:
                create_graph = order < self.case.derivatives
                tensors_to_differentiate = torch.autograd.grad(
                    loss, leaves, create_graph=create_graph, materialize_grads=True
                )
            else:
                tensors_to_differentiate = [torch.zeros_like(leaf) for leaf in leaves]
            results |= {
                f"derivative {order} by {name}": y
                for name, y in zip(self.leaves, tensors_to_differentiate, strict=True)
            }
        return {name: tensor.detach().to(torch.float64, copy=True) for name, tensor in results.items()}


def _find_module_names(spec):
    return {node.layer.use for node in build_graph(spec).nodes if node.kind == "module"}
