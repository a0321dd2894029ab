"""Distinguish strongly regular graphs with a ring model whose weights are random.

No message passing between nodes can, and neither can the 3-WL test.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networkx as nx
import torch
from option_types import random_seed

import commutant
from commutant_compiler.spec.graph_files import read_graphs

# Two graphs count as different past this relative distance. Rounding in float64 stays far below it.
THRESHOLD = 1e-9


def create_ring_spec(max_ring_size: int) -> dict[str, Any]:
    inside = {"overlap": "inside", "aggregate": "mean"}
    round_ = [
        {"linear": {"family": "rings", "order": 1, **inside}},
        "tanh",
        {"linear": {"family": "bonds", **inside}},
        "tanh",
    ]
    return {
        "group": "S_n",
        "inputs": {"edges": {"axes": ["n", "n"], "sparse": True}},
        "families": {"bonds": "edges", "rings": {"cycles": [3, max_ring_size]}},
        "layers": [
            {"linear": {"family": "bonds", "channels": 16, **inside}},
            {"repeat": {"times": 2, "layers": round_}},
            {"pool": "mean"},
        ],
    }


@dataclass(frozen=True)
class Distances:
    between: torch.Tensor  # for each pair of graphs
    relabelled: torch.Tensor  # from each graph to a random relabelling of it


@torch.no_grad()
def distances(graphs: list[nx.Graph], max_ring_size: int, seed: int) -> Distances:
    torch.manual_seed(seed)
    model = commutant.compile(create_ring_spec(max_ring_size), "torch").double()

    def embed_graph(graph: nx.Graph, permutation: torch.Tensor) -> torch.Tensor:
        edges = permutation[torch.tensor(list(graph.edges), dtype=torch.long).reshape(-1, 2)]
        return model(edges[torch.randperm(len(edges))].T, num_nodes=len(graph))[0]

    original = torch.stack([embed_graph(graph, torch.arange(len(graph))) for graph in graphs])
    relabelled = torch.stack([embed_graph(graph, torch.randperm(len(graph))) for graph in graphs])
    size = original.norm(dim=1).max().clamp(min=torch.finfo(original.dtype).tiny)  # zero without rings
    return Distances(torch.pdist(original) / size, (original - relabelled).norm(dim=1) / size)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="graph6 files, each with two or more graphs")
    parser.add_argument("--longest", type=int, default=5, help="the most nodes in a ring (default: 5)")
    parser.add_argument("--seed", type=random_seed, default=0)
    options = parser.parse_args(arguments)
    for path in options.files:
        try:
            graphs = read_graphs(path)
            if len(graphs) < 2:
                raise ValueError(f"{path} has {len(graphs)} graphs; expected at least two")
            result = distances(graphs, options.longest, options.seed)
        except ValueError as error:
            parser.exit(2, f"{error}\n")
        print(
            f"{path.name}: {int((result.between > THRESHOLD).sum())} of {len(result.between)} pairs "
            f"told apart (least distance {result.between.min():.1e}); "
            f"{int((result.relabelled > THRESHOLD).sum())} of "
            f"{len(graphs)} graphs from their relabelling (greatest distance {result.relabelled.max():.1e})"
        )


if __name__ == "__main__":
    main()
