"""Which graphs a model cannot distinguish with random weights, and which 1-WL cannot."""

from __future__ import annotations

import copy
import itertools
import math
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from commutant.execution.model_executor import parse_path
from commutant.nn.model import Model, compile
from commutant.separation.graph_inputs import GraphReader
from commutant_compiler.spec.document import Source

if TYPE_CHECKING:
    import networkx as nx

MAX_NODES = 4096
RELABELED_COPY_COUNT = 256
# Two graphs are distinguished if they differ by this multiple of the maximum change under relabeling.
SAFETY_FACTOR = 100
MIN_NOISE = 1e-14
MAX_NOISE = 1e-7
# Parameters that start as constants, such as biases, are drawn with this standard deviation.
CONSTANT_INIT_STD = 0.3


@dataclass(frozen=True)
class Classes:
    """Graphs, by position in the list, that are not distinguished."""

    members: tuple[tuple[int, ...], ...]

    @staticmethod
    def by(labels: Iterable[Hashable]) -> Classes:
        members = defaultdict(list)
        for graph, label in enumerate(labels):
            members[label].append(graph)
        return Classes(tuple(map(tuple, members.values())))

    @property
    def confused_pairs(self) -> int:
        return sum(math.comb(len(members), 2) for members in self.members)

    @property
    def labels(self) -> list[int]:
        label_by_graph = {graph: label for label, members in enumerate(self.members) for graph in members}
        return [label_by_graph[graph] for graph in range(len(label_by_graph))]

    def pairs(self) -> Iterator[tuple[int, int]]:
        return itertools.chain.from_iterable(itertools.combinations(members, 2) for members in self.members)


@dataclass(frozen=True)
class Separation:
    """`noise` is the maximum change of an output under relabeling. It and `threshold` are relative."""

    model: Classes
    weisfeiler_leman: Classes
    noise: float
    threshold: float

    @property
    def confused_by_both(self) -> int:
        return Classes.by(zip(self.model.labels, self.weisfeiler_leman.labels, strict=True)).confused_pairs


def separate(model: Model | Source, graphs: Iterable[nx.Graph], trials: int = 3, seed: int = 0) -> Separation:
    """Run a model or spec on simple undirected graphs, in float64, with `trials` draws of random weights.

    `model` is not modified. Its own modules keep their weights.
    """
    graphs = list(graphs)
    _require_graphs(graphs, trials)
    edges = [_build_edge_index(graph) for graph in graphs]
    counts = [len(graph) for graph in graphs]
    generator = np.random.default_rng(seed)
    originals = np.resize(generator.permutation(len(graphs)), RELABELED_COPY_COUNT)
    copies = [generator.permutation(counts[graph])[edges[graph]] for graph in originals]

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model_copy = (
            (copy.deepcopy(model) if isinstance(model, Model) else compile(model)).cpu().double().eval()
        )
        reader, draws = GraphReader(model_copy), []
        for _ in range(trials):
            _randomize_parameters(model_copy)
            draws += reader.compute_invariants(
                [*counts, *(counts[graph] for graph in originals)], edges + copies
            )
    if not all(np.isfinite(draw).all() for draw in draws):
        raise ValueError("the model gives NaN or infinity on these graphs; add a normalization layer")

    noise = max(_compute_distances(draw[originals], draw[len(graphs) :]).max() for draw in draws)
    if noise > MAX_NOISE:
        raise ValueError(
            f"relabelling a graph changes the model's output by {noise:.1e} of its size, which is more than "
            "rounding; `commutant check` shows whether it is equivariant"
        )
    threshold = SAFETY_FACTOR * max(noise, MIN_NOISE)
    labels = np.zeros(len(graphs), np.int64)
    for draw in draws:
        labels = _refine_classes(labels, draw[: len(graphs)], threshold)
    return Separation(
        Classes.by(labels.tolist()), run_weisfeiler_leman(graphs), float(noise), float(threshold)
    )


def run_weisfeiler_leman(graphs: Sequence[nx.Graph]) -> Classes:
    """Run color refinement on all the graphs jointly, until the coloring is stable."""
    colors = [dict.fromkeys(graph, 0) for graph in graphs]
    previous = 0
    while True:
        palette: dict[tuple[int, ...], int] = {}
        colors = [
            {
                node: palette.setdefault((old[node], *sorted(map(old.__getitem__, neighbors))), len(palette))
                for node, neighbors in graph.adjacency()
            }
            for graph, old in zip(graphs, colors, strict=True)
        ]
        if len(palette) == previous:
            return Classes.by(tuple(sorted(coloring.values())) for coloring in colors)
        previous = len(palette)


def _require_graphs(graphs: Sequence[nx.Graph], trials: int) -> None:
    if trials < 1 or len(graphs) < 2:
        raise ValueError(f"it takes at least two graphs and one trial, not {len(graphs)} and {trials}")
    for index, graph in enumerate(graphs):
        if not hasattr(graph, "adjacency"):
            raise TypeError(f"graphs must hold networkx graphs, but entry {index} is {reprlib.repr(graph)}")
        if graph.is_directed() or graph.is_multigraph():
            raise ValueError(f"graph {index} is directed or a multigraph")
        if len(graph) > MAX_NODES:
            raise ValueError(f"graph {index} has {len(graph):,} nodes, past the limit of {MAX_NODES:,}")


def _build_edge_index(graph: nx.Graph) -> np.ndarray:
    """[2, edges], with both directions."""
    node_indices = {node: position for position, node in enumerate(graph)}
    pairs = [
        (node_indices[node], node_indices[other])
        for node, neighbors in graph.adjacency()
        for other in neighbors
    ]
    return np.array(pairs, np.int64).reshape(-1, 2).T


@torch.no_grad()
def _randomize_parameters(model: Model) -> None:
    """Randomize constant parameters too, since zero biases would understate the model's expressivity."""
    model.reset_parameters()
    constant = [p for p in model.graph.parameters if p.trainable and not any(p.variances)]
    for tensor in model._get_tensors(tuple(parse_path(parameter.name) for parameter in constant)):
        tensor.add_(torch.randn_like(tensor), alpha=CONSTANT_INIT_STD)


def _compute_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Between rows, relative to the largest entry of the two."""
    scale = np.maximum(np.abs(left).max(1), np.abs(right).max(1))
    return np.abs(left - right).max(1) / np.maximum(scale, np.finfo(scale.dtype).tiny)


def _refine_classes(labels: np.ndarray, outputs: np.ndarray, threshold: float) -> np.ndarray:
    """Split each class wherever its graphs, sorted by one output, leave a gap. No pair is ever listed."""
    scales = np.abs(outputs).max(1)
    for values in outputs.T:
        order = np.lexsort((values, labels))
        max_scales = np.zeros(labels.max() + 1)
        np.maximum.at(max_scales, labels, scales)
        gaps = np.diff(values[order]) > threshold * max_scales[labels[order][1:]]
        starts = gaps | (np.diff(labels[order]) != 0)
        labels = np.empty_like(labels)
        labels[order] = np.concatenate([[0], np.cumsum(starts)])
    return labels
