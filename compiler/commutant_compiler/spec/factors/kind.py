"""The interface of a factor kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.options import Options


@dataclass(frozen=True)
class FactorKind[Read]:
    """A factor that is written `{word: argument}`."""

    word: str
    argument: Any  # its type, for the JSON Schema
    description: str
    # Maps (argument, base directory of its files) to (factor, argument with its files inlined).
    read: Callable[[object, Path | None], tuple[Read, Any]]


def read_one_of[Read](
    kinds: Sequence[FactorKind[Read]], value: object, directory: Path | None, words: Sequence[str] = ()
) -> tuple[Read, Any]:
    """Parse `value` with the matching one of `kinds`. `words` lists the other valid values, for errors."""
    for kind in kinds:
        if isinstance(value, Mapping) and list(value) == [kind.word]:
            factor, serialized = kind.read(value[kind.word], directory)
            return factor, {kind.word: serialized}
    description = (
        "{" + ", ".join(f"{key}: ..." for key in value) + "}" if isinstance(value, Mapping) else repr(value)
    )
    others = "".join(f"{word!r}, " for word in words) + ("or " if words else "")
    keys = ", ".join(kind.word for kind in kinds)
    raise SpecError(
        f"{description} is not a valid group factor",
        f"Write {others}a mapping such as {{cyclic: 6}} with one of these keys: {keys}.",
    )


def build_factor_schema(name: str, description: str, kinds: Sequence[FactorKind[Any]]) -> Any:
    fields: dict[str, Any] = {
        kind.word: (kind.argument | None, Field(None, description=kind.description)) for kind in kinds
    }
    return create_model(name, __base__=Options, __doc__=f"{description} Give exactly one key.", **fields)
