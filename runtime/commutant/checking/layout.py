"""The shape of a batch: each axis's length, and which entries are padding."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from commutant_compiler.types.groups import Axes, Finite, Group, Within
from commutant_compiler.types.tensors import TensorType


def get_outer_axes(group: Group, axis: str) -> Axes:
    """The axes that `axis` lies within, outermost first."""
    factor = group[axis]
    return (*get_outer_axes(group, factor.outer), factor.outer) if isinstance(factor, Within) else ()


@dataclass(frozen=True, eq=False)
class Layout:
    """`lengths` has the dynamic axes, and `sizes` a table [batch, *outer axes] for each padded one."""

    group: Group = field(repr=False)
    batch: int
    lengths: dict[str, int]
    sizes: dict[str, torch.Tensor]

    def length(self, axis: str) -> int:
        factor = self.group[axis]
        return factor.size if isinstance(factor, Finite) else self.lengths[axis]

    def shape(self, axes: Axes) -> tuple[int, ...]:
        """[batch, *axes], without the channels."""
        return (self.batch, *map(self.length, axes))

    def get_tensor_shape(self, value: TensorType) -> list[int]:
        return [*self.shape(value.axes), *([] if value.categories else [value.channels])]

    def get_valid_sizes(self, axis: str) -> torch.Tensor:
        """The table of sizes of any axis, padded or not. It is zero within an outer axis's padding."""
        outer = get_outer_axes(self.group, axis)
        return self.sizes.get(axis, torch.tensor(self.length(axis))) * self.mask(outer)

    def indices(self, axes: Axes) -> list[tuple[torch.Tensor, ...]]:
        """For each axis, the grids of the batch, of its owners and of its own index, ready to broadcast."""
        batch, *grids = torch.meshgrid(*map(torch.arange, self.shape(axes)), indexing="ij")
        paths: list[tuple[torch.Tensor, ...]] = []
        for grid, owner in zip(grids, self.group.owners(axes), strict=True):
            paths.append((*((batch,) if owner is None else paths[owner]), grid))
        return paths

    def mask(self, axes: Axes) -> torch.Tensor:
        """True at the valid entries of a tensor [batch, *axes]."""
        valid_mask = torch.ones(self.shape(axes), dtype=torch.bool)
        for axis, (*outer_indices, index) in zip(axes, self.indices(axes), strict=True):
            if axis in self.sizes:
                valid_mask &= index < self.sizes[axis][tuple(outer_indices)]
        return valid_mask

    def fill(self, tensor: torch.Tensor, axes: Axes, padding: float | torch.Tensor) -> torch.Tensor:
        """`tensor` with its padding replaced."""
        if not self.sizes:
            return tensor
        valid_mask = self.mask(axes).to(tensor.device)
        return torch.where(
            valid_mask.reshape(valid_mask.shape + (1,) * (tensor.ndim - valid_mask.ndim)), tensor, padding
        )

    def select_element(self, element: int) -> Layout:
        """One batch element, with its padding."""
        sizes = {axis: table[element : element + 1] for axis, table in self.sizes.items()}
        return Layout(self.group, 1, self.lengths, sizes)

    def trim_padding(self) -> Layout:
        """The same valid entries, with minimal padding. `sizes` is empty if none is left."""
        lengths = {
            axis: max(self.get_valid_sizes(axis).flatten().tolist(), default=0) for axis in self.lengths
        }
        full = Layout(self.group, self.batch, lengths, {})
        sizes = {
            axis: full.crop(table, get_outer_axes(self.group, axis)) for axis, table in self.sizes.items()
        }
        ragged = any((table < lengths[axis]).any() for axis, table in sizes.items())
        return Layout(self.group, self.batch, lengths, sizes) if ragged else full

    def crop(self, tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
        """The leading part of a larger tensor that has this layout's shape."""
        return tensor[tuple(map(slice, self.shape(axes)))]
