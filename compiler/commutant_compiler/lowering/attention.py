"""Softmax, alone or applied to values."""

from __future__ import annotations

from collections.abc import Sequence

from commutant_compiler.ir.algebra import call, mul, reduce_max, reduce_sum, subtract
from commutant_compiler.ir.nodes import Expr, ExternCall, Index, Load, Tensor
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.named import store_value
from commutant_compiler.lowering.pointwise import load_elementwise


def _compute_unnormalized_weights(builder: Builder, scores: Expr, over: tuple[Index, ...]) -> Expr:
    """exp(scores), scaled so that the largest is one. The scale cancels, so it needs no gradient."""
    maximum = store_value(builder, "peak", reduce_max(over, scores))
    return call("exp", subtract(scores, call("detach", maximum)))


def _compute_inverse_sum(builder: Builder, weights: Expr, over: tuple[Index, ...]) -> Load:
    weight_sum = store_value(builder, "mass", reduce_sum(over, weights))
    # Over an empty range the sum is zero, and so is everything that it divides.
    return store_value(builder, "inverse", call("reciprocal", call("if_positive", weight_sum, weight_sum, 1)))


def lower_softmax(builder: Builder, x: Tensor, over: tuple[Index, ...]) -> Tensor:
    weights = store_value(
        builder, "weights", _compute_unnormalized_weights(builder, load_elementwise(x), over), x.indices
    )
    return store_value(
        builder, "softmax", mul(weights, _compute_inverse_sum(builder, weights, over)), x.indices
    ).tensor


def scale_to_entropy(builder: Builder, x: Tensor, bits: float) -> Tensor:
    """`x` shifted and scaled along its last dimension, so that its softmax there has this entropy."""
    scaled = ExternCall("with_entropy", (load_elementwise(x),), bits.as_integer_ratio())
    return builder.define(builder.tensor("tempered", x.dims), scaled)


def lower_softmax_mean(
    builder: Builder, scores: Expr, values: Sequence[Expr], over: tuple[Index, ...]
) -> Expr:
    """The mean of the values' product under the softmax of the scores, which are never stored."""
    weights = _compute_unnormalized_weights(builder, scores, over)
    inverse = _compute_inverse_sum(builder, weights, over)
    return mul(store_value(builder, "weighted", reduce_sum(over, mul(weights, *values))), inverse)
