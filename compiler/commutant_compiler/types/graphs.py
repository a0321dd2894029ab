"""Graphs and their automorphisms. This is the only module that imports igraph, which is under the GPL."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

from commutant_compiler.types.groups import Finite, Graph


def find_automorphisms(graph: Graph) -> Finite:
    simple, colors = _build_simple_graph(graph)
    generators = tuple(tuple(images[: graph.size]) for images in simple.automorphism_group(color=colors))
    return Finite(graph.size, generators, "automorphisms", graph)


def count_automorphisms(graph: Graph) -> int:
    simple, colors = _build_simple_graph(graph)
    # igraph passes the count as text, which for a large star exceeds Python's limit on integer digits.
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        return int(simple.count_automorphisms(color=colors))
    finally:
        sys.set_int_max_str_digits(limit)


def _build_simple_graph(graph: Graph) -> tuple[Any, list[int]]:
    """Return an igraph graph with the same automorphisms and only node colors, and those colors.

    A loop becomes part of its node's color, and an edge of any but the most frequent color is subdivided.
    """
    import igraph

    colored = list(zip(graph.edges, graph.edge_colors, strict=True))
    loops = {tail: color for (tail, head), color in colored if tail == head}
    labels: list[object] = [(color, loops.get(node)) for node, color in enumerate(graph.colors)]
    counts = Counter(graph.edge_colors)
    default_color = max(counts, key=counts.__getitem__, default=None)
    edges = []
    for (tail, head), color in colored:
        if tail != head and color == default_color:
            edges.append((tail, head))
        elif tail != head:
            edges += [(tail, len(labels)), (len(labels), head)]
            labels.append(color)
    return igraph.Graph(len(labels), edges, directed=graph.directed), list(number_labels(labels))


def number_labels(labels: list[Any]) -> tuple[int, ...]:
    """Number the distinct `labels` in order of first occurrence."""
    numbers: dict[object, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)
