"""A picture, and writing pictures to files."""

from __future__ import annotations

import colorsys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure, FigureBase

IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".eps", ".jpg", ".jpeg", ".webp")
DOTS_PER_INCH = 110
TEXT_COLOR, LIGHT_GRAY = "#2b2b2b", "#c9c9c9"
# Axis names may hold `_`, and nothing in a spec is mathtext.
STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 10, "text.color": TEXT_COLOR}


@dataclass(frozen=True)
class Picture:
    name: str  # the file's stem; it holds no text from the spec but axis names
    title: str
    size: tuple[float, float]  # in inches
    draw: Callable[[FigureBase], None]


def create_palette(count: int) -> np.ndarray:
    """Return `count` RGB rows in which adjacent colors are distinct."""
    paired = mpl.colormaps["tab20"](np.arange(20))[:, :3]
    if count <= len(paired):
        return np.concatenate([paired[0::2], paired[1::2]])[:count]
    golden = (5**0.5 - 1) / 2
    return np.array([colorsys.hls_to_rgb(k * golden % 1, 0.4 + 0.17 * (k % 3), 0.6) for k in range(count)])


def save_pictures(pictures: Sequence[Picture], path: Path) -> list[Path]:
    """Write one figure if `path` has an image suffix, else one PNG per picture in the directory `path`."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        figures = {path: pictures}
    else:
        # Numbered, since axis names that differ only in case would collide on some file systems.
        figures = {path / f"{index}_{p.name[:100]}.png": [p] for index, p in enumerate(pictures, start=1)}
    for file, panels in figures.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        _save_figure(panels, file)
    return list(figures)


def _save_figure(pictures: Sequence[Picture], file: Path) -> None:
    widths, heights = zip(*(picture.size for picture in pictures), strict=True)
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((max(widths), sum(heights)), layout="constrained")
        panels = figure.subfigures(len(pictures), squeeze=False, height_ratios=heights)[:, 0]
        for picture, panel in zip(pictures, panels, strict=True):
            panel.suptitle(picture.title, fontweight="bold")
            picture.draw(panel)
        figure.savefig(file, dpi=DOTS_PER_INCH)
