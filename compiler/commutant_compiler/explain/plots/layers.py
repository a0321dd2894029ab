"""A flow chart of a model's layers, colored by the axes of their results."""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.patches import FancyBboxPatch

from commutant_compiler.explain.chart import ChartRow, Nesting
from commutant_compiler.explain.formatting import escape_name, format_count
from commutant_compiler.explain.plots.picture import LIGHT_GRAY, TEXT_COLOR, Picture, create_palette
from commutant_compiler.types.tensors import TensorType

MAX_ROWS, MAX_LABEL_LENGTH = 120, 40
FONT_SIZE, GRAY = 8, "#6b6b6b"
# In inches.
CHARACTER_WIDTH, BOX_HEIGHT, ROW_STEP, LANE_STEP = 0.066, 0.2, 0.32, 0.08
CAPTION_HEIGHT, FRAME_MARGIN, GAP = 0.17, 0.06, 0.14


def draw_layers(title: str, rows: list[ChartRow]) -> Picture:
    if len(rows) > MAX_ROWS:
        title += f": the first {MAX_ROWS} of {len(rows):,} rows"
    chart = _Chart(rows[:MAX_ROWS])
    size = (max(chart.right - chart.left, 4), chart.height + 0.35)
    return Picture("layers", escape_name(title), size, partial(_Chart.draw, chart))


class _Chart:
    """Boxes lie in one column from x = 0, with the lanes of longer arrows to their left. Down is positive."""

    def __init__(self, rows: list[ChartRow]) -> None:
        self.rows = rows
        self.labels = [_truncate_label(row.label) for row in rows]
        self.types = [_truncate_label(_format_type(row.type)) for row in rows]
        self.notes = [_truncate_label(", ".join(row.notes)) for row in rows]
        axes = list(dict.fromkeys(row.type.axes for row in rows))
        self.colors = create_palette(len(axes))[[axes.index(row.type.axes) for row in rows]]
        self.middles, self.frames, self.height = _stack_rows(rows)
        self.lanes = _assign_lanes(rows)

        self.margin = FRAME_MARGIN * (1 + max(len(row.frames) for row in rows))
        self.box_width = max(_estimate_width(self.labels), 0.9) + GAP
        self.notes_start = self.box_width + 2 * GAP + _estimate_width(self.types)
        self.end = max(self.notes_start + _estimate_width(self.notes), self.box_width + 1.6)
        self.left = -self.margin - LANE_STEP * (2 + max(self.lanes.values(), default=0))
        self.right = self.end + self.margin

    def draw(self, figure: FigureBase) -> None:
        canvas = figure.add_subplot(aspect="equal", xlim=(self.left, self.right), ylim=(self.height, 0))
        canvas.set_axis_off()
        for frames, (top, bottom) in self.frames.items():
            self._draw_frame(canvas, frames, top, bottom)
        for number in range(len(self.rows)):
            self._draw_row(canvas, number)
            self._draw_arrows(canvas, number)

    def _draw_frame(self, canvas: Axes, frames: Nesting, top: float, bottom: float) -> None:
        position, reach = frames[-1], self.margin - FRAME_MARGIN * len(frames)
        is_block = position.block is not None
        style = {"fc": "white", "ec": LIGHT_GRAY} if is_block else {"fc": "#f1f1f1", "ec": "none"}
        _draw_box(canvas, -reach, top, self.end + 2 * reach, bottom - top, 0.05, zorder=0, **style)
        caption = (
            f"block {_truncate_label(position.block or '')}"
            if is_block
            else format_count(position.rounds or 0, "round")
        )
        place = (self.end + reach - FRAME_MARGIN, top + 0.1)
        canvas.text(*place, caption, size=FONT_SIZE, weight="bold", color=GRAY, ha="right", va="center")

    def _draw_row(self, canvas: Axes, number: int) -> None:
        middle, color, is_input = self.middles[number], self.colors[number], self.rows[number].is_input
        fill, rounding = ("white", BOX_HEIGHT / 2) if is_input else (0.75 + 0.25 * color, 0.03)
        _draw_box(canvas, 0, middle - BOX_HEIGHT / 2, self.box_width, BOX_HEIGHT, rounding, fc=fill, ec=color)
        write = partial(canvas.text, size=FONT_SIZE, va="center_baseline")
        write(self.box_width / 2, middle, self.labels[number], ha="center")
        write(self.box_width + GAP, middle, self.types[number])
        write(self.notes_start, middle, self.notes[number], color=GRAY)

    def _draw_arrows(self, canvas: Axes, number: int) -> None:
        middle, sources = self.middles[number], self.rows[number].sources
        if number - 1 in sources:
            ends = [self.middles[number - 1] + BOX_HEIGHT / 2, middle - BOX_HEIGHT / 2 - 0.03]
            _draw_arrow(canvas, [self.box_width / 2] * 2, ends, TEXT_COLOR, "v")
        distant = sorted(sources - {number - 1}, key=self.lanes.__getitem__)
        arrivals = np.linspace(middle - BOX_HEIGHT / 2, middle + BOX_HEIGHT / 4, len(distant) + 2)[1:-1]
        for source, arrival in zip(distant, arrivals, strict=True):
            lane, start = -self.margin - LANE_STEP * (1 + self.lanes[source]), self.middles[source] + 0.06
            _draw_arrow(
                canvas, [0, lane, lane, -0.03], [start, start, arrival, arrival], self.colors[source], ">"
            )


