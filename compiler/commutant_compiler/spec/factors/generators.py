"""The group that some permutations generate."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.factors.kind import FactorKind
from commutant_compiler.spec.group_fields import Point, Size, validate_field
from commutant_compiler.types.groups import Finite, Permutation


def _parse_generators(value: object, directory: Path | None) -> tuple[Finite, Any]:
    generators = validate_field(Annotated[list[Any], Field(min_length=1)], value, "generators")
    if all(isinstance(entry, int) for entry in generators):
        raise SpecError(
            "'generators' is a list of numbers, not of permutations",
            f"For a single generator, write [{_abbreviate_value(generators)}].",
        )
    checked: list[Permutation] = []
    for number, declared in enumerate(generators, start=1):
        name = f"generator {number}, {_abbreviate_value(declared)},"
        images = validate_field(Annotated[list[Point], Field(min_length=1)], declared, name[:-1])
        size = validate_field(Size, len(images), f"the length of generator {number}")
        if checked and size != len(checked[0]):
            raise SpecError(
                f"{name} has {size} entries, but the first has {len(checked[0])}",
                "List the image of every point, fixed points included.",
            )
        if missing := set(range(size)) - set(images):
            image, count = Counter(images).most_common(1)[0]
            cause = f"{image} appears {count} times" if count > 1 else f"{min(missing)} is missing"
            raise SpecError(
                f"{name} is not a permutation of 0 to {size - 1}: {cause}",
                "List the images of 0, 1, 2, ..., each once; [1, 2, 0] sends 0 to 1, 1 to 2 and 2 to 0.",
            )
        checked.append(tuple(images))
    return Finite(len(checked[0]), tuple(checked)), [list(images) for images in checked]


def _abbreviate_value(value: object) -> str:
    text = str(value)
    return text if len(text) <= 80 else f"{text[:76]} ..."


GENERATORS = FactorKind(
    "generators",
    Annotated[list[list[Point]], Field(min_length=1)],
    "Each list gives the images of 0, 1, 2, ...",
    _parse_generators,
)
