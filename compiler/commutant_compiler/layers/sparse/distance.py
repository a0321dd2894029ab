"""Shortest-path distances from marked nodes."""

from __future__ import annotations

from pydantic import Field, StrictInt

from commutant_compiler.ir.algebra import add, subtract
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.sparse.edges import AlongEdges, find_axis_position, require_one_node_set
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise
from commutant_compiler.lowering.tables import SOURCE, TARGET, create_edge_table, segment_reduce
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import get_edge_sets
from commutant_compiler.types.tensors import TensorType

MAX_HOPS = 64


class Distance(AlongEdges, LoweredLayer):
    """For each channel, the number of hops to each node from the nodes where the input is positive."""

    kind = "distance"
    shorthand = "limit"

    limit: StrictInt = Field(
        ge=1, le=MAX_HOPS, description="The cap: the result for nodes at this distance or more."
    )

    def result(self, group: Group, inputs: Types) -> TensorType:
        require_one_node_set(get_edge_sets(group)[self.edge_axis], repr(self.kind))
        find_axis_position(self.get_endpoints(group)[0], inputs[0], self.kind)
        return inputs[0]

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,), table = tensors, create_edge_table(builder, self.edge_axis)
        pointwise, position = Pointwise(builder, x), x.dims.index(table.dims[SOURCE])
        reached = pointwise.apply("if_positive", load_elementwise(x), 1, 0)
        distance = pointwise.let("distance", subtract(self.limit, reached))
        for _ in range(self.limit - 1):
            arrivals = load_elementwise(
                segment_reduce(builder, reached.tensor, position, table, SOURCE, TARGET)
            )
            reached = pointwise.apply("if_positive", add(reached, arrivals), 1, 0)
            distance = pointwise.let("distance", subtract(distance, reached))
        return distance.tensor
