"""Partitioning a program at its external calls and its scans."""

from __future__ import annotations

import itertools

from commutant_compiler.ir.nodes import ExternCall, Operand, Program, Scan, Statement, Tensor
from commutant_compiler.ir.scans import match_single_scan


def has_extern_call(program: Program) -> bool:
    return any(isinstance(statement.value, ExternCall) for statement in program.statements)


def partition_program(program: Program) -> tuple[Program, ...]:
    """Programs to run in order, linked by operands. Each is one external call, one scan, or has neither."""
    if match_single_scan(program) or not any(map(_is_fusion_barrier, program.statements)):
        return (program,)
    groups = _group_statements(program)
    reads = [{tensor for statement in group for tensor in statement.value.reads} for group in groups]
    returned = {part: operand for operand in program.outputs for part in operand.parts}
    available, result = list(program.inputs), []
    for number, group in enumerate(groups):
        later_reads = set().union(*reads[number + 1 :])
        inputs = tuple(operand for operand in available if not reads[number].isdisjoint(operand.parts))
        outputs = tuple(
            Operand.of(tensor) if tensor in later_reads else returned[tensor]
            for tensor in (statement.tensor for statement in group)
            if tensor in later_reads or tensor in returned
        )
        # A stage takes its dtype from an operand, and a count reads none.
        result.append(Program(inputs or program.inputs[:1], tuple(group), outputs))
        available += [operand for operand in outputs if not operand.parts[0].exact]
    return tuple(result)


def _is_fusion_barrier(statement: Statement) -> bool:
    return isinstance(statement.value, ExternCall | Scan)


def _group_statements(program: Program) -> list[list[Statement]]:
    # Even stages are compiled and odd ones hold fusion barriers. A statement joins the earliest valid one.
    stage_of: dict[Tensor, int] = {}
    for statement in program.statements:
        # A stage takes its dtype from an operand. So a count, which reads none, joins the latest.
        latest = max(stage_of.values(), default=0)
        earliest = max((stage_of.get(tensor, 0) for tensor in statement.value.reads), default=latest)
        stage_of[statement.tensor] = earliest + (earliest % 2 != _is_fusion_barrier(statement))
    if any(isinstance(statement.value, Scan) for statement in program.statements):
        _sink_statements(program, stage_of)
    ordered = sorted(program.statements, key=lambda statement: stage_of[statement.tensor])
    runs = itertools.groupby(ordered, lambda s: (stage_of[s.tensor], _is_fusion_barrier(s) and s.tensor))
    return [list(run) for _, run in runs]


def _sink_statements(program: Program, stage_of: dict[Tensor, int]) -> None:
    """Sink compiled statements to their first reader, so that what no scan reads is mixed in one stage."""
    first_read: dict[Tensor, int] = {}
    for statement in reversed(program.statements):
        tensor = statement.tensor
        if tensor in first_read and not _is_fusion_barrier(statement):
            stage_of[tensor] = first_read[tensor] // 2 * 2
        for read in statement.value.reads:
            first_read[read] = min(first_read.get(read, stage_of[tensor]), stage_of[tensor])
