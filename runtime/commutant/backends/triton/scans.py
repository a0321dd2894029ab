"""Launching a scan's generated Triton kernels."""

from __future__ import annotations

from types import ModuleType

import torch

from commutant.backends.scans import ScanCall, ScanKernel
from commutant.backends.triton.devices import select_device
from commutant_compiler.ir.scans import ScanLayout


def create_scan_kernel(layout: ScanLayout, module: ModuleType) -> ScanKernel:
    rows, lanes = module.TILE
    functions = [getattr(module, name) for name in module.KERNELS]

    def run(call: ScanCall) -> torch.Tensor:
        x, lines, columns = call.x, call.batch * call.outer, call.inner * layout.width
        planes, chunks, tiles = lines * len(layout.terms), -(-call.length // rows), -(-columns // lanes)
        y = x.new_empty(call.result_shape)
        sums, totals = (x.new_empty([planes, n, columns], dtype=torch.float64) for n in (call.length, chunks))
        pointers = (x, y, x if call.codes is None else call.codes, sums, totals)
        with select_device(x.device, pointers):
            for function, count in zip(functions, (lines * chunks, lines, lines * chunks), strict=True):
                function[(count * tiles,)](*pointers, *call.steps, call.outer, call.length, columns)
        return y

    return run
