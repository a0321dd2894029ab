"""Families of subgraphs, and the axes that their P-tensors lie on.

A P-tensor of order k on each domain of a family is one value on an axis whose items are (domain, k of its
vertices), domain after domain. So channel-wise layers, joins and norms need not know about subgraphs.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Literal

from commutant_compiler.types.groups import Graph, Group
from commutant_compiler.types.index_sets import IndexSet, PerGraphSet, get_edge_inputs, get_node_axis

MAX_FAMILY_ORDER = 3
MAX_DOMAIN_SIZE = 2**16

Shape = Literal["paths", "stars", "cliques", "cycles"]
Side = Literal["left", "right"]
Role = Literal["own", "left", "right", "left_copy", "right_copy", "original"]
Labels = tuple[int, ...]


@dataclass(frozen=True)
class Domains:
    """Sets of at most `greatest` vertices. `name` is the axis that has one item for each."""

    name: str
    greatest: int

    def axis(self, order: int) -> str:
        return f"{self.name}_{order}" if order else self.name


@dataclass(frozen=True)
class Family(Domains):
    """The nodes, the `listed` edges or the `domains` of the sparse input `over`, or matches in its graph.

    The colors of a `template` are the labels that the input `labelled_by`, and the edges, must have.
    """

    kind: Shape | Literal["nodes", "listed", "domains", "template"]
    least: int
    over: str = ""
    template: Graph | None = None
    labelled_by: str = ""
    edge_labelled: bool = False

    @property
    def is_searched(self) -> bool:
        return self.kind not in ("nodes", "listed", "domains")

    @property
    def sizes(self) -> range:
        return range(self.least, self.greatest + 1)

    def build_template(self, size: int) -> Graph:
        """Return the graph that each subgraph with `size` vertices induces, in the search's vertex order."""
        if self.template:
            return self.template
        edges = {
            "stars": [(0, leaf) for leaf in range(1, size)],
            "cliques": list(itertools.combinations(range(size), 2)),
            "cycles": [*itertools.pairwise(range(size)), (0, size - 1)],
        }.get(self.kind, list(itertools.pairwise(range(size))))
        return Graph(size, tuple(sorted(edges)), (0,) * size, (0,) * len(edges))


@dataclass(frozen=True)
class Pairs(Domains):
    """The overlaps of the pairs that share `least` vertices or, if `inside`, all those of one of the two."""

    left: Family
    right: Family
    least: int
    inside: bool

    @property
    def nested(self) -> bool:
        """Whether one domain of each pair lies inside the other."""
        return self.inside or self.least >= self.greatest

    @staticmethod
    def of(source: Family, target: Family, least: int, inside: bool) -> Pairs:
        """The result is symmetric in `source` and `target`, so both directions share their tables."""
        left, right = sorted((source, target), key=lambda family: family.name)
        greatest = min(left.greatest, right.greatest)
        if greatest == 1:
            inside = False
        rule = "inside" if inside else f"share{least}" if least > 1 else "meet"
        return Pairs(f"{left.name}_{rule}_{right.name}", greatest, left, right, least, inside)


@dataclass(frozen=True)
class Copies(Domains):
    """One side's domain, once for each pair."""

    pairs: Pairs
    side: Side


@dataclass(frozen=True)
class Occurrences(Domains):
    """The subgraphs of one family that have `greatest` vertices."""

    family: Family


@dataclass(frozen=True, kw_only=True)
class Tuples(PerGraphSet):
    """Each domain's tuples of `order` vertices, in row-major order."""

    domains: Domains
    order: int


@dataclass(frozen=True, kw_only=True)
class Link(IndexSet):
    """The rows of a table (tuple, tuple, size of the domain, slot), which joins two sets of tuples.

    A slot has a label for each index of either tuple. It has a row for each domain of `over` and each way
    to give the labels vertices of that domain. `roles` identifies the domain of each tuple.
    """

    over: Domains
    roles: tuple[Role, Role]
    slots: tuple[tuple[Labels, Labels], ...]


@dataclass(frozen=True, kw_only=True)
class TupleLayout(IndexSet):
    """The rows of a table (tuple, occurrence, *its positions in the template)."""

    occurrences: Occurrences
    order: int


def create_node_family(axis: str) -> Family:
    return Family(axis, 1, "nodes", 1)


def get_tuple_family(group: Group, axis: str) -> tuple[Family, int] | None:
    """Return the family and order of the P-tensors on `axis`, or None if it has none."""
    factor = group[axis]
    if isinstance(factor, Tuples):
        return (factor.domains, factor.order) if isinstance(factor.domains, Family) else None
    nodes, edges = get_node_axis(group), get_edge_inputs(group).get(axis)
    if axis == nodes:
        return create_node_family(axis), 0
    if edges and edges.ends[:2] == (nodes, nodes):
        return Family(axis, 2, "listed", 1, axis), 0
    return next(((family, 0) for family in list_families(group) if family.name == axis), None)


def _list_domains(group: Group) -> list[Domains]:
    return list(dict.fromkeys(factor.domains for _, factor in group.factors if isinstance(factor, Tuples)))


def has_families(group: Group) -> bool:
    return bool(_list_domains(group))


def list_families(group: Group) -> list[Family]:
    return sorted((d for d in _list_domains(group) if isinstance(d, Family)), key=lambda family: family.name)


def list_pairings(group: Group) -> list[Pairs]:
    return sorted((d for d in _list_domains(group) if isinstance(d, Pairs)), key=lambda pairs: pairs.name)
