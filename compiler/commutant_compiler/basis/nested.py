"""The nested basis of an axis with candidate symmetries (Mouli and Ribeiro, 2021).

A block holds the maps that commute with a subset of the candidates, less those that commute with more.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from commutant_compiler.basis.finite import POOLED_VARIANCE, AxisBasis, OrbitBasis
from commutant_compiler.basis.orbits import compute_generator_orbits
from commutant_compiler.caching import cache_on_instance
from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Finite

MAX_TUPLES = 1024
MAX_SUBSET_TUPLES = 2**17
ZERO_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class InvariantBlock:
    kept: tuple[str, ...]
    vectors: np.ndarray  # orthonormal rows, over all tuples


@dataclass(frozen=True)
class NestedBasis(AxisBasis):
    """The elements of each block in turn, from the most invariant block to the least."""

    @cached_property
    def blocks(self) -> tuple[InvariantBlock, ...]:
        return _compute_blocks(self.factor, self.in_order + self.out_order)

    @cached_property
    def owners(self) -> np.ndarray:
        """The block of each element."""
        return np.repeat(np.arange(len(self.blocks)), [len(block.vectors) for block in self.blocks])

    @property
    def size(self) -> int:
        return len(self.owners)

    def matrices(self, reduce: str) -> np.ndarray:
        """All elements, as [basis, outputs, inputs].

        With `mean` the largest absolute row sum of each is 1, and with `sum` the largest absolute entry. So
        the first block is the complete basis of the group that all candidates generate.
        """
        vectors = np.concatenate([block.vectors for block in self.blocks]).reshape(
            -1, self.outputs, self.inputs
        )
        magnitudes = np.abs(vectors).sum(axis=2, keepdims=True) if reduce == "mean" else np.abs(vectors)
        return vectors / magnitudes.max(axis=(1, 2), keepdims=True)

    def matrix(self, element: int, reduce: str) -> np.ndarray:
        return self.matrices(reduce)[element]

    def variances(self) -> np.ndarray:
        generators = tuple(g for _, candidate in self.factor.candidates for g in candidate.generators)
        invariant = OrbitBasis(self.axis, Finite(self.factor.size, generators), self.in_order, self.out_order)
        others = self.size - invariant.size
        return np.concatenate([invariant.variances(), np.full(others, POOLED_VARIANCE / max(others, 1))])

    def describe(self, element: int) -> str:
        block = self.owners[element]
        number = element - np.searchsorted(self.owners, block)
        return f"map {number} of those that keep {', '.join(self.blocks[block].kept) or 'nothing'}"


@cache_on_instance
def _compute_blocks(factor: Finite, order: int) -> tuple[InvariantBlock, ...]:
    candidates, tuples = dict(factor.candidates), factor.size**order
    if tuples > MAX_TUPLES or tuples * 2 ** len(candidates) > MAX_SUBSET_TUPLES:
        raise SpecError(
            f"the nested basis has {tuples:,} tuples of indices and {2 ** len(candidates):,} subsets of "
            f"candidates; the limits are {MAX_TUPLES:,} tuples, and {MAX_SUBSET_TUPLES:,} for their product",
            "Lower the order of the input or the output, or list fewer candidates.",
        )
    labels: dict[frozenset[str], np.ndarray] = {}
    blocks = []
    for count in reversed(range(len(candidates) + 1)):
        for kept in itertools.combinations(candidates, count):
            generators = [generator for name in kept for generator in candidates[name].generators]
            result = compute_generator_orbits(generators, factor.size, order)
            labels[frozenset(kept)] = result.labels()
            larger = [labels[frozenset((*kept, name))] for name in candidates if name not in kept]
            # Coordinates are in the orbits' indicators, scaled to unit length.
            scale = np.sqrt(result.sizes)
            spanned = [np.eye(coarse.max() + 1)[coarse[result.first]] * scale[:, None] for coarse in larger]
            if all(part.shape[1] < result.count for part in spanned):
                vectors = _compute_complement(np.hstack([np.zeros((result.count, 1)), *spanned]))
                blocks.append(InvariantBlock(kept, (vectors / scale)[:, result.labels()]))
    return tuple(block for block in blocks if len(block.vectors))


def _compute_complement(columns: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span the orthogonal complement of `columns`.

    They come from Gram-Schmidt on the unit vectors in order, so they do not depend on LAPACK's choices.
    """
    values, vectors = np.linalg.eigh(columns @ columns.T)
    space = vectors[:, values < ZERO_TOLERANCE]
    result = np.zeros((space.shape[1], space.shape[1]))
    count = 0
    for unit in space:
        rest = unit - result[:count].T @ (result[:count] @ unit)
        if rest @ rest > ZERO_TOLERANCE:
            rest -= result[:count].T @ (result[:count] @ rest)
            result[count] = rest / np.linalg.norm(rest)
            count += 1
    return result @ space.T
