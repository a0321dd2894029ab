"""Commutant: equivariant PyTorch models from short specs."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from commutant.environment import Environment, set_environment
from commutant.migrations import register_pickled_modules

if TYPE_CHECKING:
    from commutant import strategies
    from commutant.checking import CheckFailed, check
    from commutant.checkpoint_format import CheckpointError
    from commutant.checkpoints import load, save
    from commutant.columns import table
    from commutant.distributed import Sharded
    from commutant.execution.sparse.graph_cache import forget_graphs
    from commutant.execution.sparse.prepared import PreparedGraph
    from commutant.nn.cuda_graphs import capture
    from commutant.nn.linear import Linear
    from commutant.nn.model import Model, compile
    from commutant.separation import separate
    from commutant_compiler.errors import SpecError
    from commutant_compiler.frontend.schema import json_schema

# Names load on first use, so that the command line starts without torch.
_MODULE_BY_NAME = {
    "CheckFailed": "commutant.checking",
    "CheckpointError": "commutant.checkpoint_format",
    "Linear": "commutant.nn.linear",
    "Model": "commutant.nn.model",
    "PreparedGraph": "commutant.execution.sparse.prepared",
    "Sharded": "commutant.distributed",
    "SpecError": "commutant_compiler.errors",
    "capture": "commutant.nn.cuda_graphs",
    "check": "commutant.checking",
    "compile": "commutant.nn.model",
    "forget_graphs": "commutant.execution.sparse.graph_cache",
    "json_schema": "commutant_compiler.frontend.schema",
    "load": "commutant.checkpoints",
    "save": "commutant.checkpoints",
    "separate": "commutant.separation",
    "table": "commutant.columns",
}

__all__ = [
    "CheckFailed",
    "CheckpointError",
    "Linear",
    "Model",
    "PreparedGraph",
    "Sharded",
    "SpecError",
    "capture",
    "check",
    "compile",
    "forget_graphs",
    "json_schema",
    "load",
    "save",
    "separate",
    "strategies",
    "table",
]


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module("commutant.strategies")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("commutant")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'commutant' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _get_cache_directory() -> Path:
    import platformdirs

    directory = os.environ.get("COMMUTANT_CACHE") or platformdirs.user_cache_dir("commutant")
    return Path(os.path.expanduser(directory)).absolute()


def _import_search_backend() -> Any:
    from commutant.backends import numba_search

    return numba_search


def _get_matching_plan(family: Any, size: int) -> Any:
    from commutant_compiler.basis.matching import build_matching_plan

    return build_matching_plan(family, size)


def _compile_plan(text: str) -> Any:
    from commutant.nn.model import compile_spec_text

    return compile_spec_text(text)


set_environment(
    Environment(
        ("torch", "numba", "triton"),
        _get_cache_directory,
        _import_search_backend,
        _get_matching_plan,
        _compile_plan,
    )
)


register_pickled_modules()
