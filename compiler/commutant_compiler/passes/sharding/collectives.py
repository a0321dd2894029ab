"""A sharded program: local programs for the backends, with collectives between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from commutant_compiler.ir.algebra import ONE, ZERO
from commutant_compiler.ir.functions import FUNCTIONS
from commutant_compiler.ir.nodes import Call, Expr, ExternCall, Load, Operand, Program, Tensor
from commutant_compiler.passes.partition import partition_program

# The external calls that move data. Their options are positions of dimensions.
LOCAL_SHARD = "share"  # of a replicated tensor, this process's part at each position
ALL_GATHER = "all_gather"  # the global value of a tensor that is split at the position
ALL_TO_ALL = "all_to_all"  # from split at one position to split at another
ALL_REDUCE = "all_reduce"  # the sum of all processes' operands; each is split at its position, or at 0 is not
ALL_REDUCE_MAX = "all_reduce_max"  # the largest of the maxima, given with their numbers of ties
COLLECTIVES = (LOCAL_SHARD, ALL_GATHER, ALL_TO_ALL, ALL_REDUCE, ALL_REDUCE_MAX)


@dataclass(frozen=True)
class Collective:
    operation: str
    operands: tuple[str, ...]
    result: Tensor
    positions: tuple[int, ...]
    differentiable: bool  # whether the backward pass sends a gradient in the reverse direction


@dataclass(frozen=True)
class ShardedProgram:
    """It takes and returns this process's shards. Its stages find their operands by name.

    They may also read `diagonal` [batch, shard, axis, 1], which is one where the two indices are the same.
    """

    inputs: tuple[str, ...]
    stages: tuple[Program | Collective, ...]
    outputs: tuple[str, ...]
    diagonal: str | None = None

    @property
    def moves(self) -> list[Collective]:
        return [stage for stage in self.stages if isinstance(stage, Collective)]

    @staticmethod
    def of(program: Program, diagonal: Tensor | None) -> ShardedProgram:
        """Split a program at its collectives. Only its first output can have a gradient."""
        with_gradient = _find_gradient_tensors(program, program.outputs[:1])
        extra = (Operand.of(diagonal),) if diagonal else ()
        parts: list[Program | Collective] = []
        for stage in (
            partition_program(replace(program, inputs=program.inputs + extra)) if program.statements else ()
        ):
            tensor, value = stage.statements[0].tensor, stage.statements[0].value
            if isinstance(value, ExternCall) and value.operation in COLLECTIVES:
                operands = tuple(load.tensor.name for load in value.operands)
                parts.append(
                    Collective(value.operation, operands, tensor, value.options, tensor in with_gradient)
                )
            else:
                parts.append(stage)
        inputs, outputs = (tuple(o.name for o in side) for side in (program.inputs, program.outputs))
        return ShardedProgram(inputs, tuple(parts), outputs, diagonal.name if diagonal else None)


def _find_gradient_tensors(program: Program, outputs: tuple[Operand, ...]) -> set[Tensor]:
    """The tensors through which a gradient flows from these outputs to an input."""
    active = {part for operand in program.inputs for part in operand.parts}
    for statement in program.statements:
        if not active.isdisjoint(_iter_differentiated_reads(statement.value)):
            active.add(statement.tensor)
    reached = {part for operand in outputs for part in operand.parts}
    for statement in reversed(program.statements):
        if statement.tensor in reached:
            reached.update(_iter_differentiated_reads(statement.value))
    return active & reached


def _iter_differentiated_reads(expr: Expr) -> Iterator[Tensor]:
    children = expr.children
    if isinstance(expr, Load):
        yield expr.tensor
    elif isinstance(expr, Call):
        cotangents = FUNCTIONS[expr.function].pull_back(ONE, expr, *children)
        children = tuple(
            child for child, cotangent in zip(children, cotangents, strict=True) if cotangent != ZERO
        )
    for child in children:
        yield from _iter_differentiated_reads(child)
