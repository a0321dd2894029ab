"""Progress of slow work: records on the "commutant" logger and, on a terminal, a progress bar."""

from __future__ import annotations

import importlib.util
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from commutant.locking import import_atomically

logger = logging.getLogger("commutant")
_display: ContextVar[Any] = ContextVar("display", default=None)  # shared by nested tasks


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield `advance(detail="", steps=1)`. `detail` names the step that is starting."""
    start = time.perf_counter()
    logger.info("%s: %d to do", description, total)
    with _open_display() as display:
        task = display and display.add_task(description, total=total)

        def advance(detail: str = "", steps: int = 1) -> None:
            label = f"{description}: {detail}" if detail else description
            if detail:
                logger.info("%s", label)
            if display:
                display.update(task, advance=steps, description=label, refresh=True)

        try:
            yield advance
        finally:
            if display:
                display.remove_task(task)
    logger.info("%s: finished in %.1f s", description, time.perf_counter() - start)


@contextmanager
def _open_display() -> Iterator[Any]:
    """Yield a `rich` progress display, or None. A standalone package may run without `rich`."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_terminal = is_main_thread and hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if _display.get() or not is_terminal or not importlib.util.find_spec("rich"):
        yield _display.get()
        return
    rich = import_atomically("rich.progress")
    columns = ("{task.description}", rich.BarColumn(), rich.MofNCompleteColumn(), rich.TimeElapsedColumn())
    # Without `auto_refresh` there is no thread, whose lock a forked child could inherit.
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False}
    with rich.Progress(*columns, console=rich.Console(stderr=True), **options) as display:
        token = _display.set(display)
        try:
            yield display
        finally:
            _display.reset(token)
