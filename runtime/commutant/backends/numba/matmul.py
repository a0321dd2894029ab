"""The matrix product of a row tile, in register tiles sized for this processor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from commutant.backends.numba.builder import INT64, LlvmBuilder, Vector, as_value, get_bit_count
from commutant.backends.numba.object_code import TARGET
from commutant.backends.numba.vectors import broadcast, call_intrinsic, read, write
from commutant_compiler.schedule.cpu.registers import Registers


class VectorRegisters(Registers):
    @staticmethod
    def of(element_bits: int) -> VectorRegisters:
        triple, _, features = TARGET
        count, bits = (32, 512) if "+avx512f" in features else (16, 256) if "x86" in triple else (32, 128)
        return VectorRegisters(count, bits // element_bits)

    @property
    def max_width(self) -> int:
        return self.count // 8 * self.lanes

    def get_max_height(self, width: int) -> int:
        """A register for each vector of each row, and of a row of the right operand; two are reserved."""
        vectors = -(-width // self.lanes)
        return min((self.count - vectors - 2) // vectors, 16)


def matmul(builder: LlvmBuilder, *arguments: Any) -> None:
    """out[height, width] = left[height, depth] · right[depth, width], plus its old value if `adds`.

    `arguments` are the fields of `_Product`, from `out` on. Calls with equal constants share one function.
    """
    values, dtype = list(map(as_value, arguments)), arguments[0].type.pointee
    constants = [argument if type(argument) is int else None for argument in arguments]
    name = "_".join(map(str, ["matmul", dtype, *constants]))
    builder.call_external(name, ir.VoidType(), *values)
    if (function := builder.module.globals[name]).is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        bound = (
            a if constant is None else INT64(constant)
            for a, constant in zip(function.args, constants, strict=True)
        )
        _Product(LlvmBuilder(function), *bound).define(VectorRegisters.of(get_bit_count(dtype)))


@dataclass
class _Product:
    builder: LlvmBuilder
    out: Any
    out_stride: Any
    left: Any
    left_stride: Any
    left_step: Any
    right: Any
    right_stride: Any
    height: Any
    depth: Any
    width: Any
    adds: Any

    def define(self, registers: VectorRegisters) -> None:
        panels, rest = divmod(self.width.constant, registers.max_width)
        if panels:
            with self.builder.loop_range(0, panels * registers.max_width, registers.max_width) as (column, _):
                self._emit_panel(column, registers.max_width, registers)
        if rest:
            self._emit_panel(INT64(panels * registers.max_width), rest, registers)
        self.builder.ret_void()

    def _emit_panel(self, column: Any, width: int, registers: VectorRegisters) -> None:
        builder, max_height = self.builder, registers.get_max_height(width)
        if isinstance(self.height, ir.Constant):
            tiles = -(-self.height.constant // max_height)
            even = -(-self.height.constant // tiles)
            heights = [even, self.height.constant % even]
        else:
            heights = [max(height for height in (12, 8, 6, 4) if height <= max_height), 3, 1]
        pieces = [
            (offset, min(registers.lanes, width - offset)) for offset in range(0, width, registers.lanes)
        ]
        start = INT64(0)
        for height in filter(None, heights):
            count = builder.sdiv(builder.sub(self.height, start), INT64(height))
            with builder.loop_range(count) as (tile, _):
                self._emit_tile(builder.add(start, builder.mul(tile, INT64(height))), column, height, pieces)
            start = builder.add(start, builder.mul(count, INT64(height)))

    def _emit_tile(self, first_row: Any, column: Any, height: int, pieces: list[tuple[int, int]]) -> None:
        """`pieces` are the offset and the width of each register in a row."""
        builder = self.builder
        rows = [builder.add(first_row, INT64(row)) for row in range(height)]
        columns = [(builder.add(column, INT64(offset)), width) for offset, width in pieces]

        def get_address(pointer: Any, row: Any, stride: Any, offset: Any) -> Any:
            return builder.gep(builder.gep(pointer, [builder.mul(row, stride)]), [offset])

        zeros = [Vector(self.out.type.pointee, width)(None) for _, width in pieces]
        sums = [[builder.allocate_with(zero) for zero in zeros] for _ in rows]
        with builder.loop_range(self.depth) as (index, _):
            rights = [
                read(builder, get_address(self.right, index, self.right_stride, offset), width)
                for offset, width in columns
            ]
            step = builder.mul(index, self.left_step)
            for row, totals in zip(rows, sums, strict=True):
                left = builder.load(get_address(self.left, row, self.left_stride, step))
                for right, total in zip(rights, totals, strict=True):
                    spread = broadcast(builder, left, right.type.width)
                    builder.store(
                        call_intrinsic(builder, "fmuladd", spread, right, builder.load(total)), total
                    )
        results = [
            (get_address(self.out, row, self.out_stride, offset), width, total)
            for row, totals in zip(rows, sums, strict=True)
            for (offset, width), total in zip(columns, totals, strict=True)
        ]
        # Adding the old value last keeps the rounding error of long sums small.
        with builder.if_then(self.adds):
            for out, width, total in results:
                builder.store(builder.fadd(builder.load(total), read(builder, out, width)), total)
        for out, _, total in results:
            write(builder, out, builder.load(total))
