"""The specs `gcn`, `gin`, `gine` and `gat` in eager PyTorch, with their weights under Commutant's names.

The convolutions have the parameters of PyG's, so `pyg.py` only replaces them.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from commutant_compiler.spec.document import read_document

Weights = dict[str, Tensor]


def adapted_spec(name: str, features: int, per_graph: bool) -> dict[str, Any]:
    """A built-in spec for this many input features, which scores graphs or nodes."""
    spec, _ = read_document(name)
    spec["inputs"]["x"]["channels"] = features
    pool = {"pool": "sum"}
    if per_graph and pool not in spec["layers"]:
        spec["layers"].append(pool)
    elif not per_graph and pool in spec["layers"]:
        spec["layers"].remove(pool)
    return spec


def sum_by_index(values: Tensor, index: Tensor, row_count: int) -> Tensor:
    return values.new_zeros(row_count, *values.shape[1:]).index_add_(0, index, values)


def add_loops(edges: Tensor, node_count: int) -> Tensor:
    """Molecules have no loops, so none is searched for."""
    return torch.cat([edges, torch.arange(node_count, device=edges.device).expand(2, -1)], 1)


def create_perceptron(*widths: int) -> nn.Sequential:
    first, second = (nn.Linear(*pair) for pair in itertools.pairwise(widths))
    return nn.Sequential(first, nn.ReLU(), second)


def get_linear_weights(prefix: str, layer: Any) -> Weights:
    bias = {} if layer.bias is None else {f"{prefix}.bias": layer.bias}
    return {f"{prefix}.weight": layer.weight.T} | bias


def get_head_weights(head: nn.Sequential) -> Weights:
    return get_linear_weights("mlp_0.0", head[0]) | get_linear_weights("mlp_0.1", head[2])


class GCNConv(nn.Module):
    def __init__(self, features: int, channels: int) -> None:
        super().__init__()
        self.lin, self.bias = nn.Linear(features, channels, bias=False), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
        return sum_by_index(self.lin(x).index_select(0, edges[0]) * weights, edges[1], len(x)) + self.bias


class GINConv(nn.Module):
    def __init__(self, perceptron: nn.Module) -> None:
        super().__init__()
        self.nn, self.eps = perceptron, nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, edges: Tensor, edge_features: Tensor | None = None) -> Tensor:
        messages = x.index_select(0, edges[0])
        if edge_features is not None:
            messages = messages.add_(edge_features).relu_()
        return self.nn(((1 + self.eps) * x).index_add_(0, edges[1], messages))


class GATConv(nn.Module):
    def __init__(self, features: int, channels: int, heads: int) -> None:
        super().__init__()
        self.lin = nn.Linear(features, heads * channels, bias=False)
        self.att_src, self.att_dst = (nn.Parameter(torch.randn(1, heads, channels) / channels) for _ in "ab")
        self.bias = nn.Parameter(torch.zeros(heads * channels))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        h, (source, target) = self.lin(x).view(len(x), *self.att_src.shape[1:]), edges
        sending, receiving = (h * self.att_src).sum(-1), (h * self.att_dst).sum(-1)
        scores = functional.leaky_relu(
            sending.index_select(0, source) + receiving.index_select(0, target), 0.2
        )
        largest = scores.new_zeros(sending.shape).scatter_reduce_(
            0, target[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
        )
        weights = (scores - largest.index_select(0, target)).exp()
        weights = weights / sum_by_index(weights, target, len(x)).index_select(0, target)
        messages = h.index_select(0, source) * functional.dropout(weights, 0.6, self.training)[..., None]
        return sum_by_index(messages.flatten(1), target, len(x)) + self.bias


class GraphNetwork(nn.Module):
    convs: Any

    def pool(self, x: Tensor, batch: Tensor | None, num_graphs: int) -> Tensor:
        return x if batch is None else sum_by_index(x, batch, num_graphs)


class GCN(GraphNetwork):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([GCNConv(features, 16), GCNConv(16, 7)])

    def normalize(self, edges: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        """The convolutions' arguments after `x`. Both layers share one normalization."""
        edges = add_loops(edges, len(x))
        scale = sum_by_index(x.new_ones(edges.shape[1]), edges[1], len(x)).rsqrt_()
        return edges, (scale.index_select(0, edges[0]) * scale.index_select(0, edges[1]))[:, None]

    def forward(self, x: Tensor, edges: Tensor, batch: Tensor | None = None, num_graphs: int = 1) -> Tensor:
        adjacency = self.normalize(edges, x)
        x = functional.dropout(self.convs[0](x, *adjacency).relu(), 0.5, self.training)
        return self.pool(self.convs[1](x, *adjacency), batch, num_graphs)

    def weights(self) -> Weights:
        weights = {}
        for number, conv in enumerate(self.convs):
            weights |= {f"mlp_{number}.0.weight": conv.lin.weight.T, f"bias_{number}.bias": conv.bias}
        return weights


