"""PyTorch's OpenMP runtime, whose threads the kernels run on."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path

import torch

OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
PF_FORKNOEXEC = 0x40  # Linux sets this process flag at `fork` and clears it at `exec`


def _is_forked_without_exec() -> bool:
    """Whether this process is a forked child, even if the fork came before this module was imported."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & PF_FORKNOEXEC)


_threaded_process_id = None if _is_forked_without_exec() else os.getpid()


@cache
def get_openmp_entry_points() -> tuple[int, ...]:
    """The addresses of OPENMP_FUNCTIONS; zeros if PyTorch has no GNU-style OpenMP.

    The search order is the dynamic linker's: the global scope, which has any preloaded runtime such as
    libiomp5, and then PyTorch's own dependencies.
    """
    for path in (None, torch._C.__file__) if os.name == "posix" else ():
        library = ctypes.CDLL(path)
        if all(hasattr(library, name) for name in OPENMP_FUNCTIONS):
            return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in OPENMP_FUNCTIONS)
    return (0,) * len(OPENMP_FUNCTIONS)


def get_thread_count() -> int:
    """OpenMP's threads do not survive a fork, so a child process runs on one."""
    return (
        torch.get_num_threads()
        if os.getpid() == _threaded_process_id and all(get_openmp_entry_points())
        else 1
    )
