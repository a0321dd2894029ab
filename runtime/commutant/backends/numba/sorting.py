"""Sorts tables into segments. For run-time tables, argsort would take half of a step on small graphs."""

from __future__ import annotations

import array
import math

import numpy as np
import torch

from commutant.backends.numba.library import load_driver
from commutant.backends.numba.memory import allocate
from commutant.backends.segments import Numbers, Segments, sort_on_device
from commutant_compiler.caching import cache_on_owner
from commutant_compiler.ir.nodes import TABLE_PREFETCH_DISTANCE, IndexTable


def counting_sort(rows: torch.Tensor, lengths: Numbers, keys: Numbers, values: Numbers) -> Segments:
    if not rows.is_cpu:
        return sort_on_device(rows, lengths, keys, values)
    rows, count = rows.contiguous(), math.prod(lengths[column] for column in keys)
    described = [number for column in keys for number in (column, lengths[column])]
    columns = array.array("q", [count, len(keys), len(values), *described, *values])
    offsets = allocate([count + 1], torch.int64)
    entries = allocate([rows.shape[1] + TABLE_PREFETCH_DISTANCE, len(values)], torch.int32)
    addresses = (columns.buffer_info()[0], offsets.data_ptr(), entries.data_ptr())
    load_driver().group_rows.ctypes(rows.data_ptr(), rows.shape[1], *addresses)
    return offsets, entries


@cache_on_owner(lambda table: table.data)
def sort_constant_table(
    table: IndexTable, key_columns: tuple[int, ...], value_columns: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """`values[offsets[k]:offsets[k + 1]]` are the rows whose keys, flattened in row-major order, are k."""
    assert table.data, "a run-time table is sorted by counting_sort"
    rows = np.asarray(table.data.array)
    sizes = [table.dims[column].extent({}) for column in key_columns]
    keys = np.zeros(len(rows), np.int64)
    for column, size in zip(key_columns, sizes, strict=True):
        keys = keys * size + rows[:, column]
    offsets = np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=math.prod(sizes)))])
    values = rows[np.argsort(keys, kind="stable")][:, list(value_columns)]
    return offsets.astype(np.int64), np.ascontiguousarray(values, np.int32)
