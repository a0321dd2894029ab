"""A region: consecutive calls that form one node of PyTorch's autograd graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from commutant.execution.autodiff import GraphDerivative
from commutant.execution.call_graph import Call, CallGraph, CallGraphBuilder, eliminate_views
from commutant.execution.launch_list import LaunchList, bind_integer_inputs
from commutant.execution.operators import Mask, Role
from commutant.execution.steps import Step, add_releases, run_steps
from commutant.execution.torch_compat import (
    ORDINARY_TENSORS,
    disable_autocast,
    is_functorch_active,
    is_legacy_batched_tensor,
    is_tracing_or_in_dispatch_mode,
)

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents

Tensors = Sequence[torch.Tensor]


class _Derivative:
    """A region's launch lists for one gradient mask. Autograd saves the inputs, then `saved_outputs`."""

    def __init__(self, graph: CallGraph, needs_input_grad: Mask, backend: str) -> None:
        self._derivative, self._backend = GraphDerivative(graph, needs_input_grad), backend
        self.forward = LaunchList(self._derivative.forward, backend)
        self.differentiable_outputs = self._derivative.differentiable_outputs
        self.saved_outputs = tuple(map(self.forward.graph.outputs.index, self._derivative.saved_results))
        self._backward: dict[Mask, tuple[LaunchList, tuple[int, ...], tuple[int, ...]]] = {}

    def get_backward(self, has_cotangent: Mask) -> tuple[LaunchList, tuple[int, ...], tuple[int, ...]]:
        """The launch list, the positions of the saved tensors that it reads, and those of its gradients."""
        if has_cotangent not in self._backward:
            backward = self._derivative.build_backward(has_cotangent)
            saved = (*self.forward.graph.inputs, *self._derivative.saved_results)
            positions = tuple(map(saved.index, backward.saved))
            launch_list = LaunchList(backward.graph, self._backend)
            self._backward.setdefault(has_cotangent, (launch_list, positions, backward.gradient_positions))
        return self._backward[has_cotangent]


class Region:
    """A differentiable function from the values `inputs`, floating-point ones first, to `outputs`."""

    def __init__(self, calls: Sequence[Call], outputs: Sequence[int], backend: str) -> None:
        self.calls, self.outputs, self.backend = tuple(calls), tuple(outputs), backend
        self.graph, operands = eliminate_views(calls, outputs)
        self.inputs = self.graph.inputs
        self.inference = LaunchList(self.graph, backend)
        # The outputs whose base value is stored in another shape, as (position, stored, returned).
        stored = [self.graph.operands[value] for value in self.graph.outputs]
        self.views = [
            (position, before, after)
            for position, (before, after) in enumerate(zip(stored, operands, strict=True))
            if before.template != after.template
        ]
        self._derivatives: dict[Mask, _Derivative] = {}
        self._gradient_regions: dict[Mask, Region] = {}

    @property
    def key(self) -> str:
        return f"{self.graph.key} {[(position, after.template) for position, _, after in self.views]}"

    def __call__(self, tensors: Tensors, extents: Extents, sizes: AuxiliaryInputs) -> Tensors:
        if torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in tensors]:
            return _RegionFunction.apply((self, extents, sizes), *tensors)
        return self.get_outputs(_launch(self.inference, list(tensors), extents, sizes), extents)

    def get_outputs(self, results: list[torch.Tensor], extents: Extents) -> tuple[torch.Tensor, ...]:
        outputs = results[: len(self.outputs)]
        for position, _, operand in self.views:
            outputs[position] = outputs[position].reshape(operand.shape(extents)).detach()
        return tuple(outputs)

    def differentiate(self, needs_input_grad: Mask) -> _Derivative:
        if needs_input_grad not in self._derivatives:
            derivative = _Derivative(self.graph, needs_input_grad, self.backend)
            self._derivatives.setdefault(needs_input_grad, derivative)
        return self._derivatives[needs_input_grad]

    def recompute_gradients(
        self,
        inputs: Tensors,
        cotangents: Sequence[Any],
        mask: Mask,
        extents: Extents,
        sizes: AuxiliaryInputs,
        uses_kernels: bool,
    ) -> Tensors:
        """Gradients that autograd and `torch.func` can differentiate. The forward pass is recomputed.

        Saved intermediates have no autograd history, so each call's gradient starts from its inputs.
        """
        if uses_kernels and len(self.calls) == 1:
            (call,) = self.calls
            if self.inputs == call.reads and self.outputs == call.outputs:
                return self._run_gradient_operator(inputs, cotangents, mask, extents, sizes)
        steps = self._separate_steps if uses_kernels else self._reference_steps
        return self._backpropagate(steps, inputs, cotangents, mask, extents, sizes)

    def _run_gradient_operator(
        self, inputs: Tensors, cotangents: Sequence[Any], mask: Mask, extents: Extents, sizes: AuxiliaryInputs
    ) -> Tensors:
        (call,) = self.calls
        is_compiled = call.operator.role is Role.KERNELS
        operator = call.operator.get_gradient_operator(mask[: len(call.inputs)]) if is_compiled else None
        if operator is None:
            return self._backpropagate(self._reference_steps, inputs, cotangents, mask, extents, sizes)
        if mask not in self._gradient_regions:
            builder = CallGraphBuilder(self.backend, 1 + max(self.graph.operands))
            differentiable = [operand.differentiable for operand in call.operator.signature.outputs]
            operands = (*call.inputs, *itertools.compress(call.outputs, differentiable))
            outputs = builder.add_call(operator, operands, dict(call.integer_inputs))
            self._gradient_regions[mask] = Region(builder.calls, outputs, self.backend)
        region = self._gradient_regions[mask]
        # The cotangent of an output has that output's value ID.
        cotangents = [
            inputs[0].new_zeros(operand.shape(extents)) if cotangent is None else cotangent
            for cotangent, operand in zip(cotangents, call.operator.signature.outputs, strict=True)
        ]
        values = dict(zip((*self.inputs, *self.outputs), (*inputs, *cotangents), strict=True))
        return region([values[value] for value in region.inputs], extents, sizes)

    @cached_property
    def _reference_steps(self) -> tuple[Step, ...]:
        return add_releases(list(map(create_reference_step, self.calls)), self.outputs)

    @cached_property
    def _separate_steps(self) -> tuple[Step, ...]:
        """One region for each kernel call, with a distinct value ID for each operand."""
        steps = []
        for call in self.calls:
            if call.operator.role is not Role.KERNELS:
                steps.append(create_reference_step(call))
                continue
            builder = CallGraphBuilder(self.backend, len(call.reads))
            integer_inputs = {name: i for i, (name, _) in enumerate(call.integer_inputs, len(call.inputs))}
            outputs = builder.add_call(call.operator, range(len(call.inputs)), integer_inputs)
            steps.append(Step(Region(builder.calls, outputs, self.backend), call.reads, call.outputs))
        return add_releases(steps, self.outputs)

    def _backpropagate(
        self,
        steps: Sequence[Step],
        inputs: Tensors,
        cotangents: Sequence[Any],
        mask: Mask,
        extents: Extents,
        sizes: AuxiliaryInputs,
    ) -> Tensors:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            aliases = [tensor.view_as(tensor) for tensor in inputs]
            values = dict(zip(self.inputs, aliases, strict=True))
            run_steps(steps, values, extents, sizes)
            pairs = zip([values[value] for value in self.outputs], cotangents, strict=True)
            connected = [
                (y, cotangent) for y, cotangent in pairs if y.requires_grad and cotangent is not None
            ]
            leaves = list(itertools.compress(aliases, mask))
            if not connected:  # for example, if a layer reads only a value's shape
                return [torch.zeros_like(leaf) for leaf in leaves]
            outputs, grad_outputs = zip(*connected, strict=True)
            return torch.autograd.grad(
                outputs, leaves, grad_outputs, create_graph=create_graph, materialize_grads=True
            )


