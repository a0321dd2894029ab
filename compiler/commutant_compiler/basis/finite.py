"""The bases of the equivariant maps on one finite axis."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from commutant_compiler.basis.orbits import Orbits, compute_orbits
from commutant_compiler.basis.spectrum import Spectrum, compute_spectrum
from commutant_compiler.types.groups import Finite

# The initial fraction of the output variance from pooled terms. At n = 1 they are as large as the others.
POOLED_VARIANCE = 0.05


@dataclass(frozen=True)
class AxisBasis(ABC):
    """Maps from tuples of `in_order` points to tuples of `out_order` points."""

    axis: str
    factor: Finite
    in_order: int
    out_order: int

    @property
    def inputs(self) -> int:
        return self.factor.size**self.in_order

    @property
    def outputs(self) -> int:
        return self.factor.size**self.out_order

    @property
    def orbits(self) -> Orbits:
        """The orbits on (output indices, input indices), which give the complete basis."""
        return compute_orbits(self.factor, self.out_order + self.in_order)

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def matrix(self, element: int, reduce: str) -> np.ndarray:
        """One element as [outputs, inputs], for reference and for pictures. Layers never build it."""

    @abstractmethod
    def variances(self) -> np.ndarray:
        """Weights with these variances keep the variance of the input."""

    @abstractmethod
    def describe(self, element: int) -> str: ...


@dataclass(frozen=True)
class OrbitBasis(AxisBasis):
    """One element for each orbit: an output entry reads the input entries that join it in that orbit."""

    @property
    def size(self) -> int:
        return self.orbits.count

    @cached_property
    def _targets(self) -> np.ndarray:
        """The orbit of the output entries that each element writes."""
        return compute_orbits(self.factor, self.out_order).label(
            self.orbits.representatives[:, : self.out_order]
        )

    @cached_property
    def reads(self) -> np.ndarray:
        """How many input entries each element reads for one output entry."""
        return self.orbits.sizes // compute_orbits(self.factor, self.out_order).sizes[self._targets]

    def shares(self, reduce: str) -> np.ndarray:
        return 1 / self.reads if reduce == "mean" else np.ones(self.size)

    def matrix(self, element: int, reduce: str) -> np.ndarray:
        members = self.orbits.labels().reshape(self.outputs, self.inputs) == element
        return members * self.shares(reduce)[element]

    def variances(self) -> np.ndarray:
        return compute_shared_variances(self._targets, self.reads)

    def describe(self, element: int) -> str:
        indices = np.unravel_index(self.orbits.first[element], (self.factor.size,) * self.orbits.order)
        output, source = (
            ", ".join(map(str, side)) for side in (indices[: self.out_order], indices[self.out_order :])
        )
        return f"orbit of ({output}) <- ({source})"


def compute_shared_variances(targets: np.ndarray, reads: np.ndarray) -> np.ndarray:
    """Per target, the elements with minimal `reads` divide a variance of 1, the others `POOLED_VARIANCE`."""
    min_reads = np.full(targets.max() + 1, reads.max())
    np.minimum.at(min_reads, targets, reads)
    pooled = reads > min_reads[targets]
    variance_groups = 2 * targets + pooled
    return np.where(pooled, POOLED_VARIANCE, 1) / np.bincount(variance_groups)[variance_groups]


@dataclass(frozen=True)
class SpectralBasis(AxisBasis):
    """At first order, the projectors P_i on the Laplacian's eigenspaces, by increasing eigenvalue.

    At second order, T -> P_i T P_j for all (i, j), then T -> P_i T' P_j, except where the two are the same.
    """

    @property
    def spectrum(self) -> Spectrum:
        assert self.factor.graph
        return compute_spectrum(self.factor.graph)

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each element's number, at [i] or at [transposed, i, j]; -1 where there is none."""
        multiplicities = np.array(self.spectrum.multiplicities)
        if self.in_order == 1:
            return np.arange(len(multiplicities))
        repeated = np.diag(multiplicities == 1)
        present = np.stack([np.ones_like(repeated), ~repeated])
        return np.where(present, np.cumsum(present).reshape(present.shape) - 1, -1)

    @property
    def size(self) -> int:
        multiplicities = self.spectrum.multiplicities
        count = len(multiplicities)
        return count if self.in_order == 1 else 2 * count**2 - multiplicities.count(1)

    def matrix(self, element: int, reduce: str) -> np.ndarray:
        if self.in_order == 1:
            return self.spectrum.projector(element)
        ((transposed, left, right),) = np.argwhere(self.numbers == element)
        equation = "pv,qu->pquv" if transposed else "pu,qv->pquv"
        projectors = self.spectrum.projector(left), self.spectrum.projector(right)
        return np.einsum(equation, *projectors).reshape(self.outputs, self.inputs)

    def variances(self) -> np.ndarray:
        present = self.numbers >= 0
        return np.ones(self.size) if self.in_order == 1 else (present / present.sum(axis=0))[present]

    def describe(self, element: int) -> str:
        values = self.spectrum.eigenvalues
        if self.in_order == 1:
            return f"P({values[element]:.4g}) x"
        ((transposed, left, right),) = np.argwhere(self.numbers == element)
        middle = "x'" if transposed else "x"
        return f"P({values[left]:.4g}) {middle} P({values[right]:.4g})"
