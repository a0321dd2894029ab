"""A call graph: operator calls in execution order, on values that are identified by integers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from commutant.cache import compute_digest
from commutant.execution.autocast import CastPolicy
from commutant.execution.operators import Operator, Role
from commutant_compiler.ir.nodes import Operand


@dataclass(frozen=True, eq=False)
class Call:
    operator: Operator
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Values that the operator finds by name in `sizes`: labels, seeds and rank statistics.
    integer_inputs: tuple[tuple[str, int], ...] = ()
    cast_policy: CastPolicy = CastPolicy.LOWER_PRECISION

    @cached_property
    def reads(self) -> tuple[int, ...]:
        return (*self.inputs, *(value for _, value in self.integer_inputs))

    @cached_property
    def read_operands(self) -> tuple[Operand, ...]:
        """The operand that each of `reads` is bound to."""
        exact = {tensor.name: Operand.of(tensor) for tensor in self.operator.signature.exact_inputs}
        return (*self.operator.signature.inputs, *(exact[name] for name, _ in self.integer_inputs))


@dataclass(frozen=True, eq=False)
class CallGraph:
    """A graph without views. `operands` gives the shape under which each value is stored.

    A call may bind a value to an operand of another shape with the same elements in the same order.
    """

    inputs: tuple[int, ...]
    calls: tuple[Call, ...]
    outputs: tuple[int, ...]
    operands: Mapping[int, Operand]

    @cached_property
    def key(self) -> str:
        calls = [(c.operator.key, c.inputs, c.outputs, c.integer_inputs) for c in self.calls]
        shapes = [self.operands[value] for value in (*self.inputs, *self.outputs)]
        return compute_digest(repr((self.inputs, calls, self.outputs, shapes)))

    @cached_property
    def dynamic_axes(self) -> tuple[str, ...]:
        dims = [dim for call in self.calls for dim in call.operator.signature.dims]
        dims += [dim for operand in self.operands.values() for dim in operand.parts[0].dims]
        return tuple(dict.fromkeys(dim.name for dim in dims if dim.size is None))

    @cached_property
    def table_names(self) -> tuple[str, ...]:
        """The keys of `sizes` that the caller must supply."""
        names = (
            name
            for call in self.calls
            for name in call.operator.signature.auxiliary_input_names
            if name not in dict(call.integer_inputs)
        )
        return tuple(dict.fromkeys(names))

    @cached_property
    def float_input_count(self) -> int:
        return sum(not self.operands[value].parts[0].exact for value in self.inputs)

    @cached_property
    def dtype_position(self) -> int:
        """The index in `inputs` of a tensor that has the floating-point type of the computation."""
        operands = (self.operands[value] for value in self.inputs)
        return next(
            i
            for i, operand in enumerate(operands)
            if not (operand.saved_for_backward or operand.parts[0].exact)
        )


class CallGraphBuilder:
    """Collects calls. `names` describes values for error messages."""

    def __init__(self, backend: str, first_value: int) -> None:
        self.backend = backend
        self.calls: list[Call] = []
        self.names: dict[int, str] = {}
        self.cast_policy = CastPolicy.LOWER_PRECISION  # applies to the calls that are added next
        self._values = itertools.count(first_value)

    def create_value(self, name: str = "") -> int:
        value = next(self._values)
        if name:
            self.names[value] = name
        return value

    def add_call(
        self, operator: Operator, inputs: Iterable[int], integer_inputs: Mapping[str, int] | None = None
    ) -> tuple[int, ...]:
        """Of `integer_inputs`, only those that the operator reads are bound."""
        available = integer_inputs or {}
        names = (tensor.name for tensor in operator.signature.exact_inputs)
        bound = tuple((name, available[name]) for name in names if name in available)
        outputs = tuple(self.create_value() for _ in operator.signature.outputs)
        self.calls.append(Call(operator, tuple(inputs), outputs, bound, self.cast_policy))
        return outputs


def find_external_inputs(calls: Sequence[Call]) -> tuple[int, ...]:
    """The values that `calls` read and do not define, in order of first use."""
    defined = {value for call in calls for value in call.outputs}
    return tuple(dict.fromkeys(value for call in calls for value in call.reads if value not in defined))


def eliminate_dead_calls(calls: Sequence[Call], outputs: Iterable[int]) -> list[Call]:
    live, kept = set(outputs), []
    for call in reversed(calls):
        if not live.isdisjoint(call.outputs):
            live.update(call.reads)
            kept.append(call)
    return kept[::-1]


def eliminate_views(calls: Sequence[Call], outputs: Sequence[int]) -> tuple[CallGraph, list[Operand]]:
    """The graph in which a view is its base value, and the operand of each of `outputs`."""
    declared: dict[int, Operand] = {}
    bases: dict[int, int] = {}
    kept = []
    for call in calls:
        for value, operand in zip(call.reads, call.read_operands, strict=True):
            declared.setdefault(value, operand)
        declared.update(zip(call.outputs, call.operator.signature.outputs, strict=True))
        inputs = tuple(bases.get(value, value) for value in call.inputs)
        if call.operator.role is Role.VIEW:
            bases[call.outputs[0]] = inputs[0]
        else:
            kept.append(replace(call, inputs=inputs))
    graph_inputs = tuple(sorted(find_external_inputs(calls), key=lambda v: declared[v].parts[0].exact))
    operands = {value: operand for value, operand in declared.items() if value not in bases}
    # A result is allocated in the shape of the view that is returned.
    for value in reversed(outputs):
        if bases.get(value, value) not in graph_inputs:
            operands[bases.get(value, value)] = declared[value]
    graph = CallGraph(graph_inputs, tuple(kept), tuple(bases.get(v, v) for v in outputs), operands)
    return graph, [declared[value] for value in outputs]
