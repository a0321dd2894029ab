"""A group is a product of factors, one for each named axis."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from commutant_compiler.caching import cache_on_owner
from commutant_compiler.errors import SpecError

Axes = tuple[str, ...]
Permutation = tuple[int, ...]


@dataclass(frozen=True)
class Symmetric:
    """S_n, with a dynamic size n."""


@dataclass(frozen=True)
class Within:
    """A wreath product: each element of the outer axis has its own copy of this one, permuted on its own."""

    outer: str


@dataclass(frozen=True)
class Positional:
    """A sequence of any length. Nothing permutes it, and a map depends only on which index comes first."""


@dataclass(frozen=True)
class Graph:
    """Nodes 0 to size - 1, and sorted distinct edges; an undirected edge has its smaller end first.

    Colors are numbered from 0, with one for each node and one for each edge.
    """

    size: int
    edges: tuple[tuple[int, int], ...]
    colors: tuple[int, ...]
    edge_colors: tuple[int, ...]
    directed: bool = False


@dataclass(frozen=True)
class Finite:
    """A permutation group on a fixed number of points. A generator lists the images of 0, 1, 2, ...

    `kind` is the keyword that declared it. The trivial group has no generators. An axis with named
    `candidates` has no guaranteed symmetry, and its layers learn which candidates to preserve.
    """

    size: int
    generators: tuple[Permutation, ...]
    kind: str = "generators"
    graph: Graph | None = None
    candidates: tuple[tuple[str, Finite], ...] = ()

    @staticmethod
    def cyclic(size: int) -> Finite:
        return Finite(size, ((*range(1, size), 0),), "cyclic")

    @staticmethod
    def dihedral(size: int) -> Finite:
        reflection = (0, *range(size - 1, 0, -1))
        return Finite(size, (*Finite.cyclic(size).generators, reflection), "dihedral")

    @staticmethod
    def trivial(size: int) -> Finite:
        return Finite(size, (), "trivial")

    @property
    def is_ring(self) -> bool:
        """Whether the first generator is the rotation by one, and any other the reflection that fixes 0."""
        return self.kind in ("cyclic", "dihedral")

    @cached_property
    def key(self) -> str:
        """Identifies the factor, and so every array that is computed from it."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]

    def __hash__(self) -> int:
        return hash(self.key)


Factor = Symmetric | Within | Positional | Finite


@dataclass(frozen=True)
class Group:
    factors: tuple[tuple[str, Factor], ...]

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, _ in self.factors)

    def __getitem__(self, axis: str) -> Factor:
        return dict(self.factors)[axis]

    def finite(self, axes: Axes) -> Axes:
        """Return the `axes` that have a static size."""
        return tuple(axis for axis in axes if isinstance(self[axis], Finite))

    def select_dynamic_axes(self, axes: Axes) -> Axes:
        """Return the `axes` that have a dynamic size."""
        return tuple(axis for axis in axes if not isinstance(self[axis], Finite))

    def owners(self, axes: Axes) -> tuple[int | None, ...]:
        """For each index of a `within` axis, the position of the nearest outer index before it."""
        latest: dict[str, int] = {}
        owners: list[int | None] = []
        for position, axis in enumerate(axes):
            factor = self[axis]
            if isinstance(factor, Within) and factor.outer not in latest:
                raise SpecError(
                    f"axis '{axis}' lies within '{factor.outer}', but no '{factor.outer}' comes before it "
                    f"in [{', '.join(axes)}]",
                    f"Put '{factor.outer}' before '{axis}'.",
                )
            owners.append(latest[factor.outer] if isinstance(factor, Within) else None)
            latest[axis] = position
        return tuple(owners)


def _get_cache_owner(group: Group) -> Group | None:
    """Results for a finite factor hold large arrays. Other results are small, and models share them."""
    return group if any(isinstance(factor, Finite) for _, factor in group.factors) else None


def cache_per_group[F: Callable[..., Any]](function: F) -> F:
    """Memoize a function whose first parameter is a `Group`."""
    return cache_on_owner(_get_cache_owner)(function)