def _stack_rows(rows: list[ChartRow]) -> tuple[list[float], dict[Nesting, list[float]], float]:
    """Return the center of each row, the top and bottom of each frame, and the total height."""
    middles: list[float] = []
    frames: dict[Nesting, list[float]] = {}
    level = 0.0
    for row, following in itertools.zip_longest(rows, rows[1:]):
        around = [row.frames[:depth] for depth in range(1, len(row.frames) + 1)]
        for frame in around:
            if frame not in frames:
                frames[frame] = [level + 0.02, level]
                level += CAPTION_HEIGHT
        middles.append(level + ROW_STEP / 2)
        level += ROW_STEP
        for frame in reversed(around):
            if following is None or following.frames[: len(frame)] != frame:
                frames[frame][1] = level
                level += FRAME_MARGIN
    return middles, frames, level


def _assign_lanes(rows: list[ChartRow]) -> dict[int, int]:
    """Assign a lane to each row with a non-adjacent consumer. Short spans are innermost, so few cross."""
    last_uses = {
        source: index for index, row in enumerate(rows) for source in row.sources if source < index - 1
    }
    lanes: dict[int, int] = {}
    for source in sorted(last_uses, key=lambda source: (last_uses[source] - source, source)):
        taken = {
            lane for other, lane in lanes.items() if other < last_uses[source] and source < last_uses[other]
        }
        lanes[source] = next(lane for lane in itertools.count() if lane not in taken)
    return lanes


def _draw_box(
    canvas: Axes, left: float, top: float, width: float, height: float, rounding: float, **style: object
) -> None:
    shape = f"round,pad=0,rounding_size={rounding}"
    canvas.add_artist(FancyBboxPatch((left, top), width, height, shape, linewidth=0.9, **style))  # type: ignore[arg-type]


def _draw_arrow(canvas: Axes, across: list[float], down: list[float], color: object, head: str) -> None:
    canvas.plot(across, down, color=color, linewidth=0.8, marker=head, markersize=2.5, markevery=[-1])


def _format_type(value_type: TensorType) -> str:
    entries = "labels" if value_type.categories else f"× {value_type.channels}"
    return f"[{', '.join(value_type.axes)}] {entries} {value_type.values or ''}".strip()


def _truncate_label(text: str) -> str:
    text = escape_name(text)
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 1]}…"


def _estimate_width(texts: list[str]) -> float:
    return CHARACTER_WIDTH * max(map(len, texts))
