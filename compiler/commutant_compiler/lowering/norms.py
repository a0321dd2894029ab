"""Normalization. Sums stop at each index's own size, so padding takes no part in a statistic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from commutant_compiler.ir.algebra import ONE, add, call, mul, reduce_mean, reduce_sum, subtract
from commutant_compiler.ir.nodes import Expr, Index, Load, Tensor
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise

# A bound on the relative rounding error of a blocked float32 mean of equal terms.
MEAN_ROUNDING = 2.0**-15

Average = Callable[[str, Expr], Load]  # defines a statistic with this name as the mean of an expression
Broadcast = Callable[[Load], Expr]  # reads a statistic at the indices of the tensor that it describes


@dataclass(frozen=True)
class Moments:
    """The centered tensor is `shifted` less the statistic `correction`."""

    shifted: Load
    correction: Load
    mean: Load
    variance: Load


def _keep_indices(statistic: Load) -> Load:
    """The `Broadcast` for a statistic over whole axes."""
    return statistic


def _define_statistic(builder: Builder, name: str, x: Tensor, over: tuple[Index, ...], value: Expr) -> Load:
    kept = tuple(index for index in x.indices if index not in over)
    return builder.define(builder.tensor(name, tuple(index.dim for index in kept)), value)[kept]


def count_valid_entries(builder: Builder, x: Tensor, over: tuple[Index, ...]) -> Load:
    """The number of valid entries in each statistic."""
    return _define_statistic(builder, "count", x, over, reduce_sum(over, ONE))


def compute_safe_reciprocal(pointwise: Pointwise, number: Expr) -> Load:
    """1 / max(number, 1), for an integer."""
    return pointwise.apply("reciprocal", pointwise.apply("if_positive", number, number, 1))


def compute_axis_moments(builder: Builder, x: Tensor, over: tuple[Index, ...]) -> Moments:
    """`over` holds all the indices of a kind, or none, so that statistics name the rest as `x` does."""
    mean_scale = None
    if any(outer in over for index in over for outer in index.bounded_by):
        # Ranges of unequal length: the mean of their means would weigh the entries unequally.
        entries = count_valid_entries(builder, x, over)
        mean_scale = compute_safe_reciprocal(Pointwise(builder, entries.tensor), entries)

    def average(name: str, value: Expr) -> Load:
        return _define_statistic(
            builder,
            name,
            x,
            over,
            mul(mean_scale, reduce_sum(over, value)) if mean_scale else reduce_mean(over, value),
        )

    if over != x.indices[-1:]:
        return compute_moments(builder, x, average, _keep_indices)
    # The first channel is a shift that costs no pass, and it is exact for a constant row.
    pointwise, shift = Pointwise(builder, x), call("detach", x[(*x.indices[:-1], 0)])
    shifted = pointwise.let("shifted", call("difference", load_elementwise(x), shift))
    correction = average("correction", shifted)
    centered = call("difference", shifted, correction)
    center = Pointwise(builder, correction.tensor).let("mean", add(shift, correction))
    return Moments(shifted, correction, center, average("variance", mul(centered, centered)))


def compute_moments(builder: Builder, x: Tensor, average: Average, broadcast: Broadcast) -> Moments:
    """The corrected two-pass algorithm, in which a large mean costs no accuracy.

    The first pass estimates the mean. The second takes both moments about that shift, which cancels from the
    results and so needs no gradient.
    """
    pointwise, estimate = Pointwise(builder, x), average("shift", load_elementwise(x))
    shift = call("detach", estimate)
    shifted = pointwise.let(
        "shifted", call("difference", load_elementwise(x), call("detach", broadcast(estimate)))
    )
    residual, mean_square = average("residual", shifted), average("mean_square", mul(shifted, shifted))

    statistic = Pointwise(builder, residual.tensor)
    center = statistic.let("mean", add(shift, residual))
    # What `center` cannot represent is dropped if it is only the rounding of `residual`. So a constant input
    # is centered to exactly zero.
    remainder = statistic.apply("difference", residual, call("difference", center, shift))
    significance = subtract(mul(remainder, remainder), mul(MEAN_ROUNDING**2, residual, residual))
    rounding = statistic.apply("detach", call("if_positive", significance, 0, remainder))
    correction = statistic.apply("difference", residual, rounding)
    # Rounding can make this negative. The clamp is detached, so that all derivatives are exact at zero.
    unclamped = statistic.apply("difference", mean_square, mul(residual, residual))
    variance = statistic.let("variance", add(unclamped, call("detach", call("relu", mul(-1, unclamped)))))
    return Moments(shifted, correction, center, variance)


def normalize(
    builder: Builder, x: Load, center: Load, variance: Load, eps: float, broadcast: Broadcast = _keep_indices
) -> Load:
    pointwise, scale = (
        Pointwise(builder, x.tensor),
        Pointwise(builder, variance.tensor).apply("rsqrt", add(variance, eps)),
    )
    centered = pointwise.let("centred", call("difference", x, broadcast(center)))
    return pointwise.let("normalised", mul(centered, broadcast(scale)))


def declare_channel_parameter(builder: Builder, name: str, x: Tensor) -> Load:
    """The program's next input, which has one number for each channel of `x`."""
    return builder.input(name, x.dims[-1:])[x.indices[-1]]


def compute_running_updates(
    builder: Builder, x: Tensor, statistics: Moments, momentum: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The batch's mean and unbiased variance, each with its rate: zero if the batch is too small for it."""
    pointwise = Pointwise(builder, statistics.mean.tensor)
    entries = count_valid_entries(builder, x, x.indices[:-1])
    degrees_of_freedom = pointwise.let("freedom", add(entries, -1))
    unbiased = pointwise.let(
        "unbiased", mul(statistics.variance, entries, compute_safe_reciprocal(pointwise, degrees_of_freedom))
    )
    mean_rate = pointwise.let("mean_rate", call("if_positive", entries, momentum, 0))
    variance_rate = pointwise.let("variance_rate", call("if_positive", degrees_of_freedom, momentum, 0))
    return statistics.mean.tensor, mean_rate.tensor, unbiased.tensor, variance_rate.tensor
