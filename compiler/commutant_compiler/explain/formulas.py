"""The elements of a basis as formulas in index notation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from commutant_compiler.basis.finite import AxisBasis, OrbitBasis, SpectralBasis
from commutant_compiler.basis.linear import LinearBasis
from commutant_compiler.basis.orbits import decode_tuples
from commutant_compiler.basis.ordered import OrderedPartition
from commutant_compiler.types.groups import Axes, Group

Indices = tuple[str, ...]

# Axes use these cyclically, so that a letter identifies its axis.
ALPHABETS = ("ijklmn", "abcdef", "pqrstu", "vwzgh")


@dataclass(frozen=True)
class Coefficient:
    """An entry of a constant array: the projector P of an eigenspace, or another basis element B."""

    symbol: str
    number: int
    indices: Indices


@dataclass(frozen=True)
class InOrbit:
    """Holds where some element of the group takes `points` to the indices."""

    indices: Indices
    points: tuple[int, ...]


@dataclass(frozen=True)
class IndexComparison:
    """Holds where two indices, or else their keys, stand in the relation "=", "<" or ">"."""

    left: str
    sign: str
    right: str
    by_key: bool


@dataclass(frozen=True)
class Formula:
    """y[outputs] = `reduce` over `pooled` of the sum over `summed` of `coefficients` times x[inputs].

    Only indices in the `orbits` that meet the `comparisons` take part. A bias has no inputs, and 1 instead
    of x. Where the outputs repeat an index, y is zero off that diagonal.
    """

    outputs: Indices
    inputs: Indices | None
    reduce: str
    pooled: Indices
    summed: Indices = ()
    coefficients: tuple[Coefficient, ...] = ()
    orbits: tuple[InOrbit, ...] = ()
    notes: tuple[str, ...] = ()
    left_order: int | None = None  # in a bilinear term, so many inputs are those of x, and the rest of z
    comparisons: tuple[IndexComparison, ...] = ()

    @property
    def operands(self) -> list[tuple[str, Indices]]:
        if self.inputs is None or self.left_order is None:
            return [] if self.inputs is None else [("x", self.inputs)]
        return [("x", self.inputs[: self.left_order]), ("z", self.inputs[self.left_order :])]

    @property
    def reductions(self) -> list[tuple[str, Indices]]:
        """Each reduction with its indices, the innermost first."""
        if self.reduce in ("max", "min"):  # it comes first, and finite axes are then averaged
            finite = tuple(i for i in self.pooled if any(i in orbit.indices for orbit in self.orbits))
            extreme = tuple(index for index in self.pooled if index not in finite)
            entries = [(self.reduce, extreme), ("sum", self.summed), ("mean", finite)]
        else:
            entries = [("sum", self.summed), (self.reduce, self.pooled)]
        return [entry for entry in entries if entry[1]]


def iter_weight_formulas(basis: LinearBasis, reduce: str) -> Iterator[Formula]:
    """Yield one formula per row of the layer's weight, in order."""
    axes, split = basis.out_axes + basis.in_axes, len(basis.out_axes)
    finite = basis.group.finite(axes)
    for partition in basis.partitions:
        # Each index of a finite axis has a label of its own.
        blocks = iter(partition.outputs + partition.inputs)
        labels = tuple(
            -1 - position if axis in finite else next(blocks) for position, axis in enumerate(axes)
        )
        names = _assign_index_names(basis.group, axes, labels)
        outputs, inputs = names[:split], names[split:]
        pooled = tuple(index for index in dict.fromkeys(inputs) if index not in outputs)
        name_of, axis_of = dict(zip(labels, names, strict=True)), dict(zip(labels, axes, strict=True))
        comparisons = tuple(
            IndexComparison(name_of[left], sign, name_of[right], axis_of[left] in dict(basis.keys))
            for left, sign, right in (
                partition.comparisons if isinstance(partition, OrderedPartition) else ()
            )
        )
        for numbers in np.ndindex(basis.shape[1:]):
            formula = Formula(outputs, inputs, reduce, pooled, comparisons=comparisons)
            for part, number in zip(basis.finite, numbers, strict=True):
                axis_indices = tuple(
                    name for name, axis in zip(names, axes, strict=True) if axis == part.axis
                )
                formula = _add_axis_element(formula, part, number, axis_indices)
            yield formula


def iter_bias_formulas(basis: LinearBasis, reduce: str) -> Iterator[Formula]:
    """Yield one formula per row of the layer's bias, in order."""
    return (replace(formula, inputs=None) for formula in iter_weight_formulas(basis.bias, reduce))


def _add_axis_element(formula: Formula, part: AxisBasis, number: int, indices: Indices) -> Formula:
    """Add one finite axis's element. `indices` are that axis's, the outputs first."""
    if isinstance(part, OrbitBasis):
        points = decode_tuples(part.orbits.first[number], part.factor.size, len(indices))
        return replace(formula, orbits=(*formula.orbits, InOrbit(indices, tuple(points.tolist()))))
    outputs, inputs = indices[: part.out_order], indices[part.out_order :]
    if isinstance(part, SpectralBasis):
        position = np.argwhere(part.numbers == number)[0].tolist()
        transposed, *spaces = position if part.in_order == 2 else (False, *position)
        pairs = zip(outputs, inputs[::-1] if transposed else inputs, strict=True)
        coefficients = [Coefficient("P", space, pair) for space, pair in zip(spaces, pairs, strict=True)]
    else:
        coefficients = [Coefficient("B", number, indices)]
        formula = replace(formula, notes=(*formula.notes, part.describe(number)))
    return replace(
        formula,
        pooled=tuple(index for index in formula.pooled if index not in inputs),
        summed=formula.summed + inputs,
        coefficients=(*formula.coefficients, *coefficients),
    )


def _assign_index_names(group: Group, axes: Axes, labels: tuple[int, ...]) -> Indices:
    """Return a letter for each of `labels`, from its axis's alphabet. No index has the name of an axis."""
    taken = set(group.axes)
    names: dict[int, str] = {}
    for axis, label in zip(axes, labels, strict=True):
        if label not in names:
            alphabet = ALPHABETS[group.axes.index(axis) % len(ALPHABETS)]
            candidates = (f"{letter}{suffix or ''}" for suffix in itertools.count() for letter in alphabet)
            names[label] = next(name for name in candidates if name not in taken)
            taken.add(names[label])
    return tuple(names[label] for label in labels)
