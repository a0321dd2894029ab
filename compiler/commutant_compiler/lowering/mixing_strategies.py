"""Strategies for applying the basis of a finite axis, and their selection. All compute the same map.

A strategy changes the coordinates of the input and of the weights, mixes channels along a table, and changes
the coordinates of the result back. The choice depends on the spec alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from commutant_compiler.basis.finite import AxisBasis, OrbitBasis, SpectralBasis
from commutant_compiler.basis.irreducibles import decompose_into_irreducibles
from commutant_compiler.basis.nested import NestedBasis
from commutant_compiler.basis.orbits import MAX_TUPLES, compute_orbits, decode_tuples
from commutant_compiler.caching import cache_on_owner
from commutant_compiler.errors import SpecError
from commutant_compiler.ir.nodes import ConstantArray

MAX_ROWS = 2**24
# Finding irreducible subspaces takes time cubic in an orbit's tuples, and memory quadratic in all of them.
MAX_IRREDUCIBLE_ORBIT_SIZE = 2048
MAX_IRREDUCIBLE_TUPLES = 4096
MAX_IRREDUCIBLE_ORBITS = 4096

# Costs are in multiply-adds of a large matrix product, for one forward pass at a typical batch size.
TYPICAL_BATCH = 32
ROW_COST = 2.0  # a multiply-add along a table, whose products are small
COPY_COST = 12  # writing an element to memory and reading it again
GATHER_COST = 200  # the same along a table, with the smaller products that follow
FFT_COST = 250  # for each element
KERNEL_COST = 60_000  # one more kernel
EXTERN_CALL_COST = 4_000_000  # leaving the kernels for a library call

Shape = tuple[int, ...]


@dataclass(frozen=True)
class BasisTransform:
    """A linear map from an axis's indices of sizes `old`, from number `start` on, to indices of sizes `new`.

    It is a product with `matrix` [*old, *new], in which the first `shared` indices of both sides are the same
    and appear once; or a copy along the rows (*old, *new) of `moves`; or the external `operation`; or a
    product with `diagonal`, which if the sizes differ sums the old indices and is constant along the new
    ones.
    """

    old: Shape
    new: Shape
    start: int = 0
    matrix: ConstantArray | None = None
    operation: str = ""
    diagonal: ConstantArray | float = 1.0
    shared: int = 0
    moves: ConstantArray | None = None


@dataclass(frozen=True)
class MixingStrategy:
    """`rows` has columns of the sizes (*outputs, *inputs, *weights).

    With no rows, each output index is connected to each input index, and the weights have one index for each
    of them.
    """

    name: str
    outputs: Shape
    inputs: Shape
    weights: Shape
    rows: ConstantArray | None
    row_count: int
    analysis: tuple[BasisTransform, ...] = ()
    weighting: tuple[BasisTransform, ...] = ()
    synthesis: tuple[BasisTransform, ...] = ()


@cache_on_owner(lambda parts: parts[0] if parts else None)
def select_strategies(
    parts: tuple[AxisBasis, ...], reduce: str, in_channels: int, out_channels: int
) -> tuple[MixingStrategy, ...]:
    options = [list_strategies(part, reduce, in_channels, out_channels) for part in parts]
    feasible = [
        each for each in itertools.product(*options) if math.prod(m.row_count for m in each) <= MAX_ROWS
    ]
    if not feasible:
        raise SpecError(
            f"mixing the axes {', '.join(part.axis for part in parts)} takes more than {MAX_ROWS:,} products",
            "Lower the order of the input or the output, or use smaller axes.",
        )
    return min(feasible, key=lambda chosen: estimate_cost(parts, chosen, in_channels, out_channels))


def require_feasible_strategy(
    parts: tuple[AxisBasis, ...], reduce: str, in_channels: int, out_channels: int
) -> None:
    """Raise SpecError if no strategy is feasible. A dense matrix within `MAX_ROWS` needs no search."""
    if math.prod(part.inputs * part.outputs for part in parts) > MAX_ROWS:
        select_strategies(parts, reduce, in_channels, out_channels)


def list_strategies(
    part: AxisBasis, reduce: str, in_channels: int, out_channels: int
) -> list[MixingStrategy]:
    """The candidates for the cheapest strategy."""
    if isinstance(part, SpectralBasis):
        return [create_spectral_strategy(part)]
    if isinstance(part, NestedBasis):
        return [create_nested_strategy(part, reduce)]
    assert isinstance(part, OrbitBasis)
    if part.size == 1:
        return [create_uniform_strategy(part, reduce)]
    found = [create_orbit_strategy(part, reduce)] if part.inputs * part.outputs <= MAX_TUPLES else []
    if part.factor.is_ring and part.in_order == part.out_order == 1:
        found.append(create_fourier_strategy(part, reduce))
    best = min(estimate_cost((part,), (strategy,), in_channels, out_channels) for strategy in found)
    if _estimate_min_irreducible_cost(part, in_channels, out_channels) < best:
        found += filter(None, [create_irreducible_strategy(part, reduce)])
    return found


def create_bias_strategy(part: AxisBasis) -> MixingStrategy:
    """A bias has no input, so it is looked up with no change of coordinates."""
    if isinstance(part, NestedBasis):
        return create_nested_strategy(part, "mean")
    assert isinstance(part, OrbitBasis)
    return create_uniform_strategy(part, "mean") if part.size == 1 else create_orbit_strategy(part, "mean")


def _estimate_min_irreducible_cost(part: OrbitBasis, in_channels: int, out_channels: int) -> float:
    """A lower estimate of the coordinate transforms' cost, available before they are computed."""
    if (
        max(part.inputs, part.outputs) > MAX_IRREDUCIBLE_TUPLES
        or part.size > MAX_IRREDUCIBLE_ORBITS
        or part.size == part.inputs * part.outputs
    ):
        return math.inf
    transforms = 0
    for order, channels in ((part.in_order, in_channels), (part.out_order, out_channels)):
        sizes = compute_orbits(part.factor, order).sizes
        if sizes.max() > MAX_IRREDUCIBLE_ORBIT_SIZE:
            return math.inf
        transforms += TYPICAL_BATCH * channels * min(_estimate_coordinate_costs(sizes))
    return transforms + part.size**2 * in_channels * out_channels


