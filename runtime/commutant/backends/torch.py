"""The reference backend: generated PyTorch calls, differentiated by PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from commutant.backends.torch_launcher import build_torch_callable
from commutant.cache import load_module
from commutant_compiler.codegen.torch import collect_constants, emit_module
from commutant_compiler.ir.nodes import Program

if TYPE_CHECKING:
    from commutant.backends import Run


def build(program: Program, library: str = "") -> Run:
    module = load_module(emit_module(program, library), owner=program)
    return build_torch_callable(module.run, collect_constants(program).values(), program)
