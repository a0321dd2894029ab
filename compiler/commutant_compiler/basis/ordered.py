"""The basis along axes whose indices can be compared: by an ordered key, a categorical key, or position.

There is one element for each partition of the indices with a way for its blocks' keys to compare. As for
S_n, it factors into a pool and a broadcast. Each side sorts its own blocks into classes of equal keys, and
the two sides pair some of their classes, in order. A pair either copies indices, or is a *scan*: the input's
class is summed where its key equals the output's, or where it is smaller. Those pairs are the diagonal steps
and the corners of the path that merges the two sides' classes, so they tell all merges apart. The merge with
no pair has every input after every output; it is the one scan over larger keys.

The order of the elements is part of the checkpoint format.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from commutant_compiler.basis.finite import POOLED_VARIANCE
from commutant_compiler.basis.partitions import (
    Forest,
    Level,
    Partition,
    PartitionBasis,
    Pattern,
    enumerate_index_symmetries,
    enumerate_side_patterns,
    require_count,
)
from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Axes, Group, Permutation, Positional, cache_per_group

Ordering = Literal["ordered", "categorical", "position"]
Keys = tuple[tuple[str, Ordering], ...]  # each axis, with what its indices are compared by
Comparison = tuple[int, str, int]  # two blocks, with "=", "<" or ">" between their keys
Classes = tuple[tuple[int, ...], ...]

MAX_COMPARED = 3
SCANS: dict[Ordering, tuple[str, ...]] = {"ordered": ("=", "<"), "categorical": ("=",), "position": ("<",)}
COPY, LARGER = "", ">"


@dataclass(frozen=True, order=True)
class OrderedPattern(Pattern):
    """`kept` also has one block of each scanned class. A pool has one of `scans` for each kept block."""

    comparisons: tuple[Comparison, ...] = ()
    scans: tuple[str, ...] = ()


@dataclass(frozen=True)
class OrderedLevel(Level):
    """Its pools are in row-major order of (a relation for each kept block, one of `unscanned`)."""

    pools: tuple[OrderedPattern, ...]
    broadcasts: tuple[OrderedPattern, ...]

    @property
    def unscanned(self) -> tuple[OrderedPattern, ...]:
        return tuple(dict.fromkeys(replace(pool, scans=()) for pool in self.pools))

    @property
    def scans(self) -> dict[int, tuple[str, ...]]:
        """The relations of each kept block that is scanned, by its number."""
        columns = enumerate(zip(*(pool.scans for pool in self.pools), strict=True))
        return {number: tuple(dict.fromkeys(column)) for number, column in columns if COPY not in column}


@dataclass(frozen=True)
class OrderedPartition(Partition):
    """The map takes only the labels whose keys meet the comparisons. An index ties with itself."""

    comparisons: tuple[Comparison, ...] = ()


@dataclass(frozen=True)
class OrderedBasis(PartitionBasis):
    levels: tuple[OrderedLevel, ...]
    orderings: Keys = ()

    def __iter__(self) -> Iterator[OrderedPartition]:
        for permutation, pool, broadcast in self._iter_elements():
            pairs = list(zip(pool.kept, pool.scans, (broadcast.kept[t] for t in permutation), strict=True))
            labels = {block: other for block, scan, other in pairs if scan == COPY}
            unused = itertools.count(len(set(broadcast.blocks)))
            labels |= {block: next(unused) for block in sorted(set(pool.blocks) - set(labels))}
            comparisons = [(labels[left], sign, labels[right]) for left, sign, right in pool.comparisons]
            comparisons += [(labels[block], scan, other) for block, scan, other in pairs if scan != COPY]
            inputs = tuple(labels[block] for block in pool.blocks)
            yield OrderedPartition(
                broadcast.blocks, inputs, tuple(dict.fromkeys((*broadcast.comparisons, *comparisons)))
            )

    def variances(self) -> list[float]:
        """The maps that copy most divide a variance of 1 per output; the others divide `POOLED_VARIANCE`.

        Outputs whose indices compare differently are disjoint regions, and each region is counted separately.
        """
        categorical = [axis for axis, ordering in self.orderings if ordering == "categorical"]
        max_copies = self.levels[0].pools[0].scans.count(COPY)
        variance_groups = []
        for _, pool, broadcast in self._iter_elements():
            compared = [self.out_axes[broadcast.blocks.index(block)] for block, _, _ in broadcast.comparisons]
            # A diagonal lies within a region, and so do the pairs of one category.
            fills = len(set(broadcast.blocks)) == len(self.out_axes) and set(compared).isdisjoint(categorical)
            variance_groups.append(
                (fills and pool.scans.count(COPY) == max_copies, fills and broadcast.comparisons)
            )
        counts = Counter(variance_groups)
        return [
            (1 if leading else POOLED_VARIANCE) / counts[leading, region]
            for leading, region in variance_groups
        ]

    def _iter_elements(self) -> Iterator[tuple[Permutation, OrderedPattern, OrderedPattern]]:
        for level in self.levels:
            yield from itertools.product(level.permutations, level.pools, level.broadcasts)


class _Link(NamedTuple):
    """What a class shares with the other side: the trees of blocks that it copies, or else its scans."""

    rank: int  # of the axis in the group
    scans: tuple[str, ...]
    trees: Forest


Links = tuple[_Link, ...]
Linked = tuple[_Link, tuple[int, ...]]  # with the blocks that it keeps


def find_ordered_axes(group: Group, axes: Axes, keys: Keys) -> Keys:
    """Return the `axes` whose indices can be compared, in the group's order."""
    known: dict[str, Ordering] = {axis: "position" for axis, f in group.factors if isinstance(f, Positional)}
    known |= dict(keys)
    return tuple((axis, known[axis]) for axis in group.axes if axis in known and axis in axes)


