"""Layers that join values, broadcasting over the axes that some of them lack."""

from __future__ import annotations

from typing import Annotated, ClassVar, Self

from pydantic import Field

from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import add, mul, shift_subscript, subtract, where_bounded
from commutant_compiler.ir.functions import isolate_nan
from commutant_compiler.ir.nodes import BATCH_INDEX, Expr, Tensor
from commutant_compiler.layers.base import Layer, LoweredLayer, Types
from commutant_compiler.layers.broadcasting import Placement, align_axes
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import Pointwise
from commutant_compiler.spec.options import Names, Position, allow_single_item
from commutant_compiler.types.groups import Axes, Group
from commutant_compiler.types.tensors import TensorType


class Join(Layer):
    shorthand: ClassVar[str | None] = "with"
    joins = True

    others: Names = Field((), alias="with", description="The names of the other values.")
    onto: Annotated[tuple[Position, ...], allow_single_item(Position)] | None = Field(
        None, description="For each axis of the smaller value, its position in the larger value's axes."
    )

    def get_references(self) -> tuple[str, ...]:
        return self.others

    def strip_names(self) -> Self:
        return self.model_copy(update={"others": ()})

    def align(self, group: Group, inputs: Types) -> tuple[Axes, list[Placement]]:
        return align_axes(group, [value_type.axes for value_type in inputs], self.onto)


class Concat(Join, LoweredLayer):
    """Concatenates the channels of the input and of the values in `with`, in that order."""

    kind = "concat"

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType(self.align(group, inputs)[0], sum(value_type.channels for value_type in inputs))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        y = builder.tensor("concatenated", builder.dims(self.result(builder.group, inputs)))
        channel, start, terms = y.indices[-1], 0, []
        for tensor, placement in zip(tensors, self.align(builder.group, inputs)[1], strict=True):
            position = (BATCH_INDEX, *(y.indices[1 + pointwise] for pointwise in placement))
            stop = start + tensor.dims[-1].extent({})
            part = tensor[(*position, shift_subscript(channel, -start, tensor.dims[-1]))]
            terms.append(where_bounded(channel, start, stop, part))
            start = stop
        return builder.define(y, add(*terms))


class Arithmetic(Join, LoweredLayer):
    elementwise = True

    def combine(self, pointwise: Pointwise, operands: list[Expr]) -> Expr:
        raise NotImplementedError

    def result(self, group: Group, inputs: Types) -> TensorType:
        widths = sorted({value_type.channels for value_type in inputs} - {1}) or [1]
        if len(widths) > 1:
            raise SpecError(
                f"cannot {self.kind} {' and '.join(map(str, inputs))}",
                "Give them the same number of channels, or one of them a single channel.",
            )
        return TensorType(self.align(group, inputs)[0], widths[0])

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        y = builder.tensor(self.kind, builder.dims(self.result(builder.group, inputs)))
        operands: list[Expr] = []
        for tensor, placement in zip(tensors, self.align(builder.group, inputs)[1], strict=True):
            channel = y.indices[-1] if tensor.dims[-1] == y.dims[-1] else 0
            operands.append(
                tensor[(BATCH_INDEX, *(y.indices[1 + pointwise] for pointwise in placement), channel)]
            )
        return builder.define(y, self.combine(Pointwise(builder, y), operands))


class Add(Arithmetic):
    """The elementwise sum of the input and the values in `with`."""

    kind = "add"

    def combine(self, pointwise: Pointwise, operands: list[Expr]) -> Expr:
        return add(*operands)


class Subtract(Arithmetic):
    """The input minus the values in `with`."""

    kind = "subtract"

    def combine(self, pointwise: Pointwise, operands: list[Expr]) -> Expr:
        return subtract(operands[0], add(*operands[1:]))


class Multiply(Arithmetic):
    """The elementwise product of the input and the values in `with`."""

    kind = "multiply"

    def combine(self, pointwise: Pointwise, operands: list[Expr]) -> Expr:
        return mul(*operands)


class Maximum(Arithmetic):
    """The elementwise maximum of the input and the values in `with`. Ties give the gradient to the first."""

    kind = "maximum"

    def combine(self, pointwise: Pointwise, operands: list[Expr]) -> Expr:
        best, *others = operands
        for other in others:
            difference = pointwise.let("difference", subtract(other, best))
            # `difference` cannot signal a NaN in `other`, since it is NaN for equal infinities too.
            best = pointwise.apply("if_positive", difference, other, add(best, isolate_nan(other)))
        return best
