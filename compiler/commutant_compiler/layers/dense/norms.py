"""Normalization over channels, over axes, or over the whole batch."""

from __future__ import annotations

from pydantic import Field, StrictBool

from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.algebra import add, call, mul, reduce_mean, substitute
from commutant_compiler.ir.nodes import Expr, Load, Tensor, create_indices
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.sparse.edges import require_sparse
from commutant_compiler.layers.sparse.pooling import find_member_position
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.norms import (
    Moments,
    compute_axis_moments,
    compute_moments,
    compute_running_updates,
    declare_channel_parameter,
    normalize,
)
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise
from commutant_compiler.lowering.tables import (
    GRAPH,
    MEMBER,
    Rows,
    compute_mean_scale,
    create_membership_table,
)
from commutant_compiler.spec.options import Number
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import select_per_graph_axes
from commutant_compiler.types.tensors import TensorType


class Norm(LoweredLayer):
    eps: Number = Field(1e-5, gt=0, description="Added to the variance.")
    affine: StrictBool = Field(True, description="Whether to learn a scale and a shift for each channel.")

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        shape = (inputs[0].channels,)
        return (Parameter("weight", shape, mean=1.0), Parameter("bias", shape)) if self.affine else ()

    def _normalize(self, builder: Builder, statistics: Moments) -> Tensor:
        y = normalize(builder, statistics.shifted, statistics.correction, statistics.variance, self.eps)
        return self._apply_affine(builder, y)

    def _apply_affine(self, builder: Builder, y: Load) -> Tensor:
        if self.affine:
            weight, bias = (
                declare_channel_parameter(builder, "weight", y.tensor),
                declare_channel_parameter(builder, "bias", y.tensor),
            )
            y = Pointwise(builder, y.tensor).let("scaled", add(mul(y, weight), bias))
        return y.tensor

    def _normalize_per_graph(
        self, builder: Builder, x: Tensor, value_type: TensorType, mean_scale: Load | None
    ) -> Tensor:
        position = find_member_position(builder.group, value_type, repr(self.kind))
        table = create_membership_table(builder, value_type.axes[position])
        kept = (x.indices[0], x.indices[1 + position], x.indices[-1])
        others = [index for index in x.indices if index not in kept]
        statistic_dims = (kept[0].dim, table.dims[GRAPH], kept[2].dim)
        batch, graph, channel = create_indices(statistic_dims)
        rows = Rows(table, {GRAPH: graph})
        inverse_count = compute_mean_scale(builder, rows)

        def average(name: str, value: Expr) -> Load:
            members = builder.tensor("row_mean", tuple(index.dim for index in kept))
            builder.define(
                members, substitute(reduce_mean(others, value), dict(zip(kept, members.indices, strict=True)))
            )
            pooled = mul(inverse_count, rows.total(members[batch, rows[MEMBER], channel]))
            return load_elementwise(builder.define(builder.tensor(name, statistic_dims), pooled))

        def broadcast(statistic: Load) -> Expr:
            member_row = Rows(table, {MEMBER: kept[1]})
            return member_row.total(statistic.tensor[kept[0], member_row[GRAPH], kept[2]])

        statistics = compute_moments(builder, x, average, broadcast)
        correction, variance = statistics.correction, statistics.variance
        if mean_scale:
            pointwise = Pointwise(builder, variance.tensor)
            kept_mean = pointwise.let("kept_mean", mul(call("difference", 1, mean_scale), statistics.mean))
            correction = pointwise.apply("difference", correction, kept_mean)
            variance = pointwise.let("mean_square", add(variance, mul(kept_mean, kept_mean)))
        y = normalize(builder, statistics.shifted, correction, variance, self.eps, broadcast)
        return self._apply_affine(builder, y)


class LayerNorm(Norm):
    """Normalizes to zero mean and unit variance over the channels, at each position."""

    kind = "layer_norm"

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        statistics = compute_axis_moments(builder, tensors[0], tensors[0].indices[-1:])
        return self._normalize(builder, statistics)


class InstanceNorm(Norm):
    """Normalizes over all axes, for each channel and each batch element or graph."""

    kind = "instance_norm"

    def result(self, group: Group, inputs: Types) -> TensorType:
        if not inputs[0].axes:
            raise SpecError(
                "'instance_norm' has no axis to normalize over, so it would erase its input",
                "Use 'layer_norm' or 'batch_norm' on an invariant value.",
            )
        if select_per_graph_axes(group, inputs[0].axes):
            find_member_position(group, inputs[0], repr(self.kind))
        return inputs[0]

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        if select_per_graph_axes(builder.group, inputs[0].axes):
            return self._normalize_per_graph(builder, tensors[0], inputs[0], None)
        statistics = compute_axis_moments(builder, tensors[0], tensors[0].indices[1:-1])
        return self._normalize(builder, statistics)


class GraphNorm(Norm):
    """GraphNorm (Cai et al. 2021): `instance_norm` that subtracts the mean times a learned `mean_scale`."""

    kind = "graph_norm"

    def result(self, group: Group, inputs: Types) -> TensorType:
        require_sparse(group, self.kind)
        find_member_position(group, inputs[0], repr(self.kind))
        return inputs[0]

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        return (Parameter("mean_scale", (inputs[0].channels,), mean=1.0), *super().parameters(group, inputs))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,) = tensors
        return self._normalize_per_graph(
            builder, x, inputs[0], declare_channel_parameter(builder, "mean_scale", x)
        )


class BatchNorm(Norm):
    """Normalizes over the batch and all axes in training, and by running statistics in evaluation."""

    kind = "batch_norm"

    momentum: Number = Field(
        0.1, ge=0, le=1, description="The weight of each batch in the running statistics."
    )

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        shape = (inputs[0].channels,)
        return (
            Parameter("running_mean", shape, trainable=False),
            Parameter("running_var", shape, mean=1.0, trainable=False),
            *super().parameters(group, inputs),
        )

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,) = tensors
        mean, variance = (
            declare_channel_parameter(builder, "running_mean", x),
            declare_channel_parameter(builder, "running_var", x),
        )
        return self._apply_affine(builder, normalize(builder, load_elementwise(x), mean, variance, self.eps))

    def lower_training(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> tuple[Tensor, ...]:
        (x,) = tensors
        statistics = compute_axis_moments(builder, x, x.indices[:-1])
        y = self._normalize(builder, statistics)
        return (y, *compute_running_updates(builder, x, statistics, self.momentum))
