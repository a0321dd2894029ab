"""LLVM types and control flow for the kernel language."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

BOOL, INT32, INT64, FLOAT32, FLOAT64 = *map(ir.IntType, (1, 32, 64)), ir.FloatType(), ir.DoubleType()


class Vector(ir.VectorType):
    """`width` lanes, padded to a power of two: LLVM splits any other vector into scalars at a branch."""

    def __init__(self, element: Any, width: int) -> None:
        super().__init__(element, 1 << (width - 1).bit_length())
        self.width = width


def as_value(value: Any) -> Any:
    """A Python constant as an LLVM constant. An LLVM value is returned unchanged."""
    if isinstance(value, ir.Value):
        return value
    return (BOOL if isinstance(value, bool) else INT64 if isinstance(value, int) else FLOAT64)(value)


def get_bit_count(dtype: Any) -> int:
    return dtype.width if isinstance(dtype, ir.IntType) else 32 if dtype == FLOAT32 else 64


class LlvmBuilder(ir.IRBuilder):
    """Emits the body of `function`."""

    def __init__(self, function: Any) -> None:
        self._entry = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.block))

    def allocate(self, value_type: Any) -> Any:
        """A stack slot in the entry block, where LLVM promotes it to a register."""
        return self._entry.alloca(value_type)

    def allocate_with(self, value: Any) -> Any:
        slot = self.allocate(value.type)
        self.store(value, slot)
        return slot

    def call_external(self, name: str, result_type: Any, *arguments: Any, **options: Any) -> Any:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, function_type, name)
        result = self.call(function, arguments, **options)
        result.type = result_type  # all vector widths with the same padding share the declaration
        return result

    def convert(self, value: Any, target: Any) -> Any:
        """Cast a signed integer to any scalar type, or a float or a vector to another precision."""
        value = as_value(value)
        source_dtype, target_dtype = (getattr(each, "element", each) for each in (value.type, target))
        is_wider = get_bit_count(target_dtype) > get_bit_count(source_dtype)
        if not isinstance(source_dtype, ir.IntType):
            return (self.fpext if is_wider else self.fptrunc)(value, target)
        if not isinstance(target_dtype, ir.IntType):
            return self.sitofp(value, target)
        return (self.sext if is_wider else self.trunc)(value, target)

    def divmod(self, dividend: Any, divisor: Any) -> tuple[Any, Any]:
        """As in Python, the quotient is rounded down."""
        quotient, remainder = self.sdiv(dividend, divisor), self.srem(dividend, divisor)
        has_other_sign = self.icmp_signed("<", self.xor(remainder, divisor), INT64(0))
        is_rounded_up = self.and_(self.icmp_signed("!=", remainder, INT64(0)), has_other_sign)
        return (
            self.sub(quotient, self.zext(is_rounded_up, INT64)),
            self.select(is_rounded_up, self.add(remainder, divisor), remainder),
        )

    @contextmanager
    def loop_while(self, emit_condition: Callable[[], Any]) -> Iterator[tuple[Any, Any]]:
        """Yields the blocks that `continue` and `break` branch to."""
        header, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(header)
        self.position_at_end(header)
        self.cbranch(emit_condition(), body, end)
        self.position_at_end(body)
        yield header, end
        if not self.block.is_terminated:
            self.branch(header)
        self.position_at_end(end)

    @contextmanager
    def loop_range(self, *arguments: Any) -> Iterator[tuple[Any, tuple[Any, Any]]]:
        """As `range`, where only a constant step may be negative. Yields the index and the loop's blocks."""
        start, stop, step = (0, *arguments, 1) if len(arguments) == 1 else (*arguments, 1)[:3]
        comparison = ">" if isinstance(step, int) and step < 0 else "<"
        counter = self.allocate_with(as_value(start))
        with self.loop_while(
            lambda: self.icmp_signed(comparison, self.load(counter), as_value(stop))
        ) as ends:
            index = self.load(counter)
            self.store(self.add(index, as_value(step), flags=("nsw",)), counter)
            yield index, ends
