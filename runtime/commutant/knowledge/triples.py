"""Reading files of triples: delimited `head relation tail` rows, or N-Triples."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from commutant_compiler.delimited import (
    DELIMITERS,
    WHITESPACE,
    DataError,
    Schema,
    get_format_suffix,
    normalize_name,
    parse_table,
    read_text,
)

# Names for each column, without a suffix such as "_id". The first two win if a header has several.
COLUMN_NAMES = (
    ("head", "subject", "source", "src", "from", "start", "node1", "entity1", "subj", "h", "s"),
    (
        *("relation", "predicate", "relationship", "property", "rel", "pred"),
        *("type", "edge", "metaedge", "label", "r", "p"),
    ),
    (
        *("tail", "object", "target", "destination", "dst", "dest", "to", "end"),
        *("node2", "entity2", "obj", "t", "o"),
    ),
)
HEADER_WORDS = frozenset(name for names in COLUMN_NAMES for name in names if len(name) > 1)
DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", WHITESPACE: "spaces"}
QUOTED_NAME = re.compile(r'"((?:[^"]|"")*)"')
_IRI = r"<[^<>\s]*>"
_RESOURCE = rf"{_IRI}|_:[^\s<>]*[^\s<>.]"
_LITERAL = rf'"(?:[^"\\]|\\.)*"(?:@[A-Za-z0-9-]+|\^\^{_IRI})?'
N_TRIPLES_STATEMENT = re.compile(rf"({_RESOURCE})\s*({_IRI})\s*({_RESOURCE}|{_LITERAL})\s*\.\s*(?:#.*)?")


class KnowledgeError(ValueError):
    """An invalid file of triples, name or query."""


class Triple(NamedTuple):
    head: str
    relation: str
    tail: str


def read_triples(path: str | os.PathLike[str], known_names: Container[str] = ()) -> list[Triple]:
    """Return the triples of a UTF-8 file, which may be gzipped, in order.

    A first row that contains one of `known_names`, such as the entities of the graph that the file has
    queries for, is taken as a triple even if no other row shares a name with it.
    """
    path = Path(path)
    try:
        text = read_text(path)
        first_statement = re.search(r"^[ \t]*([^#\s].*)", text, re.MULTILINE)
        if get_format_suffix(path) == ".nt" or (
            first_statement and N_TRIPLES_STATEMENT.fullmatch(first_statement[1])
        ):
            return _parse_n_triples(path, text)
        return _parse_delimited_triples(path, text, known_names)
    except DataError as error:
        raise KnowledgeError(str(error)) from error.__cause__


def _parse_n_triples(path: Path, text: str) -> list[Triple]:
    """Each term is a name as it is written, with its angle brackets or quotes."""
    triples = []
    for line_number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if statement := N_TRIPLES_STATEMENT.fullmatch(line):
            triples.append(Triple(*statement.groups()))
        elif line and not line.startswith("#"):
            raise DataError(
                f"{path}, line {line_number}: expected the N-Triples statement "
                f"'<subject> <predicate> <object> .', but found {line[:200]!r}"
            )
    return triples


def _parse_delimited_triples(path: Path, text: str, known_names: Container[str]) -> list[Triple]:
    schema = Schema(
        Triple._fields,
        functools.partial(_find_columns, path),
        header_words=HEADER_WORDS,
        known_values=known_names,
        headerless_delimiters=DELIMITERS if get_format_suffix(path) == ".csv" else "\t",
        literal_quotes=True,
    )
    table = parse_table(path, text, schema)
    rows = []
    for line_number, row in table.rows.items():
        names = list(filter(None, [row[index] for index in table.column_indices] if table.header else row))
        if len(names) != 3:
            hint = " Use tabs if names contain spaces or commas." if table.delimiter == WHITESPACE else ""
            if len(names) > 3:
                hint += " If there are other columns, add a header that names head, relation and tail."
            raise DataError(
                f"{path}, line {line_number}: expected head, relation and tail separated by "
                f"{DELIMITER_NAMES[table.delimiter]}, but found {len(names)} in "
                f"{table.delimiter.join(row)[:200]!r}.{hint}"
            )
        rows.append(names)
    # Between tabs or spaces, a quotation mark may be part of a name, but not of every name.
    if table.delimiter.isspace() and all(QUOTED_NAME.fullmatch(name) for names in rows for name in names):
        rows = [[name[1:-1].replace('""', '"') for name in names] for names in rows]
    return [Triple(*names) for names in rows]


def _find_columns(path: Path, fields: list[str]) -> list[int] | None:
    """Return the indices of head, relation and tail, if `fields` is a header."""
    names = [normalize_name(field).replace(" ", "").lstrip(":?#") for field in fields]
    stems = [re.sub(r"(?<=..)(id|name|entity|node|type)$", "", name) for name in names]
    candidates = [[index for index, stem in enumerate(stems) if stem in column] for column in COLUMN_NAMES]
    if not all(candidates):
        return None
    column_indices = []
    for indices, column in zip(candidates, COLUMN_NAMES, strict=True):
        preferred = [index for index in indices if names[index] in column[:2]] or indices
        if len(preferred) > 1:
            choices = " or ".join(repr(fields[index]) for index in preferred)
            raise DataError(
                f"{path}: the {column[0]} may be the column {choices}; name only one {column[0]!r}"
            )
        column_indices += preferred
    return column_indices
