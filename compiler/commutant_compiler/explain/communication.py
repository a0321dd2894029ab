"""The communication volume of a sharded model in one training step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import sympy

from commutant_compiler.errors import SpecError
from commutant_compiler.explain.costs import convert_to_expression, get_size_symbol
from commutant_compiler.explain.counting import Polynomial, count_elements
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.passes.sharding import collectives as moves
from commutant_compiler.passes.sharding.axis import ShardedAxis
from commutant_compiler.passes.sharding.layer_groups import list_shardable_axes, shard_group

PROCESSES = sympy.Symbol("P", positive=True)  # unequal to an axis of this name
# Elements sent per process, per element of the global tensor. All-reduce uses the ring algorithm.
SENT_FRACTIONS = {
    moves.ALL_REDUCE: 2 * (PROCESSES - 1) / PROCESSES,
    moves.ALL_TO_ALL: (PROCESSES - 1) / PROCESSES**2,
    moves.ALL_GATHER: (PROCESSES - 1) / PROCESSES,
}

Volumes = dict[str, sympy.Expr]


@dataclass(frozen=True)
class Communication:
    """For each kind of collective, the element count of its global tensors.

    The backward pass gives a gradient for every input and parameter. An axis that cannot be sharded has an
    `obstacle` instead.
    """

    axis: str
    forward: Volumes
    backward: Volumes
    processes: sympy.Expr = PROCESSES
    obstacle: str = ""

    def sent(self, volumes: Volumes) -> sympy.Expr:
        """Return the element count that a process sends: the mean, if the shards are unequal."""
        terms = (
            SENT_FRACTIONS[kind].xreplace({PROCESSES: self.processes}) * size
            for kind, size in volumes.items()
        )
        sent = sympy.Add(*terms)
        return sympy.ceiling(sent) if sent.is_number else sent


def compute_communication(
    graph: ModelGraph, sizes: Mapping[str, int], processes: int | None
) -> list[Communication]:
    values = {get_size_symbol(name): sympy.Integer(size) for name, size in sizes.items()}
    count = sympy.Integer(processes) if processes else PROCESSES
    results = []
    for axis in list_shardable_axes(graph):
        try:
            passes = _count_volumes(graph, ShardedAxis(graph.group, axis))
        except SpecError as error:
            results.append(Communication(axis, {}, {}, count, error.cause))
            continue
        kinds = [kind for kind in SENT_FRACTIONS if any(volumes[kind] for volumes in passes)]
        forward, backward = (
            {k: convert_to_expression(each[k]).xreplace(values) for k in kinds} for each in passes
        )
        results.append(Communication(axis, forward, backward, count))
    return results


def _count_volumes(
    graph: ModelGraph, axis: ShardedAxis
) -> tuple[dict[str, Polynomial], dict[str, Polynomial]]:
    forward: dict[str, Polynomial] = defaultdict(Polynomial)
    backward: dict[str, Polynomial] = defaultdict(Polynomial)
    for step in graph.steps:
        program = shard_group(step, axis, training=True)
        for collective in program.moves if program else ():
            size = count_elements(map(axis.whole, collective.result.dims))
            if collective.operation == moves.ALL_REDUCE_MAX:
                forward[moves.ALL_REDUCE] += size  # a second all-reduce sums the tie counts
            kind = moves.ALL_REDUCE if collective.operation == moves.ALL_REDUCE_MAX else collective.operation
            forward[kind] += size
            if collective.differentiable:
                backward[kind] += size
    # The gradients of replicated tensors are summed at the end.
    used = {p.name: p for step in graph.steps for node in step.nodes for p in node.parameters if p.trainable}
    backward[moves.ALL_REDUCE] += count_elements((), sum(math.prod(p.shape) for p in used.values()))
    for value_type in graph.inputs.values():
        if axis.name not in value_type.axes and not value_type.categories:
            backward[moves.ALL_REDUCE] += count_elements(Builder(graph.group).dims(value_type))
    return forward, backward
