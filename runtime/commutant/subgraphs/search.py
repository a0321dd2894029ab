"""The domains of each family in one graph, and the pairs of them that overlap."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from commutant.environment import get_environment
from commutant.subgraphs.arrays import Ints, convert_to_integers, get_loops, get_maximum, repeat_elements, xp
from commutant_compiler.types.families import Family, Pairs

MAX_STEPS = 2**29  # of one search
MAX_MEMBERS = 2**25  # the vertices of all the subgraphs of one family
MAX_PAIRS = 2**25
MAX_ROWS = 2**27  # of one P-tensor or table


class TooManySubgraphs(ValueError):
    """A graph has more subgraphs or overlaps than the stated limits."""


@dataclass(frozen=True, eq=False)
class Sets:
    """The vertices of each set, one set after another."""

    sizes: Ints
    members: Ints

    @cached_property
    def starts(self) -> Ints:
        return get_loops().compute_starts(self.sizes, 1)


@dataclass(eq=False)
class Subgraphs:
    """Searches lazily for entries that are missing from `domains` or `pairs`. Arrays are contiguous int64.

    `edges` has [2, count] for each sparse input, `labels` has the inputs that templates name, and `extents`
    has the sizes of their axes.
    """

    nodes: int
    edges: Mapping[str, Ints]
    labels: Mapping[str, Ints]
    extents: Mapping[str, int]
    domains: dict[str, Sets] = field(default_factory=dict)
    pairs: dict[str, tuple[Ints, Ints]] = field(default_factory=dict)
    _adjacency_cache: dict[tuple[str, bool], tuple[Ints, ...]] = field(default_factory=dict)

    def get_domains(self, family: Family) -> Sets:
        if family.name not in self.domains:
            self.domains[family.name] = (
                self._search(family) if family.is_searched else self._read_domains(family)
            )
        return self.domains[family.name]

    def get_pairs(self, pairs: Pairs) -> tuple[Ints, Ints]:
        if pairs.name not in self.pairs:
            min_overlap = 0 if pairs.inside else pairs.least
            done, lefts, rights = get_loops().find_overlapping_pairs(
                *self.get_paired_sets(pairs), self.nodes, min_overlap, MAX_STEPS, MAX_PAIRS
            )
            if not done:
                raise TooManySubgraphs(
                    f"the overlaps of {pairs.left.name!r} and {pairs.right.name!r} pass the limit of "
                    f"{MAX_PAIRS:,} pairs or {MAX_STEPS:,} steps. Use smaller families, or pass messages "
                    "through the nodes"
                )
            self.pairs[pairs.name] = lefts, rights
        return self.pairs[pairs.name]

    def get_paired_sets(self, pairs: Pairs) -> tuple[Ints, ...]:
        left, right = self.get_domains(pairs.left), self.get_domains(pairs.right)
        return left.starts, left.members, right.starts, right.members

    def _read_domains(self, family: Family) -> Sets:
        if family.kind == "nodes":
            return Sets(xp.ones(self.nodes, dtype=xp.int64), xp.arange(self.nodes))
        tails, heads = edges = self.edges[family.over]
        if family.kind == "listed":
            distinct = xp.ones((len(tails), 2), dtype=bool)
            distinct[:, 1] = tails != heads
            return Sets(distinct[:, 1] + 1, edges.T[distinct])
        keys, nodes = xp.unique(heads * self.nodes + tails), max(self.nodes, 1)
        owners, members = keys // nodes, keys % nodes
        sizes = xp.bincount(owners, minlength=self.extents[family.name])
        if get_maximum(sizes, 0) > family.greatest:
            raise TooManySubgraphs(
                f"a domain of {family.over!r} has {get_maximum(sizes, 0):,} nodes, "
                f"past the limit of {family.greatest:,}"
            )
        return Sets(sizes, members)

    def _get_adjacency(self, family: Family) -> tuple[Ints, ...]:
        key = (family.over, family.edge_labelled)
        if key not in self._adjacency_cache:
            tails, heads = self.edges[family.over]
            labels = self.labels[family.over] if family.edge_labelled else xp.zeros_like(tails)
            self._adjacency_cache[key] = get_loops().build_adjacency(tails, heads, labels, self.nodes)
        return self._adjacency_cache[key]

    def _search(self, family: Family) -> Sets:
        starts, neighbors, edge_labels = self._get_adjacency(family)
        if family.kind == "cycles":
            done, sizes, members = get_loops().find_cycles(
                starts, neighbors, family.least, family.greatest, MAX_STEPS, MAX_MEMBERS
            )
            _require_done(done, family)
            return Sets(sizes, members)
        labels = self.labels[family.labelled_by] if family.labelled_by else xp.zeros_like(starts[1:])
        counts, parts, capacity = [], [], MAX_MEMBERS
        for size in family.sizes:
            plan, node_order = _get_plan(family, size)
            done, members = get_loops().find_matches(
                starts, neighbors, edge_labels, labels, plan, MAX_STEPS, capacity
            )
            _require_done(done, family)
            parts.append(members if node_order is None else members.reshape(-1, size)[:, node_order].ravel())
            counts.append(len(members) // size)
            capacity -= len(members)
        return Sets(
            repeat_elements(xp.arange(family.least, family.greatest + 1), convert_to_integers(counts)),
            xp.concatenate(parts),
        )


def _require_done(done: bool, family: Family) -> None:
    if not done:
        raise TooManySubgraphs(
            f"the search for {family.name!r} passes the limit of {MAX_STEPS:,} steps or {MAX_MEMBERS:,} "
            "vertices found. Lower the family's greatest size, or use a sparser graph"
        )


@lru_cache(maxsize=256)
def _get_plan(family: Family, size: int) -> tuple[Ints, Ints | None]:
    """The plan for `find_matches`, and each template node's index in it, or None for the identity."""
    rows, node_order = get_environment().get_matching_plan(family, size)
    return convert_to_integers(rows), None if node_order == sorted(node_order) else convert_to_integers(
        node_order
    )
