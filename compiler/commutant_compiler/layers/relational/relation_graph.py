"""The graph of the relations that share an endpoint."""

from __future__ import annotations

from commutant_compiler.ir.algebra import ONE
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, NewAxes, Types
from commutant_compiler.layers.sparse.edge_values import get_endpoint_axis
from commutant_compiler.layers.sparse.edges import get_value_edges, require_one_node_set
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.types.groups import Finite, Group
from commutant_compiler.types.index_sets import ENDPOINT_PAIRS, Derivation, Edges
from commutant_compiler.types.tensors import TensorType

ENDPOINT_PAIR_AXIS = "meeting"


class RelationGraph(LoweredLayer):
    """Ones on new edges (a, b, c) between relations a and b that share a node.

    c is 0 if the node is the source of both, 1 the target of both, 2 a's source and b's target, 3 the
    reverse.
    """

    kind = "relation_graph"

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        axis, edges = get_value_edges(group, inputs[0], repr(self.kind))
        require_one_node_set(edges, repr(self.kind))
        relations = get_endpoint_axis("relation", edges.ends)
        (name,) = self.result(group, inputs).axes
        return {
            ENDPOINT_PAIR_AXIS: Finite.trivial(len(ENDPOINT_PAIRS)),
            name: Edges(Derivation(self.kind, (axis,)), (relations, relations, ENDPOINT_PAIR_AXIS)),
        }

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType((f"{inputs[0].axes[0]}_{self.kind}",), 1)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        return builder.define(builder.tensor("ones", builder.dims(self.result(builder.group, inputs))), ONE)
