"""What the host computes for a launch: its number of programs, and its integer arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from commutant_compiler.ir.nodes import Dim

# Each split of a sum has at least this many terms, so that its partial result is a small overhead.
MIN_SPLIT_LENGTH = 256
PROGRAMS_PER_MULTIPROCESSOR = 4


@dataclass(frozen=True)
class Radix:
    """One index of a flattened range. The second of an ascending pair is `halved`."""

    dim: Dim
    halved: bool = False

    def length(self, extents: Mapping[str, int]) -> int:
        extent = self.dim.extent(extents)
        return extent // 2 + 1 if self.halved else extent


Range = tuple[Radix, ...]


def count_points(radices: Range, extents: Mapping[str, int]) -> int:
    return math.prod(radix.length(extents) for radix in radices)


@dataclass(frozen=True)
class Grid:
    """The programs of one sub-kernel. Each has one `tile` of rows by columns, at one value of the scalars."""

    scalars: Range
    rows: Range
    columns: Range
    tile: tuple[int, int]
    is_weight: bool = False
    split: str = ""  # the dimension that counts the splits of the sums over `summed`
    summed: tuple[Range, ...] = ()

    def programs(self, extents: Mapping[str, int]) -> int:
        rows, columns = count_points(self.rows, extents), count_points(self.columns, extents)
        return -(-rows // self.tile[0]) * -(-columns // self.tile[1]) * count_points(self.scalars, extents)

    def splits(self, extents: Mapping[str, int], multiprocessors: int) -> int:
        """The number of splits of the sub-kernel's sums."""
        unsplit = self.programs({**extents, self.split: 1})
        terms = max(count_points(lane, extents) for lane in self.summed)
        target_count = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // max(unsplit, 1)
        return max(min(target_count, terms // MIN_SPLIT_LENGTH), 1)

    def fills(self, extents: Mapping[str, int], multiprocessors: int) -> bool:
        """Whether it has two programs for each multiprocessor."""
        if self.split:
            splits = self.splits(extents, multiprocessors)
            return splits > 1 and self.programs({**extents, self.split: splits}) >= 2 * multiprocessors
        return not self.is_weight and self.programs(extents) >= 2 * multiprocessors


@dataclass(frozen=True)
class Shape:
    """What the integer arguments depend on."""

    extents: Mapping[str, int]  # with the number of splits of each split sum
    starts: Mapping[str, int]  # of the temporaries, in workspace units


@dataclass(frozen=True)
class ExtentOf:
    dimension: str

    def __call__(self, shape: Shape) -> int:
        return shape.extents[self.dimension]


@dataclass(frozen=True)
class StartOf:
    temporary: str

    def __call__(self, shape: Shape) -> int:
        return shape.starts[self.temporary]


@dataclass(frozen=True)
class ProgramsOf:
    grids: tuple[Grid, ...]

    def __call__(self, shape: Shape) -> int:
        return sum(grid.programs(shape.extents) for grid in self.grids)


@dataclass(frozen=True)
class ReciprocalOf:
    """The multiplier (`part` 0) or the shift (1) that divides by a radix."""

    radix: Radix
    part: int

    def __call__(self, shape: Shape) -> int:
        return compute_division_constants(self.radix.length(shape.extents))[self.part]


Formula = ExtentOf | StartOf | ProgramsOf | ReciprocalOf


def compute_division_constants(divisor: int) -> tuple[int, int]:
    """The multiplier and shift for which x * multiplier >> shift is x // divisor, for 0 <= x < 2^31."""
    divisor = max(divisor, 1)
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift
