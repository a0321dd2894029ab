"""The `sizes` of a padded batch, and masks of its valid entries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from commutant.execution.binding.arguments import is_floating_or_complex, require_range
from commutant.execution.execution_plan import ExecutionPlan
from commutant_compiler.spec.messages import suggest_name
from commutant_compiler.types.groups import Axes, Group

Extents = dict[str, int]
AuxiliaryInputs = dict[str, torch.Tensor]


def _find_owner_positions(group: Group, axes: Axes) -> list[tuple[int, ...]]:
    """For each index, the positions of its enclosing indices, outermost first."""
    chains: list[tuple[int, ...]] = []
    for owner in group.owners(axes):
        chains.append(() if owner is None else (*chains[owner], owner))
    return chains


class ValidMask:
    """Masks the entries of a tensor [batch, *axes] that are not padding."""

    def __init__(self, group: Group, axes: Axes) -> None:
        self._axes, self._owners = axes, _find_owner_positions(group, axes)

    def __call__(self, extents: Extents, sizes: AuxiliaryInputs) -> torch.Tensor | None:
        """A Boolean tensor that broadcasts to that shape, or None if no axis is padded."""
        mask, positions = None, range(len(self._axes))
        for position, axis in enumerate(self._axes):
            if axis in sizes:
                owners = self._owners[position]
                limit = sizes[axis][(slice(None), *[slice(None) if p in owners else None for p in positions])]
                index = torch.arange(extents[axis], device=limit.device)
                valid = index[(..., *[None for _ in positions[position + 1 :]])] < limit
                mask = valid if mask is None else mask & valid
        return mask


class SizeReader:
    """Converts the user's `sizes` to validated int64 tables."""

    def __init__(self, execution_plan: ExecutionPlan) -> None:
        group = execution_plan.group
        outer = {
            axis: tuple(axes[position] for position in chain)
            for axes in (value_type.axes for value_type in execution_plan.inputs.values())
            for axis, chain in zip(axes, _find_owner_positions(group, axes), strict=True)
        }
        self._fixed = set(group.axes) - set(group.select_dynamic_axes(group.axes))
        outermost_first = sorted(outer.keys() - self._fixed, key=lambda axis: (len(outer[axis]), axis))
        self._tables = {
            axis: (("batch", *outer[axis]), ValidMask(group, outer[axis])) for axis in outermost_first
        }

    def __call__(self, given: Any, extents: Extents, device: torch.device) -> AuxiliaryInputs:
        if not isinstance(given, dict | Mapping):
            raise TypeError(
                f"sizes must be a dict from axis name to sizes, such as {{'n': [3, 5]}}, "
                f"not a {type(given).__name__}"
            )
        for axis in given:
            if axis not in self._tables:
                raise self._create_axis_error(axis)
        sizes: AuxiliaryInputs = {}
        for axis, (dims, mask) in self._tables.items():
            if axis in given:
                table = _convert_sizes(given[axis], axis, dims, [extents[dim] for dim in dims])
                if len(dims) > 1 and (valid := mask(extents, sizes)) is not None:
                    table = torch.where(valid, table.to(device), 0)
                require_range(
                    table, extents[axis], f"sizes['{axis}']", f"the inputs' length on axis '{axis}'"
                )
                sizes[axis] = table.to(
                    device, non_blocking=table is not given[axis] and table.is_cpu
                ).contiguous()
        return sizes

    def _create_axis_error(self, axis: object) -> ValueError:
        if axis in self._fixed:
            return ValueError(
                f"sizes names axis {axis!r}, whose size the group fixes, so it cannot be padded"
            )
        remedy = suggest_name(axis, self._tables, "The axes that can be padded are")
        return ValueError(f"sizes names axis {axis!r}, which no input has. {remedy}")


def _convert_sizes(given: Any, axis: str, dims: Axes, shape: list[int]) -> torch.Tensor:
    if isinstance(given, torch.Tensor):
        table = given
    else:
        try:
            table = torch.tensor(given, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"sizes[{axis!r}] must be a tensor or nested lists "
                f"of shape {shape} ([{', '.join(dims)}]): {error}"
            ) from None
    if table.numel() == 0 and 0 in shape:
        return table.new_zeros(shape, dtype=torch.int64)
    if is_floating_or_complex(table) or table.dtype is torch.bool:
        raise TypeError(f"sizes[{axis!r}] must hold integers, but has dtype {table.dtype}")
    if list(table.shape) != shape:
        raise ValueError(
            f"sizes[{axis!r}] has shape {list(table.shape)}, but needs {shape} ([{', '.join(dims)}])"
        )
    return table.long()
