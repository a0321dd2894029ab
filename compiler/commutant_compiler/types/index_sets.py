"""Axes that a sparse graph adds to the group: its edges, the graphs of a batch, and sets derived from them.

Each is an ordinary axis of dynamic size, so channel-wise layers and joins need not know about it. Tables
of integers link it to the other axes, and relabeling those only rewrites the tables.
"""

from __future__ import annotations

from dataclasses import dataclass

from commutant_compiler.types.groups import Axes, Group, Symmetric

GRAPHS = "graphs"
SUBGRAPHS = "subgraphs"  # the argument that contains the result of `FindSubgraphs`
# The endpoint of each of two relations at a shared node: 0 for the source, 1 for the target.
ENDPOINT_PAIRS = ((0, 0), (1, 1), (0, 1), (1, 0))


@dataclass(frozen=True)
class Derivation:
    """How the runtime derives a set from `sources`. See `commutant.execution.sparse.derived`."""

    operation: str
    sources: Axes
    options: tuple[int | str, ...] = ()


@dataclass(frozen=True)
class IndexSet(Symmetric):
    """An unordered set that the input graph determines."""

    derivation: Derivation | None = None


@dataclass(frozen=True)
class Edges(IndexSet):
    """The entries of a sparse tensor over `ends`: source, target and optionally relation.

    Its table has the columns (edge, *ends). An input that is not `valued` holds ones, unless it is
    `weighted` and the call passes its weights.
    """

    ends: Axes = ()
    valued: bool = False
    weighted: bool = False


@dataclass(frozen=True)
class Graphs(IndexSet):
    """The graphs of a batch, which partition the elements of the axis `nodes`."""

    nodes: str = ""


@dataclass(frozen=True)
class EndpointView:
    """Selected endpoint `columns` of an edge set, optionally restricted to its loops."""

    edges: str
    columns: tuple[int, ...]
    loops_only: bool = False


@dataclass(frozen=True)
class UniqueKeys(IndexSet):
    """The distinct rows of some views. Its table is (cell, *row), and each view has a part (edge, cell)."""

    views: tuple[EndpointView, ...] = ()


@dataclass(frozen=True)
class PerGraphSet(IndexSet):
    """A set whose elements each lie in one graph of a batch. So do those of the axis that it `stands_for`."""

    stands_for: str = ""


def format_rows_key(axis: str) -> str:
    return f"{axis}_rows"


def format_origin_key(axis: str) -> str:
    """Return the key of the table (derived edge, original edge)."""
    return f"{axis}_origin"


def format_part_key(axis: str, number: int) -> str:
    """Return the key of auxiliary table `number` of a derived set."""
    return f"{axis}_part{number}"


def format_membership_key(axis: str) -> str:
    """Return the key of the table (element of `axis`, its graph)."""
    return f"{axis}_graph"


def is_sparse(group: Group) -> bool:
    return any(isinstance(factor, IndexSet) for _, factor in group.factors)


def get_declared_group(group: Group) -> Group:
    """Return `group` without its index sets."""
    return Group(tuple((axis, factor) for axis, factor in group.factors if not isinstance(factor, IndexSet)))


def get_edge_sets(group: Group) -> dict[str, Edges]:
    return {axis: factor for axis, factor in group.factors if isinstance(factor, Edges)}


def get_edge_inputs(group: Group) -> dict[str, Edges]:
    return {axis: edges for axis, edges in get_edge_sets(group).items() if not edges.derivation}


def get_node_axis(group: Group) -> str:
    graphs = group[GRAPHS]
    assert isinstance(graphs, Graphs)
    return graphs.nodes


def get_unbatched_sets(group: Group, axes: Axes) -> Axes:
    """Return the node or edge `axes` that `batch` does not assign to graphs, as for a second node type."""
    sets = {name for axis, edges in get_edge_sets(group).items() for name in (axis, *edges.ends[:2])}
    return tuple(axis for axis in axes if axis in sets and not select_per_graph_axes(group, (axis,)))


def select_per_graph_axes(group: Group, axes: Axes) -> Axes:
    """Return the `axes` whose elements each belong to one graph of a batch."""
    if not is_sparse(group):
        return ()
    nodes = get_node_axis(group)
    owned = {GRAPHS, nodes, *(axis for axis, edges in get_edge_sets(group).items() if nodes in edges.ends)}
    owned |= {
        name for axis, f in group.factors if isinstance(f, PerGraphSet) for name in (axis, f.stands_for)
    }
    return tuple(axis for axis in axes if axis in owned)


def get_argument_name(group: Group, axis: str, part: str) -> str:
    """Return the argument name `edge_<part>` for the first sparse input, as in PyG, else `<axis>_<part>`."""
    return f"{'edge' if axis == next(iter(get_edge_inputs(group))) else axis}_{part}"