@cache_per_group
def build_ordered_basis(group: Group, in_axes: Axes, out_axes: Axes, ordered: Keys) -> OrderedBasis:
    for axes in (in_axes, out_axes):
        if (count := sum(axis in dict(ordered) for axis in axes)) > MAX_COMPARED:
            raise SpecError(
                f"[{', '.join(axes)}] has {count} indices on ordered or keyed axes, "
                f"past the limit of {MAX_COMPARED}",
                "Lower the order of the input or the output.",
            )
    pools = _enumerate_patterns(group, in_axes, out_axes, dict(ordered), is_input=True)
    broadcasts = _enumerate_patterns(group, out_axes, in_axes, dict(ordered), is_input=False)
    levels = []
    for links in pools.keys() & broadcasts.keys():
        first = pools[links][0]
        axes = tuple(in_axes[first.blocks.index(block)] for block in first.kept)
        owners = [number for number, link in enumerate(links) for _ in range(_count_blocks(link.trees) or 1)]
        scans = itertools.product(*(links[owner].scans or (COPY,) for owner in owners))
        scanned = tuple(replace(pool, scans=chosen) for chosen in scans for pool in pools[links])
        permutations = _list_permutations(group, axes, links, owners, dict(ordered))
        copies = sum(_count_blocks(link.trees) for link in links)
        levels.append(((-copies, -len(axes), links), (axes, permutations, scanned, broadcasts[links])))
    basis = OrderedBasis(in_axes, out_axes, tuple(OrderedLevel(*own) for _, own in sorted(levels)), ordered)
    require_count(basis)
    return basis


def _count_blocks(trees: Forest) -> int:
    return sum(1 + _count_blocks(within) for _, within in trees)


def _list_permutations(
    group: Group, axes: Axes, links: Links, owners: list[int], ordered: dict[str, Ordering]
) -> tuple[Permutation, ...]:
    """Blocks stay in their class. Only categories have no order, so their equal classes are permuted."""

    def keeps_classes(images: Permutation) -> bool:
        moves = {(owner, owners[image]) for owner, image in zip(owners, images, strict=True)}
        return len(moves) == len(links) and all(
            old == new or (links[old] == links[new] and ordered[group.axes[links[old].rank]] == "categorical")
            for old, new in moves
        )

    return tuple(filter(keeps_classes, enumerate_index_symmetries(group, axes)))


