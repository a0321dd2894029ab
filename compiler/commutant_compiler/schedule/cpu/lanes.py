"""The mapping of indices to vector lanes, and the contiguity tests that permit vectorization."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, replace

from commutant_compiler.ir.algebra import reduce_sum
from commutant_compiler.ir.nodes import Bernoulli, Dim, DimKind, Expr, Index, Load, Reduce, Size, Sum, Where
from commutant_compiler.schedule.table_loops import match_table_loop

MAX_WIDTH = 64
# With one channel, a vector holds this many consecutive rows.
ROW_WIDTH = 16
ONE_CHANNEL = Dim(DimKind.CHANNEL, 1)


@dataclass(frozen=True)
class Lanes:
    """`width` values of `column` from its current one or, with `heads`, all values of both.

    `known` maps each expression that is already emitted to its variable.
    """

    column: Index | None
    width: int
    known: ChainMap[Expr, str]
    heads: Index | None = None

    @property
    def head_width(self) -> int:
        return self.width // self.heads.dim.extent({}) if self.heads else self.width

    def nested(self) -> Lanes:
        return replace(self, known=self.known.new_child())


def _has_condition_on(expr: Expr, *indices: Index) -> bool:
    return isinstance(expr, Where) and any(not c.free.isdisjoint(indices) for c in expr.conditions)


def is_contiguous_along(expr: Expr, index: Index, by_heads: bool = False) -> bool:
    """Whether consecutive values of the index are consecutive in memory, wherever it is used.

    With `by_heads`, it may also number the heads in a sum over each head's channels. For an index that is
    sized at run time, the caller must still check that each tensor's stride along it is one.
    """
    bounded = expr.indices if isinstance(expr, Reduce) else (expr.index,) if isinstance(expr, Size) else ()
    if any(index in inner.bounded_by for inner in bounded):
        return False
    if by_heads and isinstance(expr, Sum):
        loop = match_table_loop(expr)
        inner = reduce_sum(loop.other, loop.body) if loop else expr
        if (
            isinstance(inner, Sum)
            and len(inner.indices) == 1
            and is_contiguous_along_heads(inner.body, index, *inner.indices)
        ):
            return not loop or index not in loop.keys
    if isinstance(expr, Bernoulli):
        return index not in expr.subscripts[:-1]
    if isinstance(expr, Load):
        one_channel = index.dim.size is None and expr.tensor.dims[-1:] == (ONE_CHANNEL,)
        indirect = any(index in labels.free for labels in expr.exact_loads)
        return not indirect and index not in expr.subscripts[: -1 - one_channel]
    return not _has_condition_on(expr, index) and all(
        is_contiguous_along(child, index, by_heads) for child in expr.children
    )


def is_contiguous_along_heads(expr: Expr, heads: Index, column: Index) -> bool:
    """Whether one vector can hold all the heads, so that a table's rows are visited once for them all."""
    width = column.dim.size if column.dim.kind == DimKind.CHANNEL and column.dim.size else 0
    if width not in (2, 4, 8, 16, 32) or heads.dim.extent({}) * width > 2 * MAX_WIDTH:
        return False
    for node in expr.walk():
        if _has_condition_on(node, heads, column) or (
            isinstance(node, Sum) and any(i.dim.kind == DimKind.CHANNEL for i in node.indices)
        ):
            return False
        if isinstance(node, Load) and not node.free.isdisjoint((heads, column)):
            used = tuple(subscript for subscript in node.subscripts if subscript in (heads, column))
            if used not in ((heads,), (heads, column)) or node.subscripts[-len(used) :] != used:
                return False
    return True
