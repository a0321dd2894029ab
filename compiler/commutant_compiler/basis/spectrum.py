"""The eigenspaces of a graph's Laplacian. Colors, directions and loops play no part in it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from commutant_compiler.caching import cache_on_instance
from commutant_compiler.types.groups import Graph

MAX_EXACT_NODES = 40
# An eigenspace's error is about the precision times the largest eigenvalue, over the gap to the next.
# Eigenvalues whose gap is under this fraction of the largest are merged, or computed more precisely.
MIN_RELATIVE_GAP = 1e-6


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Distinct eigenvalues in increasing order. Unless `exact`, some may stand for several close ones.

    `vectors` has orthonormal columns, one eigenspace after another. Only their spans have a meaning.
    """

    eigenvalues: tuple[float, ...]
    multiplicities: tuple[int, ...]
    vectors: np.ndarray
    exact: bool

    @property
    def spaces(self) -> np.ndarray:
        """The eigenspace of each column of `vectors`."""
        return np.repeat(np.arange(len(self.multiplicities)), self.multiplicities)

    def projector(self, space: int) -> np.ndarray:
        vectors = self.vectors[:, self.spaces == space]
        return vectors @ vectors.T


def compute_laplacian(graph: Graph) -> np.ndarray:
    adjacency = np.zeros((graph.size, graph.size), dtype=np.int64)
    tails, heads = np.array(graph.edges, dtype=np.int64).reshape(-1, 2).T
    adjacency[tails, heads] = adjacency[heads, tails] = 1
    return np.diag(adjacency.sum(axis=1)) - adjacency


@cache_on_instance
def compute_spectrum(graph: Graph) -> Spectrum:
    matrix = compute_laplacian(graph)
    values, vectors = np.linalg.eigh(matrix)
    splits = np.diff(values) > MIN_RELATIVE_GAP * max(values[-1], 1)
    exact = graph.size <= MAX_EXACT_NODES
    if exact and (count := _count_distinct_eigenvalues(matrix)) > splits.sum() + 1:
        splits, vectors = _compute_precise_eigenspaces(matrix, count)
    spaces = np.split(values, np.flatnonzero(splits) + 1)
    eigenvalues = tuple(round(max(float(space.mean()), 0.0), 12) for space in spaces)
    return Spectrum(eigenvalues, tuple(map(len, spaces)), vectors, exact)


def _count_distinct_eigenvalues(matrix: np.ndarray) -> int:
    """Return the degree of the square-free part of the characteristic polynomial."""
    from sympy import ZZ, Poly, Symbol
    from sympy.polys.matrices import DomainMatrix

    coefficients = DomainMatrix.from_list(matrix.tolist(), ZZ).charpoly()
    return int(Poly(coefficients, Symbol("x")).sqf_part().degree())


def _compute_precise_eigenspaces(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenspace boundaries and eigenvectors, at a precision that separates `count` values."""
    import mpmath

    digits = 30
    while True:
        digits *= 2
        with mpmath.workdps(digits):
            values, vectors = mpmath.eigsy(mpmath.matrix(matrix.tolist()))
            min_gap = mpmath.mpf(10) ** (25 - digits)
            splits = np.array(
                [values[index + 1] - values[index] > min_gap for index in range(len(matrix) - 1)]
            )
        if splits.sum() + 1 == count:
            return splits, np.array(vectors.tolist(), dtype=np.float64)
