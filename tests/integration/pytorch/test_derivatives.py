"""Higher derivatives, torch.func and activation checkpointing, against ordinary backward passes."""

import functools

import pytest
import torch
from torch import func
from torch.utils import checkpoint

import commutant
from tests.builtin_specs import SPARSE, list_outputs
from tests.integration.pytorch.subjects import (
    assert_close_to_scale,
    compute_loss,
    create_arguments,
    create_model_pair,
    parametrize_specs,
    run_forward_backward,
    select_float_arguments,
)

KERNEL_SPECS = ["gcn", "learned_symmetry"]
QUICK_SPECS = ["ign", "hierarchy", "schur", "ppgn", "set_transformer", "gat", "nbfnet", "ptensor2"]


class LossFunction:
    """The weights and floating-point inputs of one call, and the loss as a function of them."""

    def __init__(self, model, arguments):
        self._model, self._arguments = model, arguments
        self.values = [x.detach() for x in (*select_float_arguments(arguments).values(), *model.parameters())]
        generator = torch.Generator().manual_seed(0)
        self.direction, self._second_direction = (
            [0.1 * torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in self.values]
            for _ in range(2)
        )

    def compute_loss(self, values):
        remaining = iter(values)
        inputs = {name: next(remaining) for name in select_float_arguments(self._arguments)}
        weights = {name: next(remaining) for name, _ in self._model.named_parameters()}
        return compute_loss(func.functional_call(self._model, weights, (), self._arguments | inputs))

    def compute_plane_loss(self, steps):
        """The loss along two directions, so that its Hessian is small."""
        terms = zip(self.values, self.direction, self._second_direction, strict=True)
        return self.compute_loss([x + steps[0] * u + steps[1] * v for x, u, v in terms])

    def compute_gradient(self, values):
        leaves = [x.clone().requires_grad_() for x in values]
        return torch.autograd.grad(self.compute_loss(leaves), leaves, materialize_grads=True)


def create_loss_functions(spec, backend):
    model, reference = create_model_pair(spec, backend)
    arguments = create_arguments(model)
    return LossFunction(model, arguments), LossFunction(reference, arguments)


@parametrize_specs(kernels=KERNEL_SPECS)
def test_double_backward_agrees_with_finite_differences(spec, backend):
    function, reference = create_loss_functions(spec, backend)
    leaves, direction = [x.clone().requires_grad_() for x in function.values], function.direction
    first = torch.autograd.grad(
        function.compute_loss(leaves), leaves, create_graph=True, materialize_grads=True
    )
    directional_derivative = sum((g * v).sum() for g, v in zip(first, direction, strict=True))
    second = torch.autograd.grad(directional_derivative, leaves, materialize_grads=True)
    gradient_plus, gradient_minus = (
        reference.compute_gradient([x + h * v for x, v in zip(function.values, direction, strict=True)])
        for h in (1e-8, -1e-8)
    )
    assert_close_to_scale(
        [second], [[(a - b) / 2e-8 for a, b in zip(gradient_plus, gradient_minus, strict=True)]], 1e-5
    )


@parametrize_specs(kernels=KERNEL_SPECS)
def test_grad_jvp_and_vmap(spec, backend):
    function, reference = create_loss_functions(spec, backend)
    direction, gradient = function.direction, reference.compute_gradient(function.values)
    assert_close_to_scale([func.grad(function.compute_loss)(function.values)], [gradient])
    directional_derivative = sum((g * v).sum() for g, v in zip(gradient, direction, strict=True))
    assert_close_to_scale(
        [func.jvp(function.compute_loss, (function.values,), (direction,))[1]], [directional_derivative]
    )

    shifted_values = [x + v for x, v in zip(function.values, direction, strict=True)]
    stacked_values = [torch.stack(pair) for pair in zip(function.values, shifted_values, strict=True)]
    expected = [
        torch.stack(pair) for pair in zip(gradient, reference.compute_gradient(shifted_values), strict=True)
    ]
    assert_close_to_scale([func.vmap(func.grad(function.compute_loss))(stacked_values)], [expected])


@parametrize_specs(*QUICK_SPECS, kernels=KERNEL_SPECS)
def test_jacobians_and_hessians(spec, backend):
    function, reference = create_loss_functions(spec, backend)
    origin = torch.zeros(2, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(reference.compute_plane_loss, origin)
    actual = [
        transform(function.compute_plane_loss)(origin)
        for transform in (func.jacfwd, func.jacrev, func.hessian)
    ]
    assert_close_to_scale(
        actual, [jacobian, jacobian, torch.autograd.functional.hessian(reference.compute_plane_loss, origin)]
    )


@parametrize_specs(*QUICK_SPECS)
def test_vmap_maps_over_any_one_argument(spec, backend):
    """The others have no mapped dimension, so nothing may be added to them in place."""
    function, reference = create_loss_functions(spec, backend)
    for index, (x, v) in enumerate(zip(function.values, function.direction, strict=True)):
        if index in (0, 1, len(function.values) - 1):
            actual_loss, expected_loss = (
                lambda x, p=p, index=index: p.compute_loss([*p.values[:index], x, *p.values[index + 1 :]])
                for p in (function, reference)
            )
            assert_close_to_scale(
                [func.vmap(actual_loss)(torch.stack([x, x + v]))],
                [torch.stack([expected_loss(x), expected_loss(x + v)])],
            )


@parametrize_specs(specs=SPARSE)
def test_vmap_maps_over_edge_lists(spec, backend):
    model, reference = create_model_pair(spec, backend)
    arguments = create_arguments(model, batch=1)
    edges = arguments.pop("edge_index")
    # Renaming the nodes keeps the sizes of all derived sets.
    graphs = torch.stack([edges, edges.max() - edges])
    actual = func.vmap(lambda edges: list_outputs(model(edge_index=edges, **arguments)))(graphs)
    expected = zip(*[list_outputs(reference(edge_index=edges, **arguments)) for edges in graphs], strict=True)
    assert_close_to_scale(actual, list(map(torch.stack, expected)))


def test_vmap_rejects_graphs_whose_derived_sets_differ():
    model, x = commutant.compile("gcn").eval(), torch.ones(2, 1433)
    with pytest.raises(ValueError, match="differ in size"):
        func.vmap(lambda edges: model(x, edges))(torch.tensor([[[0], [1]], [[0], [0]]]))


def should_save_operation(_, operation, *arguments, **keywords):
    return operation in (torch.ops.aten.mm.default, torch.ops.aten.index_select.default)


@parametrize_specs(kernels=KERNEL_SPECS)
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective"])
def test_checkpointing_in_training(spec, backend, kind):
    model, reference = (item.train() for item in create_model_pair(spec, backend))
    arguments = create_arguments(model)
    names, inputs = list(select_float_arguments(arguments)), list(select_float_arguments(arguments).values())

    def run(_, *inputs):
        return tuple(list_outputs(model(**arguments | dict(zip(names, inputs, strict=True)))))

    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(
            checkpoint.create_selective_checkpoint_contexts, should_save_operation
        )
    commutant.forget_graphs()  # so that only the first run builds tables
    torch.manual_seed(0)
    # The reentrant kind needs one input with a gradient, and a model of labels has none.
    results = checkpoint.checkpoint(run, torch.ones(1, requires_grad=True), *inputs, **options)
    compute_loss(dict(enumerate(results))).backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in (*inputs, *model.parameters())]
    torch.manual_seed(0)
    assert_close_to_scale((results, gradients), run_forward_backward(reference, arguments))
