"""Numba's compiler for hand-written loops, which caches their machine code beside the source.

Numba's own cache runs a corrupt entry, fails on a full disk, and numbers its files in an index that two
machines can race for. Here an entry is one file, named by a hash of its dependencies, with a checksum.
"""

from __future__ import annotations

import importlib.machinery
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.runtime import rtsys

from commutant.cache import MACHINE_CODE_DIRECTORY, compute_digest, read_verified, write_verified_entry
from commutant.locking import lock_builds
from commutant.progress import track_progress

CODEGEN_SETTINGS = (
    "OPT",
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "LOOP_VECTORIZE",
    "SLP_VECTORIZE",
    "USING_SVML",
)


def compile_function(function: Callable[..., Any], **options: Any) -> Any:
    """As `numba.njit`."""
    compiled = numba.njit(**options)(function)
    compiled._cache = _Entries(function)
    # The dispatcher calls this method at the first call with each combination of argument types.
    compiled._compile_for_args = lock_builds()(compiled._compile_for_args)
    with_progress = track_progress(f"Building the loop {function.__name__}", 1)
    compiled._compiler.compile = with_progress(compiled._compiler.compile)
    return compiled


def _describe_toolchain() -> tuple[object, ...]:
    """What an entry depends on besides its source and the CPU.

    Machine code has the layout of Python's and NumPy's objects built in. The ABI tag in the extension suffix
    distinguishes free-threaded and debug builds from the default one, which `cache_tag` does not.
    """
    python_abi = (sys.hexversion, importlib.machinery.EXTENSION_SUFFIXES[0])
    versions = [library.__version__ for library in (numba, llvmlite, np)]
    return *python_abi, *versions, *(repr(getattr(numba.config, name)) for name in CODEGEN_SETTINGS)


class _Entries(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._name, self._file = function.__name__, Path(inspect.getfile(function))
        # Machine code names its module, and a standalone model may be imported under another name.
        self._source = function.__module__, inspect.findsource(function)[0]

    def _get_entry_path(self, signature: Any, codegen: Any) -> Path:
        key = repr((self._source, str(signature), codegen.magic_tuple(), _describe_toolchain()))
        name = f"{self._file.stem}.{self._name}.{compute_digest(key)}.bin"
        return self._file.parent / MACHINE_CODE_DIRECTORY / name

    def load_overload(self, signature: Any, context: Any) -> Any:
        content = read_verified(self._get_entry_path(signature, context.codegen()))
        if not content:
            return None
        # Numba's own cache calls `context.refresh()`, which imports all of its compiler and SciPy.
        rtsys.initialize(context)
        return numba.core.compiler.CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        write_verified_entry(
            self._get_entry_path(signature, result.codegen), serialize.dumps(result._reduce())
        )
