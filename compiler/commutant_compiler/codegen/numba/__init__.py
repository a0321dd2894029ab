"""The Numba emitter: CPU kernels on explicit vectors and a register-tiled matrix product.

A kernel is two functions. Its loop nest iterates over the domain and gathers ranges of consecutive rows into
a row tile that fits the cache. Its body takes one row tile: it packs the operands of the matrix products into
scratch memory, multiplies, and loops over the rows again for the epilogue. The module `blocked` emits the
body of a fused reduction.
"""

from commutant_compiler.codegen.numba.loop_nest import emit_loop_nest
from commutant_compiler.codegen.numba.module import (
    CPU_SCHEDULE_OPTIONS,
    emit_kernel,
    emit_module,
    emit_source_module,
)
from commutant_compiler.codegen.numba.tile_kernel import KernelSource

__all__ = [
    "CPU_SCHEDULE_OPTIONS",
    "KernelSource",
    "emit_kernel",
    "emit_loop_nest",
    "emit_module",
    "emit_source_module",
]
