"""Partition diagrams: the input's indices above, the output's below, and equal indices joined."""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch

from commutant_compiler.basis.partitions import Partition, PartitionBasis
from commutant_compiler.explain.formatting import format_count, format_signature
from commutant_compiler.explain.plots.picture import TEXT_COLOR, Picture

MAX_DIAGRAMS = 240
INCHES_PER_STEP = 0.36  # a step is the distance between two indices
ROW_GAP, CELL_HEIGHT = 1.3, 2.9
ROLE_COLORS = {"copy": "#0072b2", "pool": "#d55e00", "broadcast": "#009e73"}
AXIS_MARKERS = "osD^vP"


def draw_partition_diagrams(basis: PartitionBasis) -> Picture:
    partitions = list(itertools.islice(basis, MAX_DIAGRAMS))
    cell_width = max(len(basis.in_axes), len(basis.out_axes), 2) + 0.6
    columns = _count_columns(len(partitions), cell_width)
    rows = math.ceil(len(partitions) / columns)
    size = (max(columns * cell_width * INCHES_PER_STEP, 6), rows * CELL_HEIGHT * INCHES_PER_STEP + 1.1)
    title = f"{format_signature(basis.in_axes, basis.out_axes)}: {format_count(basis.size, 'partition')}"
    if len(partitions) < basis.size:
        title += f", of which the first {len(partitions)}"
    name = "_".join(["partitions", *basis.in_axes, "to", *basis.out_axes])
    return Picture(name, title, size, partial(_draw_diagrams, basis, partitions, columns, cell_width))


def _count_columns(count: int, cell_width: float) -> int:
    """Return the column count of a landscape grid whose last row is as full as possible."""
    widest = max(math.ceil(math.sqrt(2 * count * CELL_HEIGHT / cell_width)), 6)
    return math.ceil(count / math.ceil(count / widest))


def _draw_diagrams(
    basis: PartitionBasis, partitions: list[Partition], columns: int, cell_width: float, figure: FigureBase
) -> None:
    canvas = figure.add_subplot(aspect="equal")
    axes = basis.in_axes + basis.out_axes
    markers = dict(zip(dict.fromkeys(axes), itertools.cycle(AXIS_MARKERS)))
    dots: dict[str, list[tuple[np.ndarray, str]]] = {axis: [] for axis in markers}
    links, link_colors = [], []
    for number, partition in enumerate(partitions):
        row, column = divmod(number, columns)
        left, top = column * cell_width, -row * CELL_HEIGHT
        _draw_cell(canvas, number, left, top, cell_width)
        positions = [
            np.array([left + cell_width / 2 + position - (len(side) - 1) / 2, top - 0.95 - depth])
            for side, depth in ((partition.inputs, 0), (partition.outputs, ROW_GAP))
            for position in range(len(side))
        ]
        labels = partition.inputs + partition.outputs
        for label in set(labels):
            color = ROLE_COLORS[_get_role(partition, label)]
            members = [position for position, other in enumerate(labels) if other == label]
            for position in members:
                dots[axes[position]].append((positions[position], color))
            above = [positions[position] for position in members if position < len(partition.inputs)]
            curves = _compute_curves(above, [positions[position] for position in members[len(above) :]])
            links += curves
            link_colors += [color] * len(curves)

    canvas.add_collection(LineCollection(links, colors=link_colors, linewidths=1.8))
    for axis, marker in markers.items():
        points, colors = zip(*dots[axis], strict=True)
        across, down = np.transpose(points)
        canvas.scatter(across, down, s=60, c=colors, marker=marker, edgecolors="white", zorder=3)
    canvas.set(xlim=(0, columns * cell_width), ylim=(-math.ceil(len(partitions) / columns) * CELL_HEIGHT, 0))
    canvas.set_axis_off()
    _draw_legend(figure, markers)


def _get_role(partition: Partition, label: int) -> str:
    return "pool" if label not in partition.outputs else "copy" if label in partition.inputs else "broadcast"


def _compute_curves(above: list[np.ndarray], below: list[np.ndarray]) -> list[np.ndarray]:
    """Return the curves of one block: inward arcs within each row, and the shortest line between the rows."""
    along = np.linspace(0, 1, 17)[:, None]
    curves = []
    for row, inwards in ((above, -1), (below, 1)):
        for start, end in itertools.pairwise(row):
            bend = np.array([0, inwards * (0.14 + 0.14 * (end[0] - start[0]))])
            curves.append(start + along * (end - start) + 4 * along * (1 - along) * bend)
    if above and below:
        curves.append(np.array(min(itertools.product(above, below), key=lambda ends: math.dist(*ends))))
    return curves


def _draw_cell(canvas: Axes, number: int, left: float, top: float, width: float) -> None:
    corner = (left + 0.25, top - CELL_HEIGHT + 0.25)
    canvas.add_artist(
        FancyBboxPatch(corner, width - 0.5, CELL_HEIGHT - 0.5, "round,pad=0.14", fc="#f3f3f3", lw=0, zorder=0)
    )
    canvas.text(left + 0.25, top - 0.22, str(number), fontsize=8, color="#666666", va="top")


def _draw_legend(figure: FigureBase, markers: dict[str, str]) -> None:
    handles = [Line2D([], [], color=color, linewidth=3, label=role) for role, color in ROLE_COLORS.items()]
    if len(markers) > 1:
        handles += [
            Line2D([], [], color=TEXT_COLOR, marker=marker, linestyle="", label=f"axis {axis}")
            for axis, marker in markers.items()
        ]
    title = "input indices above, output indices below; joined indices are equal"
    figure.legend(
        handles=handles, title=title, loc="outside lower center", ncols=6, frameon=False, columnspacing=1.2
    )
