"""Our weight [basis, in, out], in the layout of each baseline.

A basis element is named by its subscripts: the pool "ax" with the broadcast "pa" is y[p, a] = mean over x
of x[a, x]. By convention a, b and c are copied, x, y and z are pooled, and p, q and r are broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from commutant_compiler.basis.partitions import PartitionBasis


@dataclass(frozen=True)
class Padding:
    """For a padded batch of matrices: the valid entries [batch, n, n, 1], and the sizes [batch, 1]."""

    mask: Tensor
    counts: Tensor

    @staticmethod
    def from_sizes(x: Tensor, sizes: Tensor) -> Padding:
        valid_mask = torch.arange(x.shape[1], device=x.device) < sizes[:, None]
        return Padding(
            (valid_mask[:, :, None] & valid_mask[:, None])[..., None], sizes[:, None].clamp(min=1).to(x.dtype)
        )


@dataclass(frozen=True)
class Baseline:
    """`function(x, padding, *parameters)`. The parameters are differentiable functions of ours."""

    function: Callable[..., Tensor]
    parameters: tuple[Tensor, ...]


class Weights:
    def __init__(self, basis: PartitionBasis, weight: Tensor, bias: Tensor) -> None:
        self.basis, self.weight, self.bias = basis, weight, bias
        self._elements = {
            _canonicalize_labels(element.outputs + element.inputs): k for k, element in enumerate(basis)
        }
        self._offsets = {
            _canonicalize_labels(pattern.blocks): k for k, pattern in enumerate(basis.levels[-1].broadcasts)
        }

    def get_element(self, pool: str, broadcast: str) -> Tensor:
        return self.weight[self._elements[_canonicalize_labels(broadcast + pool)]]

    def build_matrix(self, pools: str, broadcasts: str) -> Tensor:
        """One matrix from the concatenated pools to the concatenated broadcasts. Spaces separate them."""
        rows = [
            torch.cat([self.get_element(pool, broadcast) for broadcast in broadcasts.split(" ")], dim=1)
            for pool in pools.split(" ")
        ]
        return torch.cat(rows)

    def build_bias(self, broadcasts: str) -> Tensor:
        return torch.cat(
            [self.bias[self._offsets[_canonicalize_labels(broadcast)]] for broadcast in broadcasts.split(" ")]
        )


def _canonicalize_labels(labels: Iterable[Hashable]) -> tuple[int, ...]:
    """The labels renumbered in order of first use, which identifies the partition."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)
