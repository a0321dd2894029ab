"""The `candidates` factor: groups among which a model learns to select."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.factors.kind import FactorKind, build_factor_schema, read_one_of
from commutant_compiler.spec.group_fields import validate_field
from commutant_compiler.types.groups import Finite

MAX_CANDIDATES = 12


def create_candidates_kind(kinds: Sequence[FactorKind[Finite]]) -> FactorKind[Finite]:
    finite = build_factor_schema("FiniteSpec", "A permutation group on a fixed number of points.", kinds)
    description = "Named groups on the same points. The model learns which of them to keep."
    return FactorKind("candidates", dict[str, finite], description, partial(_parse_candidates, kinds))  # type: ignore[valid-type]


def _parse_candidates(
    kinds: Sequence[FactorKind[Finite]], value: object, directory: Path | None
) -> tuple[Finite, Any]:
    declared = validate_field(dict[str, Any], value, "candidates")
    if not 1 <= len(declared) <= MAX_CANDIDATES:
        raise SpecError(f"there are {len(declared)} candidates", f"List from 1 to {MAX_CANDIDATES}.")
    candidates, serialized = {}, {}
    for name, group in declared.items():
        try:
            candidates[name], serialized[name] = read_one_of(kinds, group, directory)
        except SpecError as error:
            raise SpecError(f"candidate '{name}': {error.cause}", error.remedy) from None
    (first, size), *others = ((name, candidate.size) for name, candidate in candidates.items())
    for name, other in others:
        if other != size:
            raise SpecError(
                f"candidate '{name}' acts on {other} points, but '{first}' acts on {size}",
                "Give all candidates the same points.",
            )
    return Finite(size, (), "candidates", candidates=tuple(candidates.items())), serialized
