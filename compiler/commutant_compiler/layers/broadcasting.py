"""Broadcasting between tensors that have different axes."""

from __future__ import annotations

import itertools
from collections import Counter

from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Axes, Group

# For each of a tensor's axes, the position of the corresponding result axis.
Placement = tuple[int, ...]


def align_axes(group: Group, tensors: list[Axes], onto: Placement | None) -> tuple[Axes, list[Placement]]:
    """Return the result axes and each tensor's placement. `onto` applies to the tensors with fewer axes.

    If all have the same order, it applies to those after the first, and transposes them.
    """
    target = max(tensors, key=len)
    for axes in tensors:
        if Counter(axes) - Counter(target):
            raise SpecError(
                f"{_format_axes(target)} and {_format_axes(axes)} cannot be joined: "
                "neither has all the other's axes",
                "Map one of them to the axes of both with a `linear` layer first.",
            )
    smaller = any(len(axes) < len(target) for axes in tensors)
    placements = []
    for number, axes in enumerate(tensors):
        movable = 0 < len(axes) < len(target) if smaller else number > 0
        if onto is not None and movable:
            placements.append(_validate_placement(group, axes, target, onto))
        else:
            placements.append(_infer_placement(group, axes, target))
    if onto and smaller and not any(0 < len(axes) < len(target) for axes in tensors):
        raise SpecError("'onto' has no axis to place, since the smaller value has none", "Remove it.")
    return target, placements


def _format_axes(axes: Axes) -> str:
    return f"[{', '.join(axes)}]"


def _list_placements(group: Group, axes: Axes, target: Axes) -> list[Placement]:
    """Return the placements of `axes` in `target` that preserve axis names and `within` owners."""
    owners, target_owners = group.owners(axes), group.owners(target)
    placements = [
        placement
        for placement in itertools.permutations(range(len(target)), len(axes))
        if all(
            target[position] == axis
            and target_owners[position] == (None if owner is None else placement[owner])
            for position, axis, owner in zip(placement, axes, owners, strict=True)
        )
    ]
    if not placements:
        raise SpecError(
            f"{_format_axes(axes)} cannot broadcast to {_format_axes(target)}: inner axes have other owners",
            "Map it to the other's axes with a `linear` layer first.",
        )
    return placements


def _format_choices(placements: list[Placement]) -> str:
    choices = [
        f"`onto: {placement[0] if len(placement) == 1 else list(placement)}`" for placement in placements
    ]
    return " or ".join(choices[:6]) + (" and so on" if len(choices) > 6 else "")


def _validate_placement(group: Group, axes: Axes, target: Axes, onto: Placement) -> Placement:
    placements = _list_placements(group, axes, target)
    if onto not in placements:
        raise SpecError(
            f"'onto' cannot place {_format_axes(axes)} at the positions {list(onto)} of "
            f"{_format_axes(target)}",
            f"Write {_format_choices(placements)}.",
        )
    return onto


def _infer_placement(group: Group, axes: Axes, target: Axes) -> Placement:
    if axes == target:
        return tuple(range(len(target)))
    # Indices of one axis keep their order, as they do between equal types.
    placements = _list_placements(group, axes, target)
    pairs = [(a, b) for a, b in itertools.combinations(range(len(axes)), 2) if axes[a] == axes[b]]
    ordered = [p for p in placements if all(p[a] < p[b] for a, b in pairs)] or placements
    if len(ordered) > 1:
        raise SpecError(
            f"it is ambiguous which axes of {_format_axes(target)} correspond to {_format_axes(axes)}",
            f"Select them with {_format_choices(ordered)}.",
        )
    return ordered[0]
