"""External calls that solve equations. No shape depends on the data."""

from __future__ import annotations

import torch
from torch import Tensor


def pseudo_inverse(x: Tensor, cutoff: float) -> Tensor:
    """Transposed, for each channel of [batch, rows, columns, channels]. NaN where an entry is not finite."""
    matrices = x.movedim(-1, 1)
    nan_or_zero = (matrices.detach() * 0).sum((-2, -1), keepdim=True)
    inverse = torch.linalg.pinv(matrices.nan_to_num(0, 0, 0).mT, rtol=cutoff)
    return (inverse + nan_or_zero).movedim(1, -1).contiguous()


def with_entropy(x: Tensor, bits: float) -> Tensor:
    """Scores whose softmax has this entropy, or the nearest at a temperature from about 1e-6 to 1e12."""
    scores = x.movedim(-1, 0).contiguous()
    scores = (scores - scores.detach().amax(0)).clamp(min=-1e30)
    # Two tied scores reach one bit only at temperature zero; the margin keeps that root finite.
    nats = bits * (1 + 1e-5) * 0.6931471805599453

    def compute_error(scores: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The entropy minus its target, the centered scaled scores, and their probabilities."""
        scaled = (scores * log_scale.exp()).clamp(min=-60)
        weights = scaled.exp()
        mass = weights.sum(0)
        mean = (weights * scaled).sum(0) / mass
        return mass.log() - mean - nats, scaled - mean, weights / mass

    log_scale, radius = torch.full_like(scores[0], -7.0), 21.0
    for _ in range(12):
        radius /= 2
        log_scale = log_scale + radius * compute_error(scores.detach(), log_scale)[0].sign()
    # Newton's steps refine the bisection, and carry the derivative of its root.
    low, high = log_scale - 2 * radius, log_scale + 2 * radius
    for _ in range(3):
        error, centered, probabilities = compute_error(scores, log_scale)
        variance = (probabilities * centered * centered).sum(0).clamp(min=1e-12)
        log_scale = (log_scale + error / variance).clamp(low, high)
    return (scores * log_scale.exp()).clamp(min=-1e4).movedim(0, -1).contiguous()