def _estimate_coordinate_costs(orbit_sizes: np.ndarray) -> tuple[int, int]:
    """The costs of transforming by one matrix, and by one for each orbit, padded to the largest."""
    tuples, largest = int(orbit_sizes.sum()), int(orbit_sizes.max())
    return tuples**2, len(orbit_sizes) * largest * (largest + GATHER_COST)


def estimate_cost(
    parts: tuple[AxisBasis, ...], chosen: tuple[MixingStrategy, ...], in_channels: int, out_channels: int
) -> float:
    pairs = in_channels * out_channels
    inputs = TYPICAL_BATCH * in_channels * math.prod(part.inputs for part in parts)
    outputs = TYPICAL_BATCH * out_channels * math.prod(math.prod(strategy.outputs) for strategy in chosen)
    weights = pairs * math.prod(part.size for part in parts)
    mixing = (
        TYPICAL_BATCH
        * math.prod(strategy.row_count for strategy in chosen)
        * (pairs + COPY_COST * in_channels)
    )
    return (
        mixing * (ROW_COST if any(strategy.rows for strategy in chosen) else 1)
        + _estimate_transform_cost(
            [transform for strategy in chosen for transform in strategy.analysis], inputs
        )
        + _estimate_transform_cost(
            [transform for strategy in chosen for transform in strategy.weighting], weights
        )
        + _estimate_transform_cost(
            [transform for strategy in chosen for transform in strategy.synthesis], outputs
        )
    )


def _estimate_transform_cost(transforms: list[BasisTransform], elements: float) -> float:
    total = 0.0
    for transform in transforms:
        each = (
            math.prod(transform.new[transform.shared :])
            if transform.matrix
            else FFT_COST
            if transform.operation
            else 1
        )
        total += elements * (each + COPY_COST) + (EXTERN_CALL_COST if transform.operation else KERNEL_COST)
        elements *= math.prod(transform.new) / math.prod(transform.old)
    return total


