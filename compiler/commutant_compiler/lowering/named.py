"""Statements written with any indices, and tensors whose channels are seen as heads."""

from __future__ import annotations

from collections.abc import Iterable

from commutant_compiler.basis.equations import Equation, Letter, Term
from commutant_compiler.ir.algebra import scatter
from commutant_compiler.ir.nodes import (
    BATCH_INDEX,
    Dim,
    DimKind,
    Expr,
    ExternCall,
    Index,
    Load,
    Subscript,
    Tensor,
)
from commutant_compiler.ir.ordering import sort_indices
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.pointwise import load_elementwise


def store_value(builder: Builder, name: str, value: Expr, indices: Iterable[Index] | None = None) -> Load:
    """A new tensor that holds the value at `indices`: by default its own, in the usual order."""
    subscripts = sort_indices(value.free) if indices is None else tuple(indices)
    target = builder.tensor(name, tuple(index.dim for index in subscripts))[subscripts]
    builder.define(target.tensor, scatter(target, dict.fromkeys(subscripts), value))
    return target


def create_view(builder: Builder, x: Tensor, leading: tuple[Dim, ...], last: tuple[Dim, ...]) -> Tensor:
    """A view of `x` with the dimensions after the leading ones split or joined, with no copy."""
    if (*leading, *last) == x.dims:
        return x
    view = ExternCall("regroup", (load_elementwise(x),), (len(leading), *(dim.extent({}) for dim in last)))
    return builder.define(builder.tensor(f"{x.name}_view", (*leading, *last)), view)


class Operands:
    """The tensors of an equation as loads, and its result as a tensor.

    With `heads`, the widest tensors have a head and a channel within it. Narrower ones have a number for
    each head, or a single one.
    """

    def __init__(
        self, builder: Builder, equation: Equation, channels: int, heads: int | None, channel: str = "channel"
    ) -> None:
        self._builder, self._equation, self._channels = builder, equation, channels
        self.channel = Index(channel, create_channel_dim(channels // (heads or 1)))
        self.head: tuple[Index, ...] = (Index("head", Dim(DimKind.STACK, heads)),) if heads else ()
        # Two axes with a trivial group action may share a letter, which then ranges over one of them.
        self._axes = {letter.name: letter.axis for t in (*equation.operands, equation.output) for letter in t}

    def indices(self, term: Term) -> tuple[Index, ...]:
        return tuple(map(self._index, term))

    def _index(self, letter: Letter) -> Index:
        (dim,) = self._builder.axis_dims((self._axes[letter.name],))
        return Index(f"axis_{letter.name}", dim, self._index(letter.owner) if letter.owner else None)

    def load(self, x: Tensor, term: Term) -> Load:
        width = x.dims[-1].size
        channel_indices = (
            (*self.head, self.channel) if width == self._channels else self.head if width != 1 else ()
        )
        axes = (BATCH_INDEX, *self.indices(term))
        last = tuple(index.dim for index in channel_indices) or x.dims[-1:]
        subscripts: tuple[Subscript, ...] = (*axes, *(channel_indices or (0,)))
        return create_view(self._builder, x, tuple(index.dim for index in axes), last)[subscripts]

    def result(self, name: str, value: Expr, per_head: bool = False) -> Tensor:
        """The value along the equation's output, which may broadcast it or put it on a diagonal."""
        channel_indices = self.head if per_head else (*self.head, self.channel)
        indices = (BATCH_INDEX, *self.indices(self._equation.output), *channel_indices)
        if len(set(indices)) < len(indices) or value.free != set(indices):
            value = value if isinstance(value, Load) else store_value(self._builder, f"{name}_core", value)
        y = store_value(self._builder, name, value, indices).tensor
        channels = self.head[0].dim.extent({}) if per_head else self._channels
        axes = self._builder.axis_dims(self._equation.axes)
        return create_view(self._builder, y, (y.dims[0], *axes), (create_channel_dim(channels),))
