"""The calls that run a program at one shape: which kernels, how many programs, and their arguments."""

from __future__ import annotations

from functools import cached_property

from commutant_compiler.codegen.triton.expressions import Dialect
from commutant_compiler.codegen.triton.interface import ConfigSpace, KernelConfig, PipelineLayout
from commutant_compiler.codegen.triton.kernel import PrintedKernel, format_module, print_kernel
from commutant_compiler.ir.nodes import DimKind, Program
from commutant_compiler.pipeline import ScheduleOptions, schedule_program
from commutant_compiler.schedule.gpu.launches import Pipeline, build_pipeline, count_axes
from commutant_compiler.schedule.gpu.settings import Numerics
from commutant_compiler.schedule.gpu.tiles import BY_SHAPE, TILINGS, Tiles


class GeneratedKernels(ConfigSpace):
    """A program's kernels, printed on demand. The number of variants is fixed."""

    def __init__(self, program: Program, dialect: Dialect | None = None) -> None:
        self.program, self._dialect = program, dialect or Dialect()
        # Below order 2, the launch that is saved would cost a second product for every row of the result.
        operands = (*program.inputs, *program.outputs)
        self._has_pairs = any(count_axes(operand.parts[0]) > 1 for operand in operands)
        self._pipelines: dict[ScheduleOptions, Pipeline] = {}
        self._layouts: dict[tuple[bool, Numerics], PipelineLayout] = {}
        self._printed: dict[tuple[bool, int, Numerics, str], PrintedKernel] = {}

    @cached_property
    def has_fourier(self) -> bool:
        # At order 3, several threads would write a diagonal entry, each with its own rounding.
        return (
            max((len(job.ascending) for job in self.pipeline(Numerics(), True).sub_kernels), default=0) == 2
        )

    def pipeline(self, numerics: Numerics, fourier: bool = False) -> Pipeline:
        # Without tensor cores, Triton reads a transposed weight from shared memory with bank conflicts.
        options = ScheduleOptions(
            minimize_launches=self._has_pairs,
            fourier=fourier,
            packed_weights=not numerics.tensor_cores,
            label_tables=True,
        )
        if options not in self._pipelines:
            self._pipelines[options] = build_pipeline(schedule_program(self.program, options))
        return self._pipelines[options]

    def layout(self, numerics: Numerics, fourier: bool = False) -> PipelineLayout:
        if (fourier, numerics) not in self._layouts:
            pipeline = self.pipeline(numerics, fourier)
            ranges = [tuple(i.dim for i in lane) for job in pipeline.sub_kernels for lane in job.summed_lanes]
            for tensor in (*pipeline.tensor_to_operand, *pipeline.temporaries):
                channels_last = tensor.dims and tensor.dims[-1].kind is DimKind.CHANNEL
                ranges.append(tensor.dims[:-1] if channels_last else tensor.dims)
            launches = tuple(
                {
                    tiling.name: tuple(Tiles(job, tiling, numerics).grid for job in launch)
                    for tiling in BY_SHAPE
                }
                for launch in pipeline.launches
            )
            self._layouts[fourier, numerics] = PipelineLayout(
                pipeline.temporaries, tuple(dict.fromkeys(ranges)), launches
            )
        return self._layouts[fourier, numerics]

    def uniform(self, numerics: Numerics, tiling: str, fourier: bool = False) -> KernelConfig:
        return KernelConfig(fourier, (tiling,) * len(self.pipeline(numerics, fourier).launches))

    def source(self, numerics: Numerics) -> str:
        """The kernels in launch order, as they are for large inputs."""
        return format_module(self.printed(numerics, self.uniform(numerics, "large")))

    def printed(self, numerics: Numerics, config: KernelConfig) -> list[PrintedKernel]:
        pipeline = self.pipeline(numerics, config.fourier)
        kernels = []
        for number, (launch, tiling) in enumerate(zip(pipeline.launches, config.tilings, strict=True)):
            key = (config.fourier, number, numerics, tiling)
            if key not in self._printed:
                self._printed[key] = print_kernel(pipeline, launch, numerics, TILINGS[tiling], self._dialect)
            kernels.append(self._printed[key])
        return kernels
