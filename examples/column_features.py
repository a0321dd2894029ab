"""A column as a model's features. Its encoding is JSON, so a checkpoint can apply it to other files."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import numpy as np
from csv_table import DataError
from table_columns import CATEGORICAL, Column, normalize_category

from commutant_compiler.delimited import normalize_name

MAX_CATEGORIES = 256  # with a one-hot feature each
BINARY = {"0": 0, "false": 0, "1": 1, "true": 1}
Encoding = dict[str, Any]


def create_encoding(column: Column) -> Encoding:
    """Common categories are one-hot, 0 and 1 stay as they are, and other numbers are standardized."""
    named = {"column": normalize_name(column.name), "form": _get_form(column)}
    if column.categories:
        return named | {
            "categories": [
                normalize_category(column.categories[index]) for index in _find_common_categories(column)
            ]
        }
    if column.kind == CATEGORICAL:
        mean, deviation = 0, 1
    elif np.nanmax(column.values) > np.nanmin(column.values):
        mean, deviation = np.nanmean(column.values), np.nanstd(column.values) or 1
    else:  # a rounded mean would leave a deviation
        mean, deviation = np.nanmin(column.values), 1
    return named | {"origin": str(column.origin), "mean": float(mean), "deviation": float(deviation)}


def encode_features(column: Column, encoding: Encoding) -> np.ndarray:
    """[nodes, features]. A missing value gives zeros, as does a category that the encoding lacks."""
    form = encoding["form"]
    if form == "categories" and column.kind == CATEGORICAL:
        codes = {normalize_category(name): index for index, name in enumerate(column.categories)} or BINARY
        return column.values[:, None] == [codes.get(name, -1) for name in encoding["categories"]]
    if form != _get_form(column):
        raise DataError(
            f"the model was trained on {column.name!r} as {form}, but here it is read as {_get_form(column)};"
            " see --ordered and --categorical"
        )
    if column.origin is None:  # ranks hold within one file
        encoding, shift = create_encoding(column), 0.0
    else:
        shift = float(column.origin - Decimal(encoding["origin"]))
    return np.nan_to_num((column.values + shift - encoding["mean"]) / encoding["deviation"])[:, None]


def _get_form(column: Column) -> str:
    return "categories" if column.categories else "ranks" if column.origin is None else "numbers"


def _find_common_categories(column: Column) -> np.ndarray:
    """Equally common categories are kept or dropped together, so that their names do not matter."""
    counts = np.bincount(column.values[~np.isnan(column.values)].astype(np.int64))
    count_threshold = np.sort(counts)[-MAX_CATEGORIES - 1] if len(counts) > MAX_CATEGORIES else 1
    return np.flatnonzero(counts > count_threshold)
