"""The orbits of a finite group on tuples of points, found from its generators alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from commutant_compiler.caching import cache_on_instance
from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Finite, Permutation

MAX_TUPLES = 2**24


@dataclass(frozen=True, eq=False)
class Orbits:
    """Orbits on tuples of `order` points out of `points`, numbered by their least members.

    Tuples are numbered in row-major order. In a `ring`, every tuple can be rotated to start with point 0,
    so only those tuples have a stored label.
    """

    points: int
    order: int
    first: np.ndarray  # each orbit's least member
    sizes: np.ndarray
    stored: np.ndarray
    ring: bool = False

    @property
    def count(self) -> int:
        return len(self.first)

    @property
    def representatives(self) -> np.ndarray:
        """Each orbit's least member, as [orbits, order]."""
        return decode_tuples(self.first, self.points, self.order)

    def label(self, tuples: np.ndarray) -> np.ndarray:
        """The orbit of each tuple in [..., order]."""
        if self.ring:
            tuples = (tuples - tuples[..., :1]) % self.points
        return self.stored[tuples @ self.points ** np.arange(self.order)[::-1]]

    def labels(self) -> np.ndarray:
        """The orbit of every tuple."""
        if not self.ring:
            return self.stored
        start = self.stored.reshape((self.points,) * (self.order - 1))
        rotations = [
            np.roll(start, shift, tuple(range(start.ndim))) if start.ndim else start
            for shift in range(self.points)
        ]
        return np.ravel(rotations)


def decode_tuples(numbers: np.ndarray, points: int, order: int) -> np.ndarray:
    """Return the tuples with the row-major indices `numbers`, as [..., order]."""
    return numbers[..., None] // points ** np.arange(order)[::-1] % points


@cache_on_instance
def compute_orbits(factor: Finite, order: int) -> Orbits:
    if factor.is_ring and order:
        reflections = factor.generators[1:]
        rest = compute_generator_orbits(reflections, factor.size, order - 1)
        return Orbits(factor.size, order, rest.first, rest.sizes * factor.size, rest.stored, ring=True)
    return compute_generator_orbits(factor.generators, factor.size, order)


def compute_generator_orbits(generators: Iterable[Permutation], points: int, order: int) -> Orbits:
    """Return the connected components of the graph that joins each tuple to its images."""
    count = points**order
    require_tuples(points, order)
    roots = np.arange(count, dtype=np.int32)
    grid, pending, pending_count = roots.reshape((points,) * order), [], 0
    for generator in generators if order else ():
        for pair in _iter_tuple_images(np.array(generator), grid):
            pending.append(pair)
            pending_count += len(pair[0])
        # A merge reads every tuple, so generators that move few points share one.
        if pending_count >= count:
            roots, pending, pending_count = _merge_components(roots, pending), [], 0
    if pending:
        roots = _merge_components(roots, pending)
    least = roots == np.arange(count)
    labels = (np.cumsum(least, dtype=np.int32) - 1)[roots]
    return Orbits(points, order, np.flatnonzero(least), np.bincount(labels), labels)


def require_tuples(points: int, order: int) -> None:
    if points**order > MAX_TUPLES:
        raise SpecError(
            f"{points:,} points make {points**order:,} tuples of {order} indices, "
            f"past the limit of {MAX_TUPLES:,}",
            "Lower the order of the input or the output, or write the group as a product of smaller axes.",
        )


def _iter_tuple_images(images: np.ndarray, grid: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the tuples that `images` does not fix, with their images, grouped by first changed index."""
    every = np.arange(len(images))
    moved, fixed = every[images != every], every[images == every]
    for position in range(grid.ndim):
        ranges = [fixed] * position + [moved] + [every] * (grid.ndim - position - 1)
        if math.prod(map(len, ranges)):
            yield grid[np.ix_(*ranges)].ravel(), grid[np.ix_(*(images[part] for part in ranges))].ravel()


def _merge_components(roots: np.ndarray, pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return `roots`, the minimum tuple of each component, after the union of all `pairs`."""
    # SciPy's connected components would take longer to import than a typical layer takes to set up.
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True))
    while True:
        left, right = roots[left], roots[right]
        differs = left != right
        if not differs.any():
            return roots
        left, right, roots = left[differs], right[differs], roots.copy()
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(parents := roots[roots], roots):
            roots = parents
