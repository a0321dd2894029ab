"""Pooling of nodes or edges, and broadcasting from graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, StrictStr

from commutant_compiler.errors import SpecError
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.sparse.edge_values import get_endpoint_axis
from commutant_compiler.layers.sparse.edges import (
    find_axis_position,
    get_value_edges,
    replace_axis,
    require_sparse,
)
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.tables import (
    EDGE,
    END_COLUMNS,
    GRAPH,
    MEMBER,
    AggregateOrProduct,
    create_edge_table,
    create_membership_table,
    segment_reduce,
)
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import (
    GRAPHS,
    get_node_axis,
    get_unbatched_sets,
    select_per_graph_axes,
)
from commutant_compiler.types.tensors import TensorType


def find_member_position(group: Group, value_type: TensorType, subject: str) -> int:
    """Return the position of the only node or edge axis of `value_type`."""
    members = select_per_graph_axes(group, value_type.axes) or get_unbatched_sets(group, value_type.axes)
    if len(members) != 1 or members == (GRAPHS,):
        raise SpecError(
            f"{subject} needs a value with one axis of nodes or edges, but is given {value_type}",
            "Choose another value.",
        )
    return value_type.axes.index(members[0])


class Pool(LoweredLayer):
    """Aggregates nodes or edges by graph, or edges by an endpoint or relation."""

    kind = "pool"
    commutes_with_concat = True
    shorthand = "aggregate"

    aggregate: AggregateOrProduct = Field("sum", description="The reduction. An empty `product` is 1.")
    to: Literal["graphs", "source", "target", "relation"] = Field(
        "graphs", description="The result's axis: the graphs, or this endpoint of the edges."
    )

    def result(self, group: Group, inputs: Types) -> TensorType:
        require_sparse(group, self.kind)
        if self.to == "graphs":
            return replace_axis(inputs[0], find_member_position(group, inputs[0], repr(self.kind)), GRAPHS)
        _, edges = get_value_edges(group, inputs[0], f"pooling to the {self.to}")
        return replace_axis(inputs[0], 0, get_endpoint_axis(self.to, edges.ends))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        if self.to != "graphs":
            table = create_edge_table(builder, inputs[0].axes[0])
            return segment_reduce(builder, tensors[0], 1, table, EDGE, END_COLUMNS[self.to], self.aggregate)
        position = find_member_position(builder.group, inputs[0], repr(self.kind))
        table = create_membership_table(builder, inputs[0].axes[position])
        return segment_reduce(builder, tensors[0], 1 + position, table, MEMBER, GRAPH, self.aggregate)


class Broadcast(LoweredLayer):
    """Copies each graph's value to its nodes or edges."""

    kind = "broadcast"
    shorthand = "onto"

    onto: StrictStr | None = Field(
        None, description="The name of any value on the nodes or edges to copy to. Default: the nodes."
    )

    def resolve_options(self, group: Group, inputs: Types, type_of: Callable[[str], TensorType]) -> Self:
        require_sparse(group, self.kind)
        reference = type_of(self.onto) if self.onto else TensorType((get_node_axis(group),), 1)
        return self.model_copy(
            update={"onto": reference.axes[find_member_position(group, reference, "'onto'")]}
        )

    def result(self, group: Group, inputs: Types) -> TensorType:
        assert self.onto
        return replace_axis(inputs[0], find_axis_position(GRAPHS, inputs[0], self.kind), self.onto)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        assert self.onto
        position = 1 + inputs[0].axes.index(GRAPHS)
        return segment_reduce(
            builder, tensors[0], position, create_membership_table(builder, self.onto), GRAPH, MEMBER
        )
