"""The GPU backend: generated Triton kernels, or Triton's interpreter under TRITON_INTERPRET=1."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.testing

from commutant.backends.scans import create_scan_runner
from commutant.backends.triton.launcher import Launcher, count_multiprocessors, is_capturing
from commutant.backends.triton.scans import create_scan_kernel
from commutant.backends.triton.tuning import get_tuned_config
from commutant.cache import load_module
from commutant_compiler.caching import cache_on_instance
from commutant_compiler.codegen.triton.calls import GeneratedKernels
from commutant_compiler.codegen.triton.expressions import Dialect
from commutant_compiler.codegen.triton.interface import KernelConfig
from commutant_compiler.codegen.triton.kernel import PrintedKernel, format_module
from commutant_compiler.codegen.triton.scans import emit_scan
from commutant_compiler.ir.nodes import Program
from commutant_compiler.ir.scans import get_scan_layout, match_single_scan
from commutant_compiler.schedule.gpu.settings import Numerics

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run

# Below this many elements in the largest operand, a call's time is mostly that of its launches.
MIN_TUNED_ELEMENTS = 1 << 22

Timer = Callable[[Callable[[], object]], float]


def build(program: Program) -> Run:
    if scan := match_single_scan(program):
        layout = get_scan_layout(scan)
        module = load_module(emit_scan(layout), owner=program)
        return create_scan_runner(program, layout, create_scan_kernel(layout, module))
    return JitLauncher(program)


@cache_on_instance
def load_kernel_function(kernel: PrintedKernel) -> Any:
    return getattr(load_module(format_module([kernel]), owner=kernel), kernel.name)


def _measure_gpu_seconds(call: Callable[[], object]) -> float:
    return triton.testing.do_bench(call, warmup=5, rep=25, return_mode="median") / 1000


class JitLauncher(Launcher):
    """Generates kernels on demand. Without a `timer`, it autotunes only on a GPU."""

    kernels: GeneratedKernels

    def __init__(self, program: Program, timer: Timer | None = None) -> None:
        super().__init__(program, GeneratedKernels(program, get_dialect()), load_kernel_function)
        self._timer = timer or (None if triton.knobs.runtime.interpret else _measure_gpu_seconds)
        self._configs: dict[str, KernelConfig] = {}

    def _tune(
        self,
        numerics: Numerics,
        max_extents: Extents,
        tensors: Sequence[torch.Tensor],
        extents: Extents,
        sizes: AuxiliaryInputs,
    ) -> KernelConfig | None:
        timer, device = self._timer, tensors[0].device
        operands = (*self._program.inputs, *self._program.outputs)
        elements = max(math.prod(operand.shape(max_extents)) for operand in operands)
        if timer is None or elements < MIN_TUNED_ELEMENTS or os.environ.get("COMMUTANT_AUTOTUNE") == "0":
            return None
        initial_configs = [
            self.kernels.by_shape(numerics, max_extents, count_multiprocessors(device), fourier)
            for fourier in (False, True)[: 1 + self.kernels.has_fourier]
        ]
        # Sizes within a factor of four share a config, which bounds the tuning for a stream of new sizes.
        magnitudes = [max_extents[dim.name].bit_length() // 2 for dim in self._program.dims]
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        key = f"{hardware} {triton.__version__} {magnitudes} {self.kernels.source(numerics)}"

        def measure_seconds(config: KernelConfig) -> float:
            plan = self.create_plan(numerics, max_extents, device, config)
            try:
                return timer(lambda: plan.run(tensors, extents, sizes))
            except (triton.OutOfResources, torch.OutOfMemoryError):
                return math.inf

        if key not in self._configs:
            config = get_tuned_config(key, initial_configs, None if is_capturing(device) else measure_seconds)
            if config is None:
                return None
            self._configs[key] = config
        return self._configs[key]


def get_dialect() -> Dialect:
    """The interpreter gets bfloat16 products wrong. With NumPy 2.4, Triton 3.6's has no run-time `range`."""
    if not triton.knobs.runtime.interpret:
        return Dialect()
    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    return Dialect(bfloat16_products=False, run_time_ranges=version >= (3, 9))
