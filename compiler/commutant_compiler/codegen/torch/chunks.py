"""Fused reductions in chunks of result rows, so that peak memory is proportional to the operands."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from commutant_compiler.codegen.text import Source
from commutant_compiler.codegen.torch.values import Layout, TensorCode, format_extent, sort_by_layout
from commutant_compiler.ir.algebra import substitute
from commutant_compiler.ir.fused_reductions import select_dynamic_indices
from commutant_compiler.ir.nodes import Dim, DimKind, Expr, Index, Load, Reduce, Size, Where

CHUNK = Dim(DimKind.DYNAMIC, name="chunk")
CHUNK_ELEMENTS = 1 << 19


def find_chunk_index(expr: Reduce, layout: Layout) -> Index | None:
    """An axis of the result on which no range and no condition depends."""
    needed: set[Index] = set()
    for node in expr.walk():
        indices = (node.index,) if isinstance(node, Size) else node.free if isinstance(node, Load) else ()
        needed.update(owner for index in indices for owner in index.owners)
        needed.update(*(c.free for c in node.conditions) if isinstance(node, Where) else ())
    return next(iter(sort_by_layout(select_dynamic_indices(expr.free) - needed, layout)), None)


def narrow_to_chunk(value: TensorCode) -> TensorCode:
    """The current chunk of a tensor."""
    for position, index in enumerate(value.indices):
        if index.dim == CHUNK:
            return replace(value, code=f"{value.code}.narrow({position}, start, {format_extent(CHUNK)})")
    return value


def emit_chunked_reduction(
    source: Source, expr: Reduce, index: Index, layout: Layout, value: Callable[[Expr, Layout], TensorCode]
) -> TensorCode:
    """Where autograd would keep every chunk anyway, there is only one."""
    chunk, length = Index("chunk", CHUNK), format_extent(index.dim)
    others = sorted(format_extent(other.dim) for other in expr.body.free - {index})
    inner = tuple(chunk if other == index else other for other in layout)
    function = source.name("rows_of")  # so that its temporaries do not outlive it
    with source.block(f"def {function}(start, {format_extent(CHUNK)})"):
        piece = value(substitute(expr, {**{other: other for other in layout}, index: chunk}), inner)
        source.line(f"return {piece.code}")
    with source.block("if torch.is_grad_enabled() or torch.compiler.is_compiling()"):
        result = source.assign(f"{function}(0, {length})")
    with source.block("else"):
        source.line(f"step = max({CHUNK_ELEMENTS} // max({' * '.join(others)}, 1), 1)")
        pieces = f"[{function}(at, min(step, {length} - at)) for at in range(0, max({length}, 1), step)]"
        source.line(f"{result} = torch.cat({pieces}, {piece.indices.index(chunk)})")
    return TensorCode(
        result, tuple(index if other == chunk else other for other in piece.indices), piece.sources
    )
