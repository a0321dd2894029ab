"""A multilayer perceptron on the channels."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, StrictBool

from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.dense.activations import ACTIVATIONS
from commutant_compiler.layers.dense.joins import Join
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise, lower_dense, lower_joined_dense
from commutant_compiler.spec.options import Channels, allow_single_item
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType

MAX_HIDDEN_LAYERS = 32

if TYPE_CHECKING:
    ActivationName = str
else:
    ActivationName = Literal[tuple(ACTIVATIONS)]


class Mlp(Join, LoweredLayer):
    """A multilayer perceptron applied at each position, with no activation after its last layer.

    The values in `with` are joined as by `concat`, but no concatenation or broadcast is stored.
    """

    kind = "mlp"
    shorthand = None
    joins = False

    channels: Channels | None = Field(None, description="The output channel count. Default: the input's.")
    hidden: (
        Annotated[tuple[Channels, ...], Field(max_length=MAX_HIDDEN_LAYERS), allow_single_item(Channels)]
        | None
    ) = Field(None, description="The hidden widths; `[]` for none. Default: one layer as wide as the output.")
    activation: ActivationName = Field("relu", description="The activation between its layers.")
    bias: StrictBool = Field(True, description="Whether its layers have a bias.")

    def _get_widths(self, inputs: Types) -> tuple[int, ...]:
        channels = self.channels or inputs[0].channels
        joined = sum(value_type.channels for value_type in inputs)
        return (joined, *((channels,) if self.hidden is None else self.hidden), channels)

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType(self.align(group, inputs)[0], self._get_widths(inputs)[-1])

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        parameters = []
        for number, (fan_in, channels) in enumerate(itertools.pairwise(self._get_widths(inputs))):
            parameters.append(Parameter(f"{number}.weight", (fan_in, channels), (1 / fan_in,)))
            if self.bias:
                parameters.append(Parameter(f"{number}.bias", (channels,)))
        return tuple(parameters)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        _, first, *later = self._get_widths(inputs)
        if len(tensors) == 1:
            x = lower_dense(builder, tensors[0], first, self.bias)
        else:
            x = lower_joined_dense(builder, tensors, self.align(builder.group, inputs)[1], first, self.bias)
        for width in later:
            x = (
                ACTIVATIONS[self.activation]()
                .build_formula(Pointwise(builder, x), load_elementwise(x))
                .tensor
            )
            x = lower_dense(builder, x, width, self.bias)
        return x
