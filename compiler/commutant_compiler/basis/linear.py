"""The basis of a linear layer: the partitions of its dynamic axes, times a basis for each finite axis."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from commutant_compiler.basis.finite import POOLED_VARIANCE, AxisBasis, OrbitBasis, SpectralBasis
from commutant_compiler.basis.nested import NestedBasis
from commutant_compiler.basis.orbits import require_tuples
from commutant_compiler.basis.ordered import Keys, OrderedBasis, build_ordered_basis, find_ordered_axes
from commutant_compiler.basis.partitions import (
    Partition,
    PartitionBasis,
    build_partition_basis,
    require_order,
)
from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Axes, Finite, Group, cache_per_group

MAX_ELEMENTS = 2**22
MAX_ENTRIES = 2**24  # along the finite axes of one tensor


@dataclass(frozen=True)
class LinearBasis:
    """Elements are in row-major order of (partition, *the elements of `finite`), as in a checkpoint.

    `finite` has the layer's finite axes in the group's order. Along the axes of `keys`, maps may compare.
    """

    group: Group
    in_axes: Axes
    out_axes: Axes
    partitions: PartitionBasis
    finite: tuple[AxisBasis, ...] = ()
    keys: Keys = field(default=(), kw_only=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.partitions.size, *(part.size for part in self.finite))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def complete_size(self) -> int:
        """The dimension of all equivariant maps, which can exceed the size of a spectral basis."""
        return self.partitions.size * math.prod(part.orbits.count for part in self.finite)

    @property
    def bias(self) -> LinearBasis:
        """The basis of the bias: the complete one, from no axes."""
        return build_linear_basis(self.group, (), self.out_axes, keys=self.keys)

    @property
    def bias_size(self) -> int:
        return self.bias.size

    def compute_initial_variances(self) -> list[float]:
        """For each element, the variance of its weights at one input channel."""
        if isinstance(self.partitions, OrderedBasis):
            variances = np.array(self.partitions.variances())
        else:
            leading = self.partitions.levels[0].size
            pooled = self.partitions.size - leading
            variances = np.array([1 / leading] * leading + [POOLED_VARIANCE / max(pooled, 1)] * pooled)
        return reduce(np.outer, (part.variances() for part in self.finite), variances).ravel().tolist()

    def element(self, number: int) -> tuple[Partition, tuple[int, ...]]:
        """An element's partition, and its number in each of `finite`."""
        partition, *numbers = map(int, np.unravel_index(number, self.shape))
        return next(itertools.islice(self.partitions, partition, None)), tuple(numbers)


@cache_per_group
def build_linear_basis(
    group: Group, in_axes: Axes, out_axes: Axes, kind: str = "complete", keys: Keys = ()
) -> LinearBasis:
    """`keys` names the symmetric axes that a column orders or groups. Positional axes need none."""
    for axes in (in_axes, out_axes):
        require_order(axes)
        entries = math.prod(f.size ** axes.count(axis) for axis, f in group.factors if isinstance(f, Finite))
        if entries > MAX_ENTRIES:
            raise SpecError(
                f"the finite axes of [{', '.join(axes)}] have {entries:,} entries, "
                f"past the limit of {MAX_ENTRIES:,}",
                "Use fewer axes, or smaller ones.",
            )
    sides = group.select_dynamic_axes(in_axes), group.select_dynamic_axes(out_axes)
    ordered = find_ordered_axes(group, in_axes + out_axes, keys)
    partitions = (
        build_ordered_basis(group, *sides, ordered) if ordered else build_partition_basis(group, *sides)
    )
    finite = tuple(
        _create_axis_basis(axis, factor, in_axes.count(axis), out_axes.count(axis), kind)
        for axis, factor in group.factors
        if isinstance(factor, Finite) and axis in in_axes + out_axes
    )
    if kind == "spectral" and not any(isinstance(part, SpectralBasis) for part in finite):
        raise SpecError(
            f"the spectral basis needs a graph, but no axis of [{', '.join(in_axes)}] -> "
            f"[{', '.join(out_axes)}] is declared with 'automorphisms'",
            "Declare one, such as {automorphisms: {name: cycle, size: 6}}, or use 'basis: complete'.",
        )
    basis = LinearBasis(group, in_axes, out_axes, partitions, keys=keys)
    for part in finite:
        try:
            basis = replace(basis, finite=(*basis.finite, part))
            _require_size(basis)
        except SpecError as error:
            raise SpecError(f"axis '{part.axis}': {error.cause}", error.remedy) from None
    return basis


def _create_axis_basis(axis: str, factor: Finite, in_order: int, out_order: int, kind: str) -> AxisBasis:
    if factor.candidates:
        return NestedBasis(axis, factor, in_order, out_order)
    if kind != "spectral" or not factor.graph:
        return OrbitBasis(axis, factor, in_order, out_order)
    if in_order != out_order or in_order > 2:
        raise SpecError(
            f"the spectral basis maps order 1 to 1 or 2 to 2, but axis '{axis}' goes "
            f"from {in_order} to {out_order}",
            "Use 'basis: complete' for this layer.",
        )
    return SpectralBasis(axis, factor, in_order, out_order)


def _require_size(basis: LinearBasis) -> None:
    last = basis.finite[-1]
    order = last.in_order + last.out_order
    if last.factor.is_ring and (last.in_order, last.out_order) != (1, 1):
        require_tuples(last.factor.size, order)
    if basis.size > MAX_ELEMENTS:
        raise SpecError(
            f"the basis from [{', '.join(basis.in_axes)}] to [{', '.join(basis.out_axes)}] has at least "
            f"{basis.size:,} elements, past the limit of {MAX_ELEMENTS:,}",
            "Lower the order of the input or the output, or use a larger group.",
        )
