"""A layer as one matrix at a small size, with equal weights in equal colors."""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import FigureBase

from commutant_compiler.basis.linear import LinearBasis
from commutant_compiler.basis.orbits import compute_orbits
from commutant_compiler.explain.formatting import format_count, format_signature
from commutant_compiler.explain.plots.picture import Picture, create_palette
from commutant_compiler.types.groups import Axes, Finite

# A larger matrix is truncated. Up to MAX_LABELED_SIDE, every index is labeled.
MAX_SIDE, MAX_LABELED_SIDE = 256, 36
MIN_AXIS_LENGTH = 4


def draw_weight_sharing(basis: LinearBasis) -> Picture:
    lengths = _select_lengths(basis)
    rows, columns = (_list_index_tuples(axes, lengths) for axes in (basis.out_axes, basis.in_axes))
    classes = compute_sharing_classes(basis, rows, columns)
    count = classes.max() + 1
    title = f"{format_signature(basis.in_axes, basis.out_axes)}: {format_count(count, 'distinct weight')}"
    if sizes := [f"{axis}={lengths[axis]}" for axis in basis.group.select_dynamic_axes(tuple(lengths))]:
        title += f" at {', '.join(sizes)}"
    if classes.size < math.prod(lengths[axis] for axis in basis.in_axes + basis.out_axes):
        title += f"\nin the first {format_count(len(rows), 'row')} and {format_count(len(columns), 'column')}"
    cell = min(0.5, 5.5 / max(classes.shape))
    size = (max(cell * len(columns) + 1.2, 6), max(cell * len(rows), 0.3) + 1.6)
    name = "_".join(["sharing", *basis.in_axes, "to", *basis.out_axes])
    return Picture(name, title, size, partial(_draw_matrix, basis, classes, rows, columns))


def compute_sharing_classes(basis: LinearBasis, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return a class label for each (output tuple, input tuple). Pairs in one orbit have equal labels."""
    group, axes = basis.group, basis.out_axes + basis.in_axes
    indices = np.broadcast_arrays(*rows.T[:, :, None], *columns.T[:, None, :])
    inner = [None if owner is None else owner + len(basis.out_axes) for owner in group.owners(basis.in_axes)]
    owners = [*group.owners(basis.out_axes), *inner]

    def equal(left: int | None, right: int | None) -> np.ndarray | bool:
        if left is None or right is None:
            return True
        return (indices[left] == indices[right]) & equal(owners[left], owners[right])

    features = [np.zeros((len(rows), len(columns)), dtype=np.int64)]
    for axis in dict.fromkeys(axes):
        positions = [position for position, other in enumerate(axes) if other == axis]
        if isinstance(factor := group[axis], Finite):
            tuples = np.stack([indices[position] for position in positions], axis=-1)
            features.append(compute_orbits(factor, len(positions)).label(tuples))
        else:
            features += [np.asarray(equal(*pair)) for pair in itertools.combinations(positions, 2)]
    flat = np.stack(features).reshape(len(features), -1)
    return np.unique(flat, axis=1, return_inverse=True)[1].reshape(len(rows), len(columns))


def _select_lengths(basis: LinearBasis) -> dict[str, int]:
    """Return axis lengths at which every weight appears, if the matrix then fits in `MAX_SIDE`."""
    axes = basis.in_axes + basis.out_axes
    for longest in range(max(len(axes), MIN_AXIS_LENGTH), 1, -1):
        shortest = MIN_AXIS_LENGTH if len(set(axes)) == 1 else 3
        lengths = {
            axis: factor.size if isinstance(factor, Finite) else min(max(axes.count(axis), shortest), longest)
            for axis, factor in basis.group.factors
            if axis in axes
        }
        if (
            max(math.prod(map(lengths.__getitem__, side)) for side in (basis.in_axes, basis.out_axes))
            <= MAX_SIDE
        ):
            break
    return lengths


def _list_index_tuples(axes: Axes, lengths: dict[str, int]) -> np.ndarray:
    tuples = itertools.product(*(range(lengths[axis]) for axis in axes))
    return np.array(list(itertools.islice(tuples, MAX_SIDE)), dtype=np.int64)


def _draw_matrix(
    basis: LinearBasis, classes: np.ndarray, rows: np.ndarray, columns: np.ndarray, figure: FigureBase
) -> None:
    canvas = figure.add_subplot()
    # The most frequent weights get the pale colors, so that the rare ones stand out.
    rarity = np.argsort(np.argsort(np.bincount(classes.ravel()), kind="stable"))
    thin = min(classes.shape) * 20 < max(classes.shape)
    canvas.imshow(
        create_palette(len(rarity))[rarity[classes]], interpolation="none", aspect="auto" if thin else "equal"
    )
    _label_axis(canvas.xaxis, "input", basis.in_axes, columns, max(classes.shape))
    _label_axis(canvas.yaxis, "output", basis.out_axes, rows, max(classes.shape))
    canvas.tick_params(which="both", length=0, labelsize=7)
    if len(basis.in_axes) > 1:
        canvas.tick_params(axis="x", labelrotation=90)
    canvas.spines[:].set_visible(False)


def _label_axis(plot_axis: Axis, role: str, axes: Axes, tuples: np.ndarray, side: int) -> None:
    """Label the index tuples, and draw a separator for each value of the first index."""
    plot_axis.set_label_text(f"{role} [{', '.join(axes)}]")
    starts = np.flatnonzero(~tuples[:, 1:].any(axis=1))
    labeled = np.arange(len(tuples)) if side <= MAX_LABELED_SIDE else starts[:: math.ceil(len(starts) / 16)]
    plot_axis.set_ticks(labeled, [",".join(map(str, tuples[position])) for position in labeled])
    if len(axes) > 1 or side <= MAX_LABELED_SIDE:
        plot_axis.set_ticks(starts[1:] - 0.5, minor=True)
        plot_axis.grid(which="minor", color="white", linewidth=1.5)
        plot_axis.remove_overlapping_locs = False
