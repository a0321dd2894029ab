"""The order in which a search matches a template's nodes, and how it breaks the template's symmetry."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from commutant_compiler.basis.orbits import compute_orbits
from commutant_compiler.types.families import Family
from commutant_compiler.types.graphs import find_automorphisms


def build_matching_plan(family: Family, size: int) -> tuple[list[list[int]], list[int]]:
    """Return one row per node in search order, and each template node's index in that order.

    A node must match a smaller vertex than the rest of its orbit does, under the automorphisms that fix the
    nodes before it (Grochow and Kellis 2007). That leaves one match for each set of vertices.
    """
    graph = family.build_template(size)
    adjacency = np.zeros((size, size), np.int64)
    for (tail, head), label in zip(graph.edges, graph.edge_colors, strict=True):
        adjacency[tail, head] = adjacency[head, tail] = 1 + label
    order = [0]
    while len(order) < size:
        rest = (node for node in range(size) if node not in order)
        order.append(max(rest, key=lambda node: np.count_nonzero(adjacency[node, order])))
    adjacency = adjacency[np.ix_(order, order)]
    exceeds, colors = np.zeros_like(adjacency), list(graph.colors)
    for index, node in enumerate(order):
        orbit = compute_orbits(find_automorphisms(replace(graph, colors=tuple(colors))), 1).labels()
        exceeds[:, index] = orbit[order] == orbit[node]
        colors[node] = max(colors) + 1
    plan = np.c_[np.array(graph.colors)[order], (adjacency > 0).argmax(1), adjacency, exceeds]
    return plan.tolist(), np.argsort(order).tolist()
