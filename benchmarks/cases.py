"""The shapes of the dense suite."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from commutant_compiler.types.groups import Axes

# How many of MUTAG's 188 molecules (Debnath et al. 1991) have 10, 11, ..., 28 atoms.
MOLECULE_SIZES = range(10, 29)
MOLECULE_COUNTS = (2, 14, 13, 17, 7, 7, 16, 18, 4, 16, 14, 8, 15, 18, 4, 6, 5, 1, 3)

NETWORK = "ign"
SIGNATURES: dict[str, tuple[Axes, Axes]] = {
    "1to1": (("n",), ("n",)),
    "2to2": (("n", "n"), ("n", "n")),
    "2to1": (("n", "n"), ("n",)),
    "2to0": (("n", "n"), ()),
    "3to3": (("n", "n", "n"), ("n", "n", "n")),
    "nnr": (("n", "n", "r"), ("n", "n", "r")),
}


@dataclass(frozen=True)
class Case:
    """A linear layer of one of the `SIGNATURES`, or a training step of the `NETWORK` spec."""

    kind: str
    batch: int
    n: int
    channels: int = 0  # the network's are in its spec
    r: int = 0
    ragged: bool = False

    @property
    def name(self) -> str:
        shape = "x".join(str(size) for size in (self.batch, self.n, self.r, self.channels) if size)
        return f"{self.kind}-{'ragged-' if self.ragged else ''}{shape}"

    def get_lengths(self, axes: Axes) -> list[int]:
        return [self.n if axis == "n" else self.r for axis in axes]

    def draw_sizes(self) -> list[int]:
        """Return each example's n. Ragged sizes follow MUTAG's, scaled so that the largest is n."""
        if not self.ragged:
            return [self.n] * self.batch
        drawn = random.Random(0).choices(MOLECULE_SIZES, MOLECULE_COUNTS, k=self.batch)
        return [math.ceil(size * self.n / max(drawn)) for size in drawn]


GRID = (
    Case("2to2", 2, 5, 4),
    Case("2to2", 32, 32, 32),
    Case("2to2", 8, 128, 64),
    Case("2to2", 128, 20, 16),
    Case("2to2", 1, 512, 32),
    Case("2to2", 64, 50, 48),
    Case("2to2", 128, 28, 32, ragged=True),
    Case("1to1", 32, 4096, 64),
    Case("2to1", 8, 128, 64),
    Case("2to0", 8, 128, 64),
    Case("3to3", 4, 16, 16),
    Case("3to3", 2, 32, 32),
    Case("nnr", 4, 48, 32, r=16),
    Case(NETWORK, 32, 28, ragged=True),
)

GPU_GRID = (
    Case("2to2", 256, 64, 64),
    Case("2to2", 32, 256, 128),
    Case("2to2", 4, 1024, 64),
    Case("2to2", 1, 2048, 64),
    Case("2to2", 256, 112, 64, ragged=True),
    Case("1to1", 256, 4096, 128),
    Case("2to1", 2, 1024, 64),
    Case("2to0", 2, 1024, 64),
    Case("3to3", 8, 64, 64),
    Case("nnr", 4, 128, 64, r=32),
    Case(NETWORK, 256, 112, ragged=True),
)


def get_grid(device_type: str) -> list[Case]:
    return [*GRID, *(GPU_GRID if device_type == "cuda" else ())]


def draw_cases(count: int, seed: int, device_type: str) -> list[Case]:
    """Return layers in the grid's proportions and range of sizes, with every size drawn log-uniformly."""
    generator = random.Random(seed)

    def draw_size(low: float, high: float) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    cases = []
    for template in generator.choices([case for case in GRID if case.kind != NETWORK], k=count):
        axes = SIGNATURES[template.kind][0]
        numel, channels = draw_size(2**18, 2**28 if device_type == "cuda" else 2**23), draw_size(8, 96)
        r = draw_size(2, 24) if "r" in axes else 0
        positions, order = numel / channels / max(r, 1), axes.count("n")
        n = draw_size(max((positions / 256) ** (1 / order), 4), positions ** (1 / order))
        cases.append(
            Case(template.kind, max(round(positions / n**order), 1), n, channels, r, template.ragged)
        )
    return cases
