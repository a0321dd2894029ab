"""The `group` of a spec."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.factors import FACTORS, WORDS
from commutant_compiler.spec.factors.kind import build_factor_schema, read_one_of
from commutant_compiler.spec.factors.within import check_nesting
from commutant_compiler.spec.limits import MAX_AXES
from commutant_compiler.types.groups import Factor, Group, Symmetric


def build_group_schema() -> Any:
    factor = Literal[tuple(WORDS)] | build_factor_schema(
        "FactorSpec", "The group that acts on one axis.", FACTORS
    )
    return str | dict[str, factor]  # type: ignore[valid-type]


def parse_group(value: object, directory: Path | None) -> tuple[Group, Any]:
    """Return the group, and its serialized form with graph files inlined.

    Graph files are relative to `directory`. If it is None, as for a checkpoint, they are rejected.
    """
    if isinstance(value, str):
        return Group(tuple((axis, Symmetric()) for axis in _parse_product_axes(value))), value
    if not isinstance(value, Mapping) or not value:
        raise SpecError(
            f"the group is {value!r}",
            "Give a product such as 'S_n x S_r', or a mapping from axis name to factor.",
        )
    _check_axis_count(len(value))
    factors, serialized = {}, {}
    for axis, declared in value.items():
        _check_axis_name(axis)
        try:
            factors[axis], serialized[axis] = _parse_factor(declared, directory)
        except SpecError as error:
            raise SpecError(f"axis '{axis}': {error.cause}", error.remedy) from None
    for axis in factors:
        check_nesting(axis, factors)
    return Group(tuple(factors.items())), serialized


def _parse_factor(value: object, directory: Path | None) -> tuple[Factor, Any]:
    if isinstance(value, str) and value in WORDS:
        return WORDS[value], value
    return read_one_of(FACTORS, value, directory, list(WORDS))


def _parse_product_axes(product: str) -> list[str]:
    axes = []
    for factor in re.split(r"\s*[x×]\s*(?=S_)", product.strip()):
        match = re.fullmatch(r"S_([A-Za-z_]\w*)", factor)
        if not match:
            raise SpecError(
                f"'{factor}' in the group '{product}' is not of the form S_<axis name>",
                "Write a product such as 'S_n x S_r', whose sizes are dynamic, "
                "or a mapping such as {n: symmetric, t: {cyclic: 6}}.",
            )
        _check_axis_name(match[1])
        if match[1] in axes:
            raise SpecError(f"the group '{product}' names axis '{match[1]}' twice", "Name each axis once.")
        axes.append(match[1])
        _check_axis_count(len(axes))
    return axes


def _check_axis_count(count: int) -> None:
    if count > MAX_AXES:
        raise SpecError(f"the group has more axes than the limit of {MAX_AXES}", "Declare fewer axes.")


def _check_axis_name(axis: object) -> None:
    if not (isinstance(axis, str) and axis.isascii() and axis.isidentifier()) or axis == "batch":
        raise SpecError(
            f"{axis!r} cannot name an axis",
            "Use ASCII letters, digits and '_', with no digit first. The name 'batch' is reserved.",
        )
