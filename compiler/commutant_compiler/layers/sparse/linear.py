"""`linear` from or onto edges: the dense layer's maps, read and written at the stored entries alone.

Each level of the basis mixes channels on its cells: the distinct values that the edges give its kept indices.
So memory is in proportion to the edges, even for the maps that copy [n, n] or [n, r].
"""

from __future__ import annotations

from commutant_compiler.basis.linear import LinearBasis, build_linear_basis
from commutant_compiler.basis.partitions import Level, Pattern
from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import add, reduce_mean, reduce_sum
from commutant_compiler.ir.nodes import BATCH, BATCH_INDEX, Dim, DimKind, Expr, Index, IndexTable, Tensor
from commutant_compiler.layers.base import NewAxes, Types
from commutant_compiler.layers.dense.linear import Linear
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import mix_channels
from commutant_compiler.lowering.tables import Rows, create_table, segment_reduce
from commutant_compiler.types.groups import Axes, Group, Symmetric
from commutant_compiler.types.index_sets import (
    Derivation,
    EndpointView,
    UniqueKeys,
    format_part_key,
    format_rows_key,
    get_edge_sets,
)

# The columns of a view's table.
EDGE, CELL = range(2)


def _get_edge_axis(group: Group, axes: Axes) -> str | None:
    return axes[0] if len(axes) == 1 and axes[0] in get_edge_sets(group) else None


def _get_dense_axes(group: Group, axes: Axes) -> Axes:
    return get_edge_sets(group)[axes[0]].ends if _get_edge_axis(group, axes) else axes


def _create_view(edges: str, pattern: Pattern, order: tuple[int, ...]) -> EndpointView:
    columns = tuple(pattern.blocks.index(pattern.kept[position]) for position in order)
    return EndpointView(edges, columns, loops_only=pattern.blocks[0] == pattern.blocks[1])


class _Level:
    """A level of the basis, with its cells and the views that read and write them."""

    def __init__(self, level: Level, source: str | None, target: str | None) -> None:
        self.level = level
        self.axis = "_".join([source or "dense", "to", target or "dense", *level.axes, "cells"])
        self.reads = (
            [_create_view(source, pool, level.permutations[0]) for pool in level.pools] if source else []
        )
        self.writes = {
            (permutation_index, slot): _create_view(target, broadcast, permutation)
            for permutation_index, permutation in enumerate(level.permutations)
            for slot, broadcast in enumerate(level.broadcasts)
            if target
        }
        self.views = tuple(dict.fromkeys([*self.reads, *self.writes.values()]))
        self.cells = UniqueKeys(Derivation("cells", tuple(filter(None, (source, target)))), self.views)

    def create_view_table(self, builder: Builder, view: EndpointView) -> IndexTable:
        return create_table(
            builder, format_part_key(self.axis, self.views.index(view)), (view.edges, self.axis)
        )

    def create_index_table(self, builder: Builder) -> IndexTable:
        """Create the table (cell, *its kept indices)."""
        return create_table(builder, format_rows_key(self.axis), (self.axis, *self.level.axes))