def _create_constant(part: AxisBasis, name: str, compute: Callable[[], np.ndarray]) -> ConstantArray:
    return ConstantArray(f"{name} of {part.factor.key}, {part.in_order} to {part.out_order}", compute)


def _get_point_shapes(part: AxisBasis) -> tuple[Shape, Shape]:
    return (part.factor.size,) * part.out_order, (part.factor.size,) * part.in_order


def _create_scaling(part: OrbitBasis, reduce: str, factor: float = 1.0) -> BasisTransform:
    scales = part.shares(reduce) * factor
    is_uniform = bool((scales == scales[0]).all())
    diagonal = (
        float(scales[0]) if is_uniform else _create_constant(part, f"shares times {factor}", lambda: scales)
    )
    return BasisTransform((part.size,), (part.size,), diagonal=diagonal)


def create_uniform_strategy(part: OrbitBasis, reduce: str) -> MixingStrategy:
    """A single orbit: pool all inputs, and broadcast to all outputs."""
    outputs, inputs = _get_point_shapes(part)
    pool = BasisTransform(inputs, (), diagonal=float(part.shares(reduce)[0]))
    broadcast = (BasisTransform((), outputs),) if outputs else ()
    return MixingStrategy("uniform", (), (), (), None, 1, (pool,) if inputs else (), (), broadcast)


def create_orbit_strategy(part: OrbitBasis, reduce: str) -> MixingStrategy:
    outputs, inputs = _get_point_shapes(part)
    count = part.inputs * part.outputs
    if part.size == count:
        return MixingStrategy("untied", outputs, inputs, (*outputs, *inputs), None, count)

    def rows() -> np.ndarray:
        tuples = np.indices((*outputs, *inputs), np.int32).reshape(-1, count)
        return np.column_stack([*tuples, part.orbits.labels()])

    scaling = _create_scaling(part, reduce)
    weighting = () if scaling.diagonal == 1 else (scaling,)
    return MixingStrategy(
        "orbits", outputs, inputs, (part.size,), _create_constant(part, "orbits", rows), count, (), weighting
    )


def create_irreducible_strategy(part: OrbitBasis, reduce: str) -> MixingStrategy | None:
    found = decompose_into_irreducibles(part)
    if found is None:
        return None
    analysis, inputs = _create_coordinate_transforms(part, "inputs", found.inputs, part.in_order)
    backwards, outputs = _create_coordinate_transforms(part, "outputs", found.outputs, part.out_order)
    weights = found.weights.shape[1:]
    weighting = _create_constant(
        part, f"irreducible {reduce}", lambda: found.weights * part.shares(reduce)[:, None]
    )
    rows = np.c_[outputs[found.rows[:, 0]], inputs[found.rows[:, 1]], found.rows[:, 2]]
    return MixingStrategy(
        "irreducibles",
        backwards[-1].new,
        analysis[-1].new,
        weights,
        _create_constant(part, "irreducible rows", lambda: rows),
        len(rows),
        analysis,
        (BasisTransform((part.size,), weights, matrix=weighting),),
        tuple(map(_transpose_transform, reversed(backwards))),
    )


def _create_coordinate_transforms(
    part: OrbitBasis, side: str, columns: np.ndarray, order: int
) -> tuple[tuple[BasisTransform, ...], np.ndarray]:
    """The transforms that compute the products with `columns`, and the output indices of each product."""
    points, tuples = (part.factor.size,) * order, compute_orbits(part.factor, order)
    dense_cost, orbit_cost = _estimate_coordinate_costs(tuples.sizes)
    if dense_cost <= orbit_cost:
        matrix = _create_constant(part, f"irreducible {side}", lambda: columns.reshape(*points, -1))
        return (BasisTransform(points, columns.shape[1:], matrix=matrix),), np.arange(columns.shape[1])[
            :, None
        ]
    members = _rank_within_labels(tuples.labels())
    coordinates = _rank_within_labels(tuples.labels()[np.abs(columns).argmax(axis=0)])
    gathered, changed = (tuple((positions.max(axis=0) + 1).tolist()) for positions in (members, coordinates))
    blocks = np.zeros((*gathered, changed[1]))
    entries, numbers = np.nonzero(columns)
    blocks[members[entries, 0], members[entries, 1], coordinates[numbers, 1]] = columns[entries, numbers]
    rows = np.c_[decode_tuples(np.arange(len(members)), part.factor.size, order), members]
    return (
        BasisTransform(points, gathered, moves=_create_constant(part, f"{side} by orbit", lambda: rows)),
        BasisTransform(
            gathered, changed, matrix=_create_constant(part, f"irreducible {side}", lambda: blocks), shared=1
        ),
    ), coordinates


