"""An equivariant linear layer as pool, mix and broadcast.

The pools of one level share a shape, so they are stacked in slots and mixed by one product for each
permutation. Each pool is taken from the smallest one that yields it; broadcasts use the same tree in reverse.
Both carry the indices of finite axes along, which only the mixing joins.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from commutant_compiler.basis.linear import LinearBasis
from commutant_compiler.basis.partitions import Level, PartitionBasis, Pattern
from commutant_compiler.ir.algebra import (
    add,
    create_fresh_indices,
    mul,
    reduce_mean,
    reduce_sum,
    rename_subscripts,
    scatter,
)
from commutant_compiler.ir.nodes import BATCH, BATCH_INDEX, Dim, DimKind, Expr, Index, Load, Subscript, Tensor
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.contract import Reduction, lower_extremum
from commutant_compiler.lowering.finite import FiniteMixing, Points, group_static_indices, load_at_points
from commutant_compiler.lowering.mixing_strategies import create_bias_strategy, select_strategies

Reduce = Literal["mean", "sum"]


@dataclass(frozen=True)
class Stack:
    """A tensor that holds one pool or broadcast for each pattern."""

    tensor: Tensor
    patterns: tuple[Pattern, ...]
    kept_positions: tuple[int, ...]  # which of the tensor's dynamic indices each kept block has

    @property
    def kept(self) -> tuple[Index, ...]:
        return tuple(get_dynamic_indices(self.tensor)[position] for position in self.kept_positions)

    @property
    def points(self) -> Points:
        return group_static_indices(self.tensor.indices)

    @property
    def slot(self) -> Subscript:
        return self.tensor.indices[-2] if len(self.patterns) > 1 else 0

    def load(self, kept: Iterable[Index], points: Points, slot: Subscript, channel: Subscript) -> Load:
        axes = dict(zip(self.kept_positions, kept, strict=True))
        slots = [slot] if len(self.patterns) > 1 else []
        return load_at_points(
            self.tensor,
            points,
            [BATCH_INDEX, *(axes[position] for position in sorted(axes)), *slots, channel],
        )

    def load_slot(self, slot: int) -> Load:
        return self.load(self.kept, self.points, slot, self.tensor.indices[-1])


class Mixing:
    """The second half of a layer: stacks of pools are mixed, and broadcast into the result."""

    def __init__(
        self, builder: Builder, linear: LinearBasis, inner: Dim, channels: int, reduce: Reduce
    ) -> None:
        self._builder, self._linear, self._channels = builder, linear, (inner, create_channel_dim(channels))
        strategies = select_strategies(linear.finite, reduce, inner.extent({}), channels)
        self._finite = FiniteMixing(builder, linear, strategies)
        self._y = builder.tensor("y", (BATCH, *builder.axis_dims(linear.out_axes), self._channels[1]))
        self._mixed = self._create_mixed_stacks()
        self._terms: dict[Tensor, list[Expr]] = defaultdict(list)

    def _create_mixed_stacks(self) -> list[Stack]:
        """The list ends with one stack for each level."""
        levels = [(level, level.broadcasts) for level in self._linear.partitions.levels]
        return _create_stacks(self._builder, "mixed", self._y, levels)

    def _get_bias_stack(self) -> Stack:
        return self._mixed[-1]

    def weights(self, name: str, levels: Iterable[Level]) -> tuple[Tensor, ...]:
        """The program's next input, as a part for each level."""
        slots = [_create_slot_dims(level.permutations, level.pools, level.broadcasts) for level in levels]
        return self._builder.weight(
            name, [(*slot_dims, *self._finite.weight_dims) for slot_dims in slots], self._channels
        )

    def add(self, number: int, level: Level, pool: Stack, weight: Tensor) -> None:
        """Mix pools into the broadcasts of the basis's level with this number."""
        finite, stack = self._finite, self._mixed[number - len(self._linear.partitions.levels)]
        transformed = replace(pool, tensor=finite.transform_input(pool.tensor))
        mix = partial(_build_mix_terms, finite, level, transformed, finite.transform_weight(weight), stack)
        self._terms[stack.tensor] += finite.transform_output(stack.tensor, mix)

    def add_bias(self) -> None:
        stack = self._get_bias_stack()
        self._terms[stack.tensor].append(_build_bias(self._builder, self._linear.bias, stack))

    def result(self) -> Tensor:
        mixed, terms = self._mixed, self._terms
        for number, stack in reversed(list(enumerate(mixed))):
            self._builder.define(stack.tensor, add(*terms[stack.tensor]))
            for slot, (target, broadcast_indices) in enumerate(
                _locate_sources(self._y, stack, mixed[:number]) if number else []
            ):
                terms[target.tensor].append(
                    scatter(target, (*get_stack_indices(stack), *broadcast_indices), stack.load_slot(slot))
                )
        return self._y


