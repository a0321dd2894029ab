"""The graphs of the sparse benchmarks."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Data

BATCH_SIZE = 128
# Far more than the graph cache holds, so that each step has a new graph.
BATCH_COUNT = 100


def draw_indices(size: int, count: int, power_law: bool, generator: torch.Generator) -> Tensor:
    """Under the power law, the k-th most frequent index has a probability proportional to 1 / k."""
    if not power_law:
        return torch.randint(size, (count,), generator=generator)
    weights = 1 / (1.0 + torch.randperm(size, generator=generator))
    return torch.multinomial(weights, count, replacement=True, generator=generator)


def read_cora(directory: Path) -> list[Data]:
    """Read the files of Geom-GCN's distribution, with both directions of each edge."""
    from torch_geometric.data import Data
    from torch_geometric.utils import to_undirected

    with gzip.open(directory / "out1_node_feature_label.txt.gz", "rt") as file:
        table = np.loadtxt((line.replace(",", "\t") for line in file), skiprows=1, dtype=np.float32)
    rows = torch.from_numpy(table[table[:, 0].argsort()])
    edges = torch.from_numpy(np.loadtxt(directory / "out1_graph_edges.txt", skiprows=1, dtype=np.int64)).T
    return [Data(rows[:, 1:-1].contiguous(), to_undirected(edges), y=rows[:, -1].long())]


def read_molecule_batches(directory: Path) -> list[Batch]:
    """Return random batches of a data set in the TU format."""
    from torch_geometric.data import Batch, Data
    from torch_geometric.io import read_tu_data

    dataset, slices, _ = read_tu_data(str(directory), directory.name)
    features = dataset.x.split(slices["x"].diff().tolist())
    edges = dataset.edge_index.split(slices["edge_index"].diff().tolist(), 1)
    graphs = [Data(x, edge_index, y=y) for x, edge_index, y in zip(features, edges, dataset.y, strict=True)]
    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(graphs), generator=generator) for _ in range(BATCH_COUNT))
    return [Batch.from_data_list([graphs[index] for index in order[:BATCH_SIZE]]) for order in orders]


def generate_graph(node_count: int, edge_count: int, feature_count: int = 64) -> list[Data]:
    from torch_geometric.data import Data
    from torch_geometric.utils import coalesce, remove_self_loops

    generator = torch.Generator().manual_seed(0)
    edge_index = torch.randint(node_count, (2, edge_count), generator=generator)
    x, y = (
        torch.randn(node_count, feature_count, generator=generator),
        torch.randint(7, (node_count,), generator=generator),
    )
    return [Data(x, coalesce(remove_self_loops(edge_index)[0]), y=y)]
