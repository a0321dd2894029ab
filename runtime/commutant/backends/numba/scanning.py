"""Running a scan's generated function on PyTorch's threads."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace

import torch

from commutant.backends.numba import threads
from commutant.backends.numba.library import DTYPE_NAMES
from commutant.backends.numba.memory import allocate
from commutant.backends.scans import ScanCall, ScanKernel
from commutant_compiler.codegen.numba.arguments import SCAN_FRAME, needs_totals
from commutant_compiler.ir.scans import ScanLayout

ELEMENTS_PER_THREAD = 1 << 14
FORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
SERIAL_CALL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def create_scan_kernel(layout: ScanLayout, load_scan_module: Callable[[str], SimpleNamespace]) -> ScanKernel:
    """`load_scan_module` loads the generated function for the floating-point type of a name."""
    address = cache(lambda dtype: load_scan_module(DTYPE_NAMES[dtype]).kernel.address)

    def run(call: ScanCall) -> torch.Tensor:
        if not call.x.is_cpu:
            raise ValueError(f"the numba backend runs on the CPU, but a tensor is on {call.x.device}")
        x = call.x if call.x.dtype in DTYPE_NAMES else call.x.float()
        y, kernel = allocate(call.result_shape, x.dtype), address(x.dtype)
        workers = threads.get_thread_count() if x.numel() >= 2 * ELEMENTS_PER_THREAD else 1
        lines = call.batch * call.outer * call.inner
        # If there are few lines, each is split so that the threads get equal work.
        parts = workers if lines % workers and lines < 4 * workers else 1
        totals = allocate([lines * parts, layout.sources, layout.width], torch.float64)
        fork, *queries = threads.get_openmp_entry_points() if workers > 1 else (0, 0, 0)
        needs_two_passes = needs_totals(layout, parts)
        fields = {
            **dict(zip(("thread_query", "threads_query"), queries, strict=True)),
            **dict(zip(("batch_step", "row_step", "slot_step"), call.steps, strict=True)),
            **{name: getattr(call, name) for name in ("batch", "outer", "length", "inner")},
            "x": x.data_ptr(),
            "y": y.data_ptr(),
            "totals": totals.data_ptr() if needs_two_passes else 0,
            "codes": 0 if call.codes is None else call.codes.data_ptr(),
            "parts": parts,
        }
        for fields["sums"] in (0, 1) if needs_two_passes else (1,):
            frame = array.array("q", map(fields.__getitem__, SCAN_FRAME))
            if fork:
                FORK(fork)(kernel, frame.buffer_info()[0], workers, 0)
            else:
                SERIAL_CALL(kernel)(frame.buffer_info()[0])
        return y.to(call.x.dtype)

    return run
