"""GraphAny and HoloGNN in eager PyTorch, on the weights of the built-in specs in evaluation mode.

Values that depend only on the graph are precomputed, as in a compiled model.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

Weights = Mapping[str, Tensor]


def build_adjacency(edge_index: Tensor, values: Tensor, nodes: int) -> Tensor:
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, (nodes, nodes), check_invariants=True)
    return matrix.coalesce().to_sparse_csr()


class GraphAny:
    def __init__(self, edge_index: Tensor, nodes: int, dtype: torch.dtype, bisections: int = 24) -> None:
        degrees = edge_index[1].bincount(minlength=nodes).to(dtype)
        self.mean, self.bisections = (
            build_adjacency(edge_index, 1 / degrees[edge_index[1]], nodes),
            bisections,
        )

    def __call__(self, weights: Weights, x: Tensor, labels: Tensor, classes: int) -> Tensor:
        one_hop = self.mean @ x
        two_hop, high_pass = self.mean @ one_hop, x - one_hop
        targets = functional.one_hot(labels[1], classes).to(x.dtype)
        fits = torch.stack(
            [
                features @ (torch.linalg.pinv(features[labels[0]].T, rtol=1e-5).T @ targets)
                for features in (x, one_hop, two_hop, high_pass, high_pass - one_hop + two_hop)
            ]
        )
        others = torch.tensor([[b for b in range(5) if b != a] for a in range(5)], device=x.device)
        distances = (fits[:, None] - fits[others]).square().sum(-1)  # [5, 4, nodes]
        hidden = (
            self._compute_entropy_softmax(distances).flatten(0, 1).T @ weights["mlp_0.0.weight"]
            + weights["mlp_0.0.bias"]
        )
        norm = (weights[f"batch_norm_0.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        hidden = functional.batch_norm(hidden.relu(), *norm)
        attention = ((hidden @ weights["mlp_1.0.weight"] + weights["mlp_1.0.bias"]) / 5).softmax(-1)
        return (attention.T[:, :, None] * fits[:3]).sum(0)

    @torch.no_grad()
    def _compute_entropy_softmax(self, distances: Tensor) -> Tensor:
        scores = distances.amin(1, keepdim=True) - distances
        log_scale = torch.full_like(scores[:, :1], -7)
        for step in range(1, self.bisections + 1):
            logs = (scores * log_scale.exp()).clamp(min=-60).log_softmax(1)
            entropy = -(logs.exp() * logs).sum(1, keepdim=True)
            log_scale += 21 / 2**step * (entropy - math.log(2) * (1 + 1e-5)).sign()
        return (scores * log_scale.exp()).softmax(1)


class _Symmetric(torch.autograd.Function):
    """PyTorch would transpose the matrix in every backward pass."""

    @staticmethod
    def forward(ctx, matrix: Tensor, x: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix @ x

    @staticmethod
    def backward(ctx, grad_output: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix @ grad_output


class HoloGNN:
    """For an undirected graph without loops, and sets of one size."""

    def __init__(self, edge_index: Tensor, nodes: int, dtype: torch.dtype) -> None:
        degrees = edge_index[1].bincount(minlength=nodes)
        looped = torch.cat([edge_index, torch.arange(nodes, device=degrees.device).expand(2, -1)], 1)
        self.matrix = build_adjacency(looped, (degrees + 1).to(dtype).rsqrt()[looped].prod(0), nodes)
        hubs = (degrees >= degrees.topk(min(8, nodes)).values[-1]).nonzero()[:, 0]
        self.hub_features = self.matrix @ (self.matrix @ functional.one_hot(hubs, nodes).T.to(dtype))

    def __call__(self, weights: Weights, x: Tensor, sets: Tensor) -> Tensor:
        """`sets` is [size, sets]."""

        def propagate(value: Tensor) -> Tensor:
            return _Symmetric.apply(self.matrix, value)

        hidden = (propagate(x @ weights["mlp_0.0.weight"]) + weights["bias_0.bias"]).relu()
        shared = propagate(
            propagate(propagate(hidden @ weights["mlp_1.0.weight"]) + weights["bias_encoded.bias"])
        )
        views = torch.cat(
            [shared[:, None].expand(-1, self.hub_features.shape[1], -1), self.hub_features[..., None]], -1
        )
        affine = weights["layer_norm_views.weight"], weights["layer_norm_views.bias"]
        views = functional.layer_norm(views, views.shape[-1:], *affine)
        first, *others = (views.index_select(0, nodes) for nodes in sets)
        return (
            math.prod(others, start=first).mean(1) @ weights["mlp_head.0.weight"] + weights["mlp_head.0.bias"]
        )
