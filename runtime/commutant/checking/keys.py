"""Keys that cover every comparison pattern of a layer's indices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch


def enumerate_tie_patterns(lengths: Sequence[int]) -> list[torch.Tensor]:
    """For each key, codes [batch, length, 1, 4] of sorted columns. The batch has every choice of ties."""
    increments = [itertools.product((0, 1), repeat=length - 1) for length in lengths]
    tables = []
    for patterns in zip(*itertools.product(*increments), strict=True):
        keys = torch.tensor([(0, *steps) for steps in patterns]).cumsum(1)
        others, key = keys[:, None], keys[..., None]
        order = torch.arange(keys.shape[1]).expand_as(keys)
        counts = [related.sum(-1) for related in (others < key, others == key, others > key)]
        tables.append(torch.stack([order, *counts], -1).unsqueeze(2))
    return tables
