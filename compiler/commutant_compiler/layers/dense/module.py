"""The user's own module."""

from __future__ import annotations

from pydantic import Field, StrictStr

from commutant_compiler.layers.base import Layer, Types
from commutant_compiler.spec.options import Channels
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType


class Module(Layer):
    """Runs a user's channel-wise module or function, passed as `compile(spec, modules={name: module})`."""

    kind = "module"
    shorthand = "use"

    use: StrictStr = Field(description="Its name in `modules`.")
    channels: Channels | None = Field(None, description="The output channel count. Default: the input's.")

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType(inputs[0].axes, self.channels or inputs[0].channels)
