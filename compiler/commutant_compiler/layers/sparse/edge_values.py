"""Layers whose results lie on edges."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import ONE, add, call, mul, subtract
from commutant_compiler.ir.nodes import Expr, ExternCall, Tensor
from commutant_compiler.layers.base import LoweredLayer, NewAxes, Types
from commutant_compiler.layers.sparse.edges import (
    AlongEdges,
    find_axis_position,
    get_value_edges,
    replace_axis,
    require_one_node_set,
)
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise
from commutant_compiler.lowering.tables import (
    EDGE,
    END_COLUMNS,
    SOURCE,
    TARGET,
    Rows,
    build_gather,
    compute_mean_scale,
    create_edge_table,
    create_table,
    segment_reduce,
)
from commutant_compiler.spec.options import Number
from commutant_compiler.types.groups import Axes, Group
from commutant_compiler.types.index_sets import Derivation, Edges, format_origin_key, select_per_graph_axes
from commutant_compiler.types.tensors import TensorType

End = Literal["source", "target", "relation"]
# For each mode, maps an endpoint to the column by which its degree is summed.
_DEGREES = {
    "symmetric": {SOURCE: TARGET, TARGET: TARGET},
    "both": {SOURCE: SOURCE, TARGET: TARGET},
    "source": {SOURCE: SOURCE},
    "target": {TARGET: TARGET},
}


def get_endpoint_axis(end: End, ends: Axes) -> str:
    if END_COLUMNS[end] > len(ends):
        raise SpecError("these edges have no relations", "Choose 'source' or 'target'.")
    return ends[END_COLUMNS[end] - 1]


def _spans_graphs(group: Group, edges: str, shared: Axes) -> bool:
    """Whether edges of different graphs can share an element of the `shared` axes."""
    return bool(select_per_graph_axes(group, (edges,))) and select_per_graph_axes(group, shared) != shared


class Gather(AlongEdges, LoweredLayer):
    """Copies onto each edge the value at its source, target or relation."""

    kind = "gather"
    shorthand = "end"

    end: End = Field(description="The endpoint or relation to read.")

    def _find_position(self, group: Group, inputs: Types) -> int:
        return find_axis_position(
            get_endpoint_axis(self.end, self.get_endpoints(group)), inputs[0], self.kind
        )

    def result(self, group: Group, inputs: Types) -> TensorType:
        return replace_axis(inputs[0], self._find_position(group, inputs), self.edge_axis)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        position, table = (
            1 + self._find_position(builder.group, inputs),
            create_edge_table(builder, self.edge_axis),
        )
        return segment_reduce(builder, tensors[0], position, table, END_COLUMNS[self.end], EDGE)


class SelfLoops(LoweredLayer):
    """Adds a loop at every node. The result is on a new edge set: the input's edges, then the loops."""

    kind = "self_loops"

    fill: Number = Field(1.0, description="The value of a new loop.")
    existing: Literal["merge", "keep"] = Field(
        "merge",
        description="Whether a node's existing loops are merged into its new loop, at their mean, or kept.",
    )

    def _format_axis(self, inputs: Types) -> str:
        return f"{inputs[0].axes[0]}_{'looped' if self.existing == 'merge' else 'plus_loops'}"

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        axis, edges = get_value_edges(group, inputs[0], repr(self.kind))
        require_one_node_set(edges, repr(self.kind))
        if edges.ends[2:]:
            raise SpecError(
                "a new loop would have no relation", "Add the nodes' own values with `add` instead."
            )
        return {
            self._format_axis(inputs): Edges(Derivation(self.kind, (axis,), (self.existing,)), edges.ends)
        }

    def result(self, group: Group, inputs: Types) -> TensorType:
        return replace_axis(inputs[0], 0, self._format_axis(inputs))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        origins = create_table(
            builder,
            format_origin_key(self._format_axis(inputs)),
            (self._format_axis(inputs), inputs[0].axes[0]),
        )
        y, rows, old = build_gather(builder, tensors[0], 1, origins, read=1, written=0)
        mean = mul(compute_mean_scale(builder, rows), rows.total(old))
        builder.define(y, mean)
        return (
            Pointwise(builder, y).apply("if_positive", rows.total(ONE), load_elementwise(y), self.fill).tensor
        )


