"""Message passing."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, StrictBool, StrictStr

from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import add, call, mul
from commutant_compiler.ir.nodes import BATCH_INDEX, Expr, Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.sparse.edges import AlongEdges, find_axis_position, replace_axis
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.tables import (
    EDGE,
    RELATION,
    SOURCE,
    TARGET,
    AggregateOrProduct,
    Rows,
    aggregate_rows,
    create_edge_table,
    view_channels,
)
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import select_per_graph_axes
from commutant_compiler.types.tensors import TensorType


class Propagate(AlongEdges, LoweredLayer):
    """Message passing: each node aggregates one message per edge. No message is stored.

    It follows the edges of `with` or `weights`, if any, and preserves other axes. An empty `product` is 1. It
    sums logarithms, so a zero factor counts as 2^-60 in derivatives, and the second derivative by a factor
    near zero is lost to rounding.
    """

    kind = "propagate"
    shorthand = "aggregate"

    aggregate: AggregateOrProduct = Field("sum", description="How a node aggregates its messages.")
    features: StrictStr | None = Field(
        None, alias="with", description="The name of features on the edges or on their relations."
    )
    message: Literal["copy", "multiply", "add"] | None = Field(
        None, description="How the sender's value combines with `with`. Default: multiply, or else copy."
    )
    activation: Literal["relu", "sigmoid", "tanh"] | None = Field(
        None, description="Applied to each message, before it is weighted."
    )
    weights: StrictStr | None = Field(
        None,
        description="The name of edge weights. Each channel scales one head of consecutive channels.",
    )
    to: Literal["target", "source"] = Field("target", description="The endpoint that receives.")
    per_relation: StrictBool = Field(
        False, description="Whether to aggregate each relation separately, giving `[n, r]`."
    )

    def get_references(self) -> tuple[str, ...]:
        return tuple(name for name in (self.features, self.weights) if name)

    def strip_names(self) -> Self:
        names = {"features": self.features and "features", "weights": self.weights and "weights"}
        return self.model_copy(update=names)

    def inlines_lookup(self, position: int) -> bool:
        return position == 1 and bool(self.features)

    def _get_columns(self) -> tuple[int, int]:
        """Return the edge table's columns of the sender and the receiver."""
        return (SOURCE, TARGET) if self.to == "target" else (TARGET, SOURCE)

    def result(self, group: Group, inputs: Types) -> TensorType:
        x, columns = inputs[0], (self.edge_axis, *self.get_endpoints(group))
        sender, receiver = (columns[column] for column in self._get_columns())
        result = replace_axis(x, find_axis_position(sender, x, self.kind), receiver)
        if self.message and (self.message == "copy") == bool(self.features):
            raise SpecError(
                f"`message: {self.message}` {'takes no' if self.features else 'needs'} features",
                "Name the features of edges or relations in `with` to multiply or add them.",
            )
        if self.features:
            self._check_features(x, inputs[1], columns)
        if self.weights:
            self._check_weights(x, inputs[-1])
        if not self.per_relation:
            return result
        if len(columns) <= RELATION:
            raise SpecError(f"the edges {self.edge_axis!r} have no relations", "Remove 'per_relation'.")
        if columns[RELATION] in x.axes:
            find_axis_position(columns[RELATION], x, self.kind)
            return result
        return TensorType((*result.axes, columns[RELATION]), x.channels)

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        columns = (self.edge_axis, *self.get_endpoints(group))
        sender, receiver = (
            select_per_graph_axes(group, (columns[column],)) for column in self._get_columns()
        )
        return bool(sender) and not receiver

    def _check_features(self, x: TensorType, features: TensorType, columns: tuple[str, ...]) -> None:
        valid_axes = [columns[EDGE], *columns[RELATION:]]
        if len(features.axes) != 1 or features.axes[0] not in valid_axes:
            raise SpecError(
                f"the features in 'with' are {features}, but must lie on "
                + " or ".join(f"[{axis}]" for axis in valid_axes),
                "Name a value on the edges that the layer follows, or on their relations.",
            )
        if features.channels not in (1, x.channels):
            raise SpecError(
                f"the features in 'with' have {features.channels} channels, but the nodes have {x.channels}",
                f"Map them to {x.channels} channels with an `mlp` first.",
            )

    def _check_weights(self, x: TensorType, weights: TensorType) -> None:
        if weights.axes != (self.edge_axis,):
            raise SpecError(
                f"the weights are {weights}, but must lie on [{self.edge_axis}]",
                "Name a value on the edges that the layer follows.",
            )
        if x.channels % weights.channels:
            raise SpecError(
                f"the {x.channels} channels do not split into {weights.channels} heads",
                "Give the weights one channel, or a number that divides the nodes' channels.",
            )

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        result, table = self.result(builder.group, inputs), create_edge_table(builder, self.edge_axis)
        sender, receiver = self._get_columns()
        channels, heads = result.channels, inputs[-1].channels if self.weights else 1
        split = (heads, channels // heads) if 1 < heads < channels else (channels,)

        def split_heads(tensor: Tensor) -> Tensor:
            return view_channels(builder, tensor, len(tensor.dims) - 1, split)

        x = split_heads(tensors[0])
        y = builder.tensor("propagated", (*builder.dims(result)[:-1], *x.dims[-len(split) :]))
        lanes = y.indices[-len(split) :]
        position = tensors[0].dims.index(table.dims[sender])
        keys = {receiver: y.indices[position]}
        if self.per_relation:
            keys[RELATION] = y.indices[y.dims.index(table.dims[RELATION])]
        rows = Rows(table, keys)

        others = y.indices[position + 1 : len(tensors[0].dims) - 1]
        message: Expr = x[(*y.indices[:position], rows[sender], *others, *lanes)]
        if self.features:
            row = rows[EDGE if inputs[1].axes == (self.edge_axis,) else RELATION]
            if inputs[1].channels == channels:
                feature = split_heads(tensors[1])[(BATCH_INDEX, row, *lanes)]
            else:
                feature = tensors[1][BATCH_INDEX, row, 0]
            message = (add if self.message == "add" else mul)(message, feature)
        if self.activation:
            message = call(self.activation, message)
        if self.weights:
            message = mul(message, tensors[-1][BATCH_INDEX, rows[EDGE], lanes[0] if heads > 1 else 0])
        y = aggregate_rows(builder, y, rows, message, self.aggregate)
        return view_channels(builder, y, 1 + len(result.axes), (channels,))
