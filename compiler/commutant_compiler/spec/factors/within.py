"""A wreath product."""

from __future__ import annotations

from pathlib import Path

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.factors.kind import FactorKind
from commutant_compiler.spec.group_fields import validate_field
from commutant_compiler.types.groups import Factor, Finite, Within


def _parse_within(value: object, directory: Path | None) -> tuple[Within, str]:
    outer = validate_field(str, value, "within")
    return Within(outer), outer


WITHIN = FactorKind("within", str, "The axis whose elements each own a copy of this one.", _parse_within)


def check_nesting(axis: str, factors: dict[str, Factor]) -> None:
    chain = [axis]
    while isinstance(factor := factors[chain[-1]], Within):
        cause = f"axis '{chain[-1]}' lies within '{factor.outer}'"
        if factor.outer not in factors:
            raise SpecError(f"{cause}, which is not an axis", f"The axes are {', '.join(factors)}.")
        if factor.outer in chain:
            raise SpecError(f"{cause}, and so within itself", "Make the outermost axis 'symmetric'.")
        if isinstance(factors[factor.outer], Finite):
            raise SpecError(
                f"{cause}, which has a fixed size; an outer axis must have a dynamic size",
                "If both sizes are fixed, use one axis: the automorphisms of a graph with a leaf for each "
                "inner element, or the generators of the wreath product. Otherwise make the outer axis "
                "'symmetric', which keeps your symmetries and more.",
            )
        chain.append(factor.outer)
