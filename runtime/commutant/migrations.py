"""Lets `pickle` and `torch.load` find the classes in models that release 0.1.0 pickled."""

from __future__ import annotations

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# From the module and name in a pickle to the current ones.
_PICKLED_NAMES = {
    ("commutant.calls.signatures", "_blank"): ("commutant.nn.signatures", "_create_instance"),
    ("commutant.linear", "Linear"): ("commutant.nn.linear", "Linear"),
    ("commutant.model", "Model"): ("commutant.nn.model", "Model"),
    ("commutant.plan", "plan_of_text"): ("commutant.execution.compiled_model", "find_compiled_model"),
    ("commutant.running.weights", "Weights"): ("commutant.nn.parameters", "ParameterContainer"),
    ("commutant_compiler.graph.model", "Parameter"): ("commutant_compiler.frontend.model", "Parameter"),
}


def register_pickled_modules() -> None:
    for module, _ in _PICKLED_NAMES:
        while "." in module:
            placeholder = sys.modules.setdefault(module, ModuleType(module))
            vars(placeholder)["__getattr__"] = partial(_resolve_name, module)
            module = module.rpartition(".")[0]


def _resolve_name(module: str, name: str) -> Any:
    if (module, name) not in _PICKLED_NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    current_module, current_name = _PICKLED_NAMES[module, name]
    return getattr(importlib.import_module(current_module), current_name)
