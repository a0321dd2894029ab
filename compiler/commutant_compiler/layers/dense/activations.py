"""Activations, from the IR's elementary functions. No branch overflows, taken or not."""

from __future__ import annotations

import math

from pydantic import Field

from commutant_compiler.ir.algebra import add, mul
from commutant_compiler.ir.nodes import Load, Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import Pointwise, load_elementwise
from commutant_compiler.spec.options import Number


class Activation(LoweredLayer):
    elementwise = True

    def build_formula(self, pointwise: Pointwise, x: Load) -> Load:
        return pointwise.apply(self.kind, x)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        return self.build_formula(Pointwise(builder, tensors[0]), load_elementwise(tensors[0])).tensor


class Relu(Activation):
    """max(x, 0)."""

    kind = "relu"


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    kind = "sigmoid"


class Tanh(Activation):
    """The hyperbolic tangent."""

    kind = "tanh"


class LeakyRelu(Activation):
    """x where it is positive, else slope * x."""

    kind = "leaky_relu"
    shorthand = "slope"

    slope: Number = Field(0.01, description="The slope below zero.")

    def build_formula(self, pointwise: Pointwise, x: Load) -> Load:
        return pointwise.apply("if_positive", x, x, mul(self.slope, x))


class Elu(Activation):
    """x where it is positive, else alpha * (exp(x) - 1)."""

    kind = "elu"
    shorthand = "alpha"

    alpha: Number = Field(1.0, description="The limit for very negative x is -alpha.")

    def build_formula(self, pointwise: Pointwise, x: Load) -> Load:
        negative_branch = pointwise.apply("expm1", pointwise.apply("if_positive", x, 0, x))
        return pointwise.apply("if_positive", x, x, mul(self.alpha, negative_branch))


class Gelu(Activation):
    """x times the standard normal cumulative distribution function of x."""

    kind = "gelu"

    def build_formula(self, pointwise: Pointwise, x: Load) -> Load:
        return pointwise.let("gelu", mul(0.5, x, add(1, pointwise.apply("erf", mul(math.sqrt(0.5), x)))))


class Silu(Activation):
    """x * sigmoid(x)."""

    kind = "silu"

    def build_formula(self, pointwise: Pointwise, x: Load) -> Load:
        return pointwise.let("silu", mul(x, pointwise.apply("sigmoid", x)))


class Softplus(Activation):
    """log(1 + exp(x))."""

    kind = "softplus"

    def build_formula(self, pointwise: Pointwise, x: Load) -> Load:
        # Both parts take their negative branch at zero, so every derivative is right there too.
        tail = pointwise.apply(
            "log1p", pointwise.apply("exp", pointwise.apply("if_positive", x, mul(-1, x), x))
        )
        return pointwise.let("softplus", add(pointwise.apply("relu", x), tail))


ACTIVATIONS: dict[str, type[Activation]] = {
    layer.kind: layer for layer in (Relu, LeakyRelu, Elu, Gelu, Silu, Sigmoid, Tanh, Softplus)
}
