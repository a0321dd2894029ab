"""The settings that differ between the library and an exported package, which share their runtime.

The `__init__.py` of each one's import root calls `set_environment`, so it runs before any of those modules.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pathlib import Path
    from types import ModuleType


class Environment(NamedTuple):
    backends: tuple[str, ...]  # those that have code for the model's operators
    get_cache_directory: Callable[[], Path]
    import_search_backend: Callable[[], ModuleType]  # see `subgraphs.arrays`
    get_matching_plan: Callable[[Any, int], tuple[list[list[int]], list[int]]]  # of a family and a size
    compile_plan: Callable[[str], Any] | None = None  # from a spec's text


_environment: Environment


def set_environment(environment: Environment) -> None:
    global _environment
    _environment = environment


def get_environment() -> Environment:
    return _environment
