"""Softmax over any axes, and attention that never stores its scores."""

from __future__ import annotations

import math
from typing import Annotated

from pydantic import Field, StrictStr

from commutant_compiler.basis.equations import Equation
from commutant_compiler.errors import SpecError
from commutant_compiler.ir.algebra import mul, reduce_sum
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.dense.contract import Product, infer_shared_width
from commutant_compiler.lowering.attention import lower_softmax, lower_softmax_mean, scale_to_entropy
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.named import Operands
from commutant_compiler.lowering.tables import view_channels
from commutant_compiler.spec.options import Channels, Number, Position, allow_single_item
from commutant_compiler.types.groups import Axes, Group
from commutant_compiler.types.index_sets import select_per_graph_axes
from commutant_compiler.types.tensors import TensorType

# By the orders of the operands: attention on sets, pooling by attention, and triangular attention.
DEFAULT_EQUATIONS = {(1, 1, 1): "i,j,j->i", (0, 1, 1): ",j,j->", (2, 2, 2, 2): "ik,kj,ik,kj->ij"}


class Softmax(LoweredLayer):
    """The softmax over some axes, or over the channels."""

    kind = "softmax"
    shorthand = "over"

    over: Annotated[
        tuple[Position | StrictStr, ...], Field(min_length=1), allow_single_item(Position | StrictStr)
    ] = Field(description="Axes, each by its name or its position from 0; or `channels`.")
    heads: Channels = Field(1, description="The number of channel groups, each normalized separately.")
    entropy: Number | None = Field(
        None,
        gt=0,
        description="A target entropy in bits, met to a relative 1e-5 by a differentiable temperature from "
        "about 1e-6 to 1e12. If ties prevent that, the largest scores get equal weights.",
    )

    def _resolve_positions(self, group: Group, axes: Axes) -> list[int]:
        """Return the positions of the axes in `over`. Position `len(axes)` is the channels."""
        positions = sorted({_resolve_position(choice, axes) for choice in self.over})
        for position, owner in enumerate(group.owners(axes)):
            if owner in positions and position not in positions:
                raise SpecError(
                    f"a softmax over '{axes[owner]}' alone would mix its elements' own copies of "
                    f"'{axes[position]}', so it would not be equivariant",
                    f"Include '{axes[position]}' in 'over', or pool it first.",
                )
        return positions

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        axes = inputs[0].axes
        return bool(
            select_per_graph_axes(
                group,
                tuple(
                    axes[position]
                    for position in self._resolve_positions(group, axes)
                    if position < len(axes)
                ),
            )
        )

    def result(self, group: Group, inputs: Types) -> TensorType:
        positions, channels = self._resolve_positions(group, inputs[0].axes), len(inputs[0].axes)
        width = infer_shared_width(inputs, self.heads) // self.heads
        if (self.heads > 1 and channels not in positions) or (self.entropy and positions != [channels]):
            option = "entropy" if self.entropy else "heads"
            raise SpecError(f"{option!r} applies to a softmax over the channels", "Write `over: channels`.")
        if self.entropy and self.entropy >= math.log2(width):
            raise SpecError(
                f"a softmax over {width} channels has less than {math.log2(width):.3g} bits of entropy",
                "Lower 'entropy'.",
            )
        return inputs[0]

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        positions = self._resolve_positions(builder.group, inputs[0].axes)
        kept, channels = 1 + len(inputs[0].axes), inputs[0].channels
        split = (self.heads, channels // self.heads) if self.heads > 1 else (channels,)
        x = view_channels(builder, tensors[0], kept, split)
        if self.entropy:
            x = scale_to_entropy(builder, x, self.entropy)
        indices = (*x.indices[1:kept], x.indices[-1])
        y = lower_softmax(builder, x, tuple(indices[position] for position in positions))
        return view_channels(builder, y, kept, (channels,))


def _resolve_position(choice: int | str, axes: Axes) -> int:
    if choice == "channels" and choice not in axes:
        return len(axes)
    matches = [position for position, axis in enumerate(axes) if choice in (position, axis)]
    if not matches:
        raise SpecError(
            f"[{', '.join(axes)}] has no axis {choice!r}",
            "Give an axis's name, its position from 0, or `channels`.",
        )
    if len(matches) > 1:
        raise SpecError(
            f"it is ambiguous which {choice!r} of [{', '.join(axes)}] is meant",
            f"Give its position: {' or '.join(map(str, matches))}, or {matches} for all.",
        )
    return matches[0]


class Attention(Product):
    """Averages the product of the values under softmax(query . key). The operands are query, key and values.

    It has no projections; use `mlp` layers with `hidden: []`. `ri,rj,rj->ri` attends along each row.
    """

    kind = "attention"
    shorthand = "with"

    equation: StrictStr | None = Field(
        None,
        description='The softmax is over the letters that the result lacks. Default: "i,j,j->i" for three '
        'sets, ",j,j->" for an invariant query, and "ik,kj,ik,kj->ij" for four tensors of pairs.',
    )
    heads: Channels = Field(1, description="The number of channel groups, each with its own scores.")
    scale: Number | None = Field(
        None, gt=0, description="Multiplies the scores. Default: 1 / sqrt(head width)."
    )

    def _resolve_equation(self, group: Group, inputs: Types) -> Equation:
        if len(inputs) < 3:
            raise SpecError(
                "'attention' needs a query, a key and at least one value",
                "Name them, as in `{attention: {heads: 4}, from: [query, key, value]}`.",
            )
        text = self.equation or DEFAULT_EQUATIONS.get(tuple(len(value_type.axes) for value_type in inputs))
        if text is None:
            raise SpecError(
                f"'attention' has no default equation for {', '.join(map(str, inputs))}",
                'Give one, such as `equation: "ri,rj,rj->ri"` for attention along each row.',
            )
        equation = self.parse_equation(group, text, inputs)
        scored = {letter.name for term in equation.operands[:2] for letter in term}
        if not equation.reduced or not scored.issuperset(letter.name for letter in equation.reduced):
            raise SpecError(
                f"the equation {text!r} does not say what to attend over",
                "The result must lack at least one letter, and only letters of the query or the key.",
            )
        return equation

    def result(self, group: Group, inputs: Types) -> TensorType:
        axes = self._resolve_equation(group, inputs).axes
        if inputs[0].channels != inputs[1].channels:
            raise SpecError(
                f"the query has {inputs[0].channels} channels, but the key has {inputs[1].channels}",
                "Give them the same number.",
            )
        infer_shared_width(inputs[:2], self.heads)
        return TensorType(axes, infer_shared_width(inputs[2:], self.heads))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        equation = self._resolve_equation(builder.group, inputs)
        operands = Operands(builder, equation, infer_shared_width(inputs[2:], self.heads), self.heads)
        scoring = Operands(builder, equation, inputs[0].channels, self.heads, channel="feature")
        query, key = map(scoring.load, tensors[:2], equation.operands[:2])
        values = list(map(operands.load, tensors[2:], equation.operands[2:]))
        scale = scoring.channel.dim.extent({}) ** -0.5 if self.scale is None else self.scale
        scores = reduce_sum([scoring.channel], mul(query, key))
        mixed = lower_softmax_mean(builder, mul(scale, scores), values, operands.indices(equation.reduced))
        return operands.result("attended", mixed)
