"""CSV tables with named columns: reading their numbers, and writing rows that are safe in a spreadsheet."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TextIO

from commutant_compiler.delimited import DataError, Schema, normalize_name, parse_table, read_text

MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a")
BOOLEANS = {"true": Decimal(1), "false": Decimal(0)}
FLOAT32_MAX = 3.4e38
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?")


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]  # by the line that they start on

    def column(self, name: str) -> int:
        matches = [
            index for index, title in enumerate(self.header) if normalize_name(title) == normalize_name(name)
        ]
        if len(matches) != 1:
            reason = "has several columns named" if matches else "has no column"
            raise DataError(f"{self.path} {reason} {name!r}; its columns are {format_names(self.header)}")
        return matches[0]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows.values()]

    def numbers(self, name: str, decimal_comma: bool) -> dict[int, float]:
        """A column's value on each line; NaN where it is missing."""
        column, values = self.column(name), {}
        for line, row in self.rows.items():
            value = parse_number(row[column], decimal_comma)
            if value is None:
                hint = get_comma_hint(row[column], decimal_comma)
                raise DataError(
                    f"{self.path}, line {line}: {row[column]!r} in {name!r} is not a number{hint}"
                )
            values[line] = value
        return values


def read_table(path: Path, schema: Schema) -> tuple[Table, list[int]]:
    """Return a table that has a header and at least one row, and the indices of the schema's columns."""
    parsed = parse_table(path, read_text(path), schema)
    if not parsed.rows:
        raise DataError(f"{path} has no rows below its header")
    return Table(path, parsed.header, parsed.rows), parsed.column_indices


def read_named(path: Path, column: str, hint: str = "") -> Table:
    """The header is the first row that names `column`."""

    def find_columns(fields: list[str]) -> list[int]:
        return [
            index for index, field in enumerate(fields) if normalize_name(field) == normalize_name(column)
        ]

    return read_table(path, Schema((column,), find_columns, header_required=True, hint=hint))[0]


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate. Signed numbers are unchanged."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not NUMBER.fullmatch(cell.casefold().replace(",", ".")) else cell


def write_rows(stream: TextIO, rows: Iterable[Iterable[str]]) -> None:
    csv.writer(stream, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)


def format_names(names: Sequence[str], max_count: int = 30) -> str:
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count} more" * (len(names) > max_count)


def parse_decimal(cell: str, decimal_comma: bool) -> Decimal | None:
    text = cell.casefold().replace("\N{MINUS SIGN}", "-")
    if text in BOOLEANS:
        return BOOLEANS[text]
    if decimal_comma:
        text = text.translate(str.maketrans(",.", ".,"))
    return Decimal(text) if NUMBER.fullmatch(text) else None


def parse_number(cell: str, decimal_comma: bool) -> float | None:
    """NaN if the cell is missing, and None if it is no number."""
    if cell.casefold() in MISSING:
        return math.nan
    exact = parse_decimal(cell, decimal_comma)
    return None if exact is None or abs(exact) > FLOAT32_MAX else float(exact)


def get_comma_hint(cell: str, decimal_comma: bool) -> str:
    likely = not decimal_comma and re.search(r",\d", cell)
    return "; remove commas between thousands, or for decimal commas pass --decimal-comma" if likely else ""
