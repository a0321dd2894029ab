"""The labeling trick. Marks are an input with one channel: one-hot, or the memberships of a fuzzy set."""

from __future__ import annotations

from typing import Self

from pydantic import Field, StrictStr

from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import add, mul, reduce_sum
from commutant_compiler.ir.nodes import BATCH_INDEX, Expr, Index, Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.sparse.edges import find_axis_position
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import load_elementwise
from commutant_compiler.spec.options import Channels
from commutant_compiler.types.groups import Finite, Group, Symmetric
from commutant_compiler.types.tensors import TensorType


def find_marked_axis(group: Group, marks: TensorType, kind: str) -> str:
    if (
        len(marks.axes) != 1
        or marks.channels != 1
        or not isinstance(group[marks.axes[0]], Symmetric | Finite)
    ):
        raise SpecError(
            f"{kind!r} needs marks with one axis and one channel, but is given {marks}",
            "Add an input such as `anchor: {axes: [n], channels: 1}`.",
        )
    return marks.axes[0]


class Mark(LoweredLayer):
    """The outer product of marks (a value with one axis and one channel) and a vector."""

    kind = "mark"
    shorthand = "at"
    elementwise = True

    at: StrictStr | None = Field(
        None,
        description="The name of the marks; the product is then added to the input. Default: the input is "
        "the marks.",
    )
    vector: StrictStr | None = Field(
        None, alias="with", description="The name of the vector, a value with no axes. Default: ones."
    )
    channels: Channels | None = Field(None, description="The output channel count, if no operand gives it.")

    def get_references(self) -> tuple[str, ...]:
        return tuple(name for name in (self.at, self.vector) if name)

    def strip_names(self) -> Self:
        return self.model_copy(update={"at": self.at and "marks", "vector": self.vector and "vector"})

    def result(self, group: Group, inputs: Types) -> TensorType:
        axis = find_marked_axis(group, inputs[bool(self.at)], self.kind)
        widths = [self.channels] if self.channels else []
        if self.at:
            find_axis_position(axis, inputs[0], self.kind)
            widths.append(inputs[0].channels)
        if self.vector:
            if inputs[-1].axes:
                raise SpecError(
                    f"the vector in 'with' is {inputs[-1]}, but must have no axes", "Take one with `select`."
                )
            widths.append(inputs[-1].channels)
        if len(set(widths)) > 1:
            raise SpecError(
                f"{self.kind!r} is given {' and '.join(map(str, widths))} channels", "Make them equal."
            )
        return TensorType(inputs[0].axes, max(widths, default=1))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        y = builder.tensor("marked", builder.dims(self.result(builder.group, inputs)))
        marks = tensors[bool(self.at)]
        value: Expr = marks[BATCH_INDEX, y.indices[y.dims.index(marks.dims[1])], 0]
        if self.vector:
            value = mul(value, tensors[-1][BATCH_INDEX, y.indices[-1]])
        return builder.define(y, add(load_elementwise(tensors[0]), value) if self.at else value)


class Select(LoweredLayer):
    """The input at the marked position: its sum along the marks' axis, weighted by them."""

    kind = "select"
    shorthand = "at"

    at: StrictStr = Field(description="The name of the marks.")

    def get_references(self) -> tuple[str, ...]:
        return (self.at,)

    def strip_names(self) -> Self:
        return self.model_copy(update={"at": "marks"})

    def result(self, group: Group, inputs: Types) -> TensorType:
        x, marks = inputs
        position = find_axis_position(find_marked_axis(group, marks, self.kind), x, self.kind)
        axes = (*x.axes[:position], *x.axes[position + 1 :])
        group.owners(axes)  # raises if an inner axis loses its outer axis
        return TensorType(axes, x.channels)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        x, marks = tensors
        y = builder.tensor("selected", builder.dims(self.result(builder.group, inputs)))
        position, marked = x.dims.index(marks.dims[1]), Index("marked", marks.dims[1])
        value = x[(*y.indices[:position], marked, *y.indices[position:])]
        return builder.define(y, reduce_sum([marked], mul(marks[BATCH_INDEX, marked, 0], value)))
