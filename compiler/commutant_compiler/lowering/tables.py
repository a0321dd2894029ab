"""Statements over the rows of tables that are given at run time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from commutant_compiler.ir.algebra import ONE, add, call, mul, reduce_max, reduce_sum, subtract, where
from commutant_compiler.ir.nodes import BATCH, Dim, Expr, ExternCall, Index, IndexTable, InTable, Load, Tensor
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.norms import compute_safe_reciprocal
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise
from commutant_compiler.types.groups import Axes
from commutant_compiler.types.index_sets import GRAPHS, format_membership_key, format_rows_key, get_edge_sets

Aggregate = Literal["sum", "mean", "max", "min"]
AggregateOrProduct = Literal[Aggregate, "product"]
# Replaces a zero in a product, so that the other factors still give its gradient.
ZERO_SUBSTITUTE = 2.0**-60
# The columns of an edge table.
EDGE, SOURCE, TARGET, RELATION = range(4)
END_COLUMNS = {"source": SOURCE, "target": TARGET, "relation": RELATION}
# The columns of a membership table.
MEMBER, GRAPH = range(2)


def create_table(builder: Builder, name: str, axes: Axes) -> IndexTable:
    return IndexTable(name, builder.axis_dims(axes))


def create_edge_table(builder: Builder, axis: str) -> IndexTable:
    return create_table(builder, format_rows_key(axis), (axis, *get_edge_sets(builder.group)[axis].ends))


def create_membership_table(builder: Builder, axis: str) -> IndexTable:
    return create_table(builder, format_membership_key(axis), (axis, GRAPHS))


@dataclass(frozen=True)
class Rows:
    """The rows of a table that match the `keys`. `rows[column]` is the index that holds a column's value."""

    table: IndexTable
    keys: Mapping[int, Index]

    def __getitem__(self, column: int) -> Index:
        return self.keys.get(column) or Index(f"column{column}", self.table.dims[column])

    def _build_reduction_arguments(self, body: Expr) -> tuple[list[Index], Expr]:
        columns = range(len(self.table.dims))
        related = InTable(self.table, tuple(self[column] for column in columns))
        return [self[column] for column in columns if column not in self.keys], where([related], body)

    def total(self, body: Expr) -> Expr:
        """The sum over the rows. Where the keys fix one row, it is a look-up."""
        return reduce_sum(*self._build_reduction_arguments(body))

    def largest(self, body: Expr) -> Expr:
        return reduce_max(*self._build_reduction_arguments(body))


def compute_mean_scale(builder: Builder, rows: Rows) -> Load:
    """One over the number of matching rows, or one if there are none."""
    keys = tuple(rows.keys.values())
    count = builder.tensor("count", (BATCH, *(key.dim for key in keys), create_channel_dim(1)))
    builder.define(count, Rows(rows.table, dict(zip(rows.keys, count.indices[1:-1], strict=True))).total(ONE))
    return compute_safe_reciprocal(Pointwise(builder, count), load_elementwise(count)).tensor[
        (count.indices[0], *keys, 0)
    ]


def aggregate_rows(
    builder: Builder, y: Tensor, rows: Rows, body: Expr, aggregate: AggregateOrProduct
) -> Tensor:
    """Combine `body`, which is in terms of the indices of `y` and of `rows`.

    With no matching rows, the result is one for "product" and zero otherwise.
    """
    if aggregate == "product":
        return _reduce_product(builder, y, rows, body)
    if aggregate == "sum":
        return builder.define(y, rows.total(body))
    if aggregate == "mean":
        return builder.define(y, mul(compute_mean_scale(builder, rows), rows.total(body)))
    if aggregate == "max":
        return builder.define(y, rows.largest(body))
    builder.define(y, rows.largest(mul(-1, body)))
    return Pointwise(builder, y).let("least", mul(-1, load_elementwise(y))).tensor


def _reduce_product(builder: Builder, y: Tensor, rows: Rows, factor: Expr) -> Tensor:
    """From a sum of logarithms and a count of signs, so that it needs no kernel or derivative of its own."""

    def build_log_magnitude(x: Expr) -> Expr:
        return call(
            "log",
            add(call("if_positive", mul(-1, x), mul(-1, x), x), call("if_equal", x, 0, ZERO_SUBSTITUTE)),
        )

    if isinstance(factor, Load):  # one logarithm for each entry, not for each row that reads it
        stored = Pointwise(builder, factor.tensor).let(
            "logarithm", build_log_magnitude(load_elementwise(factor.tensor))
        )
        log_magnitude: Expr = stored.tensor[factor.subscripts]
    else:
        log_magnitude = build_log_magnitude(factor)
    pointwise = Pointwise(builder, builder.define(y, rows.total(log_magnitude)))
    magnitude = pointwise.apply("exp", load_elementwise(y))
    odd = pointwise.apply("parity", rows.total(call("if_positive", mul(-1, factor), 1, 0)))
    signed = call("if_positive", odd, mul(-1, magnitude), magnitude)
    # Large factors would outweigh ZERO_SUBSTITUTE. This subtraction gives zero, with the same derivatives.
    zeros = pointwise.let("zeros", rows.total(call("if_equal", factor, 0, 1)))
    return pointwise.let(
        "product", subtract(signed, call("detach", call("if_positive", zeros, signed, 0)))
    ).tensor


def build_gather(
    builder: Builder, x: Tensor, position: int, table: IndexTable, read: int, written: int
) -> tuple[Tensor, Rows, Load]:
    """Prepare to map dimension `position` of `x` from one column of a table to another.

    Return a tensor to define, the rows that match its entry, and the entry of `x` that each row reads.
    """
    y = builder.tensor("moved", (*x.dims[:position], table.dims[written], *x.dims[position + 1 :]))
    rows = Rows(table, {written: y.indices[position]})
    return y, rows, x[(*y.indices[:position], rows[read], *y.indices[position + 1 :])]


def segment_reduce(
    builder: Builder,
    x: Tensor,
    position: int,
    table: IndexTable,
    read: int,
    written: int,
    aggregate: AggregateOrProduct = "sum",
) -> Tensor:
    """A gather or a pool of `x` along a table."""
    return aggregate_rows(builder, *build_gather(builder, x, position, table, read, written), aggregate)


def view_channels(builder: Builder, x: Tensor, leading_count: int, channels: tuple[int, ...]) -> Tensor:
    """A view of `x` with the dimensions after the first `leading_count` reshaped to `channels`."""
    dims: tuple[Dim, ...] = (*x.dims[:leading_count], *map(create_channel_dim, channels))
    if dims == x.dims:
        return x
    return builder.define(
        builder.tensor("view", dims),
        ExternCall("regroup", (load_elementwise(x),), (leading_count, *channels)),
    )
