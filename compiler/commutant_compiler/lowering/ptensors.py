"""Messages between P-tensors as pool, mix and broadcast, over tables that are made for each graph.

A map pools over the source's domain, then over the overlap, and broadcasts over the overlap, then over the
target's domain. Channels are mixed between any two of these steps, wherever there are the fewest rows.
Factors that end on the same rows are stacked in slots, and mixed by one product.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from commutant_compiler.basis.ptensors import BasisBlock, MapFactor, PTensorBasis
from commutant_compiler.ir.algebra import ONE, ZERO, add, mul, reduce_sum
from commutant_compiler.ir.nodes import (
    BATCH,
    BATCH_INDEX,
    ConstantArray,
    Dim,
    DimKind,
    Expr,
    Index,
    IndexTable,
    Load,
    Tensor,
)
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.linear import Reduce
from commutant_compiler.lowering.tables import Aggregate, Rows, aggregate_rows, compute_mean_scale
from commutant_compiler.types.families import Copies, Domains, Family, Labels, Link, Pairs, Role, Side, Tuples
from commutant_compiler.types.groups import Factor

MatmulPlacement = Literal["source", "overlap", "target"]
Slots = tuple[Labels, ...]
Term = Callable[[Tensor], Expr]  # a value, in terms of the indices of the tensor that it is given
SIZE, SLOT = 2, 3  # the last columns of a link

# Domains per node in a sparse graph, such as a molecule. Only `select_matmul_placement` uses it.
DOMAINS_PER_NODE = {"nodes": 1, "listed": 2.2, "paths": 1.5, "stars": 1.5, "cycles": 0.12}
EDGES_PER_NODE, DEFAULT_DOMAINS_PER_NODE, TYPICAL_SIZE = 1.1, 0.2, 6
OVERLAP_COST_FACTOR = 1.25  # mixing there takes one more pass over a table


@dataclass(frozen=True)
class Messages:
    """A layer without its channels. With no `pairs`, each domain is its own only source."""

    source: Family
    in_order: int
    target: Family
    out_order: int
    pairs: Pairs | None
    basis: PTensorBasis
    reduce: Reduce
    aggregate: Aggregate
    sites: tuple[MatmulPlacement, ...]  # where each block of the basis is mixed
    bias: bool


def select_matmul_placement(
    source: Family, target: Family, aggregate: Aggregate, block: BasisBlock
) -> MatmulPlacement:
    (sources, in_size), (targets, out_size) = (
        _estimate_domain_statistics(source),
        _estimate_domain_statistics(target),
    )
    overlap = min(in_size, out_size)
    pairs = max(sources * in_size * targets * out_size / overlap, min(sources, targets))
    rows: dict[MatmulPlacement, float] = {
        "target": (pairs if aggregate in ("max", "min") else targets)
        * out_size ** block.broadcasts[0].shared,
        "source": sources * in_size ** block.pools[0].shared,
        "overlap": OVERLAP_COST_FACTOR * pairs * overlap**block.copied,
    }
    return min(rows, key=rows.__getitem__)


def _estimate_domain_statistics(family: Family) -> tuple[float, int]:
    """The typical number of domains per node of `family`, and their size."""
    size = min(max(TYPICAL_SIZE, family.least), family.greatest)
    return DOMAINS_PER_NODE.get(family.kind, EDGES_PER_NODE if size <= 2 else DEFAULT_DOMAINS_PER_NODE), size


def create_index_set_dim(axis: str) -> Dim:
    return Dim(DimKind.DYNAMIC, None, axis)


@dataclass(frozen=True)
class _Endpoint:
    """The tuples of some domains, and the role of those domains in the pairs.

    With `permutations`, it is a whole P-tensor, whose indices a table permutes in another way for each slot.
    """

    domains: Domains
    role: Role
    order: int
    permutations: Slots = ()

    def fold_permutations(self, slots: Slots) -> _Endpoint:
        """A stack of the whole tensor's transposes need not be stored."""
        return replace(self, permutations=slots) if slots[1:] and len(slots[0]) == self.order else self


