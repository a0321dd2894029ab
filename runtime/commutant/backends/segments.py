"""Run-time index tables, sorted once for each combination of key and value columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch

from commutant_compiler.ir.nodes import TABLE_PREFETCH_DISTANCE, IndexTable

Numbers = tuple[int, ...]
Segments = tuple[torch.Tensor, torch.Tensor]
SortedTable = tuple[IndexTable, Numbers, Numbers]  # with its key columns and its value columns
# From the rows, each column's length, the key columns and the value columns.
Sort = Callable[[torch.Tensor, Numbers, Numbers, Numbers], Segments]


def sort_on_device(rows: torch.Tensor, lengths: Numbers, keys: Numbers, values: Numbers) -> Segments:
    flat = rows.new_zeros(rows.shape[1])
    for column in keys:
        flat = flat * lengths[column] + rows[column]
    counts = rows.new_zeros(math.prod(lengths[column] for column in keys) + 1)
    counts.index_add_(0, flat + 1, torch.ones_like(flat))  # bincount would wait for a GPU
    order, entries = (
        flat.argsort(stable=True),
        rows.new_zeros(len(flat) + TABLE_PREFETCH_DISTANCE, len(values), dtype=torch.int32),
    )
    for position, column in enumerate(values):
        entries[: len(flat), position] = rows[column][order]
    return counts.cumsum(0), entries


def get_sorted_tables(rows: torch.Tensor) -> dict[tuple[Numbers, Numbers, Numbers], Segments]:
    """The sorted forms that are cached on a table, by column lengths, key columns and value columns."""
    return rows.__dict__.setdefault("segments", {})


def get_segments(
    table: IndexTable,
    keys: Numbers,
    values: Numbers,
    extents: Mapping[str, int],
    sizes: Mapping[str, torch.Tensor],
    sort: Sort = sort_on_device,
) -> Segments:
    """The offsets and value rows of `table`, sorted by `keys`. They are cached on the table's tensor.

    No entry is ever replaced: threads that race to fill one all return the first that was stored.
    """
    rows = sizes[table.name]
    lengths = tuple([dim.extent(extents) for dim in table.dims])
    cached, key = get_sorted_tables(rows), (lengths, keys, values)
    if key not in cached:
        if "is_padded" in rows.__dict__:
            raise ValueError(f"table {table.name} was padded by commutant.capture for first derivatives only")
        if max(lengths) >= 2**31:
            raise ValueError(f"table {table.name} indexes {max(lengths):,} items, above the limit of 2^31")
        if "is_validated" not in rows.__dict__:
            _require_within(rows, lengths, table.name)
        cached.setdefault(key, sort(rows, lengths, keys, values))
    return cached[key]


def compute_label_segments(labels: torch.Tensor, category_count: int, part: int) -> torch.Tensor:
    """The offsets (`part` 0) or the rows (1) of a table of `labels`, keyed by label, with no host sync."""
    keys = labels.clamp(0, category_count - 1).flatten()
    if part == 0:
        return keys.new_zeros(category_count + 1).index_add_(0, keys + 1, torch.ones_like(keys)).cumsum(0)
    positions, columns = keys.argsort(stable=True), []
    for length in reversed(labels.shape):
        columns.append(positions % length)
        positions = positions // length
    return torch.stack(columns[::-1], 1).int()


def clone_with_segments(rows: torch.Tensor) -> torch.Tensor:
    """A copy of a table that need not be sorted again."""
    copy = rows.clone(memory_format=torch.contiguous_format)
    vars(copy).update(vars(rows), segments=get_sorted_tables(rows))
    return copy


def _require_within(rows: torch.Tensor, lengths: Numbers, name: str) -> None:
    """Kernels do not check these indices. A model checks them earlier, and names its arguments."""
    if rows.dtype != torch.int64 or rows.dim() != 2 or len(rows) != len(lengths):
        raise ValueError(
            f"table {name} should be int64 with {len(lengths)} columns, not {rows.dtype} {list(rows.shape)}"
        )
    if rows.shape[1]:
        lowest, highest = rows.amin(1).tolist(), rows.amax(1).tolist()
        if min(lowest) < 0 or any(index >= length for index, length in zip(highest, lengths, strict=True)):
            raise IndexError(
                f"table {name} holds indices from {lowest} to {highest}, for sizes {list(lengths)}"
            )
