"""Dropout."""

from __future__ import annotations

from pydantic import Field

from commutant_compiler.ir.algebra import mul
from commutant_compiler.ir.nodes import Bernoulli, Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.lowering.builder import RANDOM_SEED, Builder
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise
from commutant_compiler.spec.options import Number


class Dropout(LoweredLayer):
    """In training, zeroes random entries and rescales the others. It is equivariant only in distribution.

    All backends draw the same mask.
    """

    kind = "dropout"
    shorthand = "p"
    elementwise = True

    p: Number = Field(0.5, ge=0, le=1, description="The probability that an entry is zeroed.")

    @property
    def is_random(self) -> bool:
        return self.p > 0

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        return tensors[0]

    def lower_training(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> tuple[Tensor, ...]:
        (x,) = tensors
        if not self.is_random:
            return (x,)
        mask = Bernoulli(load_elementwise(RANDOM_SEED), x.dims, x.indices, 1 - self.p)
        scale = 1 / (1 - self.p) if self.p < 1 else 1
        return (Pointwise(builder, x).let("dropped", mul(scale, mask, load_elementwise(x))).tensor,)
