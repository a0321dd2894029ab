"""Backends: each has `build(program)`, which turns an IR program into a function of tensors."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from commutant.environment import get_environment
from commutant.locking import import_atomically

if TYPE_CHECKING:
    import torch

    from commutant.execution.operators import ProgramSignature
    from commutant_compiler.ir.nodes import Program

    Signature = Program | ProgramSignature  # for its operands, dimensions and structure
    Extents = Mapping[str, int]
    AuxiliaryInputs = Mapping[str, torch.Tensor]
    Run = Callable[[Sequence[torch.Tensor], Extents, AuxiliaryInputs], Sequence[torch.Tensor]]

MIN_COMPUTE_CAPABILITY = (8, 0)  # of an NVIDIA GPU, for Triton
NAMES = ("torch", "numba", "triton")


@cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def get_kernel_backend(device_type: str) -> str:
    """The installed backend that generates kernels for `device_type`, or else "torch"."""
    name = {"cpu": "numba", "cuda": "triton"}.get(device_type, "torch")
    return name if _is_installed(name) else "torch"


def get_native_backend(device_type: str) -> str:
    """The kernel backend if it works here, or else "torch"."""
    name = get_kernel_backend(device_type)
    return "torch" if name == "triton" and not _can_launch_triton() else name


def get_default_backend(device_type: str) -> str:
    """Resolve "auto" to the first of COMMUTANT_BACKEND, the native backend and torch that has code."""
    name = os.environ.get("COMMUTANT_BACKEND") or "auto"
    if name != "auto" and name not in NAMES:
        raise ValueError(
            f"COMMUTANT_BACKEND={name!r} is not a backend. Valid values: auto, {', '.join(NAMES)}"
        )
    candidates = get_environment().backends
    if name in candidates:
        return name
    return get_native_backend(device_type) if get_kernel_backend(device_type) in candidates else "torch"


@cache
def _can_launch_triton() -> bool:
    reason = _find_triton_error()
    if reason:
        warnings.warn(
            f"backend='auto' uses the slower 'torch' backend on the GPU, because Triton cannot run: "
            f"{reason}. Triton needs a supported GPU, a C compiler and Python's headers",
            RuntimeWarning,
            stacklevel=2,
        )
    return not reason


def _find_triton_error() -> str | None:
    """Triton compiles a C extension to load and launch kernels. Return why it cannot, if so."""
    triton = import_atomically("triton")
    if triton.knobs.runtime.interpret:
        return None
    torch = import_atomically("torch")
    is_nvidia = torch.cuda.is_available() and not torch.version.hip
    if is_nvidia and (capability := torch.cuda.get_device_capability()) < MIN_COMPUTE_CAPABILITY:
        return f"the GPU has compute capability {capability}, below {MIN_COMPUTE_CAPABILITY}"
    # Triton's own cache may hold the driver's extension and still lack a launcher.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return f"the C compiler {' or '.join(map(repr, compilers))} was not found"
    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active.get_current_device()
    except (OSError, RuntimeError, AssertionError, subprocess.CalledProcessError) as error:
        return str(error)
    return None


def _is_triton_interpreted() -> bool:
    """Triton parses TRITON_INTERPRET, and is slow to import, so it is imported only if that is set."""
    is_possible = "TRITON_INTERPRET" in os.environ and _is_installed("triton")
    return is_possible and bool(import_atomically("triton").knobs.runtime.interpret)


def list_available_backends(device: torch.device | str) -> tuple[str, ...]:
    """The backends that can run on the device. Triton's interpreter counts if it is enabled."""
    device_type = str(device).partition(":")[0]
    interpreted = device_type == "cpu" and _is_triton_interpreted()
    return tuple(
        dict.fromkeys(["torch", get_native_backend(device_type), *(["triton"] if interpreted else [])])
    )


def build_program(name: str, program: Program) -> Run:
    if not _is_installed(name):
        raise RuntimeError(f"the backend '{name}' needs the package {name}, which is not installed")
    return import_atomically(f"{__name__}.{name}").build(program)
