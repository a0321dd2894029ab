"""A program's kernels, compiled or loaded from the cache."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from types import SimpleNamespace

import torch

from commutant.backends.numba.units import SourceModule
from commutant_compiler.codegen.numba.arguments import Field
from commutant_compiler.ir.nodes import Index, Tensor

DTYPE_NAMES = {torch.float32: "float32", torch.float64: "float64"}
DRIVER = SourceModule(files(__package__).joinpath("driver.py").read_text("utf-8"))


@dataclass(frozen=True)
class CpuKernel:
    """The properties of a kernel that the planner reads."""

    domain: tuple[Index, ...]
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    accumulated: tuple[Tensor, ...]
    body: SourceModule
    fields: tuple[Field, ...]
    capacity: int  # rows in a row tile
    scratch: int  # elements
    walk: SourceModule | None  # a kernel with no domain has none
    walk_fields: tuple[Field, ...]
    row_cost: int  # roughly, in vector operations
    transposes: bool

    @cached_property
    def addresses(self) -> tuple[int, int]:
        """Of the compiled body and loop nest."""
        return self.body().kernel.address, (self.walk().walk if self.walk else load_driver().once).address


@cache
def load_driver() -> SimpleNamespace:
    return DRIVER()
