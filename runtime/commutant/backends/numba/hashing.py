"""The IR's `Bernoulli` node on vectors, as `codegen.hashing` defines it."""

from __future__ import annotations

from typing import Any

from commutant.backends.numba.builder import INT32, INT64, LlvmBuilder, Vector, as_value
from commutant.backends.numba.vectors import broadcast
from commutant_compiler.codegen.hashing import FINAL_SHIFT, MIX_ROUNDS


def _mix_bits(builder: Any, key: Any) -> Any:
    """`key` is an int32 scalar or vector."""
    for shift, multiplier in MIX_ROUNDS:
        key = builder.mul(builder.xor(key, builder.lshr(key, key.type(shift))), key.type(multiplier))
    return builder.xor(key, builder.lshr(key, key.type(FINAL_SHIFT)))


def bernoulli(
    builder: LlvmBuilder,
    seed: Any,
    row: Any,
    column: Any,
    column_step: int,
    threshold: int,
    dtype: Any,
    width: int,
) -> Any:
    """Ones and zeros for one row. Lane k has the column `column + k * column_step`."""
    integers, reals = Vector(INT32, width), Vector(dtype, width)
    row_counter = builder.trunc(builder.add(as_value(row), seed), INT32)
    column_counter = builder.trunc(builder.add(as_value(column), builder.lshr(seed, INT64(32))), INT32)
    steps = integers([lane * column_step for lane in range(integers.count)])
    column_keys = _mix_bits(builder, builder.add(broadcast(builder, column_counter, width), steps))
    row_key = broadcast(builder, _mix_bits(builder, row_counter), width)
    hashed = builder.mul(row_key, builder.or_(column_keys, integers(1)))
    return builder.select(builder.icmp_signed("<", hashed, integers(threshold)), reals(1.0), reals(0.0))
