"""Runs a program that is one scan, on any kernel backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from commutant_compiler.ir.nodes import BATCH
from commutant_compiler.ir.scans import ScanLayout

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run, Signature


@dataclass(frozen=True)
class ScanCall:
    """`x` is contiguous and not empty. `codes` are one column's [batch, length, 4], or the sizes, or None."""

    x: torch.Tensor
    codes: torch.Tensor | None
    steps: tuple[int, ...]  # the strides of a key's codes
    batch: int
    outer: int
    length: int
    inner: int
    result_shape: tuple[int, ...]


ScanKernel = Callable[[ScanCall], torch.Tensor]


def create_scan_runner(program: Signature, layout: ScanLayout, kernel: ScanKernel) -> Run:
    operand = layout.operand
    position = [entry.parts[0] for entry in program.inputs].index(operand)

    def run_scan(x: torch.Tensor, extents: Extents, sizes: AuxiliaryInputs) -> torch.Tensor:
        shape = layout.result.shape(extents)
        _require_tensor(operand.name, x, operand.shape(extents), x.dtype, x.device)
        if not x.numel():
            return x.new_zeros(shape)
        codes = None
        steps: tuple[int, ...] = (0, 0, 0)
        if layout.key:
            codes = sizes[layout.key.name]
            _require_tensor("the key's codes", codes, layout.key.shape(extents), torch.int64, x.device)
            codes = codes[:, :, layout.column]
            steps = codes.stride()
        elif layout.axis.ragged:
            codes = sizes[layout.axis.name].contiguous()
            _require_tensor("the sizes", codes, layout.axis.sizes_shape(extents), torch.int64, x.device)
        spans = ((BATCH,), layout.outer, (layout.axis,), layout.inner)
        batch, outer, length, inner = (math.prod(dim.extent(extents) for dim in dims) for dims in spans)
        return kernel(
            ScanCall(x.resolve_neg().contiguous(), codes, steps, batch, outer, length, inner, shape)
        )

    def run(tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs) -> list[torch.Tensor]:
        x = tensors[position].detach()
        return [
            run_scan(x, extents, sizes)
            if layout.result in output.parts
            else x.new_zeros(output.shape(extents))
            for output in program.outputs
        ]

    return run


def _require_tensor(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """The kernels would read past the end of a tensor that differs."""
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ValueError(
            f"{name} should be {dtype} of shape {shape} on {device}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
