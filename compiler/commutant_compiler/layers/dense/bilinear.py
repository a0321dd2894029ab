"""The equivariant bilinear layer."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, StrictBool

from commutant_compiler.basis.bilinear import BilinearBasis, build_bilinear_basis
from commutant_compiler.basis.partitions import MAX_ORDER
from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import Types
from commutant_compiler.layers.dense.contract import Product
from commutant_compiler.layers.dense.linear import create_basis_parameters
from commutant_compiler.lowering.bilinear import expand_channel_pairs, lower_bilinear
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.linear import Reduce
from commutant_compiler.spec.options import Channels, Position
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType


class Bilinear(Product):
    """Every equivariant bilinear map from two values to the given type, which defaults to the first value's.

    Its terms are the maps of `linear` on the outer product, in the same order: 203 from two matrices to a
    matrix. `weight` is [terms, channels of a term, output channels]. Each distinct product is stored (31 of
    the result's size for two matrices), so `contract` is much cheaper where a few terms suffice.
    """

    kind = "bilinear"
    shorthand = "with"

    channels: Channels | None = Field(
        None, description="The output channel count. Default: the first input's."
    )
    max_cost: Position | None = Field(
        None, description="Keeps the terms that cost at most n to this power. Default: all."
    )
    pairs: Literal["matching", "all"] = Field(
        "matching", description="Whether a channel multiplies the same channel of the other value, or all."
    )
    bias: StrictBool = Field(True, description="Whether to add a bias from the full equivariant bias space.")
    reduce: Reduce = Field("mean", description="How a term pools.")

    def _count_term_channels(self, inputs: Types) -> int:
        """Return the channel count of each term."""
        if len(inputs) != 2:
            raise SpecError(
                f"'bilinear' takes two values, but is given {len(inputs)}", "For more, use `contract`."
            )
        left, right = (value_type.channels for value_type in inputs)
        if self.pairs == "all" or 1 in (left, right):
            return left * right
        if left != right:
            raise SpecError(
                f"the channels of {inputs[0]} and {inputs[1]} do not match",
                "Give them the same number, or one of them a single channel, or set `pairs: all`.",
            )
        return left

    def result(self, group: Group, inputs: Types) -> TensorType:
        self._count_term_channels(inputs)
        axes = self.resolve_axes(group, MAX_ORDER)
        return TensorType(inputs[0].axes if axes is None else axes, self.channels or inputs[0].channels)

    def get_linear_basis(self, group: Group, inputs: Types) -> BilinearBasis:
        out_axes = self.result(group, inputs).axes
        return build_bilinear_basis(group, inputs[0].axes, inputs[1].axes, out_axes, self.max_cost)

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        basis, channels = self.get_linear_basis(group, inputs), self.result(group, inputs).channels
        return create_basis_parameters(basis, self._count_term_channels(inputs), channels, self.bias)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        basis, channels = (
            self.get_linear_basis(builder.group, inputs),
            self.result(builder.group, inputs).channels,
        )
        if self._count_term_channels(inputs) > max(value_type.channels for value_type in inputs):
            tensors = expand_channel_pairs(builder, *tensors)
        return lower_bilinear(builder, tensors, basis, channels, self.reduce, self.bias)
