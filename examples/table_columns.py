"""The attribute columns of a table: their kinds, and their values as numbers."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
from csv_table import MISSING, NUMBER, DataError, Table, get_comma_hint, parse_decimal

ORDERED, CATEGORICAL = "ordered", "categorical"
MAX_MAGNITUDE = Decimal("1e100")  # that can be standardized in float64
INFINITY = re.compile(r"[+-]?inf(inity)?", re.I | re.ASCII)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# Matches more than is parsed, so that a price or a date in another notation is rejected, not made a category.
QUANTITY = re.compile(rf"[\s$€£¥('=\"+−-]*({MONTH} )?\d([\d\s.,:/'−+-]|{MONTH}|[ap]m)*[%$€£¥)\"]?", re.I)
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})*(\.\d+)?")


@dataclass(frozen=True)
class Notation:
    decimal_comma: bool = False
    date_format: str | None = None  # for `datetime.strptime`; ISO 8601 needs none


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    # float64, NaN where missing. A category is its index in `categories`, and a time is in seconds.
    values: np.ndarray
    categories: tuple[str, ...] = ()
    origin: Decimal | None = Decimal(0)  # what an ordered column's values count from; None if they are ranks


def is_missing(cell: str) -> bool:
    """In a text column, "none" is a category and not a missing value."""
    return cell.casefold() in MISSING and cell.casefold() != "none"


def strip_float_suffix(cell: str) -> str:
    """A data frame writes 7 as 7.0 if its column has a missing value."""
    return cell[:-2] if cell.endswith(".0") and cell[:-2].lstrip("-").isdecimal() else cell


def normalize_category(cell: str) -> str:
    return unicodedata.normalize("NFKC", strip_float_suffix(cell)).casefold()


def encode_categories(cells: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each cell's index among the sorted names, NaN if it is missing, and those names.

    Spellings that differ only in letter case are one name, which is shown as it is most often written.
    """
    normalized = {
        cell: normalize_category(cell) for cell, _ in Counter(cells).most_common() if not is_missing(cell)
    }
    display_names = {name: strip_float_suffix(cell) for cell, name in reversed(normalized.items())}
    names = sorted(display_names, key=lambda name: (len(name) if name.isdecimal() else math.inf, name))
    indices = {name: index for index, name in enumerate(names)}
    return _map_cells(cells, {cell: indices[name] for cell, name in normalized.items()}), tuple(
        map(display_names.get, names)
    )


def read_columns(table: Table, column_index: int, kind: str | None, notation: Notation) -> list[Column]:
    """Parse a column, split by list index if its cells are lists of numbers. Empty columns are dropped."""
    title, cells = table.header[column_index], table.cells(column_index)
    list_columns = _split_list_cells(table, title, cells)
    named = {f"{title}[{index}]": part for index, part in enumerate(list_columns)} or {title: cells}
    columns = [_parse_column(table, title, name, part, kind, notation) for name, part in named.items()]
    return [column for column in columns if not np.isnan(column.values).all()]


def _split_list_cells(table: Table, title: str, cells: list[str]) -> list[tuple[str, ...]]:
    present = [cell for cell in cells if not is_missing(cell)]
    if not present or all(map(THOUSANDS.fullmatch, present)):
        return []
    first = present[0].strip("[]").split(",")
    if len(first) < 3 or not all(NUMBER.fullmatch(part.strip().casefold()) for part in first):
        return []
    [(length, count)] = Counter(cell.count(",") + 1 for cell in present).most_common(1)
    if length < 3 or 2 * count <= len(present):
        return []
    rows = [
        [""] * length if is_missing(cell) else "".join(cell.strip("[]").split()).split(",") for cell in cells
    ]
    for line, row in zip(table.rows, rows, strict=True):
        if len(row) != length:
            raise DataError(
                f"{table.path}, line {line}: {title!r} lists {len(row)} numbers, and most rows list {length};"
                f" to leave the column out, pass --ignore {title!r}"
            )
    return list(zip(*rows, strict=True))


def _parse_column(
    table: Table, title: str, name: str, cells: Sequence[str], kind: str | None, notation: Notation
) -> Column:
    counts = {cell: count for cell, count in Counter(cells).items() if cell.casefold() not in MISSING}
    exact = {cell: _parse_quantity(cell, notation) for cell in counts}
    if kind != ORDERED and exact and set(exact.values()) <= {0, 1}:
        return Column(name, CATEGORICAL, _map_cells(cells, {cell: float(exact[cell]) for cell in exact}))
    quantities = sum(counts[cell] for cell in counts if exact[cell] is not None or QUANTITY.fullmatch(cell))
    if kind == CATEGORICAL or (kind is None and 2 * quantities <= sum(counts.values())):
        return Column(name, CATEGORICAL, *encode_categories(cells))
    for cell, value in exact.items():
        if value is None:
            hint = get_comma_hint(cell, notation.decimal_comma)
            if re.search(rf"\d+[./-]\d+[./-]\d+|{MONTH}", cell, re.I):
                hint = "; write dates as 2024-01-31, or pass their form, such as --date-format %d/%m/%Y"
            raise DataError(
                f"{table.path}, line {list(table.rows)[cells.index(cell)]}: {cell!r} in {name!r} is not a"
                f" number or a date{hint}; if the column holds names, pass --categorical {title!r}"
            )
    floats, origin = _convert_to_distinct_floats(sorted(set(exact.values())))
    return Column(
        name, ORDERED, _map_cells(cells, {cell: floats[exact[cell]] for cell in exact}), origin=origin
    )


def _convert_to_distinct_floats(increasing: list[Decimal]) -> tuple[dict[Decimal, float], Decimal | None]:
    """Floats in the same strict order, although float64 has 53 bits and an id or a timestamp may have 64."""
    if all(abs(value) <= MAX_MAGNITUDE for value in increasing):
        for origin in (Decimal(0), *increasing[:1]):
            floats = {value: float(value - origin) for value in increasing}
            if len(set(floats.values())) == len(increasing):
                return floats, origin
    return {value: float(rank) for rank, value in enumerate(increasing)}, None


def _parse_quantity(cell: str, notation: Notation) -> Decimal | None:
    value = Decimal(cell) if INFINITY.fullmatch(cell) else parse_decimal(cell, notation.decimal_comma)
    return _parse_timestamp(cell, notation.date_format) if value is None else value


def _parse_timestamp(cell: str, date_format: str | None) -> Decimal | None:
    """Seconds since 1970. A time without a zone is in UTC."""
    try:
        if re.match(r"\d{4}-\d\d-\d\d", cell) and not (date_format or "").startswith("%Y-%d"):
            moment = datetime.fromisoformat(cell.removesuffix(" UTC"))
        elif date_format:
            moment = datetime.strptime(cell, date_format)
        else:
            return None
    except ValueError:
        return None
    micros = (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
    finer = re.search(r":\d\d[.,]\d{6}(\d+)", cell)  # `datetime` drops nanoseconds
    return (micros + Decimal(f"0.{finer[1] if finer else 0}")).scaleb(-6)


def _map_cells(cells: Sequence[str], values: dict[str, float]) -> np.ndarray:
    return np.array([values.get(cell, math.nan) for cell in cells], dtype=np.float64)
