"""Units of kernel source, and their machine code: loaded from the kernel cache, or else built in parallel."""

from __future__ import annotations

import ctypes
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm

from commutant import cache as kernel_cache
from commutant.backends.numba import object_code
from commutant.backends.numba.lowering import lower_source
from commutant.backends.numba.threads import get_thread_count
from commutant.locking import lock_builds
from commutant.progress import logger, track_progress
from commutant_compiler.codegen.hashing import FINAL_SHIFT, MIX_ROUNDS

MAX_WORKERS = 8
MIN_UNITS_PER_WORKER = 4  # starting a worker takes as long as a few small units
# The modules that determine a unit's machine code.
TOOLCHAIN = "builder functions hashing language layout lowering matmul object_code vectors".split()  # noqa: SIM905
_LOCAL_TARGETS = re.compile(r"^ +(?:for )?(\w+(?:, \w+)*) (?:=|in) ", re.MULTILINE)
_FUNCTION = re.compile(r"^def (\w+)\((.*)\)", re.MULTILINE)

_loaded: dict[str, SimpleNamespace] = {}  # by key. LLVM never frees machine code.


@dataclass(frozen=True)
class SourceModule:
    """Kernel source. A call returns its functions by name, each with an `address` and a `ctypes` callable."""

    source: str

    @cached_property
    def key(self) -> str:
        """Equal for sources that differ only in their local names, which come from tensors and axes."""
        names = dict.fromkeys(", ".join(_LOCAL_TARGETS.findall(self.source)).split(", "))
        numbered = {name: f"${number}" for number, name in enumerate(names) if name}
        tokens = re.split(r"(\w+)", self.source)
        return f"commutant_{kernel_cache.compute_digest(''.join(map(numbered.get, tokens, tokens)))}"

    def __call__(self) -> SimpleNamespace:
        if self.key not in _loaded:
            load_units([self])
        return _loaded[self.key]


def load_units(units: Iterable[SourceModule]) -> None:
    missing = []
    for unit in {unit.key: unit for unit in units if unit.key not in _loaded}.values():
        if code := kernel_cache.read_verified(_get_entry_path(unit)):
            _link_object(unit, code)
        else:
            missing.append(unit)
    if not missing:
        return
    with track_progress("Building CPU kernels", len(missing)) as advance, closing(_build(missing)) as codes:
        for unit, code in zip(missing, codes, strict=True):
            source_path = kernel_cache.get_cache_directory() / f"{unit.key}.py"
            kernel_cache.write_entry(source_path, unit.source.encode())
            kernel_cache.write_verified_entry(_get_entry_path(unit), code)
            _link_object(unit, code)
            logger.debug("Built %s", source_path)
            advance()


@cache
def _digest_toolchain_source() -> str:
    sources = (files(__package__).joinpath(f"{name}.py").read_text("utf-8") for name in TOOLCHAIN)
    return kernel_cache.compute_digest(f"{''.join(sources)}{MIX_ROUNDS}{FINAL_SHIFT}")


def _get_entry_path(unit: SourceModule) -> Path:
    """The machine code calls only the C library, so it does not depend on Python's ABI."""
    toolchain = (_digest_toolchain_source(), llvm.llvm_version_info, object_code.TARGET)
    name = f"{unit.key}.object.{kernel_cache.compute_digest(repr(toolchain))}.bin"
    return kernel_cache.get_cache_directory() / kernel_cache.MACHINE_CODE_DIRECTORY / name


@cache
def _get_engine() -> Any:
    llvm.check_jit_execution()
    machine = object_code.create_target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(f'target triple = "{machine.triple}"'), machine)


def _link_object(unit: SourceModule, code: bytes) -> None:
    with lock_builds():
        if unit.key in _loaded:
            return
        engine, functions = _get_engine(), {}
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        for name, parameters in _FUNCTION.findall(unit.source):
            address = engine.get_function_address(f"{unit.key}_{name}")
            prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(parameters.split(",")))
            functions[name] = SimpleNamespace(address=address, ctypes=prototype(address))
        _loaded[unit.key] = SimpleNamespace(**functions)


def _build(units: list[SourceModule]) -> Generator[bytes, None, None]:
    """Yield each unit's object file. A process with one thread, such as a DataLoader's, starts no worker."""
    modules = (lower_source(unit.source, f"{unit.key}_") for unit in units)
    worker_count = min(get_thread_count(), MAX_WORKERS, len(units) // MIN_UNITS_PER_WORKER)
    if worker_count < 2 or getattr(sys, "frozen", False):  # then `sys.executable` is the application
        yield from map(_compile_in_process, modules)
        return
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()

    def compile_in_worker(module: str) -> tuple[str, bytes | None]:
        worker = idle_workers.get()
        code = worker.compile(module)
        idle_workers.put(worker)
        return module, code

    with ThreadPoolExecutor(worker_count) as pool, ExitStack() as workers:
        for _ in range(worker_count):
            idle_workers.put(workers.enter_context(closing(_Worker())))
        for module, code in pool.map(compile_in_worker, modules):
            yield code or _compile_in_process(module)


def _compile_in_process(module: str) -> bytes:
    with lock_builds():
        return object_code.compile_object(module)


class _Worker:
    """A new interpreter that runs `object_code`. Unlike `multiprocessing`, it does not import `__main__`."""

    def __init__(self) -> None:
        self._process = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", object_code.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": str(Path(llvm.__file__).parents[2])},
            )

    def compile(self, module: str) -> bytes | None:
        """None if the process could not start or has exited."""
        if (process := self._process) and process.stdin and process.stdout:
            with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):
                pickle.dump(module, process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
        logger.debug("A build worker is not running, so its unit is compiled in this process")
        return None

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
                self._process.wait()
