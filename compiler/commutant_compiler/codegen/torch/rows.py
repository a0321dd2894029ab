"""Reductions over the rows of a table, as gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from commutant_compiler.codegen.text import Source, join_with_commas
from commutant_compiler.codegen.torch.operations import Operations
from commutant_compiler.codegen.torch.values import (
    Layout,
    TensorCode,
    format_extent,
    format_shape,
    sort_by_layout,
)
from commutant_compiler.ir.algebra import get_factors
from commutant_compiler.ir.nodes import Dim, DimKind, Index
from commutant_compiler.schedule.table_loops import TableLoop

ROW = Index("row", Dim(DimKind.DYNAMIC, name="rows"))
MIN_CHUNK_ROWS = 4096
MIN_DENSITY = 1 / 4


def _map_columns(loop: TableLoop) -> dict[Index, int]:
    return dict(zip((*loop.keys, *loop.values), (*loop.key_columns, *loop.value_columns), strict=True))


def _format_flat_index(rows: str, columns: Mapping[Index, int], indices: Layout) -> str:
    """The row-major position of some columns of a table [columns, rows]."""
    code = f"{rows}[{columns[indices[0]]}]" if indices else f"torch.zeros_like({rows}[0])"
    for index in indices[1:]:
        code = f"({code} * {format_extent(index.dim)} + {rows}[{columns[index]}])"
    return code


def _format_count(indices: Layout) -> str:
    return " * ".join(format_extent(index.dim) for index in indices) or "1"


class TableReduction:
    """A loop over a sparse table. `outer` are the result's indices besides the keys."""

    def __init__(self, source: Source, loop: TableLoop, outer: Layout) -> None:
        self._source, self._loop, self._column_of = source, loop, _map_columns(loop)
        self._position = sum(index.dim.size is None for index in outer)
        self.layout = (*outer[: self._position], ROW, *outer[self._position :])

    def gather(self, value: TensorCode) -> TensorCode:
        tabled = tuple(index for index in value.indices if index in self._column_of)
        if not tabled:
            return value
        first = value.indices.index(tabled[0])
        before, after = value.indices[:first], tuple(i for i in value.indices[first:] if i not in tabled)
        code = value.align((*before, *tabled, *after))
        code += f".flatten({first}, {first + len(tabled) - 1})" if len(tabled) > 1 else ""
        code = self._source.assign(
            f"gather_rows({code}, {first}, {_format_flat_index('rows', self._column_of, tabled)})"
        )
        return TensorCode(code, (*before, ROW, *after), value.sources)

    def reduce(self, message: Callable[[TableReduction], TensorCode], largest: bool) -> TensorCode:
        """Unless autograd would keep all messages anyway, make only as many at a time as there are keys."""
        source, keys, position = self._source, self._loop.keys, self._position
        shape = join_with_commas(
            _format_count(keys) if index == ROW else format_extent(index.dim) for index in self.layout
        )
        name = self._loop.table.name
        table = f"{name}.T" if self._loop.table.data else f"sizes[{name!r}]"
        source.line("whole = torch.is_grad_enabled() or torch.compiler.is_compiling()")
        if largest:
            # Autograd counts the initial value among the ties, even if it is excluded. NaN ties with nothing.
            result = source.assign(f"like.new_full([{shape}], torch.nan if whole else -torch.inf)")
        elif self._loop.is_lookup:
            result = source.assign(f"like.new_zeros([{shape}])")
        else:
            dtype = f"get_sum_dtype(like, {_format_flat_index(table, self._column_of, keys)})"
            result = source.assign(f"like.new_zeros([{shape}], dtype={dtype})")
        chunks = f"{table}.split(max({_format_count(keys)}, {MIN_CHUNK_ROWS}), 1)"
        with source.block(f"for rows in [{table}] if whole else {chunks}"):
            source.line(f"{format_extent(ROW.dim)} = rows.shape[1]")
            value = message(self)
            messages, targets = value.expand(self.layout), _format_flat_index("rows", self._column_of, keys)
            if largest:
                targets = TensorCode(targets, (ROW,)).expand(self.layout)
                arguments = f'{position}, {targets}, {messages}, "amax", include_self=not whole'
                source.line(f"{result} = {result}.scatter_reduce({arguments})")
            else:
                source.line(
                    f"{result} = {result}.index_add({position}, {targets}, {messages}.to({result}.dtype))"
                )
        if not largest:
            source.line(f"{result} = {result}.to(like.dtype)")
        else:
            false_mask = f"like.new_zeros({_format_count(keys)}, dtype=torch.bool)"
            found = TensorCode(
                f"{false_mask}.index_fill(0, {_format_flat_index(table, self._column_of, keys)}, True)",
                (ROW,),
            )
            source.line(f"{result} = torch.where({found.align(self.layout)}, {result}, 0)")
        indices = (*self.layout[:position], *keys, *self.layout[position + 1 :])
        return TensorCode(f"{result}.view({format_shape(i.dim for i in indices)})", indices, value.sources)


def is_dense(loop: TableLoop) -> bool:
    """Whether the table is constant, and dense enough for `emit_dense_table_contraction`."""
    if loop.table.data is None:
        return False
    batched = (factor for factor in get_factors(loop.body) if any(i.dim.size is None for i in factor.free))
    written = set(loop.keys).union(*(factor.free.intersection(loop.values) for factor in batched))
    return loop.table.row_count >= MIN_DENSITY * math.prod(index.dim.extent({}) for index in written)


def emit_dense_table_contraction(
    calls: Operations, loop: TableLoop, factors: list[TensorCode], summed: Layout, layout: Layout
) -> TensorCode:
    """For a dense table: scatter the smallest factor over it, and contract densely."""
    columns = _map_columns(loop)
    tabled = [factor for factor in factors if not columns.keys().isdisjoint(factor.indices)]
    factor = min(tabled or factors, key=lambda value: sum(index.dim.size is None for index in value.indices))
    factors.remove(factor)
    needed = {*loop.keys, *(index for other in factors for index in other.indices)}
    read = sort_by_layout(columns.keys() & factor.indices, layout)
    written = sort_by_layout(columns.keys() & needed, layout)
    rest = tuple(index for index in factor.indices if index not in columns)

    table, tail = f"{loop.table.name}.T", [format_extent(index.dim) for index in rest]
    flattened = f"{factor.expand((*read, *rest))}.reshape({join_with_commas([_format_count(read), *tail])})"
    rows = calls.source.assign(f"gather_rows({flattened}, 0, {_format_flat_index(table, columns, read)})")
    targets = calls.source.assign(_format_flat_index(table, columns, written))
    rows = calls.source.assign(f"{rows}.to(get_sum_dtype(like, {targets}))")
    zeros = f"like.new_zeros({join_with_commas([_format_count(written), *tail])}, dtype={rows}.dtype)"
    spread = calls.source.assign(f"{zeros}.index_add(0, {targets}, {rows}).to(like.dtype)")
    indices = (*written, *rest)
    factors.append(
        TensorCode(f"{spread}.view({format_shape(i.dim for i in indices)})", indices, factor.sources)
    )
    return calls.contract(factors, tuple(i for i in summed if i not in columns or i in needed), layout)
