"""The linear maps between P-tensors on two domains.

Each is a set partition of the input and output indices. A block with both kinds is copied over the overlap.
Any other is pooled or broadcast, over the overlap or over its whole domain. The order of the elements is part
of the checkpoint format.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from commutant_compiler.basis.finite import POOLED_VARIANCE
from commutant_compiler.types.families import Family, Labels, Pairs


@dataclass(frozen=True, order=True)
class MapFactor:
    """One side of a map: each index's block.

    The blocks below `copied` are those of the other side, the others below `shared` range over the overlap,
    and the rest range over the whole domain.
    """

    copied: int
    shared: int
    blocks: Labels

    @property
    def whole(self) -> int:
        return len(set(self.blocks)) - self.shared


@dataclass(frozen=True)
class BasisBlock:
    """Each pool with each broadcast. All the factors of one side have the same `copied` and `shared`."""

    pools: tuple[MapFactor, ...]
    broadcasts: tuple[MapFactor, ...]

    @property
    def size(self) -> int:
        return len(self.pools) * len(self.broadcasts)

    @property
    def copied(self) -> int:
        return self.pools[0].copied


@dataclass(frozen=True)
class PTensorBasis:
    """`basis_blocks` is sorted by decreasing number of copied index blocks."""

    basis_blocks: tuple[BasisBlock, ...]
    bias: tuple[MapFactor, ...]

    @property
    def size(self) -> int:
        return sum(block.size for block in self.basis_blocks)

    def __iter__(self) -> Iterator[tuple[MapFactor, MapFactor]]:
        for block in self.basis_blocks:
            yield from itertools.product(block.pools, block.broadcasts)

    def compute_initial_variances(self) -> list[float]:
        """For each element, the variance of its weights at one input channel."""
        leading = sum(r.size for r in self.basis_blocks if r.copied == self.basis_blocks[0].copied)
        pooled = self.size - leading
        return [1 / leading] * leading + [POOLED_VARIANCE / max(pooled, 1)] * pooled


@lru_cache(maxsize=256)
def build_domain_basis(family: Family, in_order: int, out_order: int) -> PTensorBasis:
    """Return the partition basis within each domain."""
    maps = [
        (pool, broadcast)
        for pool, broadcast in _iter_maps(in_order, out_order)
        if pool.shared == broadcast.shared == pool.copied
    ]
    return PTensorBasis(_group_into_blocks(maps), _list_bias_factors(family, out_order))


@lru_cache(maxsize=256)
def build_message_basis(
    pairs: Pairs, source: Family, target: Family, in_order: int, out_order: int
) -> PTensorBasis:
    """Return all maps or, if `pairs.nested`, a linearly independent subset."""
    maps = list(_iter_maps(in_order, out_order))
    if pairs.nested:
        forward, backward = (
            _create_fit_predicate(pairs, source, target),
            _create_fit_predicate(pairs, target, source),
        )
        maps = [
            (pool, broadcast)
            for pool, broadcast in maps
            if forward(pool, broadcast) or backward(broadcast, pool)
        ]
        # A side that is always the inner one is the overlap, so it can pool without knowing the pairs.
        if not backward(MapFactor(0, 0, ()), MapFactor(0, 0, (0,))):
            maps = [(replace(pool, shared=pool.copied), broadcast) for pool, broadcast in maps]
        if not forward(MapFactor(0, 0, ()), MapFactor(0, 0, (0,))):
            maps = [(pool, replace(broadcast, shared=broadcast.copied)) for pool, broadcast in maps]
    return PTensorBasis(_group_into_blocks(maps), _list_bias_factors(target, out_order))


def _create_fit_predicate(
    pairs: Pairs, inner: Family, outer: Family
) -> Callable[[MapFactor, MapFactor], bool]:
    """Whether some inner and outer domain let every block have a vertex of its own, in or off the overlap.

    Such maps are triangular in the orbits of the pair's symmetries, and the other orbits are empty.
    """

    def fits(on_inner: MapFactor, on_outer: MapFactor) -> bool:
        size = max(on_inner.shared + on_outer.shared - on_inner.copied, inner.least, pairs.least)
        if inner.kind == outer.kind == "cycles":  # no chordless cycle contains another
            size = max(size, outer.least)
            if on_outer.whole:
                return False
        return not on_inner.whole and size <= min(inner.greatest, outer.greatest - on_outer.whole)

    return fits


def _list_bias_factors(family: Family, order: int) -> tuple[MapFactor, ...]:
    return tuple(
        factor
        for factor in _enumerate_factors(order, 0, False)
        if not factor.shared and factor.whole <= family.greatest
    )


def _iter_maps(in_order: int, out_order: int) -> Iterator[tuple[MapFactor, MapFactor]]:
    for copied in reversed(range(min(in_order, out_order) + 1)):
        yield from itertools.product(
            _enumerate_factors(in_order, copied, True), _enumerate_factors(out_order, copied, False)
        )


@cache
def _enumerate_factors(order: int, copied: int, permuted: bool) -> tuple[MapFactor, ...]:
    """Each kind of block is numbered in order of first use, except that copied ones may be `permuted`."""
    factors = []
    for blocks in itertools.product(range(order), repeat=order):
        used = list(dict.fromkeys(blocks))
        if set(used) != set(range(len(used))):
            continue
        for shared in range(copied, len(used) + 1):
            kinds = [range(copied, shared), range(shared, len(used)), *([] if permuted else [range(copied)])]
            if all([block for block in used if block in kind] == list(kind) for kind in kinds):
                factors.append(MapFactor(copied, shared, blocks))
    return tuple(sorted(factors))


def _group_into_blocks(maps: list[tuple[MapFactor, MapFactor]]) -> tuple[BasisBlock, ...]:
    reached: dict[tuple[MapFactor, int], list[MapFactor]] = {}
    for pool, broadcast in maps:
        reached.setdefault((pool, broadcast.shared), []).append(broadcast)
    grouped: dict[tuple[int, tuple[MapFactor, ...]], list[MapFactor]] = {}
    for (pool, _), broadcasts in reached.items():
        grouped.setdefault((pool.shared, tuple(broadcasts)), []).append(pool)
    return tuple(BasisBlock(tuple(pools), broadcasts) for (_, broadcasts), pools in grouped.items())
