"""The model under test, as a private copy in evaluation mode, in float64 if it supports that dtype."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from commutant.checking import sparse, subgraphs
from commutant.checking.cases import Case, Example, Tensors
from commutant.checking.layout import Layout
from commutant.checking.signature import Signature
from commutant.nn.model import Model
from commutant_compiler.types.families import list_families
from commutant_compiler.types.tensors import TensorType

# The standard deviation of the log-normal factor on the model's weights. It preserves their scale and sign.
WEIGHT_NOISE_STD = 0.3


class ModelError(Exception):
    """The model returned a result that cannot be compared."""


class ModelRaisedError(ModelError):
    """The model raised an exception, which is this one's cause."""


class NotFiniteError(ModelError):
    """The model returned NaN or an infinity."""


class NotDifferentiableError(ModelError):
    """No output is connected to an input or a weight."""


class ModelUnderTest:
    """Calls the model on one case after another. `probe` is the example that determines the precision."""

    def __init__(
        self,
        model: Callable[..., Any],
        signature: Signature,
        probe: Example,
        device: torch.device | str | None,
    ) -> None:
        self.signature = signature
        self.compiled = isinstance(model, Model) and Signature.of(model) == signature
        owner = getattr(model, "__self__", model)
        tensors = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
        self.device = torch.device(device or (tensors[0].device if tensors else "cpu"))

        arguments = _get_parameters(model)
        self._takes_all_keywords = isinstance(model, Model)
        self._keywords = {name for name, entry in arguments.items() if entry.kind != entry.POSITIONAL_ONLY}
        self.takes_sizes = self._takes_keyword("sizes") and not signature.is_sparse
        self._needs_sizes = "sizes" in arguments and arguments["sizes"].default is inspect.Parameter.empty
        mixes_graphs = isinstance(model, Model) and model.graph.mixing
        # Whether a batch is one call. Sparse graphs are otherwise passed one at a time.
        self.batches = not signature.is_sparse or (
            self._takes_keyword("batch") and sparse.is_batchable(signature) and not mixes_graphs
        )
        self.takes_queries = signature.is_sparse and self._takes_all_keywords and signature.has_values
        # Queries share their subgraphs, so they cannot differ in the labels that a template reads.
        self.takes_queries &= not any(
            f.labelled_by or f.edge_labelled for f in list_families(signature.group)
        )

        for dtype in (torch.float64, torch.float32):
            self._copy_model(model, dtype)
            case = self.create_case(probe)
            with contextlib.suppress(ModelError):
                dtypes = [
                    y.dtype for y in self._call(case.inputs, case.layout).values() if y.is_floating_point()
                ]
                self.precision = max([dtype, *dtypes], key=lambda each: torch.finfo(each).eps)
                if self.precision == dtype:
                    break
        self._parameters = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        self._original_weights = {name: p.detach().clone() for name, p in self._parameters.items()}
        self.has_weights = bool(self._parameters)

    def _copy_model(self, model: Callable[..., Any], dtype: torch.dtype) -> None:
        self.dtype = self.precision = dtype
        self._function, self._module = model, nn.Module()
        self.training_modules: set[nn.Module] = set()  # the copies whose originals are in training mode
        owner = getattr(model, "__self__", model)
        if isinstance(owner, nn.Module):
            self._module = copy_module(owner).to(self.device)
            self.training_modules = {module for module in self._module.modules() if module.training}
            self._module.eval()
            self._module.double() if dtype == torch.float64 else self._module.float()
            self._function = self._module if owner is model else getattr(self._module, model.__name__)
        self.models = [module for module in self._module.modules() if isinstance(module, Model)]

    def create_case(self, example: Example) -> Case:
        return Case(self.signature, example, self.dtype)

    def get_weights(self, case: Case) -> Tensors:
        """The trainable weights that the case runs with."""
        if not case.example.new_weights:
            return self._original_weights
        weights = {}
        for name, original in self._original_weights.items():
            noise = WEIGHT_NOISE_STD * case.normal_like(original, f"weight {name}")
            weights[name] = torch.where(
                original == 0, noise * get_typical_magnitude(original), original * noise.exp()
            )
        return weights

    @torch.no_grad()
    def compute_outputs(
        self, inputs: Tensors, layout: Layout, weights: Tensors, queries: bool = False
    ) -> Tensors:
        """The outputs by name: finite, on the CPU, and zero in the padding.

        With `queries`, the batch elements are queries on the first one's sparse graph.
        """
        self._load_weights(weights)
        return self._zero_padding(
            self._call(inputs, layout, queries=queries), self.signature.outputs, layout, "output"
        )

    def differentiate(
        self, inputs: Tensors, layout: Layout, weights: Tensors, cotangents: Tensors, backend: str = "torch"
    ) -> tuple[Tensors, Tensors, Tensors]:
        """The outputs, and `cotangents` pulled back to the inputs and to the weights."""
        self._load_weights(weights)
        leaves = {
            name: x.detach().requires_grad_()
            for name, x in self.signature.select_differentiable(inputs).items()
        }
        outputs = self._call(inputs | leaves, layout, backend)
        cleaned = self._zero_padding(outputs, self.signature.outputs, layout, "output")
        connected = {name: y for name, y in outputs.items() if y.requires_grad}
        sources = [*leaves.values(), *self._parameters.values()]
        if not connected or not sources:
            raise NotDifferentiableError("the output carries no gradient")
        with report_as_model_error("the backward pass"):
            grad_outputs = [cotangents[name].to(y) for name, y in connected.items()]
            gradients = torch.autograd.grad(
                [*connected.values()], sources, grad_outputs, materialize_grads=True
            )
        input_grads = dict(zip(leaves, gradients, strict=False))
        weight_grads = dict(zip(self._parameters, gradients[len(leaves) :], strict=True))
        return (
            cleaned,
            self._zero_padding(input_grads, self.signature.inputs, layout, "the gradient of input"),
            {
                name: self._require_finite(g.to_dense(), f"the gradient of weight '{name}'")
                for name, g in weight_grads.items()
            },
        )

    def is_differentiable(self, example: Example) -> bool:
        """False for a model that bypasses autograd, as through NumPy. Other errors are reported elsewhere."""
        case = self.create_case(example)
        numbers = self.signature.select_differentiable(case.inputs)
        inputs = {name: x.clone().requires_grad_(name in numbers) for name, x in case.inputs.items()}
        sources = [*inputs.values(), *self._parameters.values()]
        try:
            outputs = self._call(inputs, case.layout).values()
        except ModelRaisedError:
            return self.compiled
        return any(x.requires_grad for x in sources) and (
            self.compiled or any(y.requires_grad for y in outputs)
        )

    @torch.no_grad()
    def _load_weights(self, weights: Tensors) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])

    def _call(
        self, inputs: Tensors, layout: Layout, backend: str = "torch", queries: bool = False
    ) -> Tensors:
        for model in self.models:
            model.backend = backend
        # Copies, since the model may write to its arguments.
        tensors = {name: x.to(self.device, copy=True) for name, x in inputs.items()}
        shapes = {name: layout.get_tensor_shape(value) for name, value in self.signature.outputs.items()}
        if queries:
            return self._invoke(*sparse.convert_to_queries(self.signature, tensors, layout), shapes)
        if self.signature.is_sparse:
            return sparse.call_sparse_model(self.signature, tensors, layout, self.batches, self._invoke)
        axes = self.signature.call_time_axes if self._needs_sizes else layout.sizes
        sizes = {axis: layout.get_valid_sizes(axis).to(self.device) for axis in axes}
        return self._invoke(tensors, {"sizes": sizes} if sizes or self._needs_sizes else {}, shapes)

    def _takes_keyword(self, name: str) -> bool:
        return self._takes_all_keywords or name in self._keywords

    def _invoke(self, inputs: Tensors, options: dict[str, Any], shapes: dict[str, list[int]]) -> Tensors:
        arguments = inputs | options
        options = {name: value for name, value in options.items() if self._takes_keyword(name)}
        with use_evaluation_mode(), report_as_model_error("the model"):
            if all(map(self._takes_keyword, inputs)):
                result = self._function(**inputs, **options)
            else:
                result = self._function(*inputs.values(), **options)
        return self._validate_outputs(result, shapes, arguments)

    def _validate_outputs(
        self, result: Any, shapes: dict[str, list[int]], arguments: dict[str, Any]
    ) -> Tensors:
        types = self.signature.outputs
        if not isinstance(result, Mapping):
            results = result if isinstance(result, tuple | list) else [result]
            if len(results) != len(types):
                raise ModelError(f"the model returned {len(results)} outputs, but the spec has {len(types)}")
            result = dict(zip(types, results, strict=True))
        for name, value in types.items():
            if not isinstance(result.get(name), torch.Tensor):
                raise ModelError(f"output '{name}' is {type(result.get(name)).__name__}, not a tensor")
            if axis := self.signature.folded.get(name):
                with report_as_model_error(f"output '{name}', which needs a row for each item of '{axis}',"):
                    result = {
                        **result,
                        name: subgraphs.fold_onto_nodes(self.signature.group, axis, result[name], arguments),
                    }
            actual, shape = list(result[name].shape), shapes[name]
            if actual != shape:
                raise ModelError(f"output '{name}' has shape {actual}, but its type, {value}, needs {shape}")
        return {name: result[name] for name in types}

    def _zero_padding(
        self, tensors: Tensors, types: dict[str, TensorType], layout: Layout, role: str
    ) -> Tensors:
        cleaned = {}
        for name, tensor in tensors.items():
            cleaned[name] = self._require_finite(layout.fill(tensor, types[name].axes, 0), f"{role} '{name}'")
            # Only a compiled model guarantees zeros in its padding.
            if self.compiled and not torch.equal(cleaned[name], tensor.cpu()):
                raise ModelError(f"{role} '{name}' is not zero in the padding")
        return cleaned

    def _require_finite(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        if not tensor.isfinite().all():
            raise NotFiniteError(f"{label} holds {'NaN' if tensor.isnan().any() else 'an infinity'}")
        return tensor.detach().to("cpu", self.dtype, copy=True)


def get_typical_magnitude(tensor: torch.Tensor) -> float:
    return tensor.square().mean().sqrt().nan_to_num().item() or 1.0


def _get_parameters(model: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters
    except ValueError:  # a built-in, such as torch.relu
        return {}


def copy_module(module: nn.Module) -> nn.Module:
    # deepcopy rejects a non-leaf tensor, such as an activation that a module stores.
    attributes = [
        x for submodule in module.modules() for x in vars(submodule).values() if isinstance(x, torch.Tensor)
    ]
    try:
        return copy.deepcopy(module, {id(x): x.detach().clone() for x in attributes if not x.is_leaf})
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"check works on a copy, and this module cannot be copied ({error}). "
            "Pass a function that calls it instead: check(lambda x: module(x), spec)."
        ) from error


@contextlib.contextmanager
def report_as_model_error(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelRaisedError(f"{source} raised {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def use_evaluation_mode() -> Iterator[None]:
    """Evaluation mode for each module that this thread calls. A function's modules are unknown until then."""
    switched: list[nn.Module] = []
    thread = threading.get_ident()

    def switch_to_eval(module: nn.Module, _: object) -> None:
        if module.training and threading.get_ident() == thread:
            switched.extend(submodule for submodule in module.modules() if submodule.training)
            for submodule in module.modules():
                submodule.training = False

    try:
        with nn.modules.module.register_module_forward_pre_hook(switch_to_eval):
            yield
    finally:
        for module in switched:
            module.training = True
