"""P-tensor messages by hand: gather every map with `index_add_`, concatenate, and apply one Linear.

Its indices are precomputed, and maps with the same pool share its result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from commutant_compiler.basis.ptensors import MapFactor

Domains = list[list[int]]


class _FactorIndices:
    """Joins the entries of one side's P-tensors to the tuples of each overlap, for one leg.

    What ranges over the whole domain is done once for each domain, and only the rest for each pair.
    """

    def __init__(
        self, leg: MapFactor, domains: Domains, overlaps: list[tuple[int, list[int]]], device: torch.device
    ) -> None:
        def compute_offsets(order: int) -> list[int]:
            return [0, *itertools.accumulate(len(domain) ** order for domain in domains)]

        def compute_row(first: int, size: int, indices: Iterable[int]) -> int:
            return first + sum(index * size**power for power, index in enumerate(reversed(list(indices))))

        entries, pools = compute_offsets(len(leg.blocks)), compute_offsets(leg.shared)
        within, across, self.tuples = [], [], 0
        for domain_index, size in enumerate(map(len, domains)):
            for indices in itertools.product(range(size), repeat=leg.shared + leg.whole):
                entry = compute_row(entries[domain_index], size, (indices[block] for block in leg.blocks))
                within.append((entry, compute_row(pools[domain_index], size, indices[: leg.shared])))
        for domain_index, shared in overlaps:
            indices = [domains[domain_index].index(vertex) for vertex in shared]
            for copied in itertools.product(indices, repeat=leg.copied):
                for rest in itertools.product(indices, repeat=leg.shared - leg.copied):
                    across.append(
                        (
                            compute_row(pools[domain_index], len(domains[domain_index]), copied + rest),
                            self.tuples,
                        )
                    )
                self.tuples += 1
        self.entries, self.pools = entries[-1], pools[-1]
        self._within, self._across = (
            torch.tensor(rows, device=device).T.contiguous() for rows in (within, across)
        )
        self._is_identity = leg.blocks == tuple(range(leg.shared))
        self._is_gather = leg.shared == leg.copied

    def pool(self, x: Tensor) -> Tensor:
        if not self._is_identity:
            x = _scatter_add(x.index_select(0, self._within[0]), self._within[1], self.pools)
        x = x.index_select(0, self._across[0])
        return x if self._is_gather else _scatter_add(x, self._across[1], self.tuples)

    def broadcast(self, x: Tensor) -> Tensor:
        x = _scatter_add(
            x if self._is_gather else x.index_select(0, self._across[1]), self._across[0], self.pools
        )
        if self._is_identity:
            return x
        return _scatter_add(x.index_select(0, self._within[1]), self._within[0], self.entries)


def _scatter_add(x: Tensor, rows: Tensor, count: int) -> Tensor:
    return x.new_zeros(count, x.shape[1]).index_add_(0, rows, x)


def create_gathered_layer(
    maps: list[tuple[MapFactor, MapFactor]], sources: Domains, targets: Domains, weight: Tensor
) -> Callable[[Tensor], Tensor]:
    """The layer with `overlap: any`, `reduce: sum` and no bias. `weight` is [maps, in, out]."""
    domains_by_vertex: dict[int, list[int]] = {}
    for domain_index, domain in enumerate(sources):
        for vertex in domain:
            domains_by_vertex.setdefault(vertex, []).append(domain_index)
    pairs = [
        (source, target, [vertex for vertex in sources[source] if vertex in domain])
        for target, domain in enumerate(targets)
        for source in sorted({source for vertex in domain for source in domains_by_vertex.get(vertex, ())})
    ]
    sides = [
        {
            leg: _FactorIndices(leg, domains, [(pair[side], pair[2]) for pair in pairs], weight.device)
            for leg in dict.fromkeys(legs[side] for legs in maps)
        }
        for side, domains in enumerate((sources, targets))
    ]

    def layer(x: Tensor) -> Tensor:
        pooled = {leg: indices.pool(x) for leg, indices in sides[0].items()}
        return torch.cat(
            [sides[1][broadcast].broadcast(pooled[pool]) for pool, broadcast in maps], 1
        ) @ weight.flatten(0, 1)

    return layer