def lower_linear(
    builder: Builder,
    x: Tensor,
    linear: LinearBasis,
    channels: int,
    reduce: Reduction,
    bias: bool,
    extra_reductions: tuple[Reduction, ...] = (),
) -> Tensor:
    """Add the layer to a program, with the inputs weight [basis, in, out] and bias [bias basis, out].

    Each of `extra_reductions` then takes a weight for only the basis elements that pool.
    """
    mixing = Mixing(builder, linear, x.dims[-1], channels, get_finite_reduction(reduce))

    def mix(name: str, basis: PartitionBasis, reduction: Reduction) -> None:
        levels = {number: level for number, level in enumerate(basis.levels) if level.pools}
        weights, pools = (
            mixing.weights(name, levels.values()),
            _build_pools(builder, x, levels.values(), reduction),
        )
        for (number, level), pool, weight in zip(levels.items(), pools[-len(levels) :], weights, strict=True):
            mixing.add(number, level, pool, weight)

    mix("weight", linear.partitions, reduce)
    if bias:
        mixing.add_bias()
    for reduction in extra_reductions:
        mix(f"weight_{reduction}", linear.partitions.pooling, reduction)
    return mixing.result()


def get_finite_reduction(reduce: Reduction) -> Reduce:
    """Finite axes are only ever mixed linearly."""
    return "sum" if reduce == "sum" else "mean"


def _build_pools(builder: Builder, x: Tensor, levels: Iterable[Level], reduce: Reduction) -> list[Stack]:
    pools = _create_stacks(builder, "pool", x, [(level, level.pools) for level in levels])
    for number, stack in enumerate(pools[1:], start=1):
        # A maximum of maxima would not divide its gradient evenly among all the ties.
        larger = pools[: number if reduce in ("mean", "sum") else 1]
        pooled = []
        for slot, (source, over) in enumerate(_locate_sources(x, stack, larger)):
            if reduce in ("mean", "sum"):
                value = (reduce_mean if reduce == "mean" else reduce_sum)(over, source)
            else:
                value = lower_extremum(builder, source, over, reduce)
            pooled.append(scatter(stack.load_slot(slot), get_stack_indices(stack), value))
        builder.define(stack.tensor, add(*pooled))
    return pools


def _build_bias(builder: Builder, basis: LinearBasis, stack: Stack) -> Expr:
    finite = FiniteMixing(builder, basis, tuple(map(create_bias_strategy, basis.finite)))
    channel = stack.tensor.indices[-1]
    (bias,) = builder.weight(
        "bias", [(*_create_slot_dims(stack.patterns), *finite.weight_dims)], (channel.dim,)
    )
    offset = finite.transform_weight(bias)
    return finite.contract(
        stack.tensor, (), lambda _, points: load_at_points(offset, points, (stack.slot, channel))
    )


def get_dynamic_indices(tensor: Tensor) -> tuple[Index, ...]:
    return tuple(index for index in tensor.indices if index.dim.kind == DimKind.DYNAMIC)


def _create_slot_dims(*choices: tuple[object, ...]) -> tuple[Dim, ...]:
    return tuple(Dim(DimKind.STACK, len(choice)) for choice in choices)


