"""The cost of a training step on a new batch of molecules, in machine-independent counts."""

import sys

import pytest
import torch
from torch.testing import assert_close

import commutant
from benchmarks import molecules
from tests.runtime.execution.sparse.graphs import BATCH, CHANNELS, EDGE_INDEX, GRAPHS, NODES, build, normal

MAX_PYTHON_CALLS = 500


def count_python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_a_gine_step_on_a_new_batch_makes_few_python_calls():
    model = commutant.compile("gine", "numba")
    batches = molecules.create_batches("gine", molecules.generate_molecules(100), 32, "cpu")[:12]
    for batch in batches[:6]:  # these plan the size buckets of the stream
        model(batch).sum().backward()
    counts = [count_python_calls(lambda batch=batch: model(batch).sum().backward()) for batch in batches[6:]]
    assert max(counts) <= MAX_PYTHON_CALLS


@pytest.mark.parametrize("name", ["gcn", "gin", "gine", "gat"])
def test_the_eager_baselines_compute_the_same_function(name, monkeypatch):
    monkeypatch.setenv("COMMUTANT_BACKEND", "torch")
    batches = molecules.create_batches(name, molecules.generate_molecules(8), 4, "cpu")
    models = molecules.create_models(name, ["eager"], "cpu").values()
    ours, eager = (molecules.create_step(name, *model, batches).get_results() for model in models)
    assert_close(ours, eager, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("aggregate", ["sum", "max"])
def test_a_concatenation_is_pooled_in_parts(aggregate):
    layers = [
        {"propagate": "sum", "name": "h"},
        {"concat": {"with": ["x", "h"]}},
        {"pool": aggregate},
        "tanh",
    ]
    model, x = build(*layers), normal(NODES, CHANNELS)
    assert [len(step.nodes) for step in model.graph.steps] == [1, 3]
    h = torch.zeros_like(x).index_add(0, EDGE_INDEX[1], x[EDGE_INDEX[0]])
    joined, index = torch.cat([h, x, h], 1), BATCH[:, None].expand(-1, 3 * CHANNELS)
    reduction = {"sum": "sum", "max": "amax"}[aggregate]
    expected = x.new_zeros(GRAPHS, 3 * CHANNELS).scatter_reduce(
        0, index, joined, reduction, include_self=False
    )
    assert_close(model(x, EDGE_INDEX, batch=BATCH, num_graphs=GRAPHS), expected.tanh())


def test_scaled_residual_is_fused_with_message_passing():
    kinds = [[node.kind for node in step.nodes] for step in commutant.compile("gin").graph.steps]
    assert kinds.count(["propagate", "scale", "add", "bias", "relu"]) == 3