class GIN(GraphNetwork):
    def __init__(self, features: int, create_conv: Any = GINConv) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            create_conv(create_perceptron(width, 64, 64)) for width in (features, 64, 64)
        )
        self.head = create_perceptron(3 * 64, 64, 2)

    def forward(self, x: Tensor, edges: Tensor, batch: Tensor | None = None, num_graphs: int = 1) -> Tensor:
        rounds = []
        for conv in self.convs:
            x = conv(x, edges).relu()
            rounds.append(x)
        return self.head(self.pool(torch.cat(rounds, -1), batch, num_graphs))

    def weights(self) -> Weights:
        weights = get_head_weights(self.head)
        for number, conv in enumerate(self.convs):
            first, _, second = conv.nn
            own = {
                "mlp_h.0.weight": first.weight.T,
                "scale_own.weight": 1 + conv.eps,
                "bias_0.bias": first.bias,
            }
            own |= get_linear_weights("mlp_0.0", second)
            weights |= {f"repeat_0.{number}.{name}": weight for name, weight in own.items()}
        return weights


class GINE(GraphNetwork):
    def __init__(self, create_conv: Any = GINConv, width: int = 96, depth: int = 6) -> None:
        super().__init__()
        self.atoms = nn.Embedding(192, width)
        self.bonds = nn.ModuleList(nn.Embedding(5, width) for _ in range(depth))
        perceptrons = (
            (nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.convs = nn.ModuleList(create_conv(nn.Sequential(*layers)) for layers in perceptrons)
        self.norm, self.head = nn.BatchNorm1d(width), create_perceptron(width, 128, 1)

    def forward(self, x: Tensor, edges: Tensor, bonds: Tensor, batch: Tensor, num_graphs: int) -> Tensor:
        x = self.atoms(x)
        for embedding, conv in zip(self.bonds, self.convs, strict=True):
            x = x + conv(x, edges, embedding(bonds))
        return self.head(self.pool(self.norm(x).relu(), batch, num_graphs))

    def weights(self) -> Weights:
        weights = get_head_weights(self.head) | {"embedding_a.weight": self.atoms.weight}
        norms = {"batch_norm_0": self.norm}
        for number, (embedding, conv) in enumerate(zip(self.bonds, self.convs, strict=True)):
            first, norms[f"repeat_0.{number}.batch_norm_0"], _, second = conv.nn
            own = {"embedding_bonds.weight": embedding.weight, "scale_own.weight": 1 + conv.eps}
            own |= get_linear_weights("mlp_0.0", first) | get_linear_weights("mlp_1.0", second)
            weights |= {f"repeat_0.{number}.{name}": weight for name, weight in own.items()}
        names = ("weight", "bias", "running_mean", "running_var")
        return weights | {
            f"{key}.{name}": getattr(norm, name) for key, norm in norms.items() for name in names
        }


class GAT(GraphNetwork):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([GATConv(features, 8, heads=8), GATConv(64, 7, heads=1)])

    def add_loops(self, edges: Tensor, x: Tensor) -> Tensor:
        return add_loops(edges, len(x))

    def forward(self, x: Tensor, edges: Tensor, batch: Tensor | None = None, num_graphs: int = 1) -> Tensor:
        edges = self.add_loops(edges, x)
        x = functional.dropout(functional.elu(self.convs[0](x, edges)), 0.6, self.training)
        return self.pool(self.convs[1](x, edges), batch, num_graphs)

    def weights(self) -> Weights:
        weights = {}
        for number, (conv, suffix) in enumerate(zip(self.convs, ("", "2"), strict=True)):
            weights |= {
                f"mlp_h{suffix}.0.weight": conv.lin.weight.T,
                f"head_scores_sending{suffix}.weight": conv.att_src[0],
                f"head_scores_receiving{suffix}.weight": conv.att_dst[0],
                f"block_{number}.bias_0.bias": conv.bias,
            }
        return weights


MODELS = {"gcn": GCN, "gin": GIN, "gine": GINE, "gat": GAT}
