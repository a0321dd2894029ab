"""Tile sizes: a few fixed tilings, and the widths that they give a sub-kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from commutant_compiler.ir.nodes import DimKind, Index
from commutant_compiler.schedule.gpu.grids import MIN_SPLIT_LENGTH, Grid
from commutant_compiler.schedule.gpu.launches import SubKernel
from commutant_compiler.schedule.gpu.reductions import find_reductions, get_static_length
from commutant_compiler.schedule.gpu.settings import Numerics, Tiling

MIN_DOT_SIZE = 16  # each side of `tl.dot`
MAX_TILE_WIDTH = 64
STAGED_BYTES_PER_WARP = 4096  # of shared memory, for one step of a matrix product
VALUES_PER_LOAD = 4  # float32 values in a 16-byte load
FINISHING_PROGRAMS = 32  # that add up the splits of a weight's gradient

ITEM_BYTES = {"int64": 8, "float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


TILINGS = {
    tiling.name: tiling
    for tiling in (
        Tiling("small", warps=4, stages=2, product=512, elementwise=512, pooled=32),
        Tiling("medium", warps=4, stages=3, product=2048, elementwise=1024, pooled=128),
        Tiling("large", warps=4, stages=3, product=4096, elementwise=2048, pooled=512),
        Tiling("wide", warps=8, stages=3, product=8192, elementwise=4096, pooled=512),
    )
}
# From the largest down. "wide" is used only where it measures faster.
BY_SHAPE = (TILINGS["large"], TILINGS["medium"], TILINGS["small"])


def _compute_width(indices: tuple[Index, ...], max_width: int, min_width: int = 1) -> int:
    """A power of two that is no wider than the indices need."""
    length = get_static_length(indices)
    needed = max_width if length is None else 1 << (length - 1).bit_length()
    return max(min(needed, 1 << (max(max_width, 1).bit_length() - 1)), min_width)


@dataclass(frozen=True)
class Tiles:
    """The widths of a sub-kernel's lanes."""

    job: SubKernel
    tiling: Tiling
    numerics: Numerics

    def _scale_value_count(self, float32_values: int) -> int:
        """Fewer in float64, and if rows are not aligned, since each load then needs its own address."""
        return float32_values // max(self._loads_per_vector, 2 if self.numerics.dtype == "float64" else 1)

    @cached_property
    def _loads_per_vector(self) -> int:
        tensors = (*self.job.kernel.reads, *self.job.kernel.writes)
        lengths = [tensor.dims[-1].size or 1 for tensor in tensors if tensor.dims]
        channels = [length for length in lengths if length > 1] or [1]
        return VALUES_PER_LOAD // math.gcd(VALUES_PER_LOAD, *channels)

    @property
    def _has_dynamic_sum(self) -> bool:
        return not self.job.multiplies and any(
            get_static_length(lane) is None for lane in self.job.summed_lanes
        )

    @property
    def _has_axis_rows(self) -> bool:
        return any(index.dim.kind in (DimKind.DYNAMIC, DimKind.STATIC) for index in self.job.rows)

    @property
    def _pooled_result_count(self) -> int:
        min_results, max_results = TILINGS["small"].pooled, TILINGS["large"].pooled
        results = get_static_length(self.job.kernel.domain)
        if results is not None:
            return self._scale_value_count(min(max(results // FINISHING_PROGRAMS, min_results), max_results))
        return self._scale_value_count(self.tiling.pooled if self._has_axis_rows else min_results)

    @cached_property
    def columns(self) -> int:
        if self.job.multiplies:
            return _compute_width(self.job.columns, self._scale_value_count(MAX_TILE_WIDTH), MIN_DOT_SIZE)
        return _compute_width(
            self.job.columns,
            min(MAX_TILE_WIDTH, self._pooled_result_count) if self._has_dynamic_sum else 2 * MAX_TILE_WIDTH,
        )

    @cached_property
    def rows(self) -> int:
        sub_kernel, threads = self.job, 32 * self.tiling.warps
        if sub_kernel.multiplies and sub_kernel.split:
            # From 64 rows on, Hopper transposes TF32 operands as it loads them, 4 bytes at a time.
            transposes = self.numerics.dtype == "float32" and self.numerics.tensor_cores
            return _compute_width(
                sub_kernel.rows, MAX_TILE_WIDTH // 2 if transposes else MAX_TILE_WIDTH, MIN_DOT_SIZE
            )
        if sub_kernel.multiplies:
            values = self._scale_value_count(self.tiling.product) // min(len(sub_kernel.stores), 2)
            # A sum within a product's operand, such as a score, holds a further dimension in registers.
            nested = any(
                find_reductions(node.body) and get_static_length(node.indices) is None
                for node in sub_kernel.sums
            )
            max_width = threads // 2 if nested and sub_kernel.order > 2 else threads
            return _compute_width(sub_kernel.rows, min(values // self.columns, max_width), MIN_DOT_SIZE)
        if self._has_dynamic_sum:
            return _compute_width(sub_kernel.rows, self._pooled_result_count // self.columns)
        channels = (_compute_width(lane, 2 * MAX_TILE_WIDTH) for lane in sub_kernel.summed_lanes)
        values = self._scale_value_count(self.tiling.elementwise) // max([self.columns, *channels])
        return _compute_width(sub_kernel.rows, min(values // sub_kernel.gathered_rows, 2 * threads))

    def summed(self, indices: tuple[Index, ...], results: int) -> int:
        """The terms that one step of a sum adds to each of `results` results."""
        per_thread = 32 if self.numerics.half else 16  # the same bytes in flight
        capacity = self._scale_value_count(per_thread * 32 * self.tiling.warps) // results
        return _compute_width(
            indices, min(capacity, 2 * MAX_TILE_WIDTH if get_static_length(indices) else MIN_SPLIT_LENGTH)
        )

    def depth(self, indices: tuple[Index, ...], bytes_per_term: int) -> int:
        """The terms that one step of a matrix product adds. An exact product holds them all in registers."""
        max_width = min(MAX_TILE_WIDTH, STAGED_BYTES_PER_WARP * self.tiling.warps // max(bytes_per_term, 1))
        if not self.numerics.half and self.numerics.precision == "ieee":
            max_width = min(
                max_width, self._scale_value_count(256 * 32 * self.tiling.warps) // (self.rows * self.columns)
            )
        return _compute_width(indices, max_width // self._loads_per_vector, MIN_DOT_SIZE)

    @cached_property
    def grid(self) -> Grid:
        sub_kernel = self.job
        return Grid(
            sub_kernel.radices(sub_kernel.scalars),
            sub_kernel.radices(sub_kernel.rows),
            sub_kernel.radices(sub_kernel.columns),
            (self.rows, self.columns),
            any(index.dim.kind is DimKind.CHANNEL for index in sub_kernel.rows),
            sub_kernel.split.dim.name if sub_kernel.split else "",
            tuple(map(sub_kernel.radices, sub_kernel.summed_lanes)) if sub_kernel.split else (),
        )
