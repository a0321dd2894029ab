"""Learning which candidate symmetries hold: the penalty of Mouli and Ribeiro (2021), and symmetry errors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from commutant.execution.execution_plan import NestedWeights

if TYPE_CHECKING:
    from commutant.nn.base import CompiledModuleBase


def compute_penalty(model: CompiledModuleBase) -> torch.Tensor:
    return torch.stack(
        [_compute_layer_penalty(part, weights) for part, weights in _iterate_nested_weights(model)]
    ).sum()


def compute_symmetry_errors(model: CompiledModuleBase) -> dict[str, dict[str, float]]:
    errors: dict[str, dict[str, float]] = {}
    for part, weights in _iterate_nested_weights(model):
        matrices = torch.asarray(part.matrices.array, device="cpu").flatten(1)
        dense = matrices.T @ weights.detach().cpu().double()
        max_errors = errors.setdefault(part.axis, {})
        for name, orbits in part.orbits.items():
            labels = torch.asarray(orbits.array, dtype=torch.int64, device="cpu", copy=True)
            means = (
                torch.zeros_like(dense).index_add(0, labels, dense)[labels] / labels.bincount()[labels, None]
            )
            error = (dense - means).norm() / dense.norm().clamp(min=torch.finfo(dense.dtype).tiny)
            max_errors[name] = torch.maximum(error, torch.tensor(max_errors.get(name, 0.0))).item()
    return errors


def _iterate_nested_weights(model: CompiledModuleBase) -> Iterator[tuple[NestedWeights, torch.Tensor]]:
    """Each weight and bias, for each axis with candidates, as [nested basis, everything else]."""
    parts = model._plan.execution_plan.nested()
    if not parts:
        raise ValueError("no linear layer of this model acts on an axis that is declared with 'candidates'")
    tensors = model._get_tensors(tuple(model._get_parameter_path(part.parameter) for part in parts))
    for part, tensor in zip(parts, tensors, strict=True):
        yield part, tensor.unflatten(0, part.shape).movedim(part.position, 0).flatten(1)


def _compute_layer_penalty(part: NestedWeights, weights: torch.Tensor) -> torch.Tensor:
    """A smooth count of the blocks up to the least invariant level in use."""
    magnitudes = weights.abs().sum(dim=1, dtype=torch.promote_types(weights.dtype, torch.float32))
    blocks = torch.stack([block.sum() for block in magnitudes.split(part.blocks)])
    result, earlier = blocks[:0].sum(), part.levels[0]
    for level in blocks.split(part.levels)[1:]:
        in_use = _saturate_magnitude(level.sum())
        result = (1 - in_use) * result + in_use * (earlier + _saturate_magnitude(level).sum())
        earlier += len(level)
    return result


def _saturate_magnitude(magnitude: torch.Tensor) -> torch.Tensor:
    return magnitude / (magnitude + 1)
