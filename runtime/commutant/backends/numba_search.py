"""The subgraph search on NumPy arrays, whose operations have the lowest overhead, with compiled loops."""

from __future__ import annotations

from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as xp
import torch

from commutant.cache import load_resource_module
from commutant.locking import lock_builds


def as_array(tensor: torch.Tensor) -> xp.ndarray:
    return xp.ascontiguousarray(tensor.cpu().numpy(), xp.int64)


repeat_elements = xp.ndarray.repeat


@cache
@lock_builds()
def load_loops(package: str) -> ModuleType:
    """The module `loops` of `package`, in which each function compiles at its first call."""
    import numba

    from commutant.backends.machine_code import compile_function

    loops: Any = load_resource_module(package, "loops.py")
    loops.zeros = numba.njit(lambda length: xp.zeros(length, xp.int64))
    for name, function in vars(loops).items():
        if isinstance(function, FunctionType) and not name.startswith("__"):
            setattr(loops, name, compile_function(function, nogil=True, boundscheck=True))
    return loops
