"""Sums over the rows of a table, as loops over sorted segments."""

from __future__ import annotations

from dataclasses import dataclass

from commutant_compiler.ir.algebra import split_predicates, where
from commutant_compiler.ir.nodes import Expr, Index, IndexTable, InTable, Reduce


@dataclass(frozen=True)
class TableLoop:
    """For each row that matches `keys`, bind `values` and reduce `body` over the `other` indices.

    Columns that the body does not use may be in neither.
    """

    table: IndexTable
    key_columns: tuple[int, ...]
    keys: tuple[Index, ...]
    value_columns: tuple[int, ...]
    values: tuple[Index, ...]
    other: tuple[Index, ...]
    body: Expr

    @property
    def is_lookup(self) -> bool:
        """Whether the keys match one row at most: one of them is the column that numbers the rows."""
        return self.table.data is None and self.table.length is None and 0 in self.key_columns


def match_table_loop(expr: Expr) -> TableLoop | None:
    if not isinstance(expr, Reduce):
        return None
    conditions, body = split_predicates(expr.body)
    related = next((condition for condition in conditions if isinstance(condition, InTable)), None)
    if related is None:
        return None
    keys = {column: index for column, index in enumerate(related.indices) if index not in expr.indices}
    body = where((condition for condition in conditions if condition != related), body)
    # A table of labels has rows in the padding, and only their indices identify them.
    used = set(expr.indices) if related.table.labels else body.free.intersection(expr.indices)
    # Loops that use an edge's number take both of its ends too, so that they share one sort for each key.
    if not related.table.data and len(related.indices) == 3 and (0 in keys or related.indices[0] in used):
        used = set(expr.indices)
    values = {column: index for column, index in enumerate(related.indices) if index in used}
    return TableLoop(
        related.table,
        tuple(keys),
        tuple(keys.values()),
        tuple(values),
        tuple(values.values()),
        tuple(index for index in expr.indices if index not in related.indices),
        body,
    )
