"""Attention with several heads, whose kernels hold all the heads in one vector where they fit."""

import pytest
import torch

import commutant


@pytest.mark.parametrize(("heads", "width"), [(8, 8), (3, 4), (2, 5), (5, 32)])
def test_kernels_match_the_torch_backend(heads, width):
    spec = {
        "group": "S_n",
        "inputs": {
            "x": {"axes": ["n"], "channels": heads * width},
            "edges": {"axes": ["n", "n"], "sparse": True},
        },
        "layers": [
            {"head_scores": heads, "from": "x"},
            {"gather": "source"},
            {"edge_softmax": {}, "name": "attention"},
            {"propagate": {"weights": "attention"}, "from": "x"},
        ],
    }
    torch.manual_seed(0)
    model = commutant.compile(spec).double()
    x = torch.randn(9, heads * width, dtype=torch.float64, requires_grad=True)
    edge_index, results = torch.randint(8, (2, 30)), []
    for model.backend in ("numba", "torch"):
        y = model(x, edge_index)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results)
