"""The launcher's view of printed kernels: their parameters, tilings and launches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from commutant_compiler.ir.nodes import Dim, IndexTable, Operand, Tensor
from commutant_compiler.schedule.gpu.grids import Formula, Grid, ProgramsOf, Shape
from commutant_compiler.schedule.gpu.settings import Numerics, Tiling

# Temporaries start at multiples of this many elements, which lets Triton prove that they are aligned.
WORKSPACE_UNIT = 64


@dataclass(frozen=True)
class Workspace:
    """The one array that holds all temporaries."""


@dataclass(frozen=True)
class Segments:
    """The offsets (`part` 0) or the values (1) of `table`, sorted by `key_columns`."""

    table: IndexTable
    key_columns: tuple[int, ...]
    value_columns: tuple[int, ...]
    part: int


# A Tensor is a constant with its data. A string is a key of `sizes`: a ragged axis or an exact input.
Array = Operand | Tensor | Segments | Workspace | str


@dataclass(frozen=True)
class Pointer:
    name: str
    dtype: str
    array: Array


@dataclass(frozen=True)
class Integer:
    name: str
    dtype: str
    value: Formula


def get_operand_dtype(operand: Operand, numerics: Numerics) -> str:
    return numerics.accumulator if operand.saved_for_backward else numerics.dtype


@dataclass(frozen=True, eq=False)
class KernelHeader:
    """A function that takes its `pointers`, which are 16-byte aligned, and then its `integers`."""

    name: str
    pointers: tuple[Pointer, ...]
    integers: tuple[Integer, ...]
    grids: tuple[Grid, ...]
    tiling: Tiling


H100_MULTIPROCESSORS = 132
# Leaves a margin for the last tile and for rounding up to whole splits.
MAX_INT32_ROWS = 2**30


@dataclass(frozen=True)
class KernelConfig:
    """One way to run a program: with the Fourier rewrite or without, and the tiling of each launch."""

    fourier: bool
    tilings: tuple[str, ...]


@dataclass(frozen=True)
class KernelLaunch:
    kernel: KernelHeader
    programs: int
    integers: tuple[int, ...]


@dataclass(frozen=True)
class KernelLaunches:
    calls: tuple[KernelLaunch, ...]
    workspace: int  # elements of the accumulation type
    shape: Shape


@dataclass(frozen=True)
class PipelineLayout:
    """What all tilings of one pipeline share."""

    temporaries: tuple[Tensor, ...]
    ranges: tuple[tuple[Dim, ...], ...]  # those that kernels flatten
    launches: tuple[
        dict[str, tuple[Grid, ...]], ...
    ]  # the sub-kernels' grids by tiling, from the largest down


class ConfigSpace:
    """The ways to run a program. A subclass has their kernels."""

    def layout(self, numerics: Numerics, fourier: bool = False) -> PipelineLayout:
        raise NotImplementedError

    def printed(self, numerics: Numerics, config: KernelConfig) -> Sequence[KernelHeader]:
        raise NotImplementedError

    def numerics(self, dtype: str, precision: str, extents: Mapping[str, int]) -> Numerics:
        """The types for a shape: indices are 64-bit only if some flattened range needs that."""
        ranges = self.layout(Numerics(dtype, precision)).ranges
        lengths = (math.prod(dim.size or extents.get(dim.name, 1) for dim in dims) for dims in ranges)
        return Numerics(dtype, precision, max(lengths, default=0) >= MAX_INT32_ROWS)

    def by_shape(
        self, numerics: Numerics, extents: Mapping[str, int], multiprocessors: int, fourier: bool = False
    ) -> KernelConfig:
        """The config without autotuning: for each launch, the largest tiling that fills the GPU."""

        def select_tiling(grids: dict[str, tuple[Grid, ...]]) -> str:
            filling = (name for name in grids if any(g.fills(extents, multiprocessors) for g in grids[name]))
            return next(filling, list(grids)[-1])

        return KernelConfig(fourier, tuple(map(select_tiling, self.layout(numerics, fourier).launches)))

    def calls(
        self, numerics: Numerics, config: KernelConfig, extents: Mapping[str, int], multiprocessors: int
    ) -> KernelLaunches:
        kernels = self.printed(numerics, config)
        extents = dict(extents)
        for grid in (grid for kernel in kernels for grid in kernel.grids if grid.split):
            extents[grid.split] = grid.splits(extents, multiprocessors)
        starts, units = {}, 0
        for tensor in self.layout(numerics, config.fourier).temporaries:
            starts[tensor.name] = units
            units += -(-math.prod(tensor.shape(extents)) // WORKSPACE_UNIT)
        shape = Shape(extents, starts)
        calls = (
            KernelLaunch(
                kernel, ProgramsOf(kernel.grids)(shape), tuple(i.value(shape) for i in kernel.integers)
            )
            for kernel in kernels
        )
        return KernelLaunches(tuple(call for call in calls if call.programs), units * WORKSPACE_UNIT, shape)
