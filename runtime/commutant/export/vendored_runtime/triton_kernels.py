"""Triton kernels from the files of an exported package. The shape of a launch selects its tiling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from commutant.backends.triton.launcher import Launcher
from commutant.export.vendored_runtime.operators import create_missing_kernels_error
from commutant_compiler.codegen.triton.interface import (
    MAX_INT32_ROWS,
    ConfigSpace,
    KernelConfig,
    KernelHeader,
    PipelineLayout,
)
from commutant_compiler.schedule.gpu.settings import Numerics

if TYPE_CHECKING:
    from commutant.backends import Run, Signature


@dataclass(frozen=True, eq=False)
class StoredKernel(KernelHeader):
    function: Any


@dataclass(frozen=True)
class Pipeline:
    layout: PipelineLayout
    launches: tuple[Mapping[str, StoredKernel], ...]  # by tiling


class _StoredConfigSpace(ConfigSpace):
    def __init__(self, pipelines: Mapping[Numerics, Pipeline]) -> None:
        self._pipelines = pipelines

    def numerics(self, dtype: str, precision: str, extents: Mapping[str, int]) -> Numerics:
        """TF32 is optional, so the IEEE kernels are the fallback if no TF32 kernels were exported."""
        is_stored = Numerics(dtype, precision) in self._pipelines
        numerics = super().numerics(dtype, precision if is_stored else "ieee", extents)
        if numerics.wide_indices:
            raise ValueError(f"this package's triton kernels take fewer than {MAX_INT32_ROWS:,} rows")
        return numerics

    def layout(self, numerics: Numerics, fourier: bool = False) -> PipelineLayout:
        if numerics not in self._pipelines:
            raise create_missing_kernels_error("triton", numerics.dtype)
        return self._pipelines[numerics].layout

    def printed(self, numerics: Numerics, choice: KernelConfig) -> Sequence[KernelHeader]:
        launches = self._pipelines[numerics].launches
        return [launch[tiling] for launch, tiling in zip(launches, choice.tilings, strict=True)]


def create_launcher(program: Signature, pipelines: Mapping[Numerics, Pipeline]) -> Run:
    return Launcher(program, _StoredConfigSpace(pipelines), attrgetter("function"))