class MessageLowering:
    """`axes` gathers the sets of tuples and the tables that the statements need."""

    def __init__(self, builder: Builder, messages: Messages) -> None:
        self._builder, self._messages = builder, messages
        self.axes: dict[str, Factor] = {}
        pairs = messages.pairs
        flipped = pairs is not None and pairs.left != messages.source
        self._source_side: Side = "right" if flipped else "left"
        side: Side = "left" if flipped else "right"
        self._target_role: Role = side
        self._target: Domains = messages.target
        if pairs and messages.aggregate in ("max", "min"):
            # The extremum is elementwise, so each pair's entire message must be materialized.
            self._target = Copies(f"{pairs.name}_{side}", messages.target.greatest, pairs, side)
            self._target_role = "left_copy" if flipped else "right_copy"
        self._cache: dict[object, Tensor] = {}
        self._pending: dict[tuple[_Endpoint, Slots], tuple[Tensor, list[Expr]]] = {}

    def lower(self, x: Tensor, channels: int) -> Tensor:
        """Add the layer, with the inputs weight [basis, in, out] and bias [bias basis, out]."""
        builder, messages = self._builder, self._messages
        self._x, self._out = x, create_channel_dim(channels)
        self._register_dim(messages.source, 0)
        self._register_dim(messages.target, 0)
        basis_blocks = messages.basis.basis_blocks
        leading: list[tuple[Dim, ...]] = [
            (_create_slot_dim(r.pools), _create_slot_dim(r.broadcasts)) for r in basis_blocks
        ]
        weights = builder.weight("weight", leading, (x.dims[-1], self._out))
        for block, placement, weight in zip(basis_blocks, messages.sites, weights, strict=True):
            self._lower_block(block, placement, weight)
        for (end, slots), (tensor, terms) in list(self._pending.items()):
            if end.role == "own":
                builder.define(tensor, add(*terms))
                del self._pending[end, slots]
        if messages.aggregate != "sum" and messages.pairs:
            combined = self._aggregate_sources(self._broadcast(self._target))
            self._add_term(
                self._get_target(messages.out_order, messages.target),
                self._identity,
                _create_identity_term(combined),
            )
        if messages.bias:
            slots = _get_slots(messages.basis.bias)
            (bias,) = builder.weight("bias", [(_create_slot_dim(slots),)], (self._out,))
            self._add_term(
                self._get_target(0, messages.target), slots, lambda y: bias[_get_slot(y), y.indices[-1]]
            )
        return self._broadcast(messages.target)

    @property
    def _identity(self) -> Slots:
        return (tuple(range(self._messages.out_order)),)

    def _get_target(self, order: int, domains: Domains | None = None) -> _Endpoint:
        return _Endpoint(domains or self._target, self._target_role, order)

    def _lower_block(self, block: BasisBlock, placement: MatmulPlacement, weight: Tensor) -> None:
        messages, copied = self._messages, block.copied
        start = _Endpoint(messages.source, self._source_side, block.pools[0].shared)
        end, slots = self._get_target(block.broadcasts[0].shared), _get_slots(block.broadcasts)
        if messages.pairs and placement != "source":
            start = start.fold_permutations(_get_slots(block.pools))
        if messages.pairs and placement != "target":
            end = end.fold_permutations(slots)
        pooled = self._x if start.permutations else self._pool_input(start.order, _get_slots(block.pools))
        if not messages.pairs:
            self._add_term(end, slots, partial(_mix_channels, pooled, weight))
            return
        middle = _Endpoint(messages.pairs, "own", copied)
        # One table would have a row for each combination of the blocks that either side sums alone.
        endpoints = [start, middle, end]
        if placement != "overlap" and copied in (start.order, end.order):
            endpoints.remove(middle)
        transfers = list(itertools.pairwise(endpoints))
        before = {"source": 0, "overlap": 1, "target": len(transfers)}[placement]
        for read, written in transfers[:before]:
            key = (pooled, read, written, copied)
            if key not in self._cache:
                stack = self._create_stack("shared", written, len(block.pools), self._x.dims[-1])
                self._cache[key] = self._builder.define(
                    stack, self._transfer(pooled, read, written, copied, stack)
                )
            pooled = self._cache[key]
        term: Term = partial(_mix_channels, pooled, weight)
        for read, written in transfers[before:]:
            if read == middle:
                self._broadcast_from_overlap(read, written, slots, term)
                return
            stack = self._create_stack("mixed", read, len(slots), self._out)
            term = partial(self._transfer, self._builder.define(stack, term(stack)), read, written, copied)
        self._add_term(end, slots, term)

    def _broadcast_from_overlap(self, middle: _Endpoint, end: _Endpoint, slots: Slots, term: Term) -> None:
        """Sum the terms with equal broadcasts on the overlaps, and transfer that sum once."""
        # The slots are the same patterns for any end, so the end's order joins the key.
        keyed = tuple((end.order, *labels) for labels in slots)
        first = (middle, keyed) not in self._pending
        stack = self._add_term(middle, keyed, term)
        if first:
            self._add_term(end, slots, partial(self._transfer, stack, middle, end, middle.order))

    def _add_term(self, end: _Endpoint, slots: Slots, term: Term) -> Tensor:
        """Add a term to the stack of these broadcasts, which is defined once it has them all."""
        if end.permutations:
            end, slots = replace(end, permutations=()), self._identity
        if (end, slots) not in self._pending:
            self._pending[end, slots] = (self._create_stack("spread", end, len(slots), self._out), [])
        stack, terms = self._pending[end, slots]
        terms.append(term(stack))
        return stack

    def _pool_input(self, order: int, slots: Slots) -> Tensor:
        """The input, pooled over its own domains."""
        messages = self._messages
        if order == messages.in_order and slots == (tuple(range(order)),):
            return self._x
        if (order, slots) not in self._cache:
            table = self._link_domain(messages.source, messages.in_order, order, slots)
            stack = self._create_stack(
                "pool", _Endpoint(messages.source, "own", order), len(slots), self._x.dims[-1]
            )
            rows = Rows(table, {1: stack.indices[1]} | ({SLOT: stack.indices[2]} if slots[1:] else {}))
            scale = self._load_mean_scale(
                rows, [len(set(labels)) - order for labels in slots], _get_slot(stack)
            )
            value = rows.total(mul(scale, self._x[BATCH_INDEX, rows[0], stack.indices[-1]]))
            self._cache[order, slots] = self._builder.define(stack, value)
        return self._cache[order, slots]

    def _broadcast(self, domains: Domains) -> Tensor:
        """The sum of all the pending stacks, each broadcast over these domains."""
        full_order = self._messages.out_order
        own = (self._get_target(full_order, domains), self._identity)
        self._add_term(*own, lambda _: ZERO)
        y, terms = self._pending.pop(own)
        for (end, slots), (stack, parts) in self._pending.items():
            self._builder.define(stack, add(*parts))
            rows = Rows(self._link_domain(domains, full_order, end.order, slots), {0: y.indices[1]})
            slot = rows[SLOT] if slots[1:] else 0
            terms.append(rows.total(_load_stack(stack, rows[1], slot, y.indices[-1])))
        self._pending.clear()
        return self._builder.define(y, add(*terms))

    def _aggregate_sources(self, summed: Tensor) -> Tensor:
        """The mean over each target's sources from their sum, or the extreme of each pair's message."""
        messages, (labels,) = self._messages, self._identity
        assert messages.pairs
        y = self._create_stack("combined", self._get_target(len(labels), messages.target), 1, self._out)
        if isinstance(self._target, Copies):
            ends = (
                _Endpoint(self._target, "own", len(labels)),
                _Endpoint(messages.target, "original", len(labels)),
            )
            rows = Rows(self._create_link(self._target, ends, ((labels, labels),)), {1: y.indices[1]})
            message = summed[BATCH_INDEX, rows[0], y.indices[-1]]
            return aggregate_rows(self._builder, y, rows, message, messages.aggregate)
        table, read = self._link_pairs(
            _Endpoint(messages.source, self._source_side, 0), self._get_target(0), 0
        )
        counted = Rows(table, {1 - read: Index("i", table.dims[1 - read])})
        scales = compute_mean_scale(self._builder, counted).tensor
        scale: Expr = scales[BATCH_INDEX, y.indices[1], 0] if not labels else ONE
        if labels:
            rows = Rows(self._link_domain(messages.target, len(labels), 0, (labels,)), {0: y.indices[1]})
            each = self._builder.tensor("share", (*y.dims[:-1], create_channel_dim(1)))
            self._builder.define(each, rows.total(scales[BATCH_INDEX, rows[1], 0]))
            scale = each[BATCH_INDEX, y.indices[1], 0]
        return self._builder.define(y, mul(scale, summed[y.indices]))

    def _transfer(self, stack: Tensor, read: _Endpoint, written: _Endpoint, copied: int, y: Tensor) -> Expr:
        """A stack, transferred across the pairs, in terms of the indices of `y`."""
        table, column = self._link_pairs(read, written, copied)
        rows = Rows(table, {1 - column: y.indices[1]} | ({SLOT: y.indices[2]} if read.permutations else {}))
        scale = self._load_mean_scale(rows, [read.order - copied], 0)
        slot = rows[SLOT] if written.permutations else _get_slot(y)
        return rows.total(mul(scale, _load_stack(stack, rows[column], slot, y.indices[-1])))

    def _link_pairs(self, read: _Endpoint, written: _Endpoint, copied: int) -> tuple[IndexTable, int]:
        """A table over the pairs, and the column to read. The reverse direction uses the same table."""
        assert self._messages.pairs
        first, second = sorted((read, written), key=lambda end: end.role)
        extra_labels = range(first.order, first.order + second.order - copied)
        slots = itertools.product(
            first.permutations or [tuple(range(first.order))],
            [
                tuple((*range(copied), *extra_labels)[block] for block in blocks)
                for blocks in second.permutations or [tuple(range(second.order))]
            ],
        )
        return self._create_link(self._messages.pairs, (first, second), tuple(slots)), int(read != first)

    def _link_domain(self, domains: Domains, full_order: int, order: int, slots: Slots) -> IndexTable:
        ends = (_Endpoint(domains, "own", full_order), _Endpoint(domains, "own", order))
        return self._create_link(domains, ends, tuple((labels, tuple(range(order))) for labels in slots))

    def _create_link(
        self, over: Domains, ends: tuple[_Endpoint, _Endpoint], slots: tuple[tuple[Labels, Labels], ...]
    ) -> IndexTable:
        self._register_dim(over, 0)
        link = Link(over=over, roles=(ends[0].role, ends[1].role), slots=slots)
        name = f"{over.name}_link{zlib.crc32(repr((link.roles, slots)).encode()):08x}"
        dims = (
            *(self._register_dim(end.domains, end.order) for end in ends),
            Dim(DimKind.STATIC, over.greatest + 1),
        )
        self.axes[name] = link
        return IndexTable(
            name, (*dims, _create_slot_dim(slots)) if slots[1:] else dims, length=create_index_set_dim(name)
        )

    def _register_dim(self, domains: Domains, order: int) -> Dim:
        if order or not isinstance(domains, Family) or domains.is_searched:
            self.axes[domains.axis(order)] = Tuples(domains=domains, order=order)
        return create_index_set_dim(domains.axis(order))

    def _create_stack(self, name: str, end: _Endpoint, slots: int, channel: Dim) -> Tensor:
        stacked = (Dim(DimKind.STACK, slots),) if slots > 1 else ()
        return self._builder.tensor(
            name, (BATCH, self._register_dim(end.domains, end.order), *stacked, channel)
        )

    def _load_mean_scale(self, rows: Rows, summed: list[int], slot: Index | int) -> Expr:
        """The factor that turns each slot's sum over `summed` indices into a mean, by domain size."""
        if self._messages.reduce == "sum" or not any(summed):
            return ONE
        sizes = rows.table.dims[SIZE]
        data = ConstantArray(
            f"shares {sizes.size} {summed}", partial(_compute_mean_scales, sizes.extent({}), summed)
        )
        if data not in self._cache:
            self._cache[data] = replace(
                self._builder.tensor("shares", (sizes, _create_slot_dim(summed))), data=data
            )
        return self._cache[data][rows[SIZE], slot]


