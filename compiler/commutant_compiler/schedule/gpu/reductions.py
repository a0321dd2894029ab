"""How a sum is run: which indices are looped over, which form a tile, and whether it is a matrix product."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from commutant_compiler.ir.algebra import find_label_condition, get_factors, mul, split_predicates, where
from commutant_compiler.ir.nodes import DimKind, Expr, Index, InTable, Reduce, Sum, Where
from commutant_compiler.schedule.table_loops import TableLoop

# A sum this short is cheaper one term at a time than padded to the smallest matrix product.
SHORT_SUM = 4
# The rows of a run-time table that one step takes for each key. Too few to be a side of a matrix product.
GATHERED_ROWS = 8


def collect_dependencies(indices: Iterable[Index]) -> frozenset[Index]:
    """The indices, and those that their ranges depend on."""
    return frozenset(other for index in indices for other in (index, *index.bounded_by))


def get_static_length(indices: Iterable[Index]) -> int | None:
    """The number of points in the indices' joint range, unless it is given at run time."""
    sizes = [index.dim.size for index in indices]
    return None if None in sizes else math.prod(size for size in sizes if size is not None)


def _find_table_conditions(expr: Expr) -> list[InTable]:
    conditions = (c for node in expr.walk() if isinstance(node, Where) for c in node.conditions)
    return [condition for condition in conditions if isinstance(condition, InTable)]


def collect_table_indices(expr: Expr) -> frozenset[Index]:
    """The columns of the tables known at compile time. They are scalars, since they select matrices."""
    return frozenset(
        index for related in _find_table_conditions(expr) if related.table.data for index in related.indices
    )


def count_gathered_rows(loop: TableLoop) -> int:
    """How many rows one step takes for each key."""
    return 1 if loop.table.data or loop.is_lookup else GATHERED_ROWS


@dataclass(frozen=True)
class LoopNest:
    """A sum's loops, outermost first: over `scalars` one by one, then over each of `lanes` tile by tile."""

    scalars: tuple[Index, ...]
    lanes: tuple[tuple[Index, ...], ...]


def build_loop_nest(expr: Reduce) -> LoopNest:
    in_tables = collect_table_indices(expr).union(
        *(c.free for c in split_predicates(expr.body)[0] if isinstance(c, InTable))
    )
    tiled = [
        index for index in expr.indices if index not in in_tables and index.dim.kind is not DimKind.STACK
    ]
    channel = tuple(index for index in tiled if index.dim.kind is DimKind.CHANNEL)[-1:]
    points = tuple(index for index in tiled if index.dim.kind is not DimKind.CHANNEL)
    if channel and get_static_length(points) is not None:
        points = ()
    lanes = tuple(lane for lane in (points, channel) if (get_static_length(lane) or math.inf) > SHORT_SUM)
    return LoopNest(tuple(index for index in expr.indices if not any(index in lane for lane in lanes)), lanes)


def match_matmul_factors(
    expr: Reduce, rows: Iterable[Index], columns: Iterable[Index]
) -> tuple[Expr, Expr] | None:
    """The body as [rows, summed] times [summed, columns], if the sum is such a product."""
    rows, columns = frozenset(rows), frozenset(columns)
    conditions, body = split_predicates(expr.body)
    if not isinstance(expr, Sum) or len(build_loop_nest(expr).lanes) != 1:
        return None
    one_hot = conditions if find_label_condition(expr.body) else ()
    if not one_hot and not all(isinstance(c, InTable) and c.table.data for c in conditions):
        return None
    left = mul(
        *(factor for factor in get_factors(body) if columns.isdisjoint(collect_dependencies(factor.free)))
    )
    left = where(one_hot, left)
    right = mul(
        *(factor for factor in get_factors(body) if not columns.isdisjoint(collect_dependencies(factor.free)))
    )
    if (
        rows.isdisjoint(left.free)
        or columns.isdisjoint(right.free)
        or rows & collect_dependencies(right.free)
    ):
        return None
    return left, right


def find_reductions(expr: Expr) -> list[Reduce]:
    return [node for node in expr.walk() if isinstance(node, Reduce)]
