"""Symmetry breaking by marking the nodes of highest degree."""

from __future__ import annotations

from pydantic import Field, StrictInt

from commutant_compiler.ir.algebra import ONE
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, NewAxes, Types
from commutant_compiler.layers.sparse.edges import get_value_edges
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.tables import Rows, create_table
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import Derivation, IndexSet, format_rows_key, get_edge_sets
from commutant_compiler.types.tensors import TensorType


class Hubs(LoweredLayer):
    """One-hot marks [hubs, nodes] of the nodes of highest in-degree, and of all that tie with the last.

    The input is a value on edges. The new axis is named after the edges and `count`, as in `edges_hubs8`.
    """

    kind = "hubs"
    shorthand = "count"

    count: StrictInt = Field(ge=1, le=2**20, description="The number of nodes to mark, before ties.")
    limit: StrictInt = Field(
        2**20,
        ge=1,
        le=2**40,
        description="If ties more than quadruple the hubs, the maximum of hubs times nodes.",
    )

    def _format_axis(self, inputs: Types) -> str:
        return f"{inputs[0].axes[0]}_hubs{self.count}"

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        axis, edges = get_value_edges(group, inputs[0], repr(self.kind))
        options = (self.count, self.limit)
        return {self._format_axis(inputs): IndexSet(Derivation(self.kind, (axis, edges.ends[1]), options))}

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        return True

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType((self._format_axis(inputs), get_edge_sets(group)[inputs[0].axes[0]].ends[1]), 1)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        result = self.result(builder.group, inputs)
        marks = builder.tensor("marks", builder.dims(result))
        table = create_table(builder, format_rows_key(result.axes[0]), (result.axes[0], *result.axes))
        return builder.define(marks, Rows(table, {1: marks.indices[1], 2: marks.indices[2]}).total(ONE))
