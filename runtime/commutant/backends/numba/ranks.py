"""The functions of `execution.extern.ranks` for the CPU, with the same arguments and results."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType

import numpy as np
import torch

from commutant.backends.numba.memory import allocate
from commutant.backends.numba.threads import get_thread_count
from commutant.cache import load_resource_module

MIN_ENTRIES_PER_THREAD = 1 << 17
ENTRIES_PER_SORT = 1 << 16  # entries, so that short columns share a call and long ones stay in the cache
MAX_ROWS = 2**31 - 1


@cache
def _load_loops() -> ModuleType:
    return load_resource_module(__package__, "counting_loops.py")


def _run_in_parallel(work: Callable[[int, int], None], count: int, entries: int) -> None:
    """Split `range(count)` among threads. Each result has one owner, so the thread count changes none."""
    parts = max(min(get_thread_count(), count, entries // MIN_ENTRIES_PER_THREAD), 1)
    (first, *others) = itertools.pairwise(count * part // parts for part in range(parts + 1))
    with ThreadPoolExecutor(parts) as pool:
        started = [pool.submit(work, *bounds) for bounds in others]
        work(*first)
        for future in started:
            future.result()


def _copy_columns(table: torch.Tensor, dtype: torch.dtype) -> np.ndarray:
    """A copy [batch * columns, rows]."""
    batch, rows, columns = table.shape
    return allocate([batch, columns, rows], dtype).copy_(table.transpose(1, 2)).flatten(0, 1).numpy()


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.contiguous().numpy()


def _get_sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def sort_columns(
    values: torch.Tensor, present: torch.Tensor | None, sets: torch.Tensor | None
) -> torch.Tensor:
    """NumPy's vector sort orders one 64-bit key for each entry, which ends in its row."""
    rows, is_float, loops = values.shape[1], values.is_floating_point(), _load_loops()
    if rows > MAX_ROWS:
        raise ValueError(f"a table of {rows:,} rows exceeds the limit of {MAX_ROWS:,}")
    if values.dtype == torch.uint64:
        values = values.view(torch.int64) ^ -(2**63)
    columns = _copy_columns(values.detach(), torch.float64 if is_float else torch.int64).view(np.int64)
    is_present = np.ones(columns.shape, bool) if present is None else _copy_columns(present, torch.bool)
    groups = np.empty(0, np.int64) if sets is None else _to_numpy(sets)
    block_shift = 63 - int(groups.max(initial=0)).bit_length()
    groups = groups if block_shift < 63 else groups[:0]
    codes = allocate([*values.shape, 4], torch.int64)
    output, step = codes.numpy(), max(ENTRIES_PER_SORT // max(rows, 1), 1)

    def work(first: int, last: int) -> None:
        buffers, is_truncated = np.empty((min(step, last - first), rows), np.uint64), np.empty(step, bool)
        for start in range(first, last, step):
            part = slice(start, min(start + step, last))
            keys = buffers[: part.stop - start]
            loops.pack_keys(
                columns[part], is_present[part], groups, block_shift, is_float, keys, is_truncated
            )
            keys.sort()
            loops.unpack_keys(keys, columns[part], block_shift, is_truncated, start, output)

    _run_in_parallel(work, len(columns), columns.size)
    return codes


def column_shares(
    codes: torch.Tensor, categorical: torch.Tensor, spans: list[tuple[int, int]], dtype: torch.dtype
) -> torch.Tensor:
    y = allocate([*codes.shape[:3], len(spans)], _get_sum_dtype(dtype))
    compute_fractions, arguments, output = (
        _load_loops().compute_fractions,
        (_to_numpy(codes), _to_numpy(categorical), np.array(spans)),
        y.numpy(),
    )
    _run_in_parallel(
        lambda first, last: compute_fractions(*arguments, first, last, output), codes.shape[1], y.numel()
    )
    return y.to(dtype)


def pair_frequencies(
    codes: torch.Tensor,
    categorical: torch.Tensor,
    sets: torch.Tensor | None,
    conditional: list[bool],
    dtype: torch.dtype,
) -> torch.Tensor:
    (batch, rows, columns, _), loops = codes.shape, _load_loops()
    table = _to_numpy(codes), _to_numpy(categorical)
    groups = np.zeros(rows, np.int64) if sets is None else np.sort(_to_numpy(sets))
    offsets = np.searchsorted(groups, groups)
    events = allocate([batch, rows, columns, 3], torch.int32).numpy()
    _run_in_parallel(
        lambda first, last: loops.compute_events(*table, offsets, first, last, events), rows, events.size
    )

    nodes = [rows // 64 // loops.FAN + 1]
    while nodes[-1] > 1:
        nodes.append((nodes[-1] - 1) // loops.FAN + 1)
    y = allocate([batch, rows, columns, columns, len(conditional)], _get_sum_dtype(dtype))
    arguments, output = (*table, events, np.cumsum([0, *nodes[:-1]]), np.array(conditional)), y.numpy()

    def work(first: int, last: int) -> None:
        words = np.zeros((2 * columns, rows // 64 + 1), np.uint64)
        tree = torch.zeros(
            2 * columns, sum(nodes), loops.FAN, dtype=torch.int32, device="cpu"
        ).numpy()  # aligned
        buffers = words, tree, np.empty(rows, np.int64), np.empty(columns, np.int64)
        loops.count_pairs(*arguments, buffers, first, last, output)

    _run_in_parallel(work, batch * columns, y.numel())
    return y.to(dtype)
