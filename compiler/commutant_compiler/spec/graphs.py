"""The graph of an `automorphisms` factor: inline, named, from a file, or a networkx graph."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import Field

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.graph_files import MAX_NODES, read_graph
from commutant_compiler.spec.group_fields import Size, validate_field
from commutant_compiler.spec.options import Options
from commutant_compiler.types.graphs import number_labels
from commutant_compiler.types.groups import Graph

if TYPE_CHECKING:
    import networkx as nx

MAX_EDGES = 2**18

GraphName = Literal["petersen", "dodecahedral", "icosahedral", "heawood", "c60"]
GraphFamily = Literal["cycle", "path", "star", "complete", "grid", "torus"]
Label = int | str


class GraphSpec(Options):
    """A graph, given by one of `edges`, `name` and `file`."""

    edges: list[tuple[Label, Label]] | None = Field(None, description="Pairs of nodes.")
    name: Literal[GraphName, GraphFamily] | None = Field(None, description="A graph, or a family of graphs.")
    size: Size | Annotated[list[Size], Field(min_length=1)] | None = Field(
        None, description="The number of nodes in a family's graph; for a grid or torus, a list of sides."
    )
    file: Path | None = Field(None, description="A graph6, GraphML or edge list file, relative to the spec.")
    nodes: Size | list[Label] | None = Field(
        None, description="The number of nodes, or their labels in order."
    )
    colors: list[Label | float] | None = Field(None, description="A color for each node, in order.")
    edge_colors: list[Label | float] | None = Field(None, description="A color for each entry of `edges`.")
    directed: bool | None = Field(None, description="Whether [a, b] differs from [b, a].")


def parse_graph(value: object, directory: Path | None) -> Graph:
    if isinstance(value, str):
        value = {"name": value}
    if not isinstance(value, Mapping):
        return _convert_networkx(_require_networkx(value), GraphSpec.model_construct())
    spec: GraphSpec = validate_field(GraphSpec, value, "automorphisms")
    given = [key for key in ("edges", "name", "file") if getattr(spec, key) is not None]
    if len(given) > 1 or not (given or spec.nodes):
        raise SpecError(
            f"the graph has {' and '.join(given) or 'no edges, name or file'}",
            "Give exactly one of 'edges', 'name' and 'file'.",
        )
    for key, needed in (("size", "name"), ("edge_colors", "edges")):
        if getattr(spec, key) is not None and needed not in given:
            raise SpecError(f"the graph has '{key}' but no '{needed}'", f"Remove '{key}'.")
    if spec.name:
        return _convert_networkx(_build_named_graph(spec.name, spec.size, bool(spec.directed)), spec)
    if spec.file:
        if directory is None:
            raise SpecError(
                f"the graph file '{spec.file}' cannot be read from here", "List its edges inline."
            )
        path = directory / spec.file.expanduser()
        return _convert_networkx(read_graph(path, bool(spec.directed), spec.nodes is None), spec)
    edges = spec.edges or []
    labels: list[Hashable] = list(dict.fromkeys(node for edge in edges for node in edge))
    numbers = [label for label in labels if isinstance(label, int)]
    if numbers and spec.nodes is None:
        if len(numbers) < len(labels):
            raise SpecError(
                "the edges mix node numbers and names", "Use one kind, or list the labels in 'nodes'."
            )
        spec = spec.model_copy(update={"nodes": max(*numbers, 0) + 1})
    colors = _validate_colors(spec.edge_colors, "edge_colors", len(edges), "edges")
    return _build_graph(
        dict.fromkeys(labels), list(zip(edges, colors, strict=True)), bool(spec.directed), spec
    )


def serialize_graph(graph: Graph) -> dict[str, Any]:
    """Return `graph` as an inline spec."""
    data: dict[str, Any] = {"nodes": graph.size, "edges": [list(edge) for edge in graph.edges]}
    data |= {key: list(getattr(graph, key)) for key in ("colors", "edge_colors") if any(getattr(graph, key))}
    return data | ({"directed": True} if graph.directed else {})


def _require_networkx(value: object) -> nx.Graph:
    import networkx as nx

    if not isinstance(value, nx.Graph):
        raise SpecError(
            f"{value!r:.80} is not a graph",
            "Give a graph's name, a mapping such as {edges: [[0, 1], [1, 2]]}, or a networkx graph.",
        )
    return value


def _build_named_graph(name: str, size: int | list[int] | None, directed: bool) -> nx.Graph:
    import networkx as nx

    if directed and name not in ("cycle", "path"):
        raise SpecError(f"the graph '{name}' has no directed form", "List its edges, or remove 'directed'.")
    if name in get_args(GraphName):
        if size is not None:
            raise SpecError(f"the graph '{name}' has a fixed size", "Remove 'size'.")
        return (
            _truncate_polyhedron(nx.icosahedral_graph()) if name == "c60" else getattr(nx, f"{name}_graph")()
        )
    lattice = name in ("grid", "torus")
    if size is None or isinstance(size, list) != lattice:
        example = "[4, 4]" if lattice else "6"
        raise SpecError(
            f"the graph '{name}' needs a size such as {example}", f"Write {{name: {name}, size: {example}}}."
        )
    _check_node_count(math.prod(size) if isinstance(size, list) else size)
    if name == "complete" and isinstance(size, int):
        _check_edge_count(math.comb(size, 2))
    if isinstance(size, list):
        graph = nx.grid_graph(size[::-1], periodic=name == "torus")
        graph.remove_edges_from(list(nx.selfloop_edges(graph)))
        return nx.convert_node_labels_to_integers(graph, ordering="sorted")
    return getattr(nx, f"{name}_graph")(range(size), nx.DiGraph if directed else nx.Graph)


def _truncate_polyhedron(polyhedron: nx.Graph) -> nx.Graph:
    """Truncate the vertices of a triangulated polyhedron. The new nodes are its sorted directed edges."""
    import networkx as nx

    graph = nx.Graph()
    for corner, toward in polyhedron.to_directed().edges:
        graph.add_edge((corner, toward), (toward, corner))
        for third in nx.common_neighbors(polyhedron, corner, toward):
            graph.add_edge((corner, toward), (corner, third))
    return nx.convert_node_labels_to_integers(graph, ordering="sorted")


def _convert_networkx(graph: nx.Graph, spec: GraphSpec) -> Graph:
    if spec.directed is not None and spec.directed != graph.is_directed():
        kind = "directed" if graph.is_directed() else "undirected"
        raise SpecError(f"the graph in '{spec.file}' is {kind}", "Remove 'directed'.")
    nodes = dict(graph.nodes(data="color"))
    if all(hasattr(node, "__index__") for node in nodes):
        nodes = dict(sorted(nodes.items()))
    edges = [((tail, head), color) for tail, head, color in graph.edges(data="color")]
    if graph.is_multigraph():
        # Parallel edges act as one, colored by the multiset of their colors.
        edges = [
            (ends, sorted(str(e.get("color")) for e in graph[ends[0]][ends[1]].values())) for ends, _ in edges
        ]
    return _build_graph(nodes, edges, graph.is_directed(), spec)


def _build_graph(
    nodes: dict[Hashable, Any], edges: list[tuple[tuple[Any, Any], Any]], directed: bool, spec: GraphSpec
) -> Graph:
    """Build the canonical `Graph`. `spec.nodes` and `spec.colors` override the values in `nodes`."""
    labels: Any = range(spec.nodes) if isinstance(spec.nodes, int) else spec.nodes or list(nodes)
    _check_node_count(spec.nodes if isinstance(spec.nodes, int) else len(labels))
    _check_edge_count(len(edges))
    number = {label: position for position, label in enumerate(labels)}
    if len(number) < len(labels):
        repeated = next(label for position, label in enumerate(labels) if number[label] != position)
        raise SpecError(f"'nodes' lists {repeated!r} twice", "List each node once.")
    for node in nodes:
        if node not in number:
            known = f"0 to {len(labels) - 1}" if isinstance(labels, range) else "those in 'nodes'"
            raise SpecError(
                f"the graph uses node {node!r}, but its nodes are {known}", "Correct the edge, or 'nodes'."
            )
    colored: dict[tuple[int, int], str] = {}
    for (tail, head), color in edges:
        ends = number[tail], number[head]
        if colored.setdefault(
            ends if directed else (min(ends), max(ends)), _normalize_color(color)
        ) != _normalize_color(color):
            raise SpecError(f"the edge [{tail}, {head}] has two colors", "List each edge once.")
    declared: list[Any] = [nodes.get(label) for label in labels] if spec.colors is None else spec.colors
    colors = [_normalize_color(color) for color in _validate_colors(declared, "colors", len(labels), "nodes")]
    ordered = tuple(sorted(colored))
    return Graph(
        len(labels), ordered, number_labels(colors), number_labels([colored[e] for e in ordered]), directed
    )


def _normalize_color(value: object) -> str:
    """Convert any attribute, hashable or not, to a color string. 1 and 1.0 give the same string."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _validate_colors(colors: list[Any] | None, key: str, count: int, noun: str) -> list[Any]:
    if colors is not None and len(colors) != count:
        raise SpecError(f"'{key}' has {len(colors)} entries for {count} {noun}", "Give one color for each.")
    return [None] * count if colors is None else colors


def _check_edge_count(count: int) -> None:
    if count > MAX_EDGES:
        raise SpecError(
            f"the graph has {count:,} edges, past the limit of {MAX_EDGES:,}",
            "Use a smaller graph, or the complement of this one, which has the same automorphisms.",
        )


def _check_node_count(size: int) -> None:
    if size == 0:
        raise SpecError("the graph has no nodes", "Give it an edge, or set 'nodes'.")
    if size > MAX_NODES:
        raise SpecError(
            f"the graph has {size:,} nodes, past the limit of {MAX_NODES:,}",
            "Use a smaller graph. Large rings and tori are products of 'cyclic' or 'dihedral' axes.",
        )
