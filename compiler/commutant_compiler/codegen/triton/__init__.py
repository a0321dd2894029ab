"""The Triton emitter: one printer of scheduled kernels, for any program."""

from __future__ import annotations

from commutant_compiler.codegen.triton.calls import GeneratedKernels
from commutant_compiler.codegen.triton.scans import emit_scan
from commutant_compiler.ir.nodes import Program
from commutant_compiler.ir.scans import get_scan_layout, match_single_scan
from commutant_compiler.schedule.gpu.settings import Numerics


def emit_module(program: Program) -> str:
    """The program's kernels in launch order, as they are for large float32 inputs."""
    if scan := match_single_scan(program):
        return emit_scan(get_scan_layout(scan))
    return GeneratedKernels(program).source(Numerics())
