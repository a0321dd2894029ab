"""Columns of different types as one table, with no value rounded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch


def table(columns: Mapping[Any, Iterable[Any]]) -> tuple[torch.Tensor, list[str]]:
    """A float64 table [rows, columns] whose entries compare as the columns' do, and each column's kind.

    `columns` maps names to lists, arrays or tensors, as a data frame does. Text and Booleans are categorical,
    and numbers and times are ordered. A data frame's `category` column has the kind that it declares.
    None, NaN and NaT are missing.
    """
    if not hasattr(columns, "items"):
        raise TypeError(f"columns must be a dict from names to columns, not a {type(columns).__name__}")
    encoded = [(name, *_encode_column(name, column)) for name, column in columns.items()]
    for name, codes, _ in encoded:
        if len(codes) != len(encoded[0][1]):
            first, rows = encoded[0][0], len(encoded[0][1])
            raise ValueError(f"column {name!r} has {len(codes):,} rows, but column {first!r} has {rows:,}")
    stacked = np.stack([codes for _, codes, _ in encoded], 1) if encoded else np.empty((0, 0))
    return torch.from_numpy(stacked), [kind for *_, kind in encoded]


def _encode_column(name: Any, column: Any) -> tuple[np.ndarray, str]:
    if categories := getattr(column, "cat", None):
        indices = np.asarray(categories.codes)
        kind = "ordered" if categories.ordered else "categorical"
        return np.where(indices < 0, np.nan, indices.astype(float)), kind
    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        raise TypeError(f"column {name!r} must be a list of values, not a {type(column).__name__}")
    if isinstance(column, torch.Tensor):
        column = column.double() if column.is_floating_point() else column
        column = column.numpy(force=True)
    if not isinstance(column, np.ndarray):
        # NumPy would round a list of large integers to floats if it held a NaN.
        column = np.fromiter(column, object)
    if column.ndim != 1 or column.dtype.kind in "cV":
        raise ValueError(
            f"column {name!r} must be a list of real values, not {column.dtype} {list(column.shape)}"
        )
    values = np.ma.getdata(column)
    if values.dtype == object and any(isinstance(value, list | set | np.ndarray) for value in values):
        raise ValueError(f"column {name!r} has several values in a row; give each a column of its own")
    present = np.fromiter(map(_is_present, values), bool) if values.dtype == object else values == values
    present &= ~np.ma.getmaskarray(column)
    try:
        distinct, indices = np.unique(values[present], return_inverse=True)
    except (TypeError, ValueError) as error:
        raise TypeError(f"column {name!r} holds values that cannot be compared: {error}") from None
    codes = np.full(len(values), np.nan)
    codes[present] = indices
    unordered = len(distinct) and isinstance(distinct[0], str | bytes | bool | np.bool_)
    return codes, "categorical" if unordered else "ordered"


def _is_present(value: Any) -> bool:
    """A missing value is not equal to itself, or, like pandas' NA, compares to a non-Boolean."""
    same = value == value
    return value is not None and (bool(same) if isinstance(same, bool | np.bool_ | torch.Tensor) else False)