def _rank_within_labels(labels: np.ndarray) -> np.ndarray:
    """Each label, paired with the number of equal labels before it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.c_[labels, ranks[np.argsort(order)]]


def _transpose_transform(transform: BasisTransform) -> BasisTransform:
    flipped, count = replace(transform, old=transform.new, new=transform.old), len(transform.old)
    if moves := transform.moves:
        return replace(
            flipped, moves=ConstantArray(f"{moves.key}, back", lambda: np.roll(moves.array, -count, axis=1))
        )
    matrix, summed = transform.matrix, range(transform.shared, count)
    assert matrix
    data = ConstantArray(
        f"{matrix.key}, back", lambda: np.moveaxis(matrix.array, summed, range(-len(summed), 0)).copy()
    )
    return replace(flipped, matrix=data)


def create_fourier_strategy(part: OrbitBasis, reduce: str) -> MixingStrategy:
    """A ring at first order. With H the Hartley transform and F the weights' Fourier transform,

    H(y)[k] = H(x)[k] Re F[k] + H(x)[-k] Im F[k]. On a dihedral axis the weights are even, so F is real.
    """
    size, steps = part.factor.size, np.arange(part.factor.size)
    hartley = (BasisTransform((size,), (size,), operation="hartley"),)
    if part.factor.kind == "dihedral":
        weights, operation, rows = (size,), "even_fourier", np.c_[steps, steps, steps]
    else:
        weights, operation = (2 * size,), "fourier"
        rows = np.r_[np.c_[steps, steps, steps], np.c_[steps, -steps % size, size + steps]]
    weighting = (
        _create_scaling(part, reduce, 1 / size),
        BasisTransform((part.size,), weights, operation=operation),
    )
    table = _create_constant(part, "frequencies", lambda: rows)
    return MixingStrategy("fourier", (size,), (size,), weights, table, len(rows), hartley, weighting, hartley)


def create_spectral_strategy(part: SpectralBasis) -> MixingStrategy:
    points, size = _get_point_shapes(part)[0], part.factor.size

    def rows() -> np.ndarray:
        coordinates = decode_tuples(np.arange(part.inputs), size, part.in_order)
        spaces = tuple(part.spectrum.spaces[coordinates].T)
        if part.in_order == 1:
            return np.c_[coordinates, coordinates, spaces[0]]
        straight = np.c_[coordinates, coordinates, part.numbers[0][spaces]]
        transposed = np.c_[coordinates, coordinates[:, ::-1], part.numbers[1][spaces]]
        return np.r_[straight, transposed[transposed[:, -1] >= 0]]

    def create_transforms(name: str, matrix: np.ndarray) -> tuple[BasisTransform, ...]:
        data = _create_constant(part, name, matrix.copy)
        return tuple(BasisTransform((size,), (size,), start, data) for start in range(part.in_order))

    count = size if part.in_order == 1 else 2 * size**2 - part.spectrum.multiplicities.count(1)
    return MixingStrategy(
        "spectral",
        points,
        points,
        (part.size,),
        _create_constant(part, "eigenspaces", rows),
        count,
        analysis=create_transforms("eigenvectors", part.spectrum.vectors),
        synthesis=create_transforms("transposed eigenvectors", part.spectrum.vectors.T),
    )


def create_nested_strategy(part: NestedBasis, reduce: str) -> MixingStrategy:
    outputs, inputs = _get_point_shapes(part)
    weights = (*outputs, *inputs)
    matrix = _create_constant(part, f"nested {reduce}", lambda: part.matrices(reduce).reshape(-1, *weights))
    weighting = (BasisTransform((part.size,), weights, matrix=matrix),)
    return MixingStrategy("nested", outputs, inputs, weights, None, math.prod(weights), weighting=weighting)
