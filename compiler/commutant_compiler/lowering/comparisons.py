"""Masks, counts and scans along axes whose indices are compared."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from commutant_compiler.basis.ordered import Comparison
from commutant_compiler.ir.algebra import call, mul, reduce_mean, reduce_sum
from commutant_compiler.ir.nodes import (
    BATCH,
    BATCH_INDEX,
    Dim,
    DimKind,
    Expr,
    ExternCall,
    Index,
    Scan,
    Tensor,
)
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.pointwise import load_elementwise


class Key(NamedTuple):
    codes: Tensor  # see `lowering.rank_statistics`
    column: int


class Comparisons:
    """An axis in `keys` is compared by that key, and any other by position. Masks take the reference's dtype.

    A mask over pairs is made only for a tensor that has two indices on the axis itself.
    """

    def __init__(self, builder: Builder, keys: Mapping[str, Key], dtype_reference: Tensor) -> None:
        self._builder, self._keys, self._dtype_reference = builder, keys, dtype_reference
        self._cache: dict[tuple[str, str], Tensor] = {}

    def select(self, value: Expr, comparisons: Iterable[Comparison], index_of: Mapping[int, Index]) -> Expr:
        """The value where the blocks' indices satisfy `comparisons`, and zero elsewhere."""
        for left, sign, right in comparisons:
            mask = self._get_mask("tied" if sign == "=" else "smaller", index_of[left].dim, 2)
            value = call("if_positive", mask[BATCH_INDEX, index_of[left], index_of[right]], value, 0)
        return value

    def pool(self, value: Expr, over: tuple[Index, ...], compared: set[Index], averaged: bool) -> Expr:
        """The sum or mean over the rows that have a key. Those that were `compared` are selected already."""
        keyed = [index for index in over if index.dim.name in self._keys]
        for index in keyed:
            if index not in compared:
                value = call(
                    "if_positive", self._get_mask("present", index.dim, 1)[BATCH_INDEX, index], value, 0
                )
        if not averaged:
            return reduce_sum(over, value)
        return mul(
            *(load_elementwise(self._compute_valid_count_scale(index.dim)) for index in keyed),
            reduce_mean(over, value),
        )

    def scan(self, x: Tensor, position: int, relations: tuple[str, ...], averaged: bool) -> Tensor:
        *leading, channels = x.dims
        slots = len(relations) * (leading.pop().extent({}) if leading[-1].kind == DimKind.STACK else 1)
        result = self._builder.tensor(
            "scan", (*leading, *[Dim(DimKind.STACK, slots)] * (slots > 1), channels)
        )
        key = self._keys.get(x.dims[position].name)
        codes, column = (load_elementwise(key.codes), key.column) if key else (None, 0)
        return self._builder.define(
            result, Scan(load_elementwise(x), position, relations, averaged, codes, column)
        )

    def create_ones(self, axes: tuple[Dim, ...]) -> Tensor:
        """A tensor of one channel, whose pools are counts."""
        ones = self._builder.tensor("ones", (BATCH, *axes, create_channel_dim(1)))
        return self._builder.define(ones, ExternCall("ones", (load_elementwise(self._dtype_reference),)))

    def _get_mask(self, operation: str, dim: Dim, order: int) -> Tensor:
        if (operation, dim.name) not in self._cache:
            key = self._keys.get(dim.name)
            operands = (self._dtype_reference, key.codes) if key else (self._dtype_reference,)
            value = ExternCall(
                operation, tuple(map(load_elementwise, operands)), (key.column,) if key else ()
            )
            mask = self._builder.tensor(operation, (BATCH, *[dim] * order))
            self._cache[operation, dim.name] = self._builder.define(mask, value)
        return self._cache[operation, dim.name]

    def _compute_valid_count_scale(self, dim: Dim) -> Tensor:
        """The axis's size over the number of keys. Unlike 1 / that number, it fits half precision."""
        if ("boost", dim.name) not in self._cache:
            present = load_elementwise(self._get_mask("present", dim, 1))
            fraction, scale = (self._builder.tensor(name, (BATCH,)) for name in ("keyed_share", "boost"))
            self._builder.define(fraction, reduce_mean(present.tensor.indices[1:], present))
            self._builder.define(scale, invert_count(load_elementwise(fraction)))
            self._cache["boost", dim.name] = scale
        return self._cache["boost", dim.name]


def invert_count(count: Expr) -> Expr:
    """1 / count, or 1 where `count` is zero."""
    count = call("detach", count)
    return call("reciprocal", call("if_positive", count, count, 1))
