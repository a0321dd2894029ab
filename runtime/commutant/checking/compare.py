"""Distinguishes a systematic difference from rounding error.

A relative difference within the tolerance passes. A larger one may still be rounding error, if the model
cancels or amplifies, so the comparison is repeated with every input perturbed in its last digits.
A systematic difference persists, whatever its magnitude. Rounding error changes with each perturbation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

PERTURBATION_COUNT = 16
# A difference is systematic if no perturbation changes it by this fraction of itself.
MAX_RELATIVE_CHANGE = 0.25
ZERO_RATIO = 0.01
# An insensitive model can round identically after a small perturbation. So a difference of at most this many
# tolerances must persist under coarse perturbations too. They could mask a larger one, which is exempt.
SMALL_ERROR_FACTOR = 256
COARSE_PERTURBATION_SIZE = 2**-6
# Rounding error above this fraction of the values' magnitude leaves too few digits for the example to count.
MAX_ROUNDING_ERROR = 1e-3


def get_tolerance(dtype: torch.dtype) -> float:
    """The relative difference that passes without perturbation trials."""
    return max(1e-11, 16 * torch.finfo(dtype).eps)


def get_perturbation_size(dtype: torch.dtype) -> float:
    """In float64 the perturbation still affects a part of the model that rounds to float32."""
    return max(2**-20, torch.finfo(dtype).eps ** 0.5 / 4)


def get_max_magnitude(tensor: torch.Tensor) -> float:
    return tensor.detach().abs().max().item() if tensor.numel() else 0.0


@dataclass(frozen=True)
class Perturbation:
    """A small relative change. It depends only on the value, so it preserves ties. `number=0` disables it."""

    number: int = 0
    size: float = 0.0
    zeros: bool = False  # whether zeros are perturbed too

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.number or not tensor.is_floating_point():
            return tensor
        scale = tensor.where(tensor != 0, 1) if self.zeros else tensor
        return tensor + scale * (self.size * torch.sin(tensor * (37 + self.number) + self.number))


@dataclass(frozen=True)
class Mismatch:
    """The difference between two values that should be equal, and the magnitude of those values."""

    label: str
    difference: torch.Tensor
    scale: float
    allowed: float  # relative to `scale`
    context_scale: float = 0.0  # of the largest value that the same computation gives, if there are several

    @staticmethod
    def between(label: str, actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> Mismatch:
        return Mismatch(
            label,
            (actual - expected).detach(),
            max(get_max_magnitude(actual), get_max_magnitude(expected)),
            allowed,
        )

    @property
    def error(self) -> float:
        size = get_max_magnitude(self.difference)
        return size / self.scale if self.scale else 0.0

    @property
    def rounding_error(self) -> float:
        """The relative error of a mismatch that is known to be rounding error.

        A value that is zero in exact arithmetic, such as the gradient of a bias under a softmax, is all
        rounding error. It is measured against `context_scale`, or it would discard the whole example.
        """
        if 0 < self.scale <= self.allowed * self.context_scale:
            return get_max_magnitude(self.difference) / self.context_scale
        return self.error

    def __str__(self) -> str:
        magnitude = get_max_magnitude(self.difference)
        return f"{self.label} is off by {magnitude:.2g}, or {self.error:.2g} of its size"


@dataclass(frozen=True)
class ComparisonResult:
    """`failure` is the first systematic mismatch. `error` is the maximum relative rounding error."""

    failure: Mismatch | None = None
    error: float = 0.0

    @property
    def is_inconclusive(self) -> bool:
        return self.error > MAX_ROUNDING_ERROR


def compare_outputs(
    measure: Callable[[Perturbation], list[Mismatch]], size: float, zeros: bool = False
) -> ComparisonResult:
    """Classify the mismatches that `measure` returns. It must apply the perturbation to all its inputs.

    Set `zeros` if some inputs are zero, which a relative perturbation leaves unchanged.
    """
    mismatches = measure(Perturbation())
    unexplained = {index for index, mismatch in enumerate(mismatches) if mismatch.error > mismatch.allowed}
    trials = [
        Perturbation(size=size),
        Perturbation(size=COARSE_PERTURBATION_SIZE),
        *([Perturbation(size=size, zeros=True)] if zeros else []),
    ]
    for trial, number in itertools.product(trials, range(1, PERTURBATION_COUNT + 1)):
        max_factor = SMALL_ERROR_FACTOR if trial is trials[1] else math.inf
        candidates = [
            index
            for index in unexplained
            if mismatches[index].error <= max_factor * mismatches[index].allowed
        ]
        if candidates:
            perturbed = measure(replace(trial, number=number))
            unexplained -= {
                index
                for index in candidates
                if _is_rounding_error(mismatches[index], perturbed[index], trial)
            }
    if unexplained:
        return ComparisonResult(mismatches[min(unexplained)])
    return ComparisonResult(error=max((mismatch.rounding_error for mismatch in mismatches), default=0.0))


def _is_rounding_error(mismatch: Mismatch, perturbed: Mismatch, perturb: Perturbation) -> bool:
    size = get_max_magnitude(mismatch.difference)
    # A mismatch that vanishes when zeros are perturbed is a bug in the model's handling of zeros.
    vanished = perturb.zeros and get_max_magnitude(perturbed.difference) < ZERO_RATIO * size
    return (
        get_max_magnitude(perturbed.difference - mismatch.difference) > MAX_RELATIVE_CHANGE * size
        and not vanished
    )
