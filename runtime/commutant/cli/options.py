"""Arguments and exit statuses that the commands share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from commutant.backends import NAMES
from commutant_compiler.spec.messages import suggest_name

PROPERTY_FAILED, BAD_INPUT = 1, 2

SpecArgument = Annotated[
    str, typer.Argument(metavar="SPEC", help="A YAML file, or a name from `commutant specs`.")
]

if TYPE_CHECKING:
    Backend = str
else:
    Backend = StrEnum("Backend", NAMES)


def parse_sizes(entries: Sequence[str] | None, names: Sequence[str]) -> dict[str, int]:
    """The values of `--size`: each is `n=32`, or several such with commas between."""
    sizes = {}
    for entry in (part for joined in entries or () for part in joined.split(",")):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", entry)
        if not match:
            raise typer.BadParameter(f"{entry!r} is not of the form n=32.", param_hint="--size")
        if match[1] not in names:
            suggestion = suggest_name(match[1], names)
            raise typer.BadParameter(
                f"{match[1]!r} is not sized at call time. {suggestion}", param_hint="--size"
            )
        sizes[match[1]] = int(match[2])
    return sizes