def _enumerate_patterns(
    group: Group, axes: Axes, opposite: Axes, ordered: dict[str, Ordering], is_input: bool
) -> dict[Links, tuple[OrderedPattern, ...]]:
    """Return one side's patterns, keyed by their links to the other side."""
    by_links: dict[Links, list[OrderedPattern]] = {}
    for forest, patterns in enumerate_side_patterns(group, axes).items():
        for pattern in patterns:
            kept = iter(pattern.kept)
            copied = [(tree, tuple(itertools.islice(kept, _count_blocks((tree,))))) for tree in forest]
            choices = []
            for rank, axis in enumerate(group.axes):
                own = [(tree, blocks) for tree, blocks in copied if tree[0] == rank]
                if axis in ordered and axis in axes:
                    blocks = sorted(
                        {b for b, other in zip(pattern.blocks, axes, strict=True) if other == axis}
                    )
                    counts = axes.count(axis), opposite.count(axis)
                    choices.append(list(_iter_axis_links(rank, ordered[axis], blocks, own, counts, is_input)))
                elif own:
                    choices.append([((), [_create_copy_link(rank, own)])])
            for chosen in itertools.product(*choices):
                linked = [entry for _, entries in chosen for entry in entries]
                comparisons = tuple(comparison for own, _ in chosen for comparison in own)
                shared = tuple(block for _, blocks in linked for block in blocks)
                links = tuple(link for link, _ in linked)
                by_links.setdefault(links, []).append(OrderedPattern(pattern.blocks, shared, comparisons))
    return {links: tuple(sorted(patterns)) for links, patterns in by_links.items()}


def _create_copy_link(rank: int, copied: list[tuple[tuple[int, Forest], tuple[int, ...]]]) -> Linked:
    blocks = tuple(block for _, own in copied for block in own)
    return _Link(rank, (), tuple(tree for tree, _ in copied)), blocks


def _iter_axis_links(
    rank: int,
    ordering: Ordering,
    blocks: list[int],
    copied: list[tuple[tuple[int, Forest], tuple[int, ...]]],
    counts: tuple[int, int],
    is_input: bool,
) -> Iterator[tuple[tuple[Comparison, ...], list[Linked]]]:
    """Yield each classification of `blocks` with its links. `counts` are the orders of both sides."""
    is_ordered = ordering != "categorical"
    # With one index on each side, the scan over larger keys has the others' shape, and joins them.
    joined = is_ordered and counts == (1, 1)
    scan = _Link(rank, (*SCANS[ordering], LARGER) if joined else SCANS[ordering], ())
    for classes in _iter_key_classes(blocks, ordering):
        comparisons = [(first, "=", other) for first, *others in classes for other in others]
        comparisons += [(low[0], "<", high[0]) for low, high in itertools.pairwise(classes) if is_ordered]
        options: list[list[Linked | None]] = []
        for members in classes:
            own = [entry for entry in copied if entry[1][0] in members]
            options.append([_create_copy_link(rank, own)] if own else [None, (scan, members[:1])])
        for chosen in itertools.product(*options):
            linked = [entry for entry in chosen if entry]
            if not linked and joined:
                continue
            if not linked and is_ordered and counts[1]:
                linked = [(_Link(rank, (LARGER,), ()), classes[0 if is_input else -1][:1])]
            yield tuple(comparisons), linked if is_ordered else sorted(linked)


def _iter_key_classes(blocks: list[int], ordering: Ordering) -> Iterator[Classes]:
    """The blocks in classes of equal keys, from the smallest key to the largest if keys have an order."""
    for ranks in itertools.product(range(len(blocks)), repeat=len(blocks)):
        classes = tuple(
            tuple(block for block, rank in zip(blocks, ranks, strict=True) if rank == number)
            for number in range(max(ranks) + 1)
        )
        ties_positions = ordering == "position" and len(classes) < len(blocks)
        repeats = ordering == "categorical" and list(classes) != sorted(classes)
        if all(classes) and not ties_positions and not repeats:
            yield classes
