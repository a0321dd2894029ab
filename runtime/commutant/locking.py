"""The critical section in which backends are imported, modules are loaded and machine code is compiled."""

from __future__ import annotations

import importlib
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType

_build_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child would inherit Numba's compiler lock and Python's import locks from a thread that it lacks.
    os.register_at_fork(
        before=_build_lock.acquire, after_in_parent=_build_lock.release, after_in_child=_build_lock.release
    )


@contextmanager
def lock_builds() -> Iterator[None]:
    """Make other threads' builds, `fork` and the SIGINT handler wait until the block exits.

    A KeyboardInterrupt leaves Numba's modules and registries half initialized for the rest of the process.
    """
    with _build_lock, _defer_sigint():
        yield


def import_atomically(name: str, package: str | None = None) -> ModuleType:
    with lock_builds():
        return importlib.import_module(name, package)


@contextmanager
def _defer_sigint() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupted_frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted_frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted_frames:
            handler(signal.SIGINT, interrupted_frames[0])
