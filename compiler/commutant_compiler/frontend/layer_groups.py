"""The units of execution: IR programs of fused layers, and user modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from commutant_compiler.frontend.model import Node, Parameter, Value
from commutant_compiler.ir.algebra import canonicalize_indices, inline, is_elementwise
from commutant_compiler.ir.autodiff import eliminate_dead_code
from commutant_compiler.ir.kernels import find_pooled_axes
from commutant_compiler.ir.nodes import Load, Program, Reduce, Tensor
from commutant_compiler.layers.base import LoweredLayer
from commutant_compiler.layers.dense.joins import Concat
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise
from commutant_compiler.types.groups import Axes, Group, cache_per_group
from commutant_compiler.types.tensors import TensorType

# Each layer, with its inputs as positions among the step's inputs followed by the earlier layers' results.
Wiring = tuple[tuple[LoweredLayer, tuple[int, ...]], ...]


@dataclass(frozen=True, eq=False)
class ModuleGroup:
    """A `module` layer, which the runtime calls."""

    node: Node

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.node,)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs

    @property
    def output(self) -> Value:
        return self.node.output

    @property
    def pooled_axes(self) -> Axes:
        return ()


@dataclass(frozen=True, eq=False)
class ProgramGroup:
    """A layer, the elementwise layers after it, and any embedding that it inlines, as one program.

    The program takes `operands`, then `parameters`, and returns `output`. In training it also returns, for
    each of `statistics`, the batch's value and the rate at which the running value moves towards it. Its
    `exact_inputs` are passed as auxiliary inputs.
    """

    group: Group
    nodes: tuple[Node, ...]

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        inner = {node.output for node in self.nodes}
        return tuple(dict.fromkeys(v for node in self.nodes for v in node.inputs if v not in inner))

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(value for value in self.inputs if not value.type.exact)

    @cached_property
    def exact_inputs(self) -> dict[str, Value]:
        return {
            _format_exact_name(index): value for index, value in enumerate(self.inputs) if value.type.exact
        }

    @property
    def label_inputs(self) -> tuple[str, ...]:
        """The names of the `exact_inputs` that index an embedding table. They must be passed as int64."""
        labels = {node.inputs[0] for node in self.nodes if node.layer.takes_labels}
        return tuple(name for name, value in self.exact_inputs.items() if value in labels)

    @property
    def is_random(self) -> bool:
        """Whether its training program takes `RANDOM_SEED`. At most one of its layers reads that."""
        return any(node.layer.is_random for node in self.nodes)

    @property
    def takes_dtype_reference(self) -> bool:
        """Whether it has no floating-point input. Its only operand is then a scalar with the result dtype."""
        return not self.operands and not any(node.parameters for node in self.nodes)

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def statistics(self) -> tuple[Parameter, ...]:
        return tuple(p for node in self.nodes for p in node.parameters if not p.trainable)

    @property
    def pooled_axes(self) -> Axes:
        """The axes that it reduces in full, outside training."""
        reductions = (expr for expr in self.program().nodes() if isinstance(expr, Reduce))
        return tuple(index.dim.name for expr in reductions for index in find_pooled_axes(expr))

    def parameters(self, training: bool = False) -> tuple[Parameter, ...]:
        return tuple(p for node in self.nodes for p in node.parameters if p.trainable or not training)

    def program(self, padded: frozenset[str] = frozenset(), training: bool = False) -> Program:
        values = (*self.inputs, *(node.output for node in self.nodes))
        wiring = tuple(
            (node.layer.strip_names(), tuple(map(values.index, node.inputs)))
            for node in self.nodes
            if isinstance(node.layer, LoweredLayer)
        )
        padded &= {axis for value in values for axis in value.type.axes}
        types = tuple(value.type for value in self.inputs)
        return _lower_layers(
            self.group, types, wiring, padded, training and bool(self.statistics or self.is_random)
        )


LayerGroup = ProgramGroup | ModuleGroup


def _format_exact_name(position: int) -> str:
    return f"_exact{position}"


@cache_per_group
def _lower_layers(
    group: Group, inputs: tuple[TensorType, ...], wiring: Wiring, padded: frozenset[str], training: bool
) -> Program:
    builder = Builder(group, padded)
    tensors = [
        Tensor(_format_exact_name(index), builder.dims(t), exact=True)
        if t.exact
        else builder.input("x", builder.dims(t))
        for index, t in enumerate(inputs)
    ]
    types = list(inputs)
    statistics = []
    for layer, sources in _commute_concat(wiring, len(inputs)):
        operands, operand_types = [tensors[s] for s in sources], tuple(types[s] for s in sources)
        if training:
            result, *updates = layer.lower_training(builder, operands, operand_types)
            statistics += updates
        else:
            result = layer.lower(builder, operands, operand_types)
        tensors.append(result)
        types.append(layer.result(group, operand_types))
    if tensors[-1] in tensors[: len(inputs)]:  # dropout in evaluation mode; an output needs a statement
        tensors.append(Pointwise(builder, tensors[-1]).let("copy", load_elementwise(tensors[-1])).tensor)
    return _inline_lookups(builder.finish(tensors[-1], statistics=statistics))


def _commute_concat(wiring: Wiring, input_count: int) -> Wiring:
    """Pool the parts of a concatenation before they are joined, so that it is never stored at full size."""
    (concat, parts), *rest = wiring
    if not (isinstance(concat, Concat) and rest and rest[0][0].commutes_with_concat):
        return wiring
    (pool, (_, *others)), *epilogue = rest
    pools = [(pool, (part, *others)) for part in parts]
    shift = len(parts) - 1  # of the positions of the results
    return (
        *pools,
        (concat, tuple(range(input_count, input_count + len(parts)))),
        *((layer, tuple(s + shift * (s >= input_count) for s in sources)) for layer, sources in epilogue),
    )


def _inline_lookups(program: Program) -> Program:
    """Read embedding tables directly in reductions, so that no vector or its gradient is stored per label."""
    lookups = {
        statement.tensor: statement.value
        for statement in program.statements
        if isinstance(statement.value, Load) and statement.value.exact_loads
    }
    if not lookups:
        return program
    statements = (
        s
        if is_elementwise(s.value)
        else replace(s, value=canonicalize_indices(inline(s.value, lookups), s.tensor.indices))
        for s in program.statements
    )
    return eliminate_dead_code(replace(program, statements=tuple(statements)))


# Bounds the size of one kernel, and the time to differentiate it.
MAX_FUSED_LAYERS = 8


def _is_fusible_concat(step: LayerGroup | None, uses: Counter[Value]) -> bool:
    """Whether it only concatenates values on the same axes, for a single consumer."""
    return (
        isinstance(step, ProgramGroup)
        and isinstance(step.nodes[-1].layer, Concat)
        and uses[step.output] == 1
        and all(value.type.axes == step.output.type.axes for value in step.inputs)
    )


def _is_side_branch(step: LayerGroup | None, nodes: tuple[Node, ...]) -> bool:
    """Whether it is one learned elementwise layer, such as `scale`, on a value that `nodes` read anyway."""
    return (
        isinstance(step, ProgramGroup)
        and len(step.nodes) == 1
        and isinstance(layer := step.nodes[0].layer, LoweredLayer)
        and layer.elementwise
        and bool(step.nodes[0].parameters)
        and all(any(value in node.inputs for node in nodes) for value in step.inputs)
    )


def group_layers(group: Group, nodes: Iterable[Node], results: Iterable[Value]) -> tuple[LayerGroup, ...]:
    """Group the nodes that the results depend on into steps, in an order in which they can run."""
    uses = Counter(results)
    live = []
    for node in reversed(tuple(nodes)):
        if uses[node.output]:
            uses.update(set(node.inputs))
            live.append(node)

    steps: dict[Value, LayerGroup] = {}
    for node in reversed(live):
        if not isinstance(node.layer, LoweredLayer):
            steps[node.output] = ModuleGroup(node)
            continue
        hosts = [
            value
            for value in node.inputs
            if node.layer.elementwise
            and uses[value] == 1
            and isinstance(step := steps.get(value), ProgramGroup)
            and not step.takes_dtype_reference
            and not (step.is_random and node.layer.is_random)
            and len(step.nodes) < MAX_FUSED_LAYERS
        ]
        host = max(hosts, key=lambda value: (value.type == node.type, value.number), default=None)
        for position, value in enumerate(node.inputs):
            is_lookup = value in steps and steps[value].nodes[-1].layer.takes_labels
            if is_lookup and uses[value] == 1 and node.layer.inlines_lookup(position):
                host = value
        if node.layer.commutes_with_concat and _is_fusible_concat(steps.get(node.inputs[0]), uses):
            host = node.inputs[0]
        earlier = steps.pop(host).nodes if host else ()
        for value in node.inputs if node.layer.elementwise and len(earlier) + 1 < MAX_FUSED_LAYERS else ():
            if uses[value] == 1 and _is_side_branch(steps.get(value), earlier):
                earlier += steps.pop(value).nodes
        steps[node.output] = ProgramGroup(group, (*earlier, node))
    return tuple(steps.values())
