"""The networks of `graph_networks.py` from PyG's own layers."""

from __future__ import annotations

import itertools
from functools import partial

from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, GINConv, GINEConv, global_add_pool

from benchmarks.baselines import graph_networks


class Pooling:
    def pool(self, x: Tensor, batch: Tensor | None, num_graphs: int) -> Tensor:
        return x if batch is None else global_add_pool(x, batch, num_graphs)


class GCN(Pooling, graph_networks.GCN):
    def __init__(self, features: int, cached: bool = False, normalize: bool = True) -> None:
        super().__init__(features)
        widths = itertools.pairwise((features, 16, 7))
        self.convs = nn.ModuleList(GCNConv(*pair, cached=cached, normalize=normalize) for pair in widths)

    def normalize(self, edges: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        return (edges,)


class GIN(Pooling, graph_networks.GIN):
    def __init__(self, features: int) -> None:
        super().__init__(features, partial(GINConv, train_eps=True))


class GINE(Pooling, graph_networks.GINE):
    def __init__(self) -> None:
        super().__init__(partial(GINEConv, train_eps=True))


class GAT(Pooling, graph_networks.GAT):
    def __init__(self, features: int, add_self_loops: bool = True) -> None:
        super().__init__(features)
        options = {"dropout": 0.6, "add_self_loops": add_self_loops}
        self.convs = nn.ModuleList([GATConv(features, 8, heads=8, **options), GATConv(64, 7, **options)])

    def add_loops(self, edges: Tensor, x: Tensor) -> Tensor:
        return edges


MODELS = {"gcn": GCN, "gin": GIN, "gine": GINE, "gat": GAT}
