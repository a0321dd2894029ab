"""The usual implementation: apply every basis element, stack the results, and mix them in one product."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from benchmarks.baselines.weights import Baseline, Padding, Weights
from commutant_compiler.basis.partitions import Partition, PartitionBasis


def create_variants(weights: Weights) -> dict[str, Baseline]:
    layer = partial(_apply_layer, weights.basis, list(weights.basis))
    return {"default": Baseline(layer, (weights.weight.flatten(0, 1), weights.bias))}


def _apply_layer(
    basis: PartitionBasis,
    elements: list[Partition],
    x: Tensor,
    padding: Padding | None,
    weight: Tensor,
    bias: Tensor,
) -> Tensor:
    lengths = dict(zip(basis.in_axes, x.shape[1:-1], strict=True))
    shape = [lengths[axis] for axis in basis.out_axes]
    pools: dict[tuple[tuple[int, bool], ...], Tensor] = {}
    stack = []
    for element in elements:
        kept = [label for label in dict.fromkeys(element.inputs) if label in element.outputs]
        pattern = tuple((element.inputs.index(label), label in kept) for label in element.inputs)
        if pattern not in pools:
            pools[pattern] = _pool(x, element.inputs, kept, padding)
        stack.append(_broadcast(pools[pattern], kept, element.outputs, shape))
    offsets = [
        _broadcast(offset[None], [], pattern.blocks, shape)
        for offset, pattern in zip(bias, basis.levels[-1].broadcasts, strict=True)
    ]
    y = torch.cat(stack, dim=-1) @ weight + sum(offsets)
    return torch.where(padding.mask, y, 0) if padding and shape else y


def _pool(x: Tensor, labels: tuple[int, ...], kept: list[int], padding: Padding | None) -> Tensor:
    batch, channel = max(labels) + 1, max(labels) + 2
    pooled = torch.einsum(x, [batch, *labels, channel], [batch, *kept, channel])
    for label in set(labels) - set(kept):
        count = padding.counts.view(-1, *[1] * len(kept), 1) if padding else x.shape[1 + labels.index(label)]
        pooled = pooled / count
    return pooled


def _broadcast(pooled: Tensor, kept: list[int], labels: tuple[int, ...], shape: list[int]) -> Tensor:
    """Put each kept index where its label first occurs, and keep the entries on which equal labels agree."""
    pooled = pooled.permute(0, *(1 + kept.index(label) for label in sorted(kept, key=labels.index)), -1)
    for position, label in enumerate(labels):
        if label not in kept or labels.index(label) < position:
            pooled = pooled.unsqueeze(1 + position)
    for position, label in enumerate(labels):
        if (first := labels.index(label)) < position:
            view = [extent if axis in (first, position) else 1 for axis, extent in enumerate(shape)]
            pooled = pooled * torch.eye(shape[first], dtype=pooled.dtype, device=pooled.device).view(*view, 1)
    return pooled.expand(-1, *shape, -1)
