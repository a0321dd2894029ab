"""The aggregation layers of pelican-lite, which works on the edge list of a complete graph."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.baselines.weights import Baseline, Weights

# The (pool, broadcast) of each of its maps, in its order, by the order of the output.
_MAPS = {
    0: "xy> xx>",
    1: "aa>a ax>a xa>a xy>p xx>p",
    2: "ab>ab ab>ba aa>aa aa>ap aa>pa xa>aa ax>aa xa>ap xa>pa ax>ap ax>pa xx>pq xx>pp xy>pq xy>pp",
}


def create_layer(weights: Weights, x: Tensor) -> Baseline:
    from pelican import layers
    from pelican.utils import get_edge_index_from_shape

    order, (batch, n, _, channels) = len(weights.basis.out_axes), x.shape
    kind = (layers.Aggregator2to0, layers.Aggregator2to1, layers.Aggregator2to2)[order]
    module = kind(channels, weights.weight.shape[-1], map_multipliers=False)
    edges, graphs = get_edge_index_from_shape((batch, n, channels), x.device, remove_self_loops=False)

    # It divides the trace by n * n, where we divide by n, and reads its coefficients as [out, in, map].
    maps = [name.split(">") for name in _MAPS[order].split()]
    matrices = [weights.get_element(pool, broadcast) * (n if pool == "xx" else 1) for pool, broadcast in maps]
    coefficients = torch.stack(matrices).permute(2, 1, 0).reshape(module.coeffs_direct.shape)
    offsets = weights.build_bias(("", "p", "pq pp")[order]).view(len(weights.bias), -1)
    return Baseline(partial(_apply_layer, module, edges, graphs, order), (coefficients, offsets))


def _apply_layer(
    module: nn.Module,
    edges: Tensor,
    graphs: Tensor,
    order: int,
    x: Tensor,
    sizes: None,
    coefficients: Tensor,
    offsets: Tensor,
) -> Tensor:
    batch, n = x.shape[:2]
    arguments = (x.flatten(0, 2), edges, graphs)
    y = torch.func.functional_call(module, {"coeffs_direct": coefficients}, arguments, {"G": batch})
    bias = offsets[0]
    if order == 2:
        bias = bias + torch.eye(n, dtype=x.dtype, device=x.device)[..., None] * offsets[1]
    return y.view(batch, *[n] * order, -1) + bias
