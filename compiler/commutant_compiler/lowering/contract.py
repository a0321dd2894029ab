"""An einsum with any reduction and either way to combine its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from commutant_compiler.ir.algebra import ONE, add, call, mul, reduce_max, reduce_sum
from commutant_compiler.ir.nodes import Const, Expr, Index, Load, Size
from commutant_compiler.ir.ordering import find_contraction_path
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.named import store_value

Reduction = Literal["sum", "mean", "max", "min"]
Combination = Literal["product", "sum"]
Indices = tuple[Index, ...]


def build_contraction(
    builder: Builder,
    operands: Sequence[Expr],
    over: Indices,
    reduction: Reduction,
    combination: Combination,
    channels: Indices = (),
) -> Expr:
    """Combine the operands, sum over `channels`, and reduce over the axes `over`."""
    combine = mul if combination == "product" else add
    if reduction in ("sum", "mean") or not over:
        scale = [_get_mean_scale(index) for index in over] if reduction == "mean" else []
        if combination == "sum":
            return reduce_sum((*over, *channels), mul(*scale, add(*operands)))
        return _build_sum_product(builder, [*operands, *scale], (*over, *channels))
    sign = 1 if reduction == "max" else -1
    if channels:
        # A sum may round differently in the pass that looks for the ties, so it is computed only once.
        operands = [store_value(builder, "joint", reduce_sum(channels, combine(*operands)))]
    elif combination == "sum" and not any(index.owner for index in over):
        return _build_max_plus(builder, operands, over, sign)
    joint = combine(*operands)
    return reduce_max(over, joint) if sign > 0 else lower_extremum(builder, joint, over, reduction)


def lower_extremum(builder: Builder, value: Expr, over: Indices, reduction: Reduction) -> Expr:
    """The maximum or the minimum, in a statement of its own."""
    sign = 1 if reduction == "max" else -1
    return mul(sign, store_value(builder, "best", reduce_max(over, mul(sign, value)))) if over else value


def _get_mean_scale(index: Index) -> Expr:
    return Size(index, inverse=True) if index.dim.size is None else Const(1 / index.dim.size)


def _contract_in_stages(
    operands: Sequence[Expr], over: Indices, store_stage: Callable[[list[Expr], Indices], Expr]
) -> tuple[list[Expr], Indices]:
    """Run all but the last step of the contraction path. Return that step's operands and indices."""
    remaining = list(operands)
    if len(remaining) < 2:
        return remaining, over
    kept = _collect_free_indices(remaining) - set(over)

    def find_reducible_indices(selected: list[Expr], others: list[Expr]) -> Indices:
        return tuple(
            index
            for index in over
            if index in _collect_free_indices(selected) - _collect_free_indices(others)
        )

    for position, operand in enumerate(remaining):
        if reduced := find_reducible_indices([operand], remaining[:position] + remaining[position + 1 :]):
            remaining[position] = store_stage([operand], reduced)
    for positions in find_contraction_path([operand.free for operand in remaining], kept, bounded=True)[:-1]:
        selected = [remaining.pop(position) for position in sorted(positions, reverse=True)]
        remaining.append(store_stage(selected, find_reducible_indices(selected, remaining)))
    return remaining, find_reducible_indices(remaining, [])


def _collect_free_indices(operands: Sequence[Expr]) -> frozenset[Index]:
    return frozenset().union(*(operand.free for operand in operands))


def _build_sum_product(builder: Builder, operands: Sequence[Expr], over: Indices) -> Expr:
    def store_stage(factors: list[Expr], reduced: Indices) -> Load:
        return store_value(builder, "partial", reduce_sum(reduced, mul(*factors)))

    outside = [operand for operand in operands if operand.free.isdisjoint(over)]
    inside, over = _contract_in_stages(
        [operand for operand in operands if operand not in outside], over, store_stage
    )
    if over and any(isinstance(operand, Load) for operand in outside):
        return mul(*outside, store_stage(inside, over))
    return mul(*outside, reduce_sum(over, mul(*inside)))


def _build_max_plus(builder: Builder, operands: Sequence[Expr], over: Indices, sign: int) -> Expr:
    """Each partial maximum carries its number of ties, so that the gradient is the joint maximum's."""
    ties: dict[Expr, Expr] = {}

    def build_maximum(terms: list[Expr], indices: Indices) -> Expr:
        count = mul(*(ties.get(term, ONE) for term in terms))
        return reduce_max(indices, add(*terms) if count == ONE else call("counted", add(*terms), count))

    def store_stage(terms: list[Expr], reduced: Indices) -> Load:
        count = mul(*(ties.get(term, ONE) for term in terms))
        best = store_value(builder, "partial", build_maximum(terms, reduced) if reduced else add(*terms))
        if reduced:
            count = store_value(
                builder, "count", reduce_sum(reduced, call("if_not_less", add(*terms), best, count))
            )
        ties[best] = count
        return best

    outside = [operand for operand in operands if operand.free.isdisjoint(over)]
    inside, remaining = _contract_in_stages(
        [mul(sign, x) for x in operands if x not in outside], over, store_stage
    )
    best = build_maximum(inside, remaining) if remaining else add(*inside)
    if sign > 0 and not outside and remaining == over:
        return best
    result = add(mul(sign, store_value(builder, "best", best)), *outside)
    for index in over:
        if index.dim.size is None:
            result = call("if_positive", Size(index), result, 0)
    return result
