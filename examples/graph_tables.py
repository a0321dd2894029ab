"""A graph from a CSV file of nodes and one of edges. Run it to see how your files are read:

python examples/graph_tables.py nodes.csv edges.csv
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from csv_table import MISSING, DataError, Table, format_names, read_table
from graph_layout import IDS, LABELS, Layout
from node_graph import UNLABELLED, Graph
from table_columns import (
    CATEGORICAL,
    ORDERED,
    Column,
    Notation,
    encode_categories,
    read_columns,
    strip_float_suffix,
)
from torch import Tensor

from commutant_compiler.delimited import Schema, normalize_name, parse_table, read_text
from commutant_compiler.spec.graph_files import EDGE_COLUMN_NAMES, find_edge_columns

ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
ROLES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
TOTALS = ("total", "totals", "grand total", "sum")


def read_graph(nodes: Path, edges: Path, layout: Layout | None = None) -> Graph:
    layout = layout or Layout()
    table, id_column = _read_node_table(nodes, layout)
    index = _build_node_index(table, id_column)
    label_column = _find_column(table, layout.label_column, LABELS)
    codes, classes = encode_categories(
        [""] * len(index) if label_column is None else table.cells(label_column)
    )
    labels = torch.from_numpy(np.nan_to_num(codes, nan=UNLABELLED)).long()
    split_column = _find_column(table, None if layout.splits else layout.split_column, ["split"])
    if layout.splits:
        roles, named = _read_node_table(layout.splits, layout)
        _build_node_index(roles, named)
        only = {0, 1} - {named} if len(roles.header) == 2 and not layout.split_column else None
        position = only.pop() if only else _find_column(roles, layout.split_column, ["split"])
        if position is None:
            raise DataError(f"choose one of {format_names(roles.header)} in {roles.path} with --split-column")
        splits = _read_splits(roles, position, _get_node_indices(roles, named, index, nodes), labels)
    else:
        splits = {} if split_column is None else _read_splits(table, split_column, range(len(index)), labels)
    columns, notes = _read_attributes(table, {id_column, label_column, split_column}, layout)
    edge_table, endpoint_columns = _read_edge_table(edges, layout, index)
    if unread := [
        title
        for position, title in enumerate(edge_table.header)
        if title and position not in endpoint_columns
    ]:
        notes.append(f"left out of the edges: {format_names(unread)}")
    pairs = torch.tensor(
        [_get_node_indices(edge_table, end, index, nodes) for end in endpoint_columns], dtype=torch.int64
    )
    if not (pairs == len(index) - 1).any():
        _reject_footer(table, id_column)
    return Graph(nodes, table.cells(id_column), columns, pairs, labels, classes, splits, tuple(notes))


def _reject_footer(table: Table, id_column: int) -> None:
    """Raise if the last row, which no edge refers to, is a total, a note or a Markdown fence."""
    line, row = next(reversed(table.rows.items()))
    *other_ids, last_id = table.cells(id_column)
    location = f"{table.path}, line {line}: {last_id!r}"
    if normalize_name(last_id) in TOTALS:
        raise DataError(f"{location} looks like a row of totals; remove it")
    is_note = " " in last_id and not any(" " in other_id for other_id in other_ids)
    if sum(map(bool, row)) == 1 and (is_note or not any(map(str.isalnum, last_id))):
        raise DataError(f"{location} has no values and no edges, so it looks like a footer; remove it")


def _find_column(table: Table, given: str | None, default_names: Sequence[str]) -> int | None:
    titles = set(map(normalize_name, table.header))
    name = given or next((name for name in default_names if name in titles), None)
    return None if name is None else table.column(name)


def _read_node_table(path: Path, layout: Layout) -> tuple[Table, int]:
    def find_id_title(row: list[str]) -> str | None:
        titles = list(map(normalize_name, row))
        if layout.id_column and normalize_name(layout.id_column) in titles:
            return layout.id_column
        if layout.id_column and path != layout.splits:
            return None
        first_title = [title for title in titles if title][
            :1
        ]  # such as user_id, which is likelier than a name
        default_names = [*IDS[:-1], *(title for title in first_title if title.endswith(" id")), IDS[-1]]
        return next((name for name in default_names if name in titles), None)

    def find_columns(row: list[str]) -> list[int] | None:
        title = find_id_title(row)
        return [list(map(normalize_name, row)).index(normalize_name(title))] if title else None

    hint = "; name the nodes' ids with --id-column"
    table, _ = read_table(
        path, Schema((layout.id_column or "id",), find_columns, header_required=True, hint=hint)
    )
    return table, table.column(find_id_title(table.header))


def _build_node_index(table: Table, column: int) -> dict[str, int]:
    lines: dict[str, int] = {}
    for line, row in table.rows.items():
        if not row[column]:
            raise DataError(f"{table.path}, line {line} has no {table.header[column]!r}")
        if (first := lines.setdefault(strip_float_suffix(row[column]), line)) != line:
            raise DataError(f"{table.path}, line {line}: the node {row[column]!r} is on line {first} already")
    return {name: position for position, name in enumerate(lines)}


def _get_node_indices(table: Table, column: int, index: dict[str, int], nodes: Path) -> list[int]:
    parsed = [index.get(strip_float_suffix(cell)) for cell in table.cells(column)]
    if None in parsed:
        line, row = list(table.rows.items())[parsed.index(None)]
        reason = f"{nodes} has no node {row[column]!r}" if row[column] else "a node's id is missing"
        raise DataError(f"{table.path}, line {line}: {reason}")
    return parsed


def _read_edge_table(path: Path, layout: Layout, index: dict[str, int]) -> tuple[Table, list[int]]:
    column_names = tuple(map(normalize_name, layout.edge_columns or EDGE_COLUMN_NAMES[0]))

    def find_columns(row: list[str]) -> list[int] | None:
        titles = list(map(normalize_name, row))
        if layout.edge_columns:
            return list(map(titles.index, column_names)) if set(column_names) <= set(titles) else None
        is_id = [bool(re.search(r"(^| )(id|node)$", title)) for title in titles if title]
        return find_edge_columns(row) or ([0, 1] if is_id == [True, True] and all(titles[:2]) else None)

    schema = Schema(
        column_names,
        find_columns,
        header_required=bool(layout.edge_columns),
        hint="; --edge-columns selects other names",
        known_values=index,
        comments=not any(name.startswith(("#", "%")) for name in index),
    )
    parsed = parse_table(path, read_text(path), schema)
    if parsed.header:
        return Table(path, parsed.header, parsed.rows), parsed.column_indices
    column_count = max([2, *map(len, parsed.rows.values())])
    header = [*column_names, *(f"column {number}" for number in range(3, column_count + 1))]
    rows = {line: row + [""] * (column_count - len(row)) for line, row in parsed.rows.items()}
    return Table(path, header, rows), parsed.column_indices


def _read_splits(table: Table, column: int, nodes: Sequence[int], labels: Tensor) -> dict[str, Tensor]:
    members: dict[str, list[int]] = {"train": [], "val": [], "test": []}
    labelled = (labels != UNLABELLED).tolist()
    for (line, row), node in zip(table.rows.items(), nodes, strict=True):
        role = row[column].casefold()
        if role not in ROLES and role not in MISSING:
            raise DataError(f"{table.path}, line {line}: {row[column]!r} is not train, val, test or none")
        if role in ROLES and labelled[node]:
            members[ROLES[role]].append(node)
    return {role: torch.tensor(sorted(part), dtype=torch.int64) for role, part in members.items()}


def _read_attributes(
    table: Table, reserved: set[int | None], layout: Layout
) -> tuple[list[Column], list[str]]:
    kinds: dict[int, str] = {}
    for kind, names in ((ORDERED, layout.ordered), (CATEGORICAL, layout.categorical), ("", layout.ignore)):
        for name in names:
            if (position := table.column(name)) in reserved:
                raise DataError(f"{name!r} in {table.path} holds the ids, labels or splits, not an attribute")
            if kinds.setdefault(position, kind) != kind:
                raise DataError(f"{name!r} is under two of --ordered, --categorical and --ignore")
    columns, ignored = [], []
    notation = Notation(layout.decimal_comma, layout.date_format)
    for position, title in enumerate(table.header):
        if position in reserved or (not title and not any(table.cells(position))):
            continue
        # A column without a title is a data frame's row numbers.
        parsed = (
            read_columns(table, position, kinds.get(position), notation)
            if title and kinds.get(position) != ""
            else []
        )
        if position not in kinds and parsed and len(parsed[0].categories) == len(table.rows) > 2:
            ignored.append(f"{title} (no two nodes share a value)")
        elif parsed:
            columns += parsed
        else:
            ignored.append(
                f"{title} (empty)"
                if title and kinds.get(position) != ""
                else title or f"column {position + 1}"
            )
    return columns, [f"left out: {format_names(ignored)}"] * bool(ignored)


def main() -> None:
    parser = argparse.ArgumentParser(description="Say how a graph's CSV files are read.")
    parser.add_argument("nodes", type=Path)
    parser.add_argument("edges", type=Path)
    Layout.add_options(parser)
    options = parser.parse_args()
    try:
        print(read_graph(options.nodes, options.edges, Layout.of(options)).describe())
    except DataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
