"""Group elements, and their action on tensors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from commutant.checking.layout import Layout, get_outer_axes
from commutant_compiler.types.groups import Axes, Finite

# For each axis, the copies that are permuted. A copy's key is (batch element, *outer indices). It maps to a
# permutation of its valid indices or, for a finite group, to a word: the indices of the generators to apply.
Moves = dict[str, dict[tuple[int, ...], list[int]]]


@dataclass(frozen=True, eq=False)
class GroupElement:
    """One element of the group for each batch element. Padding is permuted only by its outer axes."""

    layout: Layout
    moves: Moves

    def act(self, tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
        """Permute a tensor [batch, *axes, ...]: under a permutation p, new entry i is old entry p[i]."""
        axes = tuple(axes)
        paths = self.layout.indices(axes)
        sources: list[tuple[torch.Tensor, ...]] = []
        for axis, path, owner in zip(axes, paths, self.layout.group.owners(axes), strict=True):
            outer_indices = path[:1] if owner is None else sources[owner]
            sources.append((*outer_indices, self._build_permutations(axis)[(*outer_indices, path[-1])]))
        return tensor[(paths[0][0], *(source[-1] for source in sources))] if axes else tensor

    def relabel(self, indices: torch.Tensor, axis: str) -> torch.Tensor:
        """Rewrite indices [batch, count] into an outermost axis, so that each points to the same entry."""
        return self._build_permutations(axis).argsort().gather(1, indices)

    @cached_property
    def moved_layout(self) -> Layout:
        """The layout after the action: the sizes of an inner axis are permuted by its outer axes."""
        layout = self.layout
        sizes = {
            axis: self.act(table, get_outer_axes(layout.group, axis)) for axis, table in layout.sizes.items()
        }
        return Layout(layout.group, layout.batch, layout.lengths, sizes)

    def _build_permutations(self, axis: str) -> torch.Tensor:
        """[batch, *outer axes, axis]: where each index of each copy is read from."""
        factor = self.layout.group[axis]
        shape = self.layout.shape((*get_outer_axes(self.layout.group, axis), axis))
        table = torch.arange(shape[-1]).expand(shape).clone()
        for copy, permutation_or_word in self.moves.get(axis, {}).items():
            if isinstance(factor, Finite):
                for generator in permutation_or_word:
                    table[copy] = table[copy][torch.tensor(factor.generators[generator])]
            else:
                table[copy][: len(permutation_or_word)] = torch.tensor(permutation_or_word)
        return table
