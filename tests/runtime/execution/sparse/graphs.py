"""A small graph that covers the edge cases, and helpers that build models on it."""

import torch

import commutant

NODES, RELATIONS, CHANNELS = 7, 3, 4
# Duplicate edges, two self-loops on one node, a source-only node, and an unused last node and relation.
EDGE_INDEX = torch.tensor([[0, 0, 1, 2, 2, 2, 1, 3, 4, 5], [1, 1, 0, 2, 2, 0, 2, 4, 3, 3]])
EDGE_TYPE = torch.tensor([0, 1, 1, 0, 0, 1, 0, 1, 1, 0])
EDGES = EDGE_INDEX.shape[1]
# Graphs of 3, 0, 4 and 0 nodes.
BATCH, PTR, GRAPHS = torch.tensor([0, 0, 0, 2, 2, 2, 2]), torch.tensor([0, 3, 3, 7, 7]), 4


def on(*axes, channels=CHANNELS):
    return {"axes": list(axes), "channels": channels}


def build(*layers, ends="nn", edge_channels=None, backend="torch", **inputs):
    edges = {"axes": list(ends), "sparse": True} | ({"channels": edge_channels} if edge_channels else {})
    spec = {"group": "S_n x S_m x S_r", "inputs": {"x": on("n"), "edges": edges, **inputs}, "layers": layers}
    return commutant.compile(spec, backend).double()


def normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(*shape, dtype=torch.float64, generator=generator).requires_grad_()


def assert_same_with_gradients(actual, expected, *leaves):
    grad_output = normal(*expected.shape, seed=1)
    actual_results, expected_results = (
        [y, *torch.autograd.grad(y, leaves, grad_output)] for y in (actual, expected)
    )
    torch.testing.assert_close(actual_results, expected_results)
