"""A linear layer along axes whose indices compare, as pool, scan, mix and broadcast.

A pool selects by the comparisons among the input's indices, and a broadcast by those among the output's.
Only the scans compare the two sides, so no statement ranges over more indices than one side has.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Literal

from commutant_compiler.basis.linear import LinearBasis
from commutant_compiler.basis.ordered import OrderedBasis, OrderedLevel, OrderedPattern, build_ordered_basis
from commutant_compiler.basis.partitions import Pattern
from commutant_compiler.ir.algebra import add, call, mul, scatter
from commutant_compiler.ir.nodes import Expr, Index, Load, Tensor
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.comparisons import Comparisons, Key, invert_count
from commutant_compiler.lowering.linear import (
    Mixing,
    Reduce,
    Stack,
    create_block_indices,
    create_stack,
    get_dynamic_indices,
    get_stack_indices,
)
from commutant_compiler.lowering.pointwise import load_elementwise

MeanOver = Literal["axis", "matches"]


def lower_ordered(
    builder: Builder,
    x: Tensor,
    keys: Mapping[str, Key],
    linear: LinearBasis,
    channels: int,
    reduce: Reduce,
    mean_over: MeanOver,
    bias: bool,
) -> Tensor:
    """Add the layer to a program, with the inputs weight [basis, in, out] and bias [bias basis, out]."""
    mixing = _OrderedMixing(builder, linear, x.dims[-1], channels, reduce)
    levels = _get_ordered_basis(linear).levels
    weights = mixing.weights("weight", levels)
    comparisons = Comparisons(builder, keys, weights[0])
    pools = _Pools(builder, comparisons, x, averaged=reduce == "mean")
    matches = _Matches(builder, comparisons, x) if reduce == "mean" and mean_over == "matches" else None
    for number, (level, weight) in enumerate(zip(levels, weights, strict=True)):
        pool = pools.get_stack(level)
        if matches and (level.scans or any(pattern.dropped for pattern in level.pools)):
            pool = matches.normalize(pool, level)
        mixing.add(number, level, pool, weight)
    if bias:
        mixing.add_bias()
    return mixing.build_selected_result(comparisons)


def _get_ordered_basis(linear: LinearBasis) -> OrderedBasis:
    assert isinstance(linear.partitions, OrderedBasis)
    return linear.partitions


class _Stacks:
    """The stacks of one side. A pattern that is in several is computed in the first, its defining stack."""

    def __init__(self, builder: Builder, name: str, full_tensor: Tensor) -> None:
        self._builder, self._name, self.full_tensor = builder, name, full_tensor
        self.by_patterns: dict[tuple[OrderedPattern, ...], Stack] = {}
        self._defining_slots: dict[Pattern, tuple[Stack, int]] = {}

    def get_stack(self, level: OrderedLevel, patterns: tuple[OrderedPattern, ...]) -> Stack:
        if patterns not in self.by_patterns:
            (first, *others), order = patterns, len(get_dynamic_indices(self.full_tensor))
            if not others and not first.comparisons and len(first.kept) == order:
                self.by_patterns[patterns] = Stack(self.full_tensor, patterns, first.kept)
            else:
                self.by_patterns[patterns] = create_stack(
                    self._builder, self._name, self.full_tensor, level, patterns
                )
            for slot, pattern in enumerate(patterns):
                self._defining_slots.setdefault(pattern, (self.by_patterns[patterns], slot))
        return self.by_patterns[patterns]

    def locate_source(self, stack: Stack, pattern: OrderedPattern) -> tuple[Load, dict[int, Index]]:
        """The pattern's entry in its defining stack, or else in the full tensor, with each block's index."""
        defining_stack, slot = self._defining_slots[pattern]
        channel = stack.tensor.indices[-1]
        if defining_stack is not stack:
            return defining_stack.load(stack.kept, stack.points, slot, channel), {}
        index_of = create_block_indices(self.full_tensor, pattern, stack)
        full_tensor = Stack(self.full_tensor, (pattern,), tuple(range(len(pattern.blocks))))
        return full_tensor.load(
            (index_of[block] for block in pattern.blocks), stack.points, 0, channel
        ), index_of


class _Pools:
    def __init__(self, builder: Builder, comparisons: Comparisons, x: Tensor, averaged: bool) -> None:
        self._builder, self._comparisons, self._averaged = builder, comparisons, averaged
        self._stacks = _Stacks(builder, "pool", x)
        self._scans: dict[tuple[Tensor, int, tuple[str, ...]], Tensor] = {}

    def get_stack(self, level: OrderedLevel) -> Stack:
        is_new = level.unscanned not in self._stacks.by_patterns
        stack = self._stacks.get_stack(level, level.unscanned)
        if is_new and stack.tensor != self._stacks.full_tensor:
            values = (self._build_pool(stack, pattern) for pattern in level.unscanned)
            terms = (
                scatter(stack.load_slot(slot), get_stack_indices(stack), value)
                for slot, value in enumerate(values)
            )
            self._builder.define(stack.tensor, add(*terms))
        tensor = stack.tensor
        for number, relations in reversed(level.scans.items()):
            scan = (tensor, stack.tensor.indices.index(stack.kept[number]), relations)
            if scan not in self._scans:
                self._scans[scan] = self._comparisons.scan(*scan, self._averaged)
            tensor = self._scans[scan]
        return replace(stack, tensor=tensor, patterns=level.pools)

    def _build_pool(self, stack: Stack, pattern: OrderedPattern) -> Expr:
        source, index_of = self._stacks.locate_source(stack, pattern)
        if not index_of:
            return source
        over = tuple(index for block, index in index_of.items() if block not in pattern.kept)
        compared = {index_of[block] for left, _, right in pattern.comparisons for block in (left, right)}
        selected = self._comparisons.select(source, pattern.comparisons, index_of)
        return self._comparisons.pool(selected, over, compared, self._averaged)


class _Matches:
    """Turns a mean over all indices into the mean over those that a map takes."""

    def __init__(self, builder: Builder, comparisons: Comparisons, x: Tensor) -> None:
        self._builder, self._comparisons, self._x = builder, comparisons, x

    @cached_property
    def _pools(self) -> list[_Pools]:
        """Fractions and counts. A count can overflow float16, and a zero fraction can be misrounded."""
        ones = self._comparisons.create_ones(tuple(index.dim for index in get_dynamic_indices(self._x)))
        return [_Pools(self._builder, self._comparisons, ones, averaged) for averaged in (True, False)]

    def normalize(self, pool: Stack, level: OrderedLevel) -> Stack:
        fraction, count = (pools.get_stack(level).load(pool.kept, {}, pool.slot, 0) for pools in self._pools)
        value = call("if_positive", count, mul(load_elementwise(pool.tensor), invert_count(fraction)), 0)
        return replace(
            pool, tensor=self._builder.define(self._builder.tensor("mean", pool.tensor.dims), value)
        )


class _OrderedMixing(Mixing):
    def _create_mixed_stacks(self) -> list[Stack]:
        self._stacks = _Stacks(self._builder, "mixed", self._y)
        return [
            self._stacks.get_stack(level, level.broadcasts)
            for level in _get_ordered_basis(self._linear).levels
        ]

    def _get_bias_stack(self) -> Stack:
        basis = _get_ordered_basis(self._linear)
        (level,) = build_ordered_basis(self._linear.group, (), basis.out_axes, basis.orderings).levels
        return self._stacks.get_stack(level, level.broadcasts)

    def build_selected_result(self, comparisons: Comparisons) -> Tensor:
        for patterns, stack in reversed(self._stacks.by_patterns.items()):
            if stack.tensor == self._y:
                continue
            self._builder.define(stack.tensor, add(*self._terms[stack.tensor]))
            for slot, pattern in enumerate(patterns):
                target, index_of = self._stacks.locate_source(stack, pattern)
                broadcast_indices = [index for block, index in index_of.items() if block not in pattern.kept]
                value = comparisons.select(
                    stack.load_slot(slot), pattern.comparisons if index_of else (), index_of
                )
                self._terms[target.tensor].append(
                    scatter(target, (*get_stack_indices(stack), *broadcast_indices), value)
                )
        return self._builder.define(self._y, add(*self._terms[self._y]))
