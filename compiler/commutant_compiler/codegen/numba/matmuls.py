"""Recognizing the sums that are matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from commutant_compiler.codegen.numba.vector_loops import ROW
from commutant_compiler.ir.algebra import get_factors, get_terms, mul, reduce_sum, split_predicates, where
from commutant_compiler.ir.nodes import DimKind, Expr, Index, Sum
from commutant_compiler.schedule.table_loops import TableLoop, match_table_loop

# The assumed rows of a row tile, for choosing between them and a fixed axis as a side of the matrix.
TYPICAL_ROWS = 16
# Channels are contiguous, so they are the first choice for a side. Fewer than this fill no register tile.
MIN_CHANNELS = 4


@dataclass(frozen=True)
class Matmul:
    """result[height, column] = sum over `depth` of left[height, depth] * right[depth, column].

    Other indices, of the result or among the `summed`, are loops around it.
    """

    left: Expr
    right: Expr
    height: Index
    depth: Index
    summed: tuple[Index, ...]


@dataclass(frozen=True)
class TableMatmuls:
    """The sum of some products over a table's rows."""

    loop: TableLoop
    products: tuple[Matmul | TableMatmuls, ...]


@dataclass(frozen=True)
class MatmulMatcher:
    """Finds products that run along `column`. The domain's indices all count as the row tile's ROW."""

    domain: frozenset[Index]
    bound: frozenset[Index]
    column: Index
    sums_rows: bool

    def indices(self, expr: Expr) -> frozenset[Index]:
        return frozenset(ROW if index in self.domain else index for index in expr.free - self.bound)

    def products(self, expr: Expr) -> tuple[Matmul | TableMatmuls, ...]:
        """A product for each term, or none unless all the terms are products."""
        found = [self._match_product(term) for term in get_terms(expr)]
        return tuple(product for product in found if product) if all(found) else ()

    def _match_product(self, term: Expr) -> Matmul | TableMatmuls | None:
        conditions, core = split_predicates(term)
        factors, summed = list(get_factors(core)), [ROW] if self.sums_rows else []
        channel_factors = [f for f in factors if any(index.dim.kind == DimKind.CHANNEL for index in f.free)]
        if len(channel_factors) == 1 and isinstance(inner := channel_factors[0], Sum):
            scale = where(conditions, mul(*(factor for factor in factors if factor != inner)))
            if loop := match_table_loop(inner):
                matcher = MatmulMatcher(
                    self.domain, self.bound | set(loop.values), self.column, self.sums_rows
                )
                products = matcher.products(mul(scale, reduce_sum(loop.other, loop.body)))
                return TableMatmuls(loop, products) if products and self.bound >= set(loop.keys) else None
            if not all(index.dim.size for index in inner.indices):
                return None
            conditions, core = split_predicates(mul(scale, inner.body))
            factors, summed = list(get_factors(core)), [*summed, *inner.indices]
        left = where(conditions, mul(*(factor for factor in factors if self.column not in factor.free)))
        right = mul(*(factor for factor in factors if self.column in factor.free))
        on_left, on_right = self.indices(left), self.indices(right)
        heights, depths = on_left - on_right - set(summed), on_left & on_right & set(summed)
        if not heights or not depths or self.column in left.free or self.column not in right.free:
            return None
        return Matmul(
            left,
            right,
            max(heights, key=_get_side_priority),
            max(depths, key=_get_side_priority),
            tuple(summed),
        )


def _get_side_priority(index: Index) -> tuple[bool, int, bool, str]:
    channel, size = index.dim.kind == DimKind.CHANNEL, index.dim.size or TYPICAL_ROWS
    return channel and size >= MIN_CHANNELS, size, channel, index.name