class SparseLinear(Linear):
    """Its `axes` are always given. On edges, `reduce: mean` averages over those that a sum would include."""

    def get_linear_basis(self, group: Group, inputs: Types) -> LinearBasis:
        in_axes, out_axes = (_get_dense_axes(group, axes) for axes in (inputs[0].axes, self.axes or ()))
        return build_linear_basis(group, in_axes, out_axes, self.basis)

    def _build_levels(self, group: Group, inputs: Types) -> list[_Level]:
        source, target = _get_edge_axis(group, inputs[0].axes), _get_edge_axis(group, self.axes or ())
        return [
            _Level(level, source, target) for level in self.get_linear_basis(group, inputs).partitions.levels
        ]

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        return {level.axis: level.cells for level in self._build_levels(group, inputs)}

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,), levels = tensors, self._build_levels(builder.group, inputs)
        y = builder.tensor("y", builder.dims(self.result(builder.group, inputs)))
        choices = [(entry.level.permutations, entry.level.pools, entry.level.broadcasts) for entry in levels]
        slots = [tuple(Dim(DimKind.STACK, len(choice)) for choice in triple) for triple in choices]
        weights = builder.weight("weight", slots, (x.dims[-1], y.dims[-1]))
        bias = builder.weight("bias", [slots[-1][-1:]], y.dims[-1:])[0] if self.bias else None

        terms: list[Expr] = []
        for level, weight in zip(levels, weights, strict=True):
            pools = [
                segment_reduce(
                    builder,
                    x,
                    1,
                    level.create_view_table(builder, view),
                    EDGE,
                    CELL,
                    self.get_linear_reduction(),
                )
                for view in level.reads
            ] or [self._pool_dense_input(builder, x, level)]
            for permutation_index, slot in level.writes or [(0, 0)]:
                mix = builder.tensor("mixed", (*pools[0].dims[:-1], y.dims[-1]))
                parts = [
                    mix_channels(pool, mix.indices[:-1], weight, mix, (permutation_index, number, slot))
                    for number, pool in enumerate(pools)
                ]
                if bias and level.writes and not level.level.axes:
                    parts.append(bias[slot, mix.indices[-1]])
                builder.define(mix, add(*parts))
                terms.append(
                    _build_output_term(builder, mix, level, level.writes.get((permutation_index, slot)), y)
                )
        if bias and not levels[-1].writes:
            terms.append(bias[0, y.indices[-1]])
        return builder.define(y, add(*terms))

    def _pool_dense_input(self, builder: Builder, x: Tensor, level: _Level) -> Tensor:
        index_table = level.create_index_table(builder)
        pool = builder.tensor("pool", (BATCH, *index_table.dims[1:], x.dims[-1]))
        kept = {index.dim: index for index in pool.indices}
        indices = tuple(
            kept.get(dim) or Index(f"pooled{position}", dim) for position, dim in enumerate(x.dims)
        )
        pooled = [index for index in indices if index.dim not in kept]
        builder.define(
            pool, (reduce_mean if self.get_linear_reduction() == "mean" else reduce_sum)(pooled, x[indices])
        )

        cells = builder.tensor("cells", (BATCH, index_table.dims[0], x.dims[-1]))
        rows = Rows(index_table, {0: cells.indices[1]})
        value = pool[
            (BATCH_INDEX, *(rows[column] for column in range(1, len(index_table.dims))), cells.indices[-1])
        ]
        return builder.define(cells, rows.total(value) if level.level.axes else value)


def _build_output_term(
    builder: Builder, mix: Tensor, level: _Level, view: EndpointView | None, y: Tensor
) -> Expr:
    """Return the cells' contribution to an entry of `y`, which is dense if `view` is None."""
    if view:
        rows = Rows(level.create_view_table(builder, view), {EDGE: y.indices[1]})
        return rows.total(mix[BATCH_INDEX, rows[CELL], y.indices[-1]])
    index_table = level.create_index_table(builder)
    keys = {column: y.indices[y.dims.index(dim)] for column, dim in enumerate(index_table.dims) if column}
    rows = Rows(index_table, keys)
    value = mix[BATCH_INDEX, rows[0], y.indices[-1]]
    return rows.total(value) if keys else reduce_sum([rows[0]], value)


def match_edge_linear(layer: Linear, group: Group, inputs: Types) -> Linear | None:
    source, target = inputs[0], layer.result(group, inputs)
    if _get_edge_axis(group, source.axes) and target.axes == _get_dense_axes(group, source.axes):
        target = source
    sides = (source.axes, target.axes)
    ends = {axis for axes in sides if _get_edge_axis(group, axes) for axis in _get_dense_axes(group, axes)}
    dense = [axes for axes in sides if not _get_edge_axis(group, axes)]
    if not ends or any(len(ends.intersection(axes)) < len(axes) for axes in dense):
        return None
    layer.get_linear_reduction()
    for axis in sorted(ends):
        if not isinstance(group[axis], Symmetric):
            raise SpecError(
                f"'linear' on edges needs symmetric axes, but {axis!r} has a fixed size",
                "Keep the relations apart with `propagate: {per_relation: true}`, then use `linear`.",
            )
    return SparseLinear.model_construct(**dict(layer.model_copy(update={"axes": target.axes, "order": None})))
