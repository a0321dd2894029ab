"""Fused reductions: those that range over more axes than any tensor they read or write has.

A matrix product is one, and so is attention. No backend stores their terms.
"""

from __future__ import annotations

from collections.abc import Iterable

from commutant_compiler.ir.algebra import get_factors, mul, reduce_sum, split_predicates, where
from commutant_compiler.ir.nodes import DimKind, Expr, Index, InTable, Load, Program, Reduce, Sum, Where


def select_dynamic_indices(indices: Iterable[Index]) -> frozenset[Index]:
    return frozenset(index for index in indices if index.dim.kind == DimKind.DYNAMIC)


def is_fused_reduction(expr: Expr) -> bool:
    if not isinstance(expr, Reduce) or not select_dynamic_indices(expr.indices):
        return False
    nodes = list(expr.walk())
    if any(isinstance(c, InTable) for node in nodes if isinstance(node, Where) for c in node.conditions):
        return False
    stored = [expr, *(node for node in nodes if isinstance(node, Load))]
    return len(select_dynamic_indices(expr.body.free)) > max(
        len(select_dynamic_indices(node.free)) for node in stored
    )


def is_matrix_product(expr: Expr) -> bool:
    """Whether it is a fused sum that is a batched matrix product."""
    if not isinstance(expr, Sum) or not is_fused_reduction(expr):
        return False
    factors = get_factors(expr.body)
    return len(factors) == 2 and not any(
        select_dynamic_indices(f.free) == select_dynamic_indices(expr.body.free) for f in factors
    )


def find_fused_reductions(program: Program) -> list[Reduce]:
    """The reductions that library calls could compute only by materializing all their terms."""
    reductions = (node for node in program.nodes() if isinstance(node, Reduce))
    return [node for node in reductions if is_fused_reduction(node) and not is_matrix_product(node)]


def sum_channels_first(expr: Sum) -> Expr:
    """The sum with each channel summed over just the factors that have it, inside the sum over axes."""
    conditions, body = split_predicates(expr.body)
    guarded = frozenset().union(*(condition.free for condition in conditions))
    channels = [index for index in expr.indices if index.dim.kind == DimKind.CHANNEL and index not in guarded]
    for channel in channels:
        inside = [factor for factor in get_factors(body) if channel in factor.free]
        outside = [factor for factor in get_factors(body) if channel not in factor.free]
        body = mul(*outside, reduce_sum([channel], mul(*inside)))
    return reduce_sum((index for index in expr.indices if index not in channels), where(conditions, body))
