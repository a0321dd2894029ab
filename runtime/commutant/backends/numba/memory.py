"""Allocating results."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

HUGE_PAGE = 1 << 21
CPU = torch.device("cpu")


def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor. A large one requests huge pages: page faults would take longer than the kernel."""
    tensor = torch.empty(shape, dtype=dtype, device=CPU)
    if tensor.nbytes >= 2 * HUGE_PAGE and sys.platform == "linux":
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
