"""A kernel's parameters, each with what the host passes for it."""

from __future__ import annotations

import math

from commutant_compiler.codegen.triton.code import Names, TileCode
from commutant_compiler.codegen.triton.interface import (
    WORKSPACE_UNIT,
    Array,
    Integer,
    Pointer,
    Workspace,
    get_operand_dtype,
)
from commutant_compiler.ir.nodes import Dim, Tensor
from commutant_compiler.schedule.gpu.grids import ExtentOf, Formula, StartOf
from commutant_compiler.schedule.gpu.launches import Pipeline
from commutant_compiler.schedule.gpu.settings import Numerics


class Parameters:
    """Collects parameters on first use by the printer."""

    def __init__(self, pipeline: Pipeline, numerics: Numerics) -> None:
        self._pipeline, self._numerics = pipeline, numerics
        self.index_dtype = "int64" if numerics.wide_indices else "int32"
        self.names = Names()
        self.pointers: dict[Array, Pointer] = {}
        self.integers: dict[object, Integer] = {}

    def pointer(self, array: Array, hint: str, dtype: str) -> str:
        if array not in self.pointers:
            self.pointers[array] = Pointer(self.names.fresh(hint), dtype, array)
        return self.pointers[array].name

    def integer(self, hint: str, value: Formula, dtype: str | None = None) -> TileCode:
        """The parameter that `hint` identifies."""
        if hint not in self.integers:
            self.integers[hint] = Integer(self.names.fresh(hint), dtype or self.index_dtype, value)
        return TileCode(self.integers[hint].name)

    def extent(self, dim: Dim) -> TileCode:
        if dim.size is not None:
            return TileCode(str(dim.size))
        return self.integer(f"{dim.name} extent", ExtentOf(dim.name))

    def dtype(self, tensor: Tensor) -> str:
        if tensor.exact:
            return "int64"
        operand = self._pipeline.tensor_to_operand.get(tensor)
        return get_operand_dtype(operand, self._numerics) if operand else self._numerics.accumulator

    def is_temporary(self, tensor: Tensor) -> bool:
        return tensor not in self._pipeline.tensor_to_operand

    def address(self, tensor: Tensor) -> TileCode:
        """The address of the tensor's first element."""
        if tensor.exact:
            return TileCode(self.pointer(tensor.name, tensor.name, self.dtype(tensor)))
        if tensor.data:
            return TileCode(self.pointer(tensor, tensor.name, self.dtype(tensor)))
        if self.is_temporary(tensor):
            workspace = self.pointer(Workspace(), "workspace", self.dtype(tensor))
            start = self.integer(f"{tensor.name} start", StartOf(tensor.name), "int64")
            return TileCode(f"{workspace} + tl.cast({start.code}, tl.int64) * {WORKSPACE_UNIT}")
        operand = self._pipeline.tensor_to_operand[tensor]
        name = self.pointer(operand, operand.name, self.dtype(tensor))
        before = sum(math.prod(part.shape({})) for part in operand.parts[: operand.parts.index(tensor)])
        return TileCode(f"{name} + {before}" if before else name)
