"""Small models and seeded inputs for the numerical tests."""

import pytest
import torch

import commutant
from commutant import backends

NODES = {"axes": ["n"], "channels": 4}
EDGES = {"axes": ["n", "n"], "sparse": True}
NO_EDGES = torch.zeros(2, 0, dtype=torch.int64)


def parametrize_cases(names, **quick):
    """Every case on every backend. On a backend named in `quick`, the cases not listed there are `long`."""
    cases = [
        pytest.param(backend, name, marks=[] if name in quick.get(backend, names) else [pytest.mark.long])
        for backend in backends.NAMES
        for name in names
    ]
    return pytest.mark.parametrize(("backend", "name"), cases, indirect=["backend"])


def build_model(layers, backend, group="S_n", **inputs):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        spec = {"group": group, "inputs": inputs or {"x": NODES}, "layers": layers}
        return commutant.compile(spec, backend=backend)


def sample_normal(shape, mean=0.0, std=1.0, seed=0):
    return mean + std * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def build_star(node_count):
    """Edges between node 0 and every node, in both directions."""
    leaves = torch.arange(node_count)
    inward = torch.stack([leaves, torch.zeros_like(leaves)])
    return torch.cat([inward, inward.flip(0)], 1)
