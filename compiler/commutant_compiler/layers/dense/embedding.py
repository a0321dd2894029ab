"""Labels to vectors."""

from __future__ import annotations

from pydantic import Field

from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.pointwise import load_elementwise
from commutant_compiler.spec.options import Channels
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType


class Embedding(LoweredLayer):
    """A learned vector for each label of an input with `categories`."""

    kind = "embedding"
    shorthand = "channels"
    takes_labels = True

    channels: Channels = Field(description="The length of each vector.")

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType(inputs[0].axes, self.channels)

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        assert inputs[0].categories
        return (Parameter("weight", (inputs[0].categories, self.channels), (1.0,)),)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        (labels,) = tensors
        assert inputs[0].categories
        y = builder.tensor("embedded", (*labels.dims, create_channel_dim(self.channels)))
        weight = builder.input("weight", (create_channel_dim(inputs[0].categories), y.dims[-1]))
        return builder.define(y, weight[load_elementwise(labels), y.indices[-1]])
