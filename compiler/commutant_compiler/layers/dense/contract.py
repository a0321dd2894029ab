"""Products of tensors, written as einsum equations."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, StrictStr

from commutant_compiler.basis.equations import Equation, read_equation
from commutant_compiler.basis.partitions import MAX_ORDER
from commutant_compiler.errors import SpecError
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.contract import Combination, Reduction, build_contraction
from commutant_compiler.lowering.named import Operands
from commutant_compiler.spec.model import Shaped
from commutant_compiler.spec.options import Channels, Names
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import select_per_graph_axes
from commutant_compiler.types.tensors import TensorType


class Product(LoweredLayer, Shaped):
    """A layer that takes several values of any types."""

    joins = True

    others: Names = Field((), alias="with", description="The names of the other operands.")

    def get_references(self) -> tuple[str, ...]:
        return self.others

    def strip_names(self) -> Self:
        return self.model_copy(update={"others": ()})

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        return any(select_per_graph_axes(group, value_type.axes) for value_type in inputs)

    def parse_equation(self, group: Group, equation: str, inputs: Types) -> Equation:
        operands = tuple(value_type.axes for value_type in inputs)
        return read_equation(group, equation, operands, self.resolve_axes(group, MAX_ORDER))


def infer_shared_width(inputs: Types, heads: int | None) -> int:
    """Return the largest channel count of `inputs`. The others must equal it, `heads` or 1."""
    width = max(value_type.channels for value_type in inputs)
    if width % (heads or 1):
        raise SpecError(
            f"{width} channels cannot be split into {heads} heads", "Make 'heads' divide the channels."
        )
    if not {value_type.channels for value_type in inputs} <= {width, heads, 1}:
        raise SpecError(
            f"the channels of {' and '.join(map(str, inputs))} do not match",
            "Give each the same number of channels, or one for each of the 'heads', or a single one.",
        )
    return width


class Contract(Product):
    """An einsum over the axes, for each channel or head. With one operand, it pools or transposes.

    Operands have equal channel counts, or one channel. A repeated letter reads or writes a diagonal, and a
    letter that only the result has is broadcast; with several axes in the group, that needs `axes`.

    An equation is accepted exactly if it is equivariant. A letter must name the same axis everywhere, unless
    the group acts trivially on both axes. A letter of a `within` axis must always follow the same outer
    letter: `ia,ic->iac` is accepted and `ia,ja->ij` is not. No intermediate tensor is larger than the largest
    operand or the result, except that `per: head` with `max` or `min` stores its sums.
    """

    kind = "contract"
    shorthand = "equation"
    allows_single_input = True

    equation: StrictStr = Field(
        description='A letter for each axis of each operand, as in "ik,kj->ij"; none for batch or channels.'
    )
    reduce: Reduction = Field("sum", description="The reduction over the letters that the result lacks.")
    combine: Combination = Field("product", description="The operation between the operands.")
    heads: Channels | None = Field(
        None, description="The number of channel groups. An operand may have one channel per head."
    )
    per: Literal["channel", "head"] = Field(
        "channel", description="With `head`, each head's channels are summed into one before the reduction."
    )

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        """False if only one letter indexes nodes or edges, and the output keeps it."""
        equation = self.parse_equation(group, self.equation, inputs)
        members = {
            letter
            for term in equation.operands
            for letter in term
            if select_per_graph_axes(group, (letter.axis,))
        }
        return len(members) > 1 or not members.issubset(equation.output)

    def result(self, group: Group, inputs: Types) -> TensorType:
        width = infer_shared_width(inputs, self.heads)
        axes = self.parse_equation(group, self.equation, inputs).axes
        return TensorType(axes, width if self.per == "channel" else self.heads or 1)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        equation, width = (
            self.parse_equation(builder.group, self.equation, inputs),
            infer_shared_width(inputs, self.heads),
        )
        per_head = self.per == "head"
        grouped = per_head or any(value_type.channels != width for value_type in inputs)
        operands = Operands(builder, equation, width, (self.heads or 1) if grouped else None)
        loads = list(map(operands.load, tensors, equation.operands))
        over = operands.indices(equation.reduced)
        channels = (operands.channel,) if per_head else ()
        value = build_contraction(builder, loads, over, self.reduce, self.combine, channels)
        return operands.result("contracted", value, per_head)