def create_reference_step(call: Call) -> Step:
    """The call as PyTorch operations, which PyTorch differentiates."""
    return Step(bind_integer_inputs(call, call.operator.build("torch")), call.reads, call.outputs)


def _launch(
    launch_list: LaunchList, tensors: list[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
) -> list[torch.Tensor]:
    """Tracers, and tensors without storage, see the kernels as a custom operator."""
    if launch_list.backend == "torch" or (
        set(map(type, tensors)) <= ORDINARY_TENSORS and not is_tracing_or_in_dispatch_mode()
    ):
        return launch_list.run(tensors, extents, sizes)
    from commutant.execution import custom_operators  # imported lazily, since it loads PyTorch's compiler

    return custom_operators.launch(launch_list, tensors, extents, sizes)


class _RegionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[Region, Extents, AuxiliaryInputs], *tensors: torch.Tensor) -> Any:
        region, extents, sizes = ctx.context = context
        derivative = ctx.derivative = region.differentiate(ctx.needs_input_grad[1:])
        results = _launch(derivative.forward, list(tensors), extents, sizes)
        outputs = region.get_outputs(results, extents)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[y for y, flag in zip(outputs, derivative.differentiable_outputs, strict=True) if not flag]
        )
        # With the tables saved, autograd rejects a backward pass after they are modified.
        ctx.save_for_backward(
            *tensors,
            *[results[position] for position in derivative.saved_outputs],
            *[sizes[name] for name in region.graph.table_names],
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor | None) -> Any:
        (region, extents, sizes), derivative = ctx.context, ctx.derivative
        mask, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        pairs = zip(grad_outputs, derivative.differentiable_outputs, strict=True)
        cotangents: list[Any] = [cotangent if differentiable else None for cotangent, differentiable in pairs]
        has_cotangent = tuple([cotangent is not None for cotangent in cotangents])
        result: list[torch.Tensor | None] = [None] * len(mask)
        if True not in has_cotangent:
            return None, *result
        # Kernels cannot read the cotangents of a transform.
        first = cotangents[has_cotangent.index(True)]
        is_transformed = is_functorch_active() or is_legacy_batched_tensor(first)
        launch_list, saved_positions, positions = derivative.get_backward(has_cotangent)
        if torch.is_grad_enabled() or is_transformed:
            mask = tuple(position in positions for position in range(len(mask)))
            with disable_autocast(first.device):
                gradients = region.recompute_gradients(
                    saved[: len(mask)], cotangents, mask, extents, sizes, uses_kernels=not is_transformed
                )
        else:
            for position, operand, _ in region.views:
                if (cotangent := cotangents[position]) is not None:
                    cotangents[position] = cotangent.reshape(operand.shape(extents))
            tensors = [
                *itertools.compress(cotangents, has_cotangent),
                *map(saved.__getitem__, saved_positions),
            ]
            # Unless the graph is retained, each intermediate is then freed after its last use.
            del saved
            ctx.maybe_clear_saved_tensors()
            with disable_autocast(first.device):  # kernels need a library call's result in their own dtype
                gradients = _launch(launch_list, tensors, extents, sizes)
        for position, gradient in zip(positions, gradients, strict=True):
            result[position] = gradient
        return None, *result
