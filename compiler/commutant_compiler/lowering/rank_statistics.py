"""Statements on tables whose values can only be compared. The rows of a table lie along its first axis.

A sort turns the table into its codes: int64 [batch, rows, *other axes, channels, 4], with these slots.

- ORDER, at row p: the row that is p-th in the column. Ties keep their order, and missing values and padding
  come last. In a batch of graphs, each graph's rows are sorted on their own, one graph after another.
- BELOW, EQUAL and ABOVE: how many values of the column, in the same graph, are smaller than this row's, equal
  to it (itself included) and larger. All are zero for a missing value and for padding.

So in one set, a row's ties have the indices BELOW to BELOW + EQUAL in ORDER. A categorical column is sorted
too, and there only equality of BELOW means anything.
"""

from __future__ import annotations

from commutant_compiler.ir.nodes import Dim, DimKind, ExternCall, Tensor
from commutant_compiler.lowering.builder import CODE_SLOTS, Builder, create_channel_dim
from commutant_compiler.lowering.pointwise import load_elementwise
from commutant_compiler.types.groups import Axes, Group
from commutant_compiler.types.index_sets import (
    GRAPHS,
    format_membership_key,
    format_rows_key,
    select_per_graph_axes,
)
from commutant_compiler.types.tensors import COLUMN_KINDS, TensorType

ORDER, BELOW, EQUAL, ABOVE = range(4)
Span = tuple[int, int]  # the slots from one up to, but not including, another


def is_sorted_by_graph(group: Group, axes: Axes) -> bool:
    return bool(select_per_graph_axes(group, axes[:1])) and axes[0] != GRAPHS


def _declare_table(builder: Builder, name: str, columns: int, axis: str) -> Tensor:
    return Tensor(name, (Dim(DimKind.STACK, columns), *builder.axis_dims((axis,))), exact=True)


def _declare_membership_tables(builder: Builder, table: Tensor) -> tuple[Tensor, ...]:
    """The table of each row's graph, if the rows lie in graphs."""
    axis = table.dims[1].name
    return (
        (_declare_table(builder, format_membership_key(axis), 2, axis),)
        if is_sorted_by_graph(builder.group, (axis,))
        else ()
    )


def _define_extern_call(
    builder: Builder,
    result: Tensor,
    operation: str,
    operands: tuple[Tensor, ...],
    options: tuple[int, ...] = (),
) -> Tensor:
    return builder.define(
        result, ExternCall(operation, tuple(map(load_elementwise, (builder.like, *operands))), options)
    )


def lower_sort(builder: Builder, table: Tensor) -> Tensor:
    codes = builder.tensor("codes", (*table.dims, CODE_SLOTS), exact=True)
    return _define_extern_call(builder, codes, "sort", (table, *_declare_membership_tables(builder, table)))


def lower_endpoint_sort(builder: Builder, codes: Tensor, edges: str, ends: str) -> Tensor:
    """The codes of the table whose rows are the edges, and whose columns are those of both ends."""
    dims = (codes.dims[0], *builder.axis_dims((edges, ends)), *codes.dims[2:])
    result = builder.tensor("codes", dims, exact=True)
    rows = _declare_table(builder, format_rows_key(edges), 3, edges)
    return _define_extern_call(
        builder, result, "sort_ends", (codes, rows, *_declare_membership_tables(builder, result))
    )


def _get_column_kind(table: TensorType) -> int:
    """The kind of every column, or -1 if an operand gives each column's."""
    return COLUMN_KINDS.index(table.values) if table.values in COLUMN_KINDS else -1


def lower_rank_fractions(
    builder: Builder, codes: Tensor, kinds: list[Tensor], table: TensorType, spans: list[Span]
) -> Tensor:
    """For each column, the counts in each span as a fraction. Categorical values are unordered."""
    y = builder.tensor("shares", (*codes.dims[:-2], create_channel_dim(table.channels * len(spans))))
    return _define_extern_call(
        builder, y, "shares", (codes, *kinds), (_get_column_kind(table), *(s for span in spans for s in span))
    )


def lower_pairs(
    builder: Builder, codes: Tensor, kinds: list[Tensor], table: TensorType, conditional: list[bool]
) -> Tensor:
    """For each pair of columns, the frequency of both events, or of the first given the second."""
    channels = create_channel_dim(table.channels**2 * len(conditional))
    y = builder.tensor("frequencies", (*codes.dims[:-2], *codes.dims[2:-2], channels))
    operands = (codes, *kinds, *_declare_membership_tables(builder, codes))
    return _define_extern_call(
        builder, y, "pairs", operands, (_get_column_kind(table), *map(int, conditional))
    )
