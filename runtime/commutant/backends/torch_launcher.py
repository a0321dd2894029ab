"""Calls a generated PyTorch function, with its constants on the device and in the dtype of the call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from commutant.execution.torch_compat import disable_autocast, disable_tracing_modes
from commutant_compiler.ir.nodes import ConstantArray

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run, Signature


def build_torch_callable(
    function: Callable[..., Sequence[torch.Tensor]], data: Iterable[ConstantArray], program: Signature
) -> Run:
    with disable_tracing_modes():
        constants = [torch.asarray(each.array, device="cpu", copy=True) for each in data]
    converted: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}

    def get_constants(reference: torch.Tensor) -> list[torch.Tensor]:
        key = (reference.device, reference.dtype)
        if torch.compiler.is_compiling():
            return _convert_constants(constants, *key)
        if key not in converted:
            with disable_tracing_modes():
                converted[key] = _convert_constants(constants, *key)
        return converted[key]

    def run(
        tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> Sequence[torch.Tensor]:
        dtype = tensors[-1].dtype
        if dtype.itemsize >= 4:
            return function(*tensors, extents, sizes, *(get_constants(tensors[0]) if constants else ()))
        # Pools of half-precision values overflow.
        with disable_autocast(tensors[0].device):
            return run_in_float32(run, program, tensors, extents, sizes)

    return run


def _convert_constants(
    arrays: list[torch.Tensor], device: torch.device, dtype: torch.dtype
) -> list[torch.Tensor]:
    return [array.to(device, dtype if array.is_floating_point() else torch.int64) for array in arrays]


def run_in_float32(
    run: Run, program: Signature, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
) -> list[torch.Tensor]:
    """Run a program on half-precision tensors. Values saved for backward stay in float32."""
    results = run([tensor.float() for tensor in tensors], extents, sizes)
    dtype = tensors[-1].dtype
    return [
        result if o.saved_for_backward or o.parts[0].exact else result.to(dtype)
        for result, o in zip(results, program.outputs, strict=True)
    ]
