"""The reader of delimited text: triples, CSV tables, TU files and edge lists.

The `csv` module parses the fields. This module chooses the delimiter and locates the header. Each format
supplies a `Schema`, and validates the values itself.
"""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = "\t;|,"  # in order of precedence; whitespace applies if the file uses none of them
WHITESPACE = " "
SAMPLE_LINE_COUNT = 200  # the lines that are searched for the header and the delimiter
# A line that starts with # or %, unless that is a spreadsheet's error value such as #N/A or #REF!.
COMMENT_LINE = re.compile(r"[ \t]*(%|#(?!N/A|[A-Z/0]+[!?]))")

Rows = dict[int, list[str]]  # the fields of each non-empty row, by the number of its first line


class DataError(ValueError):
    """Invalid input data. The message names the file and, where there is one, the line."""


@dataclass(frozen=True)
class Schema:
    """The columns that a format needs, and the syntax that it allows."""

    column_names: tuple[str, ...]  # a row with exactly these names is always a header
    find_columns: Callable[[list[str]], list[int] | None]  # their indices, if the fields are a header
    header_required: bool = False
    hint: str = ""  # ends the error messages about the header
    header_words: Container[str] = ()  # normalized names that are more likely in a header than in data
    known_values: Container[str] = ()  # values that another file has shown to be data
    headerless_delimiters: str = DELIMITERS
    comments: bool = False
    literal_quotes: bool = False  # whether quotes are ordinary characters between tabs or spaces
    numeric_rows: bool = False  # whether columns of numbers exclude names, which makes such a row a header


@dataclass(frozen=True)
class ParsedTable:
    header: list[str] | None
    column_indices: list[int]  # of `Schema.column_names`
    rows: Rows  # under a header, each has the header's length
    delimiter: str


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Read a UTF-8 file, gzipped if its name ends in .gz. Every line ending becomes a newline."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(-1 if max_bytes is None else max_bytes + 1)
        if max_bytes is not None and len(content) > max_bytes:
            raise DataError(f"{path}: its content exceeds the limit of {max_bytes // 2**20} MiB")
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line_number}: cannot decode it; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if "\0" in text:
        raise DataError(f"{path}: it contains NUL bytes; save the file as UTF-8")
    return io.StringIO(text, newline=None).read()


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix that precedes an optional .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def normalize_name(name: str) -> str:
    """Return a column name without differences of case, spacing, underscores and hyphens."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def parse_rows(path: Path, text: str) -> Rows:
    """Parse a format that never has a header. `path` is for error messages."""
    lines = _split_lines(text, comments=True)
    return _parse_lines(path, lines, _detect_delimiter(lines, DELIMITERS), literal_quotes=False)


def parse_table(path: Path, text: str, schema: Schema) -> ParsedTable:
    """Parse a table. Its header gives the delimiter, and the lines above the header are a title.

    Raises `DataError` if the first row can be a header as well as data. `path` is for error messages.
    """
    lines = _split_lines(text, schema.comments)
    if (location := _find_header(lines, schema)) and (
        table := _parse_at_header(path, lines, schema, *location)
    ):
        return table
    if schema.header_required:
        names = " and ".join(map(repr, schema.column_names))
        raise DataError(f"no row of {path} has a column named {names}{schema.hint}")
    return _parse_headerless(path, lines, schema)


def _split_lines(text: str, comments: bool) -> list[str]:
    # str.splitlines() would also split at characters that a name may contain, such as U+2028.
    return ["\n" if comments and COMMENT_LINE.match(line) else line for line in io.StringIO(text)]


def _remove_quoted_text(line: str) -> str:
    return re.sub(r'"[^"\t]*"', "", line)


def _detect_delimiter(lines: list[str], candidates: str) -> str:
    """Return the candidate that occurs on most lines, or `WHITESPACE` if that is under half of them."""
    non_empty = filter(None, map(str.strip, lines))
    sample = [_remove_quoted_text(line) for line in itertools.islice(non_empty, SAMPLE_LINE_COUNT)]
    line_counts = {candidate: sum(candidate in line for line in sample) for candidate in candidates}
    delimiter = max(candidates, key=line_counts.__getitem__)
    return delimiter if 2 * line_counts[delimiter] >= len(sample) else WHITESPACE


def _create_reader(lines: Iterable[str], delimiter: str, literal_quotes: bool, strict: bool) -> Reader:
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    quote = None if literal_quotes and delimiter.isspace() else '"'
    return csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split a line that may be a title, and so need not be valid CSV."""
    reader = _create_reader([line[: csv.field_size_limit()]], delimiter, literal_quotes=False, strict=False)
    return [field.strip() for field in next(reader)]


def _parse_lines(path: Path, lines: list[str], delimiter: str, literal_quotes: bool, start: int = 0) -> Rows:
    reader = _create_reader(lines[start:], delimiter, literal_quotes, strict=True)
    rows, line_number = {}, start + 1
    try:
        for row in reader:
            if any(fields := [field.strip() for field in row]):
                rows[line_number] = fields
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line_number}: {error}; check its quotes") from None
    return rows


def _find_header(lines: list[str], schema: Schema) -> tuple[int, str, list[int]] | None:
    """Return the line index, delimiter and column indices of the first row that `schema` takes as a header.

    Whitespace is tried last, because a title such as "Node list" can contain the name of a column.
    """
    sample = list(enumerate(map(_remove_quoted_text, lines[:SAMPLE_LINE_COUNT])))
    candidates = [(index, max(",;|\t", key=line.count)) for index, line in sample]
    candidates += [(index, WHITESPACE) for index, line in sample if not set(line.strip()) & set(DELIMITERS)]
    for index, delimiter in candidates:
        if column_indices := schema.find_columns(_split_line(lines[index], delimiter)):
            return index, delimiter, column_indices
    return None