class DegreeNorm(LoweredLayer):
    """Divides each edge's value by its endpoints' degrees, which are sums of these values.

    A degree of 0 gives 0. The square root of a negative degree is an error.
    """

    kind = "degree_norm"
    shorthand = "by"

    by: Literal["symmetric", "both", "source", "target"] = Field(
        "symmetric",
        description="The divisor, in the order of the values: sqrt(in(source) in(target)), sqrt(out(source) "
        "in(target)), out(source) or in(target).",
    )

    @property
    def takes_roots(self) -> bool:
        return len(_DEGREES[self.by]) == 2

    def result(self, group: Group, inputs: Types) -> TensorType:
        _, edges = get_value_edges(group, inputs[0], repr(self.kind))
        if self.by == "symmetric":
            require_one_node_set(edges, "`by: symmetric`")
        return inputs[0]

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        axis, edges = get_value_edges(group, inputs[0], repr(self.kind))
        return _spans_graphs(group, axis, tuple(edges.ends[end - SOURCE] for end in _DEGREES[self.by]))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,), table = tensors, create_edge_table(builder, inputs[0].axes[0])
        counted, scales, negative_flags = _DEGREES[self.by], {}, []
        for column in dict.fromkeys(counted.values()):
            degree = load_elementwise(segment_reduce(builder, x, 1, table, EDGE, column))
            pointwise = Pointwise(builder, degree.tensor)
            nonzero = pointwise.let("nonzero", add(degree, call("if_equal", degree, 0, 1)))
            inverse = pointwise.apply("rsqrt" if self.takes_roots else "reciprocal", nonzero)
            scales[column] = pointwise.apply("if_nonzero", degree, inverse).tensor
            if self.takes_roots:
                negative_flags.append(
                    pointwise.let("is_negative", call("if_positive", mul(-1, degree), 1, 0))
                )
        batch, edge, *others = x.indices
        rows = Rows(table, {EDGE: edge})
        factors = (scales[column][(batch, rows[end], *others)] for end, column in counted.items())
        edges = Pointwise(builder, x)
        y = edges.let("normalized", mul(load_elementwise(x), rows.total(mul(*factors))))
        # The checks come last, so that no degree crosses a fusion barrier in half precision.
        for is_negative in negative_flags:
            y = edges.let("checked", ExternCall("check_degrees", (y, is_negative)))
        return y.tensor


class EdgeSoftmax(LoweredLayer):
    """A softmax among the edges that share an endpoint or relation, for each channel."""

    kind = "edge_softmax"
    shorthand = "per"

    per: End = Field("target", description="The endpoint or relation that the edges share.")

    def result(self, group: Group, inputs: Types) -> TensorType:
        self._get_shared_axis(group, inputs)
        return inputs[0]

    def _get_shared_axis(self, group: Group, inputs: Types) -> str:
        return get_endpoint_axis(self.per, get_value_edges(group, inputs[0], repr(self.kind))[1].ends)

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        return _spans_graphs(group, inputs[0].axes[0], (self._get_shared_axis(group, inputs),))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,), table, column = tensors, create_edge_table(builder, inputs[0].axes[0]), END_COLUMNS[self.per]
        maximum = segment_reduce(builder, x, 1, table, EDGE, column, "max")

        def at_end(shared: Tensor, rows: Rows) -> Expr:
            return shared[(shared.indices[0], rows[column], *shared.indices[2:])]

        def weight(score: Expr, rows: Rows) -> Expr:
            """Recomputed at each use, which is cheaper than storing it per edge."""
            return call("exp", subtract(score, call("detach", at_end(maximum, rows))))

        norm, rows, score = build_gather(builder, x, 1, table, EDGE, column)
        total = load_elementwise(builder.define(norm, rows.total(weight(score, rows))))
        shared = Pointwise(builder, norm)
        inverse = shared.apply("reciprocal", shared.apply("if_positive", total, total, 1)).tensor
        rows = Rows(table, {EDGE: x.indices[1]})
        probability = rows.total(mul(weight(load_elementwise(x), rows), at_end(inverse, rows)))
        return Pointwise(builder, x).let("softmax", probability).tensor
