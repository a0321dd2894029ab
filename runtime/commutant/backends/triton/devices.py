"""Selects and validates the device of a Triton launch."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton


def select_device(device: torch.device, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    for tensor in tensors:
        if tensor.device != device:
            raise RuntimeError(f"all tensors must be on one device, not on {device} and {tensor.device}")
    if triton.knobs.runtime.interpret:
        # A masked lane may divide by zero or overflow, which a GPU does without a warning.
        return warnings.catch_warnings(action="ignore", category=RuntimeWarning)
    if device.type != "cuda":
        raise RuntimeError(
            f"the backend 'triton' needs tensors on a GPU, and these are on '{device}'. Move them, "
            "use backend='auto', or start Python with TRITON_INTERPRET=1 to run in Triton's interpreter"
        )
    return nullcontext() if device.index == torch.cuda.current_device() else torch.cuda.device(device)
