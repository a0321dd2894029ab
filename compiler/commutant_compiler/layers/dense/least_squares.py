"""Linear models that are fitted inside the forward pass."""

from __future__ import annotations

from typing import Self

from pydantic import Field, StrictStr

from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import mul, reduce_sum
from commutant_compiler.ir.nodes import BATCH_INDEX, ExternCall, Index, Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import load_elementwise
from commutant_compiler.lowering.tables import EDGE, SOURCE, TARGET, Rows, create_edge_table, segment_reduce
from commutant_compiler.spec.options import Number
from commutant_compiler.types.groups import Group, Within
from commutant_compiler.types.index_sets import get_edge_sets, select_per_graph_axes
from commutant_compiler.types.tensors import TensorType


class LeastSquares(LoweredLayer):
    """The minimum-norm least-squares coefficients that predict the targets from the input, for each channel.

    `[n, f]` and `[n, c]` give `[f, c]`; `[n, f]` and `[n]` give `[f]`. It calls `torch.linalg.pinv`, and is
    differentiable where the rank is constant. Half precision would corrupt a fit to dependent rows, so a
    model with this layer rejects it, and stays in float32 under autocast.
    """

    kind = "least_squares"
    shorthand = "with"
    full_precision = True  # rounding would make dependent rows independent

    targets: StrictStr = Field(
        alias="with",
        description="The name of the targets: [examples], [examples, outputs], or edges from the labeled "
        "examples to their classes.",
    )
    cutoff: Number = Field(
        1e-5, ge=1e-15, lt=1, description="Singular values below this fraction of the largest count as zero."
    )

    def get_references(self) -> tuple[str, ...]:
        return (self.targets,)

    def strip_names(self) -> Self:
        return self.model_copy(update={"targets": "targets"})

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        return bool(select_per_graph_axes(group, inputs[0].axes))

    def result(self, group: Group, inputs: Types) -> TensorType:
        x, y = inputs
        if len(x.axes) != 2:
            raise SpecError(
                f"{self.kind!r} needs a value over [examples, features], but is given {x}",
                "Give the features an axis of their own, as in `axes: [n, f]`.",
            )
        axes = get_edge_sets(group)[y.axes[0]].ends if _has_sparse_targets(group, inputs) else y.axes
        if axes[:1] != x.axes[:1] or len(axes) > 2:
            raise SpecError(
                f"the targets in 'with' lie over [{', '.join(axes)}], but the examples are [{x.axes[0]}]",
                f"Name a value over [{x.axes[0]}], or a dense or sparse one with one more axis after that.",
            )
        if inner := [axis for axis in (*x.axes, *axes) if isinstance(group[axis], Within)]:
            raise SpecError(
                f"each example has its own copy of {inner[0]!r}, so the fit would not be equivariant",
                "Use axes that all the examples share.",
            )
        if len({x.channels, y.channels} - {1}) > 1:
            raise SpecError(
                f"the input has {x.channels} channels, but the targets have {y.channels}",
                "Give them the same number of channels, or one of them a single channel.",
            )
        return TensorType((x.axes[1], *axes[1:]), max(x.channels, y.channels))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        x, y = tensors
        table = (
            create_edge_table(builder, inputs[1].axes[0])
            if _has_sparse_targets(builder.group, inputs)
            else None
        )
        if table:
            x = segment_reduce(builder, x, 1, table, SOURCE, EDGE)
        inverse = builder.define(
            builder.tensor("inverse", x.dims),
            ExternCall("pseudo_inverse", (load_elementwise(x),), self.cutoff.as_integer_ratio()),
        )
        fit = builder.tensor("coefficients", builder.dims(self.result(builder.group, inputs)))
        _, feature, *outputs, channel = fit.indices
        x_channel, y_channel = (channel if tensor.dims[-1] == channel.dim else 0 for tensor in (x, y))
        if table:
            rows = Rows(table, {TARGET: outputs[0]})
            term = mul(
                inverse[BATCH_INDEX, rows[EDGE], feature, x_channel], y[BATCH_INDEX, rows[EDGE], y_channel]
            )
            return builder.define(fit, rows.total(term))
        row = Index("example", x.dims[1])
        term = mul(inverse[BATCH_INDEX, row, feature, x_channel], y[(BATCH_INDEX, row, *outputs, y_channel)])
        return builder.define(fit, reduce_sum([row], term))


def _has_sparse_targets(group: Group, inputs: Types) -> bool:
    """Whether the targets are a list of edges, each an example, and not a value on the input's own rows."""
    x, y = inputs
    return len(y.axes) == 1 and y.axes[0] in get_edge_sets(group) and y.axes[0] != x.axes[0]