def _parse_at_header(
    path: Path, lines: list[str], schema: Schema, index: int, delimiter: str, column_indices: list[int]
) -> ParsedTable | None:
    """Return None if line `index` is a row of data whose values happen to be column names."""
    header = _split_line(lines[index], delimiter)
    rows = _parse_lines(path, lines, delimiter, schema.literal_quotes, index)
    header_row = rows.pop(index + 1)
    # Concatenated files repeat the header.
    rows = {line_number: row for line_number, row in rows.items() if row != header_row}
    if not schema.header_required:
        names = [header[column] for column in column_indices]
        is_canonical = tuple(map(normalize_name, names)) == schema.column_names
        values = {value for row in rows.values() for value in row}
        for line_number, line in enumerate(lines[:index], start=1):
            fields = list(filter(None, _split_line(line, delimiter)))
            if len(fields) >= len(names) and not is_canonical:
                return None
            if len(fields) >= len(names) and values.intersection(fields):
                raise DataError(f"{path}, line {line_number}: data precedes the header on line {index + 1}")
        # Only the node columns count: a relation such as `type` often equals the name of its column.
        if not is_canonical and any(_matches_value(name, values, schema) for name in (names[0], names[-1])):
            raise _create_ambiguity_error(path, index + 1, header, schema)
    for line_number, row in rows.items():
        if any(row[len(header) :]):
            raise DataError(
                f"{path}, line {line_number} has {len(row)} fields, but the header has {len(header)}"
            )
        row[:] = row[: len(header)] + [""] * (len(header) - len(row))
    return ParsedTable(header, column_indices, rows, delimiter)


def _parse_headerless(path: Path, lines: list[str], schema: Schema) -> ParsedTable:
    delimiter = _detect_delimiter(lines, schema.headerless_delimiters)
    rows = _parse_lines(path, lines, delimiter, schema.literal_quotes)
    column_count = len(schema.column_names)
    _remove_title(rows, column_count)
    # Whitespace also separates fields in a row without the delimiter: typed files mix tabs and spaces.
    if not schema.literal_quotes:
        rows = {number: row[0].split() if len(row) == 1 else row for number, row in rows.items()}
    used_columns = sorted({column for row in rows.values() for column, field in enumerate(row) if field})
    if len(used_columns) < max(map(len, rows.values()), default=0):
        for row in rows.values():
            row[:] = [row[column] for column in used_columns if column < len(row)]
    column_indices = list(range(column_count))
    if len(rows) > 1:
        (line_number, first_row), *others = rows.items()
        body = [row for _, row in others]
        if schema.numeric_rows and _is_text_above_numbers(first_row, body, column_count):
            if len(first_row) > column_count and normalize_name(first_row[0]) in ("", "id", "index", "edge"):
                names = " and ".join(map(repr, schema.column_names))
                raise DataError(f"{path}: its first column numbers the rows, so name two columns {names}")
            del rows[line_number]
        elif len(first_row) >= column_count and not _resembles_data(first_row, body, schema):
            raise _create_ambiguity_error(path, line_number, first_row, schema)
    return ParsedTable(None, column_indices, rows, delimiter)


def _remove_title(rows: Rows, column_count: int) -> None:
    """Remove the single-field rows that precede an empty row and the data, unless one could be a record."""
    title = list(itertools.takewhile(lambda number: sum(map(bool, rows[number])) == 1, rows))
    if not title or len(title) == len(rows) or title[-1] + 1 in rows:
        return
    word_lists = [re.findall(rf"[^\s{DELIMITERS}]+", "".join(rows[number])) for number in title]
    if not any(
        len(words) == column_count or all(map(is_integer, words[:column_count])) for words in word_lists
    ):
        for number in title:
            del rows[number]


def is_integer(field: str) -> bool:
    """Return whether `field` is an integer in any notation. NumPy saves 1 as 1.000e+00."""
    return bool(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", field)) and float(field).is_integer()


def _is_text_above_numbers(first_row: list[str], body: list[list[str]], column_count: int) -> bool:
    return not any(map(is_integer, first_row[:column_count])) and all(
        all(map(is_integer, row[:column_count])) for row in body
    )


def _get_value_pattern(value: str) -> str:
    """Return what identifiers of one scheme share: the prefix of /m/0d05 or wd:Q5, or the Q of Q42."""
    namespace = re.match(r"[^/:]*[/:]", value)
    return namespace[0] if namespace else re.sub(r"\d+", "0", value)


def _matches_value(field: str, values: set[str], schema: Schema) -> bool:
    if field in values or field in schema.known_values:
        return True
    return _get_value_pattern(field) in map(_get_value_pattern, values)


def _resembles_data(first_row: list[str], body: list[list[str]], schema: Schema) -> bool:
    """Return whether more fields of `first_row` match other values than are unmatched header words."""
    column_count = len(schema.column_names)
    values = {value for row in body for value in row[:column_count]}
    match_count = header_word_count = 0
    for field in first_row[:column_count]:
        if _matches_value(field, values, schema):
            match_count += 1
        elif normalize_name(field) in schema.header_words:
            header_word_count += 1
    return match_count > header_word_count


def _create_ambiguity_error(path: Path, line_number: int, row: Sequence[str], schema: Schema) -> DataError:
    return DataError(
        f"{path}, line {line_number}: cannot tell whether {' '.join(row).strip()[:80]!r} is a header, a "
        f"title or data. Start the file with a header that names the columns "
        f"{', '.join(schema.column_names)}, in the file's order and with its delimiter{schema.hint}"
    )
