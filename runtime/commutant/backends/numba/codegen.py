"""Generates a program's CPU kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import torch

from commutant.backends.numba.executable import Executable
from commutant.backends.numba.library import CpuKernel
from commutant.backends.numba.matmul import VectorRegisters
from commutant.backends.numba.scanning import create_scan_kernel
from commutant.backends.numba.units import SourceModule
from commutant.backends.scans import create_scan_runner
from commutant_compiler.codegen.numba import (
    CPU_SCHEDULE_OPTIONS,
    emit_kernel,
    emit_loop_nest,
    emit_source_module,
)
from commutant_compiler.codegen.numba.scans import emit_scan
from commutant_compiler.ir.kernels import Kernel
from commutant_compiler.ir.nodes import Load, Program, Reduce
from commutant_compiler.ir.scans import ScanLayout, get_scan_layout, match_single_scan
from commutant_compiler.pipeline import ScheduleOptions, schedule_program

if TYPE_CHECKING:
    from commutant.backends import Run


def build(program: Program, rewrites: ScheduleOptions = CPU_SCHEDULE_OPTIONS) -> Run:
    if scan := match_single_scan(program):
        layout = get_scan_layout(scan)
        return create_scan_runner(
            program,
            layout,
            create_scan_kernel(layout, lambda dtype_name: create_scan_module(layout, dtype_name)()),
        )
    return Executable(program, create_kernel_getter(program, rewrites))


def create_kernel_getter(
    program: Program, rewrites: ScheduleOptions = CPU_SCHEDULE_OPTIONS
) -> Callable[[str], Sequence[CpuKernel]]:
    """From the name of a floating-point type to the program's kernels."""
    kernels = schedule_program(program, rewrites).kernels
    return cache(lambda dtype_name: [create_cpu_kernel(kernel, dtype_name) for kernel in kernels])


def create_scan_module(layout: ScanLayout, dtype_name: str) -> SourceModule:
    return SourceModule(emit_scan(layout, dtype_name))


def create_cpu_kernel(kernel: Kernel, dtype_name: str) -> CpuKernel:
    source = emit_kernel(kernel, VectorRegisters.of(torch.finfo(getattr(torch, dtype_name)).bits))
    loop_nest, loop_nest_fields = emit_loop_nest(kernel) if kernel.domain else ("", ())
    nodes = {node for store in kernel.stores for node in (store.target, *store.value.walk())}
    spans = [
        node.body.free if isinstance(node, Reduce) else node.free
        for node in nodes
        if isinstance(node, Reduce | Load)
    ]
    cost = sum(1 + math.prod(index.dim.size or 1 for index in span) // 16 for span in spans)
    orders = [[s for s in node.subscripts if s in kernel.domain] for node in nodes if isinstance(node, Load)]
    transposes = any(kernel.domain[-1] in order[:-1] for order in orders if order)
    return CpuKernel(
        kernel.domain,
        kernel.reads,
        kernel.writes,
        tuple(store.target.tensor for store in kernel.stores if store.accumulate),
        SourceModule(emit_source_module(source.text, dtype_name)),
        source.fields,
        source.capacity,
        source.scratch,
        SourceModule(emit_source_module(loop_nest, "None")) if loop_nest else None,
        loop_nest_fields,
        cost,
        transposes,
    )
