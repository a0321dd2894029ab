"""The partition basis of symmetric and wreath axes, factored into pools, permutations and broadcasts.

A partition of the input and output indices is a pattern on each side, and a matching of the blocks that
the two patterns keep. The order of the elements is part of the checkpoint format.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Axes, Group, Permutation, cache_per_group

MAX_ORDER = 6
MAX_PARTITIONS = 50_000

# The kept blocks as a sorted forest: (position of the axis in the group, the blocks within this one).
Forest = tuple[tuple[int, "Forest"], ...]


@dataclass(frozen=True, order=True)
class Pattern:
    """One side of a partition: each index's block, and the blocks that are copied to the other side.

    The other blocks are pooled on the input side, and broadcast on the output side.
    """

    blocks: tuple[int, ...]
    kept: tuple[int, ...]

    def members(self, block: int) -> frozenset[int]:
        return frozenset(position for position, label in enumerate(self.blocks) if label == block)

    @cached_property
    def dropped(self) -> frozenset[frozenset[int]]:
        return frozenset(self.members(block) for block in self.blocks if block not in self.kept)

    def yields(self, other: Pattern) -> bool:
        """Whether `other`'s pool can be taken from this one's, by diagonals and further pooling."""
        refines = len(set(zip(self.blocks, other.blocks, strict=True))) == len(set(self.blocks))
        return refines and self.dropped <= other.dropped


@dataclass(frozen=True)
class Level:
    """The elements that copy the same kinds of block, in the order (permutation, pool, broadcast).

    The pool's kept block number t is copied to the broadcast's kept block number `permutation[t]`.
    """

    axes: Axes
    permutations: tuple[Permutation, ...]
    pools: tuple[Pattern, ...]
    broadcasts: tuple[Pattern, ...]

    @property
    def size(self) -> int:
        return len(self.permutations) * len(self.pools) * len(self.broadcasts)


@dataclass(frozen=True)
class Partition:
    """The map y[outputs] = sum of x[inputs] over the labels that only the inputs have."""

    outputs: tuple[int, ...]
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class PartitionBasis:
    """Levels run from most copied blocks to none. The last level's broadcasts span the bias space."""

    in_axes: Axes
    out_axes: Axes
    levels: tuple[Level, ...]

    @property
    def size(self) -> int:
        return sum(level.size for level in self.levels)

    @property
    def pooling(self) -> PartitionBasis:
        """The elements that pool some index. A level with none stays, empty."""
        levels = (replace(level, pools=tuple(p for p in level.pools if p.dropped)) for level in self.levels)
        return replace(self, levels=tuple(levels))

    def __iter__(self) -> Iterator[Partition]:
        for level in self.levels:
            for permutation, pool, broadcast in itertools.product(
                level.permutations, level.pools, level.broadcasts
            ):
                labels = {block: broadcast.kept[t] for block, t in zip(pool.kept, permutation, strict=True)}
                unused = itertools.count(len(set(broadcast.blocks)))
                labels |= {block: next(unused) for block in sorted(set(pool.blocks) - set(pool.kept))}
                yield Partition(broadcast.blocks, tuple(labels[block] for block in pool.blocks))


@cache_per_group
def build_partition_basis(group: Group, in_axes: Axes, out_axes: Axes) -> PartitionBasis:
    pools, broadcasts = enumerate_side_patterns(group, in_axes), enumerate_side_patterns(group, out_axes)
    levels = []
    for forest in pools.keys() & broadcasts.keys():
        axes = tuple(in_axes[pools[forest][0].blocks.index(block)] for block in pools[forest][0].kept)
        levels.append(
            (forest, Level(axes, enumerate_index_symmetries(group, axes), pools[forest], broadcasts[forest]))
        )
    levels.sort(key=lambda entry: (-len(entry[1].axes), entry[0]))
    basis = PartitionBasis(in_axes, out_axes, tuple(level for _, level in levels))
    require_count(basis)
    return basis


def require_count(basis: PartitionBasis) -> None:
    if basis.size > MAX_PARTITIONS:
        raise SpecError(
            f"the basis from [{', '.join(basis.in_axes)}] to [{', '.join(basis.out_axes)}] has "
            f"{basis.size:,} elements, past the limit of {MAX_PARTITIONS:,}",
            "Lower the order of the input or the output.",
        )


def require_order(axes: Axes) -> None:
    if len(axes) > MAX_ORDER:
        raise SpecError(f"a tensor of order {len(axes)} is past the limit of {MAX_ORDER}", "Use fewer axes.")


@cache_per_group
def enumerate_side_patterns(group: Group, axes: Axes) -> dict[Forest, tuple[Pattern, ...]]:
    require_order(axes)
    owners = group.owners(axes)
    by_forest: dict[Forest, list[Pattern]] = {}
    for blocks in _enumerate_set_partitions(axes, owners):
        first = [blocks.index(block) for block in range(len(set(blocks)))]
        parents = [None if (owner := owners[position]) is None else blocks[owner] for position in first]
        ranks = [group.axes.index(axes[position]) for position in first]
        for mask in itertools.product((False, True), repeat=len(first)):
            kept = list(itertools.compress(range(len(first)), mask))
            if all(parents[block] in (None, *kept) for block in kept):
                forest, order = _build_forest({block: parents[block] for block in kept}, ranks, None)
                by_forest.setdefault(forest, []).append(Pattern(blocks, order))
    return {forest: tuple(sorted(patterns)) for forest, patterns in by_forest.items()}


def _enumerate_set_partitions(axes: Axes, owners: tuple[int | None, ...]) -> list[tuple[int, ...]]:
    """Block labels in order of first use. Indices can be equal only if their axes and owners are."""
    partitions: list[tuple[int, ...]] = [()]
    for position in range(len(axes)):
        longer = []
        for blocks in partitions:
            scopes = [
                (axes[p], None if o is None else blocks[o]) for p, o in enumerate(owners[: position + 1])
            ]
            choices = {
                block for block, scope in zip(blocks, scopes, strict=False) if scope == scopes[position]
            }
            longer += [(*blocks, block) for block in (*sorted(choices), len(set(blocks)))]
        partitions = longer
    return partitions


def _build_forest(
    parents: dict[int, int | None], ranks: list[int], root: int | None
) -> tuple[Forest, tuple[int, ...]]:
    """Return the forest below `root`, and its blocks in depth-first order."""
    trees = []
    for block in (block for block, parent in parents.items() if parent == root):
        forest, order = _build_forest(parents, ranks, block)
        trees.append(((ranks[block], forest), (block, *order)))
    trees.sort()
    return tuple(tree for tree, _ in trees), tuple(block for _, order in trees for block in order)


def enumerate_index_symmetries(group: Group, axes: Axes) -> tuple[Permutation, ...]:
    """Return the index permutations that preserve axes and owners, the identity first."""
    owners = group.owners(axes)
    return tuple(
        images
        for images in itertools.permutations(range(len(axes)))
        if all(
            axes[image] == axis and owners[image] == (None if owner is None else images[owner])
            for image, axis, owner in zip(images, axes, owners, strict=True)
        )
    )
