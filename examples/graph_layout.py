"""The options that say how a graph's files are read."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from csv_table import format_names

IDS = ("id", "node id", "nodeid", "node", "name")
LABELS = ("label", "class", "target", "y")


@dataclass(frozen=True)
class Layout:
    """The user's options for reading the files. Omitted options are inferred."""

    id_column: str | None = None
    label_column: str | None = None
    edge_columns: Sequence[str] | None = None
    splits: Path | None = None
    split_column: str | None = None
    ordered: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    decimal_comma: bool = False
    date_format: str | None = None

    @staticmethod
    def add_options(parser: argparse.ArgumentParser, prefix: str = "") -> None:
        """A `prefix` such as "test-" gives a second graph options of its own."""
        group = parser.add_argument_group(f"how the {prefix.replace('-', ' ')}files are read")

        def add(name: str, help_text: str, **keywords: object) -> None:
            group.add_argument(f"--{prefix}{name}", help=help_text, **keywords)

        add("id-column", f"default: the first of {format_names(IDS)}", metavar="NAME")
        add("label-column", f"default: the first of {format_names(LABELS)}", metavar="NAME")
        add("edge-columns", "default: source and target, or the like", nargs=2, metavar="NAME")
        add("splits", "a file of node ids and their splits, if the nodes' file has none", type=Path)
        add("split-column", "holds train, val or test; default: split", metavar="NAME")
        for name, help_text in (
            ("ordered", "columns whose order counts; default: numbers and dates"),
            ("categorical", "columns of names or codes; default: text, and 0 or 1"),
            ("ignore", "columns to leave out"),
        ):
            add(name, help_text, nargs="+", action="extend", default=[], metavar="NAME")
        add("decimal-comma", "read 1,5 as 1.5", action="store_true")
        add("date-format", "such as %%d/%%m/%%Y; default: ISO 8601", metavar="FORM")

    @classmethod
    def of(cls, options: argparse.Namespace, prefix: str = "") -> Layout:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(options, prefix.replace("-", "_") + name) for name in names})
