"""A finite group: its orbits drawn on its graph or its points, and the graph's spectrum."""

from __future__ import annotations

from functools import partial

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from commutant_compiler.basis.spectrum import Spectrum
from commutant_compiler.explain.finite import FiniteGroupSummary
from commutant_compiler.explain.formatting import format_count, format_large_number
from commutant_compiler.explain.plots.picture import LIGHT_GRAY, TEXT_COLOR, Picture, create_palette
from commutant_compiler.types.orders import compute_order

# Above these node counts, labels and arrowheads no longer fit, and a layout by distances takes too long.
MAX_LABELED_NODES, MAX_LAYOUT_NODES = 64, 500
MAX_DRAWN_EDGES = 20_000
LAYOUT_TRIALS = 8
MIN_CLEARANCE = 0.07  # about a node's radius; a layout spans -1 to 1


def draw_orbits(details: FiniteGroupSummary, candidate: str | None = None) -> Picture:
    subject = f"axis {details.axis}" + ("" if candidate is None else f", candidate {candidate!a}")
    title = f"{subject}: a group of order {format_large_number(compute_order(details.factor))}"
    return Picture(
        f"orbits_{details.axis}", title, (10 if details.spectrum else 6, 5.4), partial(_draw_panels, details)
    )


def _draw_panels(details: FiniteGroupSummary, figure: FigureBase) -> None:
    if details.spectrum:
        left, right = figure.subplots(1, 2, width_ratios=(5, 4))
        _draw_spectrum(details.spectrum, right)
    else:
        left = figure.add_subplot()
    _draw_orbits(details, left)


def _draw_orbits(details: FiniteGroupSummary, canvas: Axes) -> None:
    factor, graph = details.factor, details.factor.graph
    caption = f"{format_count(len(details.orbits), 'orbit')} of {'nodes' if graph else 'points'}"
    if graph:
        links = dict(zip(graph.edges, details.edge_orbits or [0] * len(graph.edges), strict=True))
        caption += f", {max(details.edge_orbits) + 1:,} of edges" if details.edge_orbits else ""
    else:
        moves = [(move, k) for k, images in enumerate(factor.generators) for move in enumerate(images)]
        links = {move: k for move, k in reversed(moves) if move[0] != move[1]}
        caption += "; arrows show the generators" if links else ""
    is_labeled = factor.size <= MAX_LABELED_NODES
    drawing = nx.empty_graph(factor.size, nx.DiGraph if not graph or graph.directed else nx.Graph)
    drawing.add_edges_from(links)
    positions = (
        _compute_layout(drawing) if graph and factor.size <= MAX_LAYOUT_NODES else nx.circular_layout(drawing)
    )

    node_size = min(420, 9000 / factor.size + 4)
    node_colors = np.zeros((factor.size, 3))
    for orbit, color in zip(details.orbits, create_palette(len(details.orbits)), strict=True):
        node_colors[list(orbit)] = color
    if 0 < len(links) <= MAX_DRAWN_EDGES:
        # Edges use the palette entries after those of the nodes.
        spare = create_palette(len(details.orbits) + max(links.values()) + 1)[len(details.orbits) :]
        colors = spare[list(links.values())] if len(spare) > 1 else "#8a8a8a"
        arrows = is_labeled and drawing.is_directed()
        bent = {"connectionstyle": "arc3,rad=0.15", "arrowsize": 14} if arrows else {}
        width = 2 if is_labeled else 0.6
        nx.draw_networkx_edges(
            drawing,
            positions,
            list(links),
            width,
            colors,
            arrows=arrows,
            node_size=node_size,
            ax=canvas,
            **bent,
        )
    nx.draw_networkx_nodes(drawing, positions, node_size=node_size, node_color=node_colors, ax=canvas)
    if is_labeled:
        text_colors = {
            node: TEXT_COLOR if color @ (0.3, 0.6, 0.1) > 0.6 else "white"
            for node, color in enumerate(node_colors)
        }
        size = 9 if factor.size <= 30 else 7
        for node, text_color in text_colors.items():
            across, down = positions[node]
            canvas.text(
                across, down, str(node), color=text_color, fontsize=size, ha="center", va="center_baseline"
            )
    canvas.set_title(caption, fontsize=10)
    canvas.set_aspect("equal", adjustable="datalim")
    canvas.set_axis_off()


def _compute_layout(drawing: nx.Graph) -> dict[int, np.ndarray]:
    undirected = drawing.to_undirected()
    undirected.remove_edges_from(list(nx.selfloop_edges(undirected)))
    if len(undirected) < 3 or not nx.is_connected(undirected):
        return nx.circular_layout(undirected)
    # A circular initial layout is a local minimum for symmetric graphs, so start from random ones.
    if len(undirected) > MAX_LABELED_NODES:
        return nx.kamada_kawai_layout(undirected, pos=nx.spring_layout(undirected, seed=0))
    starts = [nx.spring_layout(undirected, seed=seed) for seed in range(LAYOUT_TRIALS)]
    layouts = [nx.kamada_kawai_layout(undirected, pos=start) for start in starts]
    best = max(layouts, key=partial(_compute_clearance, undirected))
    if _compute_clearance(undirected, best) < MIN_CLEARANCE:
        best = max([best, *starts], key=partial(_compute_clearance, undirected))
    return best


def _compute_clearance(graph: nx.Graph, positions: dict[int, np.ndarray]) -> float:
    """Return the minimum distance between an edge and a node that is not its endpoint."""
    points = np.array([complex(*positions[node]) for node in range(len(graph))])
    gaps = []
    for tail, head in graph.edges:
        others, span = np.delete(points, [tail, head]) - points[tail], points[head] - points[tail]
        gaps.append(np.abs(others - (others / span).real.clip(0, 1) * span).min())
    return min(gaps)


def _draw_spectrum(spectrum: Spectrum, canvas: Axes) -> None:
    values, heights = spectrum.eigenvalues, spectrum.multiplicities
    canvas.vlines(values, 0, heights, color=LIGHT_GRAY, linewidth=2)
    canvas.plot(values, heights, "o", color="#0072b2", markersize=7 if len(values) < 40 else 3)
    canvas.set(xlabel="Laplacian eigenvalue", ylabel="multiplicity", ylim=(0, max(heights) * 1.1))
    canvas.set_title(format_count(len(values), "eigenspace"), fontsize=10)
    canvas.yaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.spines[["top", "right"]].set_visible(False)
