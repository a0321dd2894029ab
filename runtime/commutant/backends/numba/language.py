"""Every name that kernel source may use. `lowering` supplies each function's first argument, `builder`."""

from __future__ import annotations

from math import inf  # noqa: F401
from typing import Any

from llvmlite import ir

from commutant.backends.numba.builder import FLOAT32, FLOAT64, INT32, INT64, LlvmBuilder, as_value
from commutant.backends.numba.functions import *  # noqa: F403
from commutant.backends.numba.hashing import bernoulli  # noqa: F401
from commutant.backends.numba.layout import Header, Phase  # noqa: F401
from commutant.backends.numba.matmul import matmul  # noqa: F401
from commutant.backends.numba.vectors import *  # noqa: F403

Pointer = Any  # annotates a parameter that points to int64. Any other parameter is an int64.
uint8, int32, int64, float32, float64 = ir.IntType(8), INT32, INT64, FLOAT32, FLOAT64


def min(builder: LlvmBuilder, left: Any, right: Any) -> Any:
    return builder.call_external("llvm.smin.i64", INT64, as_value(left), as_value(right))


def max(builder: LlvmBuilder, left: Any, right: Any) -> Any:
    return builder.call_external("llvm.smax.i64", INT64, as_value(left), as_value(right))


def gcd(builder: LlvmBuilder, left: Any, right: Any) -> Any:
    """Of two non-negative integers."""
    dividend, divisor = (builder.allocate_with(as_value(number)) for number in (left, right))
    with builder.loop_while(lambda: builder.icmp_signed("!=", builder.load(divisor), INT64(0))):
        remainder = builder.urem(builder.load(dividend), builder.load(divisor))
        builder.store(builder.load(divisor), dividend)
        builder.store(remainder, divisor)
    return builder.load(dividend)


def pointer(builder: LlvmBuilder, address: Any, dtype: Any) -> Any:
    return builder.inttoptr(address, dtype.as_pointer())


def advance(builder: LlvmBuilder, address: Any, element_count: Any, dtype: Any) -> Any:
    return builder.gep(pointer(builder, address, dtype), [as_value(element_count)])


def call(builder: LlvmBuilder, address: Any, arguments: Any) -> None:
    """Call a C function that returns nothing."""
    values = list(map(as_value, arguments))
    builder.call(pointer(builder, address, ir.FunctionType(ir.VoidType(), [v.type for v in values])), values)


def query(builder: LlvmBuilder, address: Any) -> Any:
    """Call a C function that takes nothing and returns an int."""
    return builder.sext(builder.call(pointer(builder, address, ir.FunctionType(INT32, [])), []), INT64)


def share(builder: LlvmBuilder, length: Any) -> Any:
    """1 / max(length, 1)."""
    return builder.fdiv(FLOAT64(1), builder.sitofp(max(builder, length, 1), FLOAT64))


def write_run(builder: LlvmBuilder, runs: Any, number: Any, run: Any) -> None:
    """A run is its outer indices, the range of the last one, and what to add to that for the row."""
    for entry, value in zip(_get_run_entries(builder, runs, number, len(run)), run, strict=True):
        builder.store(as_value(value), entry)


def read_run(builder: LlvmBuilder, runs: Any, number: Any, length: int) -> tuple[Any, ...]:
    return tuple(map(builder.load, _get_run_entries(builder, runs, number, length)))


def _get_run_entries(builder: LlvmBuilder, runs: Any, number: Any, length: int) -> list[Any]:
    first = builder.gep(runs, [builder.mul(as_value(number), INT64(length))])
    return [builder.gep(first, [INT64(offset)]) for offset in range(length)]
