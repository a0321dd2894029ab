"""Orbits, spectrum and basis sizes of an axis with a finite group."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from commutant_compiler.basis.finite import SpectralBasis
from commutant_compiler.basis.linear import LinearBasis
from commutant_compiler.basis.orbits import compute_orbits
from commutant_compiler.basis.spectrum import Spectrum, compute_spectrum
from commutant_compiler.types.groups import Finite

# Statistics that no layer needs are skipped above this many index tuples, where they take seconds.
MAX_OPTIONAL_TUPLES = 2**21


@dataclass(frozen=True)
class BasisCount:
    """The sizes of the bases from order k to order k. None is a size that was not computed."""

    order: int
    complete: int | None
    spectral: int | None


@dataclass(frozen=True)
class FiniteGroupSummary:
    axis: str
    factor: Finite
    has_spectral_layer: bool = False

    @cached_property
    def orbits(self) -> list[list[int]]:
        members: dict[int, list[int]] = {}
        for point, orbit in enumerate(compute_orbits(self.factor, 1).labels().tolist()):
            members.setdefault(orbit, []).append(point)
        return list(members.values())

    @cached_property
    def edge_orbits(self) -> list[int] | None:
        """The orbit of each of the graph's edges."""
        graph = self.factor.graph
        if not graph or not _is_within_tuple_limit(self.factor, 2):
            return None
        edges, pairs = np.array(graph.edges, dtype=np.int64).reshape(-1, 2), compute_orbits(self.factor, 2)
        labels = pairs.label(edges)
        if not graph.directed:
            labels = np.minimum(labels, pairs.label(edges[:, ::-1]))
        return np.unique(labels, return_inverse=True)[1].tolist()

    @cached_property
    def spectrum(self) -> Spectrum | None:
        is_needed = self.has_spectral_layer or _is_within_tuple_limit(self.factor, 2)
        return compute_spectrum(self.factor.graph) if self.factor.graph and is_needed else None

    @cached_property
    def counts(self) -> list[BasisCount]:
        return [
            BasisCount(
                order,
                compute_orbits(self.factor, 2 * order).count
                if _is_within_tuple_limit(self.factor, 2 * order)
                else None,
                SpectralBasis(self.axis, self.factor, order, order).size if self.spectrum else None,
            )
            for order in (1, 2)
        ]


def is_spectral(basis: LinearBasis) -> bool:
    return any(isinstance(part, SpectralBasis) for part in basis.finite)


def get_complete_basis_size(basis: LinearBasis) -> int | None:
    """Return the size of the complete basis between the same types, or None above `MAX_OPTIONAL_TUPLES`."""
    spectral = (part for part in basis.finite if isinstance(part, SpectralBasis))
    return (
        basis.complete_size
        if all(_is_within_tuple_limit(p.factor, 2 * p.in_order) for p in spectral)
        else None
    )


def _is_within_tuple_limit(factor: Finite, order: int) -> bool:
    return factor.size ** (order - factor.is_ring) <= MAX_OPTIONAL_TUPLES