def _compute_mean_scales(count: int, summed: list[int]) -> np.ndarray:
    return np.maximum(np.arange(count), 1.0)[:, None] ** -np.array(summed, float)


def _get_slots(factors: tuple[MapFactor, ...]) -> Slots:
    return tuple(factor.blocks for factor in factors)


def _create_slot_dim(choices: Sized) -> Dim:
    return Dim(DimKind.STACK, len(choices))


def _get_slot(stack: Tensor) -> Index | int:
    return stack.indices[2] if len(stack.dims) == 4 else 0


def _load_stack(stack: Tensor, row: Index, slot: Index | int, channel: Index) -> Load:
    return stack[(BATCH_INDEX, row, *([slot] if len(stack.dims) == 4 else []), channel)]


def _create_identity_term(tensor: Tensor) -> Term:
    return lambda y: tensor[y.indices]


def _mix_channels(pooled: Tensor, weight: Tensor, y: Tensor) -> Expr:
    channel = Index("inner_channel", pooled.dims[-1])
    slots = [Index("inner_slot", dim) for dim in pooled.dims[2:-1]]
    slot = slots[0] if slots else 0
    product = mul(
        _load_stack(pooled, y.indices[1], slot, channel), weight[slot, _get_slot(y), channel, y.indices[-1]]
    )
    return reduce_sum((*slots, channel), product)
