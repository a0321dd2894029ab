"""Statements that treat every position of a tensor alike."""

from __future__ import annotations

from commutant_compiler.ir.algebra import add, call, create_fresh_indices, mul, reduce_sum
from commutant_compiler.ir.nodes import Dim, Expr, Index, Load, Tensor
from commutant_compiler.lowering.builder import Builder, create_channel_dim


def load_elementwise(tensor: Tensor) -> Load:
    """The tensor at its own indices."""
    return tensor[tensor.indices]


class Pointwise:
    """Defines tensors of one shape, each from the same entry of the others."""

    def __init__(self, builder: Builder, template: Tensor) -> None:
        self._builder, self._dims = builder, template.dims

    def let(self, name: str, value: Expr) -> Load:
        return load_elementwise(self._builder.define(self._builder.tensor(name, self._dims), value))

    def apply(self, function: str, *arguments: Expr | float) -> Load:
        """A function in a statement of its own, so that its derivative can read the result."""
        stored = (
            self.let("argument", argument) if isinstance(argument, Expr) and argument.children else argument
            for argument in arguments
        )
        return self.let(function, call(function, *stored))


def lower_dense(builder: Builder, x: Tensor, channels: int, bias: bool, as_basis: bool = False) -> Tensor:
    """Mix the channels at each position, with the inputs weight [in, out] and bias [out].

    `as_basis` gives both a first dimension of one, as a `linear` layer with one map has.
    """

    def declare_parameter(name: str, dims: tuple[Dim, ...]) -> Tensor:
        return builder.weight(name, [()], dims)[0] if as_basis else builder.input(name, dims)

    y = builder.tensor("dense", (*x.dims[:-1], create_channel_dim(channels)))
    weight = declare_parameter("weight", (x.dims[-1], y.dims[-1]))
    value = mix_channels(x, x.indices[:-1], weight, y)
    if bias:
        value = add(value, declare_parameter("bias", y.dims[-1:])[y.indices[-1]])
    return builder.define(y, value)


def mix_channels(
    x: Tensor, position: tuple[Index, ...], weight: Tensor, y: Tensor, row: tuple[int, ...] = ()
) -> Expr:
    """The channels of `x` at a position, times the matrix `weight[row]`, in terms of the indices of `y`."""
    (inner,) = create_fresh_indices(x.indices[-1:], {index.name for index in y.indices}, {}).values()
    assert isinstance(inner, Index)
    return reduce_sum([inner], mul(x[(*position, inner)], weight[(*row, inner, y.indices[-1])]))


def lower_joined_dense(
    builder: Builder, parts: list[Tensor], placements: list[tuple[int, ...]], channels: int, bias: bool
) -> Tensor:
    """As `lower_dense` on the parts' concatenation, never stored. Each is mixed before it is broadcast."""
    widest = max(parts, key=lambda part: len(part.dims))
    y = builder.tensor("dense", (*widest.dims[:-1], create_channel_dim(channels)))
    weights = builder.weight("weight", [part.dims[-1:] for part in parts], y.dims[-1:])
    terms = []
    for part, placement, weight in zip(parts, placements, weights, strict=True):
        position = (y.indices[0], *(y.indices[1 + axis] for axis in placement))
        if len(part.dims) == len(y.dims):
            terms.append(mix_channels(part, position, weight, y))
        else:
            mixed_part = builder.tensor("part", (*part.dims[:-1], y.dims[-1]))
            builder.define(mixed_part, mix_channels(part, part.indices[:-1], weight, mixed_part))
            terms.append(mixed_part[(*position, y.indices[-1])])
    if bias:
        terms.append(builder.input("bias", y.dims[-1:])[y.indices[-1]])
    return builder.define(y, add(*terms))
