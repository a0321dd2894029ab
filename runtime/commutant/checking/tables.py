"""Tables whose values can only be compared: drawing them, and the maps that must change no output."""

from __future__ import annotations

import numpy as np
import torch

MISSING_FRACTION = 0.25
# Large enough to expose a tolerance or a clamp, and small enough for a float32 model to square.
MAX_EXPONENT = 12


def draw_table(
    random: np.random.Generator, shape: tuple[int, ...], ties: bool, missing: bool
) -> torch.Tensor:
    """[batch, rows, ...]. Each column has a pool of its own size, so some have many ties and some none."""
    batch, rows, *others = shape
    pool = (
        random.integers(-1, 3, (batch, 4, *others))
        if ties
        else random.normal(size=(batch, 4 * rows, *others))
    )
    sizes = np.ceil(pool.shape[1] ** random.uniform(0.1, 1, (batch, 1, *others)))
    table = np.take_along_axis(pool, (random.random(shape) * sizes).astype(int), 1).astype(float)
    if missing:
        table[random.random(shape) < MISSING_FRACTION] = np.nan
    return torch.from_numpy(table)


def sample_increasing_values(random: np.random.Generator, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Finite numbers that increase strictly in `dtype`: spread unevenly, or the closest that it can hold."""
    max_exponent = min(MAX_EXPONENT, np.log10(torch.finfo(dtype).max) / 2)
    scale = 10 ** random.uniform(-max_exponent, max_exponent) if random.random() < 0.5 else 1.0
    samples = (
        np.sort(random.normal(random.normal(), 1, count) ** 3) if random.random() < 0.75 else random.normal()
    )
    values = torch.from_numpy(np.full(count, scale) * samples).to(dtype).nan_to_num()
    for index in range(1, count):
        values[index] = max(values[index], values[index - 1].nextafter(values.new_tensor(torch.inf)))
    return values


def remap_columns(
    random: np.random.Generator, table: torch.Tensor, categorical: torch.Tensor
) -> torch.Tensor:
    """Each column under an increasing map of its own, or a renaming where it is `categorical`."""
    columns = table.movedim(1, -1).clone()
    flags = categorical.expand(columns.shape[:-1])
    for position in np.ndindex(*flags.shape):
        column = columns[position]
        present = ~column.isnan()
        distinct, codes = column[present].unique(return_inverse=True)
        values = sample_increasing_values(random, len(distinct), table.dtype)
        column[present] = (values[random.permutation(len(values))] if flags[position] else values)[codes]
    return columns.movedim(-1, 1).contiguous()
