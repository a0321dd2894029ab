"""The kernel language's SIMD loads, stores and sums. LLVM vectorizes a loop only if it can rule out aliasing.

A view is a tuple of a pointer and one stride for each dimension, and a position is a tuple of integers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from commutant.backends.numba.builder import BOOL, INT32, INT64, LlvmBuilder, Vector, as_value, get_bit_count

CACHE_LINE = 64
CARRY_WIDTH = 16


def _get_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call_intrinsic(builder: LlvmBuilder, name: str, *arguments: Any, result: Any = None) -> Any:
    """Call the LLVM intrinsic that is overloaded on the last argument's vector type."""
    vector, flags = arguments[-1].type, ("reassoc",) if result else ()
    return builder.call_external(
        f"llvm.{name}.{_get_suffix(vector)}", result or vector, *arguments, fastmath=flags
    )


def _shuffle(builder: LlvmBuilder, value: Any, lanes: Sequence[int] | None, width: int) -> Any:
    """No `lanes` selects the first lane throughout."""
    result = builder.shuffle_vector(value, value, Vector(INT32, width)(lanes))
    result.type = Vector(value.type.element, width)
    return result


def broadcast(builder: LlvmBuilder, scalar: Any, width: int) -> Any:
    first = builder.insert_element(Vector(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return _shuffle(builder, first, None, width)


def _create_lane_mask(vector: Vector) -> Any:
    return Vector(BOOL, vector.count)([lane < vector.width for lane in range(vector.count)])


def read(builder: LlvmBuilder, pointer: Any, width: int) -> Any:
    vector = Vector(pointer.type.pointee, width)
    pointer = builder.bitcast(pointer, vector.as_pointer())
    if vector.count == width:
        return builder.load(pointer, align=4)
    name, mask = f"llvm.masked.load.{_get_suffix(vector)}.p0", _create_lane_mask(vector)
    return builder.call_external(name, vector, pointer, INT32(4), mask, vector(None))


def write(builder: LlvmBuilder, pointer: Any, value: Any) -> None:
    vector = value.type
    pointer = builder.bitcast(pointer, vector.as_pointer())
    if vector.count == vector.width:
        builder.store(value, pointer, align=4)
    else:
        name = f"llvm.masked.store.{_get_suffix(vector)}.p0"
        builder.call_external(name, ir.VoidType(), value, pointer, INT32(4), _create_lane_mask(vector))


def at(builder: LlvmBuilder, view: Any, position: Any) -> Any:
    """The address of an element."""
    pointer, *strides = view
    for stride, subscript in zip(strides, position, strict=True):
        if subscript != 0:
            offset = as_value(subscript) if stride == 1 else builder.mul(*map(as_value, (stride, subscript)))
            pointer = builder.gep(pointer, [offset])
    return pointer


def load(builder: LlvmBuilder, view: Any, position: Any, width: int) -> Any:
    return read(builder, at(builder, view, position), width)


def load_label(builder: LlvmBuilder, view: Any, position: Any, category_count: int) -> Any:
    """An int64 element, clamped to the range from 0 to `category_count` - 1."""
    label, last = builder.load(at(builder, view, position)), INT64(category_count - 1)
    label = builder.select(builder.icmp_signed("<", label, INT64(0)), INT64(0), label)
    return builder.select(builder.icmp_signed(">", label, last), last, label)


def spread(builder: LlvmBuilder, view: Any, position: Any, width: int) -> Any:
    """One element in all lanes."""
    return broadcast(builder, builder.load(at(builder, view, position)), width)


def prefetch(builder: LlvmBuilder, view: Any, position: Any, width: int) -> None:
    """Prefetch the cache lines of `width` elements. The address need not be valid."""
    start = builder.bitcast(at(builder, view, position), ir.IntType(8).as_pointer())
    for offset in range(0, width * get_bit_count(view[0].type.pointee) // 8, CACHE_LINE):
        line = builder.gep(start, [INT64(offset)])
        builder.call_external("llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))


def store(builder: LlvmBuilder, view: Any, position: Any, value: Any) -> None:
    write(builder, at(builder, view, position), value)


def increase(builder: LlvmBuilder, view: Any, position: Any, value: Any) -> None:
    pointer = at(builder, view, position)
    write(
        builder, pointer, builder.fadd(read(builder, pointer, value.type.width), value, flags=("contract",))
    )


def carry(builder: LlvmBuilder, total: Any, pending: Any) -> tuple[Any, Any]:
    """Kahan's step: the rounded sum, and its rounding error, which is zero if the sum is not finite."""
    new_total = builder.fadd(total, pending)
    error = builder.fsub(pending, builder.fsub(new_total, total))
    is_finite = builder.fcmp_ordered("<", call_intrinsic(builder, "fabs", error), error.type(math.inf))
    return new_total, builder.select(is_finite, error, error.type(None))


def accumulate(builder: LlvmBuilder, view: Any, pending_view: Any, position: Any, value: Any) -> None:
    """`increase`, compensated in `pending_view`. Passing the same view twice disables the compensation."""
    total, pending = (at(builder, each, position) for each in (view, pending_view))
    added = builder.fadd(read(builder, pending, value.type.width), value, flags=("contract",))
    with builder.if_else(builder.icmp_unsigned("==", view[0], pending_view[0])) as (
        uncompensated,
        compensated,
    ):
        with uncompensated:
            write(builder, pending, added)
        with compensated:
            new_total, error = carry(builder, read(builder, total, value.type.width), added)
            write(builder, total, new_total)
            write(builder, pending, error)


def carry_all(builder: LlvmBuilder, view: Any, pending_view: Any, length: int) -> None:
    """`carry` for all `length` elements of a contiguous tensor, unless the two views are the same."""

    def carry_vector(offset: Any, width: int) -> None:
        pointers = [builder.gep(each[0], [offset]) for each in (view, pending_view)]
        results = carry(builder, *(read(builder, pointer, width) for pointer in pointers))
        for pointer, result in zip(pointers, results, strict=True):
            write(builder, pointer, result)

    rest = length % CARRY_WIDTH
    with builder.if_then(builder.icmp_unsigned("!=", view[0], pending_view[0])):
        with builder.loop_range(0, length - rest, CARRY_WIDTH) as (offset, _):
            carry_vector(offset, CARRY_WIDTH)
        if rest:
            carry_vector(INT64(length - rest), rest)


def splat(builder: LlvmBuilder, number: Any, dtype: Any, width: int) -> Any:
    return broadcast(builder, builder.convert(number, dtype), width)


def converted(builder: LlvmBuilder, value: Any, dtype: Any) -> Any:
    """A vector in another floating-point type."""
    return builder.convert(value, Vector(dtype, value.type.width))


def sum_lanes(builder: LlvmBuilder, value: Any, width: int) -> Any:
    """The sum of the lanes, in all lanes of a new vector."""
    element = value.type.element
    masked = builder.select(_create_lane_mask(value.type), value, value.type(None))
    total = call_intrinsic(builder, "vector.reduce.fadd", element(0), masked, result=element)
    return broadcast(builder, total, width)


def resample(builder: LlvmBuilder, value: Any, width: int) -> Any:
    """A vector of another width: each lane several times in a row, or the first lane of each group."""
    lanes = [min(lane, width - 1) * value.type.width // width for lane in range(Vector(INT32, width).count)]
    return _shuffle(builder, value, lanes, width)


def sum_groups(builder: LlvmBuilder, value: Any, length: int) -> Any:
    """In each lane, the sum over its group of `length` consecutive lanes."""
    width, count = value.type.width, value.type.count

    def permute_groups(vector: Any, sources: list[int]) -> Any:
        lanes = [lane - lane % length + sources[lane % length] for lane in range(width)]
        return _shuffle(builder, vector, [*lanes, *range(width, count)], width)

    if length & (length - 1):
        return functools.reduce(builder.fadd, (permute_groups(value, [k] * length) for k in range(length)))
    for bit in range(length.bit_length() - 1):
        value = builder.fadd(value, permute_groups(value, [lane ^ (1 << bit) for lane in range(length)]))
    return value
