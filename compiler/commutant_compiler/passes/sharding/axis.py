"""The sharded axis, and one process's shard of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from commutant_compiler.ir.nodes import Dim, Index
from commutant_compiler.types.groups import Axes, Group, Within


@dataclass(frozen=True)
class ShardedAxis:
    """A tensor with this axis is split along its first index of it.

    A process's shard is a dimension of its own, and so is each axis within that shard.
    """

    group: Group
    name: str

    def get_shard_name(self, axis: str) -> str:
        name = f"{axis}_share"
        while name in self.group.axes:
            name += "_"
        return name

    @property
    def nesting(self) -> int:
        """How many axes it lies within."""
        return len(self._get_outer_axes(self.name))

    @cached_property
    def inner(self) -> Axes:
        """The axes that lie within it."""
        return tuple(axis for axis in self.group.axes if self.name in self._get_outer_axes(axis))

    @property
    def local_group(self) -> Group:
        """The group with the dimensions of the shard as further axes."""
        shard_factors = [(self.get_shard_name(self.name), self.group[self.name])]
        shard_factors += [
            (self.get_shard_name(a), Within(self.get_shard_name(self._get_outer_axes(a)[0])))
            for a in self.inner
        ]
        return Group((*self.group.factors, *shard_factors))

    def _get_outer_axes(self, axis: str) -> Axes:
        factor = self.group[axis]
        return (factor.outer, *self._get_outer_axes(factor.outer)) if isinstance(factor, Within) else ()

    def local_axes(self, axes: Axes) -> Axes:
        """The names of a value's dimensions on one process."""
        first = axes.index(self.name) if self.name in axes else None
        return tuple(
            self.get_shard_name(axis) if position == first or axis in self.inner else axis
            for position, axis in enumerate(axes)
        )

    def whole(self, dim: Dim) -> Dim:
        """The dimension that this one is a shard of, or else itself."""
        names = {self.get_shard_name(axis): axis for axis in (self.name, *self.inner)}
        return replace(dim, name=names.get(dim.name, dim.name))

    def positions(self, dims: Iterable[Dim]) -> list[int]:
        return [position for position, dim in enumerate(dims) if dim.size is None and dim.name == self.name]

    def local(self, index: Index, split: Index | None) -> Index:
        """The index, where `split` ranges over the shard alone."""
        if split not in (index, *index.owners):
            return index
        owner = self.local(index.owner, split) if index.owner else None
        dim = replace(index.dim, name=self.get_shard_name(index.dim.name), outer=owner.dim if owner else None)
        return Index(index.name, dim, owner)
