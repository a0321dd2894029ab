"""The dimension of the equivariant linear maps, by counting. Nothing here knows how a basis is built.

By Burnside's lemma it is the mean number of index tuples that a group element fixes, which is the number of
orbits on them. The count multiplies over the factors of a product. Within one factor, the tuples are sorted
by which of their indices are equal, and that leaves the orbits on tuples of distinct points to count.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping
from fractions import Fraction
from functools import cache

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components
from sympy.utilities.iterables import multiset_partitions, partitions

from commutant_compiler.caching import cache_on_instance
from commutant_compiler.types.groups import Axes, Finite, Group

# The maximum number of entries that the generators of one stabilizer may have before duplicates are dropped.
MAX_ENTRIES = 2**27

# An index: its axis, and the indices that it owns.
Tree = tuple[str, tuple["Tree", ...]]


class CheckTooLargeError(Exception):
    """The computation exceeds a size limit of the check."""


def count_equivariant_maps(
    group: Group,
    in_axes: Axes,
    out_axes: Axes,
    lengths: Mapping[str, int],
    compared: Mapping[str, str] | None = None,
) -> int:
    """The dimension of the equivariant maps when each dynamic axis has the given length.

    Along an axis that is `compared`, by position or by a kind of key, the orbits are those of a groupoid.
    """

    @cache
    def count_orbits(trees: tuple[Tree, ...]) -> int:
        return math.prod(
            count_axis_orbits(axis, [owned for other, owned in trees if other == axis])
            for axis in dict(trees)
        )

    def count_axis_orbits(axis: str, owned: list[tuple[Tree, ...]]) -> int:
        # Equal outer indices share one copy of each inner axis. Distinct ones have independent copies.
        factor, total = group[axis], 0
        for blocks in multiset_partitions(len(owned)):
            if isinstance(factor, Finite):
                outer = _count_finite_orbits(factor, len(blocks))
            elif compared and axis in compared:
                outer = _count_comparison_patterns(compared[axis], len(blocks))
            else:
                outer = _count_symmetric_orbits(lengths[axis], len(blocks))
            merged = [tuple(sorted(tree for index in block for tree in owned[index])) for block in blocks]
            total += outer * math.prod(map(count_orbits, merged))
        return total

    return count_orbits(_build_forest(group, in_axes) + _build_forest(group, out_axes))


def _build_forest(group: Group, axes: Axes, root: int | None = None) -> tuple[Tree, ...]:
    owned = [position for position, owner in enumerate(group.owners(axes)) if owner == root]
    return tuple((axes[position], _build_forest(group, axes, position)) for position in owned)


@cache
def _count_symmetric_orbits(size: int, length: int) -> int:
    """The orbits of S_size on tuples of distinct points: Burnside's mean, taken over cycle types."""
    mean = Fraction(0)
    for cycles in partitions(size):
        centralizer_order = math.prod(cycle**count * math.factorial(count) for cycle, count in cycles.items())
        mean += Fraction(math.perm(cycles.get(1, 0), length), centralizer_order)
    return int(mean)


@cache
def _count_comparison_patterns(ordering: str, length: int) -> int:
    """Count the comparison patterns of `length` distinct points, by enumerating all keys."""
    relation = operator.eq if ordering == "categorical" else operator.lt
    choices = itertools.product(range(length), repeat=length)
    keys = (row for row in choices if ordering != "position" or len(set(row)) == length)
    return len({tuple(relation(left, right) for left in row for right in row) for row in keys})


@cache_on_instance
def _count_finite_orbits(factor: Finite, length: int) -> int:
    generators = np.array(factor.generators, dtype=np.int32).reshape(-1, factor.size)
    return _count_orbits_by_stabilizers(generators, frozenset(), length)


def _count_orbits_by_stabilizers(generators: np.ndarray, used: frozenset[int], length: int) -> int:
    """The orbits on tuples of distinct points outside `used`, without listing elements or tuples.

    Each orbit of the first point adds the orbits of that point's stabilizer on the remaining ones.
    """
    size = generators.shape[1]
    generators = generators[(generators != np.arange(size)).any(axis=1)]
    if not len(generators):
        return math.perm(size - len(used), length)
    sources = np.broadcast_to(np.arange(size), generators.shape).ravel()
    schreier_graph = coo_array(
        (np.ones(len(sources), dtype=bool), (sources, generators.ravel())), (size, size)
    ).tocsr()
    _, representatives = np.unique(connected_components(schreier_graph, directed=False)[1], return_index=True)
    points = set(representatives.tolist()) - used
    if length == 1:
        return len(points)
    total = 0
    for point in points:
        stabilizer = _compute_stabilizer(generators, *breadth_first_order(schreier_graph, point))
        total += _count_orbits_by_stabilizers(stabilizer, used | {point}, length - 1)
    return total


def _compute_stabilizer(generators: np.ndarray, orbit: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """Schreier's generators of the stabilizer of `orbit[0]`, given a spanning tree of its orbit."""
    if len(orbit) * generators.size > MAX_ENTRIES:
        raise CheckTooLargeError
    identity = np.arange(generators.shape[1], dtype=np.int32)
    transversal = {orbit[0]: identity}  # for each point, an element that takes orbit[0] there
    for point in orbit[1:]:
        step = generators[np.argmax(generators[:, parents[point]] == point)]
        transversal[point] = step[transversal[parents[point]]]
    elements: dict[bytes, np.ndarray] = {}
    for point, representative in transversal.items():
        inverse = np.empty_like(identity)
        inverse[representative] = identity
        for generator, source in zip(generators, np.argmax(generators == point, axis=1), strict=True):
            element = inverse[generator[transversal[source]]]
            elements[element.tobytes()] = element
    return np.stack(list(elements.values()))
