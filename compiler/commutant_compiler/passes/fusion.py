"""Statements into kernels: epilogues join their producers, and cheap values are computed where used."""

from __future__ import annotations

from commutant_compiler.ir.algebra import (
    canonicalize_indices,
    inline,
    is_elementwise,
    is_random,
    split_predicates,
)
from commutant_compiler.ir.autodiff import find_max_operands
from commutant_compiler.ir.functions import FUNCTIONS
from commutant_compiler.ir.fused_reductions import is_fused_reduction
from commutant_compiler.ir.kernels import Kernel, Store, find_pooled_axes, get_domain
from commutant_compiler.ir.nodes import (
    BATCH,
    Call,
    DimKind,
    Expr,
    InTable,
    Load,
    Program,
    Reduce,
    Sum,
    Tensor,
)
from commutant_compiler.ir.slices import find_bounds

# Tensors of one shape that a kernel computes together, each from earlier groups alone.
Group = dict[Tensor, Expr]

MAX_INLINED_LOADS = 4
MAX_FUSED_NODES = 2000


def fuse_statements(program: Program, minimize_launches: bool) -> list[Kernel]:
    stored = {part for operand in program.outputs for part in operand.parts} | find_max_operands(program)
    groups = _join_epilogues(program)
    kernels = []
    for position, group in enumerate(groups):
        later = groups[position + 1 :]
        for tensor, value in list(group.items()):
            readers = [(other, t) for other in later for t in other if tensor in other[t].reads]
            # A fused reduction would hash a random value again for each of its terms.
            if tensor in stored or (
                is_random(value) and any(_has_fused_reduction(other[t]) for other, t in readers)
            ):
                continue
            saves_launch = (
                minimize_launches
                and len(readers) == 1
                and _has_one_row_per_batch_element(tensor, value, readers[0][1])
            )
            gathered = any(_is_gathered(other[reader], tensor) for other, reader in readers)
            if saves_launch or _is_cheap(value, gathered) or not readers:
                del group[tensor]
                for other, reader in readers:
                    other[reader] = canonicalize_indices(
                        inline(other[reader], {tensor: value}), reader.indices
                    )
        if group:
            stores = tuple(Store(tensor[tensor.indices], value) for tensor, value in group.items())
            kernels.append(Kernel(get_domain(next(iter(group)).indices), stores))
    return kernels


def _join_epilogues(program: Program) -> list[Group]:
    groups: list[Group] = []
    for statement in program.statements:
        tensor, value = statement.tensor, statement.value
        producers = [group for group in groups if not group.keys().isdisjoint(value.reads)]
        is_side = [_is_side_value(group, groups) for group in producers] if len(producers) == 2 else []
        if is_side == [False, True] and _is_epilogue(tensor, value, producers[0]):
            # The side value goes first and is inlined, so that the other producer need not be stored.
            groups.insert(0, groups.pop(groups.index(producers[1])))
            producers.reverse()
        producer = producers[-1] if producers else None
        if producer and _is_epilogue(tensor, value, producer):
            producer[tensor] = canonicalize_indices(inline(value, producer), tensor.indices)
        else:
            groups.append({tensor: value})
    return groups


def _is_side_value(group: Group, groups: list[Group]) -> bool:
    """Whether it is computed cheaply from the program's inputs alone."""
    reads = {tensor for value in group.values() for tensor in value.reads}
    return all(reads.isdisjoint(other) for other in groups) and all(
        _is_cheap(v, False) for v in group.values()
    )


def _is_epilogue(tensor: Tensor, value: Expr, producer: Group) -> bool:
    loads = [node for node in value.walk() if isinstance(node, Load) and node.tensor in producer]
    summed = {read for node in value.walk() if isinstance(node, Reduce) for read in node.reads}
    return (
        all(load.subscripts == tensor.indices for load in loads)
        and summed.isdisjoint(producer)
        and not any(map(has_axis_reduction, (value, *producer.values())))
        and sum(1 for load in loads for _ in producer[load.tensor].walk()) <= MAX_FUSED_NODES
    )


def has_axis_reduction(expr: Expr) -> bool:
    return any(
        (isinstance(node, Sum) and find_pooled_axes(node)) or is_fused_reduction(node) for node in expr.walk()
    )


def _has_fused_reduction(expr: Expr) -> bool:
    return any(map(is_fused_reduction, expr.walk()))


def _is_gathered(expr: Expr, tensor: Tensor) -> bool:
    """Whether the tensor is read for each row of a table, where every load may miss the cache."""
    tabled = (node for node in expr.walk() if any(isinstance(c, InTable) for c in split_predicates(node)[0]))
    return any(tensor in node.reads for node in tabled)


def _varies_by_row(expr: Expr) -> bool:
    return any(index.dim.kind is not DimKind.CHANNEL for index in expr.free)


def _is_cheap(value: Expr, is_gathered: bool) -> bool:
    nodes = set(value.walk())
    if _varies_by_row(value) and not is_gathered:  # per-channel terms are hoisted out of the loop over rows
        nodes = set(filter(_varies_by_row, nodes))
    return (
        is_elementwise(value)
        and not find_bounds(value)  # a reader may sum over the bounded index
        and all(FUNCTIONS[node.function].cheap for node in nodes if isinstance(node, Call))
        and sum(isinstance(node, Load) for node in nodes) <= (1 if is_gathered else MAX_INLINED_LOADS)
    )


def _has_one_row_per_batch_element(tensor: Tensor, value: Expr, reader: Tensor) -> bool:
    """Whether the tensor has one row for each batch element, and so costs a launch and little else."""
    return (
        [dim for dim in tensor.dims if dim.kind not in (DimKind.STACK, DimKind.CHANNEL)] == [BATCH]
        and len(get_domain(reader.indices)) == 2
        and not has_axis_reduction(value)
        and not find_bounds(value)
    )
