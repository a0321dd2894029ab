"""Small maps on the channels."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field, StrictBool

from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.algebra import add, mul, reduce_sum
from commutant_compiler.ir.nodes import ConstantArray, Index, Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.norms import declare_channel_parameter
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise, mix_channels
from commutant_compiler.lowering.tables import view_channels
from commutant_compiler.spec.options import Channels, Number
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType

if TYPE_CHECKING:
    import numpy as np

MAX_COMPARED_CHANNELS = 64


class Bias(LoweredLayer):
    """Adds a learned bias to each channel."""

    kind = "bias"
    shorthand = "initial"
    elementwise = True

    initial: Number = Field(0.0, description="The initial value.")

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        return (Parameter("bias", (inputs[0].channels,), mean=self.initial),)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,) = tensors
        return (
            Pointwise(builder, x)
            .let("biased", add(load_elementwise(x), declare_channel_parameter(builder, "bias", x)))
            .tensor
        )


class Scale(LoweredLayer):
    """Multiplies by a scalar, such as GIN's 1 + epsilon."""

    kind = "scale"
    shorthand = "initial"
    elementwise = True

    initial: Number = Field(1.0, description="The initial value.")
    learned: StrictBool = Field(True, description="Whether the scalar is trainable.")

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        return (Parameter("weight", (1,), mean=self.initial),) if self.learned else ()

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,) = tensors
        factor = builder.input("weight", (create_channel_dim(1),))[0] if self.learned else self.initial
        return Pointwise(builder, x).let("scaled", mul(load_elementwise(x), factor)).tensor


class HeadScores(LoweredLayer):
    """Splits the channels into heads, and gives each head's inner product with a learned vector."""

    kind = "head_scores"
    shorthand = "heads"

    heads: Channels = Field(1, description="The number of heads, which is the output channel count.")

    def result(self, group: Group, inputs: Types) -> TensorType:
        if inputs[0].channels % self.heads:
            raise SpecError(
                f"the {inputs[0].channels} channels do not split into {self.heads} heads",
                "Choose a number that divides them.",
            )
        return TensorType(inputs[0].axes, self.heads)

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        width = inputs[0].channels // self.heads
        return (Parameter("weight", (self.heads, width), (1 / width,)),)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        shape = self.parameters(builder.group, inputs)[0].shape
        x = view_channels(builder, tensors[0], len(tensors[0].dims) - 1, shape)
        weight, y = builder.input("weight", x.dims[-2:]), builder.tensor("scores", x.dims[:-1])
        lane = Index("lane", x.dims[-1])
        return builder.define(y, reduce_sum([lane], mul(x[(*y.indices, lane)], weight[y.indices[-1], lane])))


class Differences(LoweredLayer):
    """The differences of all pairs of distinct channels: k channels give k groups of k - 1."""

    kind = "differences"

    def result(self, group: Group, inputs: Types) -> TensorType:
        channels = inputs[0].channels
        if not 2 <= channels <= MAX_COMPARED_CHANNELS:
            raise SpecError(
                f"{self.kind!r} compares 2 to {MAX_COMPARED_CHANNELS} channels, but is given {channels}",
                "Join the values to compare with `concat`, as one channel each.",
            )
        return TensorType(inputs[0].axes, channels * (channels - 1))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (x,), channels = tensors, inputs[0].channels
        y = builder.tensor("differences", builder.dims(self.result(builder.group, inputs)))
        data = ConstantArray(f"differences of {channels}", partial(_build_difference_matrix, channels))
        signs = replace(builder.tensor("signs", (x.dims[-1], y.dims[-1])), data=data)
        return builder.define(y, mix_channels(x, x.indices[:-1], signs, y))


def _build_difference_matrix(channels: int) -> np.ndarray:
    import numpy as np

    return np.stack([left - right for left, right in itertools.permutations(np.eye(channels), 2)], axis=1)
