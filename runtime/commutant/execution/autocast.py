"""The dtypes of a step's operands under autocast."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import torch


class CastPolicy(enum.Enum):
    """What autocast does to the floating-point inputs of a call. It does not cast float64."""

    LOWER_PRECISION = "lower_precision"
    FLOAT32 = "float32"
    KEEP = "keep"


def cast_inputs(tensors: Sequence[torch.Tensor], policy: CastPolicy) -> list[torch.Tensor]:
    device_type = tensors[0].device.type
    if policy is CastPolicy.KEEP or device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return list(tensors)
    dtype = torch.float32 if policy is CastPolicy.FLOAT32 else torch.get_autocast_dtype(device_type)
    return [tensor if tensor.dtype is torch.float64 else tensor.to(dtype) for tensor in tensors]


def upcast_to_float32(values: dict[int, torch.Tensor], layer: str) -> str:
    """Upcast half-precision `values` under autocast, and reject them otherwise. Return the device type."""
    device_type = next((x.device.type for x in values.values() if not x.is_meta), "cpu")
    for value_id, x in list(values.items()):
        if x.dtype in (torch.float16, torch.bfloat16):
            if not torch.is_autocast_enabled(device_type):
                raise TypeError(
                    f"layer {layer!r} cannot run in {x.dtype}, whose rounding would change its result "
                    "entirely; use float32 or float64"
                )
            values[value_id] = x.float()
    return device_type
