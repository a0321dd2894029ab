"""An inverse for each relation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import add
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, NewAxes, Types
from commutant_compiler.layers.sparse.edge_values import get_endpoint_axis
from commutant_compiler.layers.sparse.edges import (
    AlongEdges,
    find_axis_position,
    replace_axis,
    require_one_node_set,
)
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.tables import Rows, create_table, segment_reduce, view_channels
from commutant_compiler.spec.group_fields import MAX_POINTS
from commutant_compiler.types.groups import Finite, Group
from commutant_compiler.types.index_sets import (
    Derivation,
    Edges,
    IndexSet,
    format_origin_key,
    format_part_key,
    get_edge_sets,
)
from commutant_compiler.types.tensors import TensorType


def _format_inverse_axis(axis: str) -> str:
    return f"{axis}_and_inverses"


class InverseRelations(AlongEdges, LoweredLayer):
    """Adds to each edge (i, j, k) the edge (j, i, inverse of k), with the same value.

    A value on `[r]` with 2C channels gives C channels on twice the relations; inverses get the second half.
    """

    kind = "inverse_relations"

    def resolve_options(self, group: Group, inputs: Types, type_of: Callable[[str], TensorType]) -> Self:
        matched = [axis for axis in inputs[0].axes[:1] if axis in get_edge_sets(group)]
        return (
            self.model_copy(update={"over": matched[0]})
            if matched
            else super().resolve_options(group, inputs, type_of)
        )

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        require_one_node_set(get_edge_sets(group)[self.edge_axis], repr(self.kind))
        ends = self.get_endpoints(group)
        relations = get_endpoint_axis("relation", ends)
        factor = group[relations]
        directed: Finite | IndexSet = IndexSet(Derivation("doubled", (relations,)))
        if isinstance(factor, Finite):
            if 2 * factor.size > MAX_POINTS:
                raise SpecError(
                    f"with their inverses there are {2 * factor.size:,} relations of fixed size, "
                    f"past the limit of {MAX_POINTS:,}",
                    "Add the inverses once, or make the relations `symmetric`.",
                )
            generators = tuple((*images, *(i + factor.size for i in images)) for images in factor.generators)
            directed = Finite(2 * factor.size, generators, "generators" if generators else "trivial")
        options = (factor.size,) if isinstance(factor, Finite) else ()
        derivation = Derivation(self.kind, (self.edge_axis, relations), options)
        return {
            _format_inverse_axis(relations): directed,
            _format_inverse_axis(self.edge_axis): Edges(
                derivation, (*ends[:2], _format_inverse_axis(relations))
            ),
        }

    def result(self, group: Group, inputs: Types) -> TensorType:
        (x,), relations = inputs, self.get_endpoints(group)[2]
        if x.axes[:1] == (self.edge_axis,):
            return replace_axis(x, 0, _format_inverse_axis(self.edge_axis))
        axes = replace_axis(
            x, find_axis_position(relations, x, self.kind), _format_inverse_axis(relations)
        ).axes
        if x.channels % 2:
            raise SpecError(
                f"{self.kind!r} cannot split {x} between the relations and their inverses",
                "Give it an even number of channels.",
            )
        return TensorType(axes, x.channels // 2)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,), edges, relations = (
            tensors,
            _format_inverse_axis(self.edge_axis),
            self.get_endpoints(builder.group)[2],
        )
        if inputs[0].axes[0] == self.edge_axis:
            origins = create_table(builder, format_origin_key(edges), (edges, self.edge_axis))
            return segment_reduce(builder, x, 1, origins, read=1, written=0)

        result, position = self.result(builder.group, inputs), 1 + inputs[0].axes.index(relations)
        halves = view_channels(builder, x, len(x.dims) - 1, (2, result.channels))
        y = builder.tensor("directed", builder.dims(result))
        *before, matched = y.indices[: position + 1]
        *after, channel = y.indices[position + 1 :]
        terms = []
        for half in range(2):
            rows = Rows(
                create_table(
                    builder, format_part_key(edges, half), (_format_inverse_axis(relations), relations)
                ),
                {0: matched},
            )
            terms.append(rows.total(halves[(*before, rows[1], *after, half, channel)]))
        return builder.define(y, add(*terms))