def get_stack_indices(stack: Stack) -> tuple[Index, ...]:
    return tuple(index for index in stack.tensor.indices if index != stack.slot)


def _create_stacks(
    builder: Builder, name: str, full_tensor: Tensor, levels: list[tuple[Level, tuple[Pattern, ...]]]
) -> list[Stack]:
    """The whole tensor, then a stack for each level that keeps less than all of it."""
    order = len(get_dynamic_indices(full_tensor))
    identity = Pattern(tuple(range(order)), tuple(range(order)))
    if len(levels[0][0].axes) == order:
        (identity,) = levels.pop(0)[1]
    stacks = [Stack(full_tensor, (identity,), identity.kept)]
    return stacks + [create_stack(builder, name, full_tensor, level, patterns) for level, patterns in levels]


def create_stack(
    builder: Builder, name: str, full_tensor: Tensor, level: Level, patterns: tuple[Pattern, ...]
) -> Stack:
    points = [dim for dim in full_tensor.dims if dim.kind == DimKind.STATIC]
    slots = _create_slot_dims(patterns) if len(patterns) > 1 else ()
    dims = (BATCH, *builder.axis_dims(level.axes), *points, *slots, full_tensor.dims[-1])
    return Stack(builder.tensor(f"{name}{len(level.axes)}", dims), patterns, tuple(range(len(level.axes))))


def _locate_sources(
    full_tensor: Tensor, stack: Stack, larger: list[Stack]
) -> list[tuple[Load, tuple[Index, ...]]]:
    """For each pattern, where to read it in a larger stack, and the indices that are left to pool."""
    sources = []
    for pattern in stack.patterns:
        options = [
            (parent, slot, candidate)
            for parent in reversed(larger)
            for slot, candidate in enumerate(parent.patterns)
            if candidate.yields(pattern)
        ]
        parent, slot, candidate = max(options, key=lambda option: len(option[2].dropped))
        index_of = create_block_indices(full_tensor, pattern, stack)
        kept = tuple(index_of[pattern.blocks[candidate.blocks.index(block)]] for block in candidate.kept)
        remaining = tuple(index for index in index_of.values() if index in kept and index not in stack.kept)
        sources.append((parent.load(kept, stack.points, slot, stack.tensor.indices[-1]), remaining))
    return sources


def create_block_indices(full_tensor: Tensor, pattern: Pattern, stack: Stack) -> dict[int, Index]:
    """An index for each block of the pattern: the stack's own for a kept block, else a new one."""
    index_of = dict(zip(pattern.kept, stack.kept, strict=True))
    used_names = {index.name for index in stack.tensor.indices}
    seen: dict[Index, Subscript] = {}
    for original, block in zip(get_dynamic_indices(full_tensor), pattern.blocks, strict=True):
        if block not in index_of:
            fresh = create_fresh_indices([original], used_names, seen)[original]
            assert isinstance(fresh, Index)
            index_of[block] = fresh
        seen[original] = index_of[block]
    return index_of


def _build_mix_terms(
    finite: FiniteMixing, level: Level, pool: Stack, weight: Tensor, template: Stack, target: Tensor
) -> list[Expr]:
    stack = replace(template, tensor=target)
    inner = [index for index in (pool.slot, pool.tensor.indices[-1]) if isinstance(index, Index)]
    renaming = create_fresh_indices(inner, {index.name for index in target.indices}, {})
    slot, channel = rename_subscripts((pool.slot, inner[-1]), renaming)
    assert isinstance(channel, Index)

    def build_product(number: int, inputs: Points, weights: Points) -> Expr:
        return mul(
            pool.load((stack.kept[t] for t in level.permutations[number]), inputs, slot, channel),
            load_at_points(weight, weights, (number, slot, stack.slot, channel, target.indices[-1])),
        )

    summed = tuple(index for index in (slot, channel) if isinstance(index, Index))
    return [
        finite.contract(target, summed, partial(build_product, number))
        for number in range(len(level.permutations))
    ]
