"""The factors that are determined by their size: cyclic, dihedral and trivial."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from commutant_compiler.spec.factors.kind import FactorKind
from commutant_compiler.spec.group_fields import Size, validate_field
from commutant_compiler.types.groups import Finite


def create_sized_kind(word: str, description: str, group_on: Callable[[int], Finite]) -> FactorKind[Finite]:
    def read(value: object, directory: Path | None) -> tuple[Finite, int]:
        size = validate_field(Size, value, word)
        return group_on(size), size

    return FactorKind(word, Size, description, read)


CYCLIC = create_sized_kind("cyclic", "The rotations of this many points.", Finite.cyclic)
DIHEDRAL = create_sized_kind(
    "dihedral", "The rotations and reflections of this many points.", Finite.dihedral
)
TRIVIAL = create_sized_kind("trivial", "This many points, with no symmetry.", Finite.trivial)
