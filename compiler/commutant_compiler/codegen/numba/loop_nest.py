"""The loop nest over a kernel's domain, which calls the body for each row tile."""

from __future__ import annotations

from contextlib import ExitStack

from commutant_compiler.codegen.numba.arguments import ArgumentBuffer, Field
from commutant_compiler.codegen.text import Source, format_tuple
from commutant_compiler.ir.kernels import Kernel
from commutant_compiler.ir.nodes import BATCH_INDEX, Index

SIGNATURE = "def walk(frame: Pointer, first, last, part, parts)"
BODY_SIGNATURE = "def kernel(frame: Pointer, runs: Pointer, count, rows)"


def emit_loop_nest(kernel: Kernel) -> tuple[str, tuple[Field, ...]]:
    """A function over the batch elements `first` to `last`, or its `part` of them if threads split them.

    The last index runs in blocks, outside the others, so that transposed reads stream as well.
    """
    domain, ascending = kernel.domain, kernel.ascending
    frame, source = ArgumentBuffer(), Source(1)
    body, body_frame = frame.declare_parameter("body_address"), frame.declare_parameter("body_frame")
    flush = f"call({body}, (pointer({body_frame}, int64), runs, count, rows))"
    if kernel.blocked:  # its body has its own loops
        source.line(f"runs = pointer({frame.declare_parameter('runs_address')}, int64)")
        source.line(f"write_run(runs, 0, (first, last, part, parts))\ncount = rows = 1\n{flush}")
        return emit_function(SIGNATURE, frame, source), tuple(frame.fields)

    def format_bounds(index: Index) -> tuple[str, str]:
        if index == BATCH_INDEX:
            return "first", "last"
        after = index in ascending[1:]
        return ascending[ascending.index(index) - 1].name if after else "0", frame.length(index)

    *outer, inner = domain
    block, capacity = frame.declare_parameter("block"), frame.declare_parameter("capacity")
    source.line(f"runs = pointer({frame.declare_parameter('runs_address')}, int64)")
    source.line("count = rows = turn = 0")
    with ExitStack() as loops:
        for index in outer[:1]:
            loops.enter_context(
                source.block(f"for {index.name} in range{format_tuple(format_bounds(index))}")
            )
        blocks = ("first", "last") if inner == BATCH_INDEX else ("0", frame.extent(inner.dim))
        loops.enter_context(source.block(f"for corner in range{format_tuple([*blocks, block])}"))
        for index in outer[1:]:
            loops.enter_context(
                source.block(f"for {index.name} in range{format_tuple(format_bounds(index))}")
            )
        source.line(f"start = max(corner, {format_bounds(inner)[0]})")
        source.line(f"end = min(corner + {block}, {format_bounds(inner)[1]})")
        source.line("turn += 1")
        with source.block(f"if parts > 1 and turn // {frame.declare_parameter('turns')} % parts != part"):
            source.line("continue")
        with source.block("while start < end"):
            source.line(f"stop = min(end, start + {capacity} - rows)")
            run = [*(index.name for index in outer), "start", "stop", "rows - start"]
            source.line(f"write_run(runs, count, {format_tuple(run)})")
            source.line("count += 1\nrows += stop - start\nstart = stop")
            with source.block(f"if rows == {capacity}"):
                source.line(f"{flush}\ncount = rows = 0")
    with source.block("if rows"):
        source.line(flush)
    return emit_function(SIGNATURE, frame, source), tuple(frame.fields)


def emit_function(signature: str, frame: ArgumentBuffer, body: Source) -> str:
    source = Source()
    with source.block(signature):
        source.line(str(frame.header).rstrip())
    return str(source) + str(body)
