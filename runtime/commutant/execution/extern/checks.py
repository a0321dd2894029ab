"""External calls that check values. Each returns its first operand."""

from __future__ import annotations

import torch
from torch import Tensor

from commutant.execution.torch_compat import assert_async, count_dispatch_modes


def check_degrees(normalized: Tensor, is_negative: Tensor) -> Tensor:
    """`is_negative` is 1 for each degree that has no real square root, and 0 for the others."""
    message = (
        "degree_norm needs the square root of a negative degree: the values of a node's edges sum to less "
        "than 0. Pass nonnegative edge weights, or use `by: source` or `by: target`, which take no root"
    )
    if torch.compiler.is_compiling() or count_dispatch_modes() or is_negative.is_cuda:
        # A traced graph cannot branch on data, and the host must not wait for a GPU.
        assert_async((is_negative == 0).all(), message)
    elif not is_negative.is_meta and torch.func.debug_unwrap(is_negative).any():
        raise ValueError(message)
    return normalized
