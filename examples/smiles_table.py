"""A CSV file of SMILES and their targets."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import csv_table
from csv_table import MISSING, DataError, format_names, parse_number

from commutant_compiler.delimited import normalize_name

# Normalized names of columns that identify or annotate a molecule. An empty name is a data frame's index.
METADATA_NAME = re.compile(
    r"|#|no\.?|nr\.?|row|number|unnamed: \d+|[cs]id|cas|(mol|compound|chembl|zinc)(id|regno)"
    r"|(.* )?(ids?|identifier|idx|name|inchi|inchikey|smiles)|index|remarks?|notes?|comments?|split|fold"
)


@dataclass(frozen=True)
class Table(csv_table.Table):
    smiles_column: int

    def smiles(self, line: int) -> str:
        return self.rows[line][self.smiles_column]

    def infer_targets(self, decimal_comma: bool) -> list[str]:
        """Return the only column that can be a target, or all such columns if they hold only 0 and 1."""
        columns = {
            name: cells
            for index, name in enumerate(self.header)
            if index != self.smiles_column and not METADATA_NAME.fullmatch(normalize_name(name))
            if (cells := [cell for cell in self.cells(index) if cell.casefold() not in MISSING])
        }
        values = {
            name: [parse_number(cell, decimal_comma) for cell in cells]
            for name, cells in columns.items()
            if not _is_unique_text(cells)
        }
        if len(values) > 1 and all(set(column) <= {0, 1} for column in values.values()):
            return list(values)
        if len(values) == 1 and not _is_possible_id(*values.values(), has_other_columns=len(columns) > 1):
            return list(values)
        raise DataError(
            f"name the targets with --target; {self.path} has the columns {format_names(self.header)}"
        )


def _is_unique_text(cells: list[str]) -> bool:
    """Return whether `cells` are names: all distinct, and mostly not numbers in any notation."""
    number_count = sum(bool(re.fullmatch(r"[\W\d]+([eE][+-]?\d+)?|(?i:true|false)", cell)) for cell in cells)
    return len(set(cells)) == len(cells) and 2 * number_count < len(cells)


def _is_possible_id(values: list[float | None], has_other_columns: bool) -> bool:
    """Return whether `values` are distinct integers that are consecutive, or not the only candidate."""
    if len(set(values)) < len(values) or not all(
        value is not None and value.is_integer() for value in values
    ):
        return False
    return has_other_columns or (len(values) > 2 and max(values) - min(values) == len(values) - 1)


def read_table(path: Path, smiles_column: str) -> Table:
    table = csv_table.read_named(path, smiles_column, "; give its name with --smiles-column")
    return Table(path, table.header, table.rows, table.column(smiles_column))
