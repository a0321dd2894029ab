"""Reverse-mode differentiation of a call graph. The compiler derives each operator's own backward program."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from commutant.execution.call_graph import (
    Call,
    CallGraph,
    CallGraphBuilder,
    eliminate_dead_calls,
    find_external_inputs,
)
from commutant.execution.operators import Mask, create_add_operator, create_zeros_operator
from commutant_compiler.ir.nodes import Operand


@dataclass(frozen=True)
class BackwardGraph:
    """`graph` takes the cotangents that are given, then the values `saved`.

    It returns a gradient for each input in `gradient_positions`; no given cotangent reaches the others.
    """

    graph: CallGraph
    saved: tuple[int, ...]
    gradient_positions: tuple[int, ...]


class GraphDerivative:
    """`forward` returns the original outputs, then the additional values that a backward graph may read."""

    def __init__(self, graph: CallGraph, needs_input_grad: Mask) -> None:
        self._graph = graph
        self._active = find_active_values(graph.calls, itertools.compress(graph.inputs, needs_input_grad))
        self.differentiable_outputs = tuple(value in self._active for value in graph.outputs)
        self._operands = dict(graph.operands)
        self._calls = self._create_forward_calls()
        saved = self.build_backward(self.differentiable_outputs).saved
        self.saved_results = tuple(value for value in saved if value not in graph.inputs)
        outputs = (*graph.outputs, *(value for value in self.saved_results if value not in graph.outputs))
        self.forward = CallGraph(graph.inputs, self._calls, outputs, self._operands)

    def build_backward(self, has_cotangent: Mask) -> BackwardGraph:
        graph = self._graph
        builder = _BackwardBuilder(self._operands, self._active, graph.inputs[graph.dtype_position])
        cotangents = [builder.add_cotangent(v) for v in itertools.compress(graph.outputs, has_cotangent)]
        for call, forward in reversed(list(zip(graph.calls, self._calls, strict=True))):
            builder.add_adjoint(call, forward)
        reached = {i: value for i, value in enumerate(graph.inputs) if value in builder.gradients}
        gradients = tuple(builder.gradients[value] for value in reached.values())
        for value, gradient in zip(reached.values(), gradients, strict=True):
            if gradient not in cotangents:  # it is allocated in the shape of its input
                builder.operands[gradient] = builder.operands[value]
        calls = eliminate_dead_calls(builder.calls, gradients)
        saved = tuple(value for value in find_external_inputs(calls) if value not in cotangents)
        backward = CallGraph((*cotangents, *saved), tuple(calls), gradients, builder.operands)
        return BackwardGraph(backward, saved, tuple(reached))

    def _create_forward_calls(self) -> tuple[Call, ...]:
        """Each call through which a gradient flows also returns its intermediates."""
        calls, new_values = [], itertools.count(1 + max(self._operands))
        reached = set(self._graph.outputs) & self._active
        for call in reversed(self._graph.calls):
            if not reached.isdisjoint(_get_differentiable_outputs(call)):
                mask = tuple(value in self._active for value in call.inputs)
                reached.update(itertools.compress(call.inputs, mask))
                operator = call.operator.get_forward_operator(mask)
                saved = {next(new_values): o for o in operator.signature.outputs[len(call.outputs) :]}
                self._operands.update(saved)
                call = replace(call, operator=operator, outputs=(*call.outputs, *saved))
            calls.append(call)
        return tuple(reversed(calls))


def _get_differentiable_outputs(call: Call) -> list[int]:
    pairs = zip(call.outputs, call.operator.signature.outputs, strict=True)
    return [value for value, operand in pairs if operand.differentiable]


def find_active_values(calls: Iterable[Call], inputs: Iterable[int]) -> set[int]:
    """The values that depend differentiably on one of `inputs`."""
    active = set(inputs)
    for call in calls:
        if not active.isdisjoint(call.inputs):
            active.update(_get_differentiable_outputs(call))
    return active


class _BackwardBuilder(CallGraphBuilder):
    def __init__(self, operands: dict[int, Operand], active: set[int], dtype_reference: int) -> None:
        super().__init__("", 1 + max(operands))
        self.operands = dict(operands)
        self.gradients: dict[int, int] = {}  # the sum of the contributions so far, by forward value
        self._active, self._dtype_reference = active, dtype_reference

    def add_cotangent(self, value: int) -> int:
        cotangent = self.create_value()
        self.operands[cotangent] = self.operands[value]
        self._accumulate(value, cotangent)
        return cotangent

    def add_adjoint(self, call: Call, forward: Call) -> None:
        outputs = _get_differentiable_outputs(call)
        if self.gradients.keys().isdisjoint(outputs):
            return
        # If a value is bound to two operands, only the first continues its sum.
        has_partial = tuple(
            value in self.gradients and call.inputs.index(value) == position
            for position, value in enumerate(call.inputs)
        )
        programs = call.operator.differentiate(tuple(v in self._active for v in call.inputs), has_partial)
        inputs = [call.inputs[position] for position in programs.saved_inputs]
        inputs += [forward.outputs[position] for position in programs.saved_outputs]
        inputs += [self._pop_gradient(value, value in self.gradients) for value in outputs]
        partials = itertools.compress(zip(call.inputs, has_partial, strict=True), programs.accumulates)
        inputs += itertools.starmap(self._pop_gradient, partials)
        gradients = self.add_call(programs.backward, inputs, dict(call.integer_inputs))
        self.operands.update(zip(gradients, programs.backward.signature.outputs, strict=True))
        targets = itertools.compress(call.inputs, programs.needs_input_grad)
        for value, gradient in zip(targets, gradients, strict=True):
            if value in self._active:
                self._accumulate(value, gradient)

    def _pop_gradient(self, value: int, exists: bool) -> int:
        if exists:
            return self.gradients.pop(value)
        operator = create_zeros_operator(self.operands[value], self.operands[self._dtype_reference])
        (zeros,) = self.add_call(operator, (self._dtype_reference,))
        self.operands[zeros] = self.operands[value]
        return zeros

    def _accumulate(self, value: int, gradient: int) -> None:
        if value in self.gradients:
            operand = self.operands[gradient]
            (gradient,) = self.add_call(create_add_operator(operand), (self.gradients[value], gradient))
            self.operands[gradient] = operand
        self.gradients[value] = gradient
