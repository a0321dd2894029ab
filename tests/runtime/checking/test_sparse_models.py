"""Sparse models are checked under relabeled nodes and relations, and reordered edges."""

import pytest
import torch

import commutant
from commutant.checking import CheckFailed, check

NODES = {"axes": ["n"], "channels": 2}
GRAPH = {"group": "S_n", "inputs": {"x": NODES, "edges": {"axes": ["n", "n"], "sparse": True}}}
RELATIONAL = {
    "group": "S_n x S_r",
    "inputs": {
        "x": NODES,
        "edges": {"axes": ["n", "n", "r"], "sparse": True},
        "relations": {"axes": ["r"], "channels": 2},
    },
}


def sum_neighbors(x, edge_index, scale=1):
    return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]] * scale)


def sum_relational_messages(x, edge_index, edge_type, relations):
    return sum_neighbors(x, edge_index, relations[edge_type])


@pytest.mark.parametrize(
    ("model", "spec"),
    [(lambda x, index: sum_neighbors(x, index), GRAPH), (sum_relational_messages, RELATIONAL)],
)
def test_message_passing_written_in_torch_passes(model, spec):
    report = check(model, {**spec, "outputs": {"y": NODES}}, examples=15)
    assert (report["equivariance"].status, report["batch"].status) == ("passed", "skipped")


@pytest.mark.parametrize(
    ("model", "spec", "name", "permuted_axis"),
    [
        (lambda x, index: sum_neighbors(x, index[:, :1]), GRAPH, "equivariance", "edges"),
        (lambda x, index: sum_neighbors(x, index, (index[:1] < index[1:]).T), GRAPH, "equivariance", "n"),
        (lambda x, index, kind, _: sum_neighbors(x, index, kind[:, None]), RELATIONAL, "equivariance", "r"),
        (lambda x, index, batch: sum_neighbors(x, index) - x.mean(0), GRAPH, "batch", None),
    ],
    ids=["edge order", "node numbers", "relation numbers", "graphs mixed"],
)
def test_injected_bug_fails(model, spec, name, permuted_axis):
    with pytest.raises(CheckFailed, match=f"^{name}") as caught:
        check(model, {**spec, "outputs": {"y": NODES}}, examples=15)
    assert permuted_axis is None or permuted_axis in caught.value.example.moves


@pytest.mark.parametrize("by", ["symmetric", "both"])
def test_edge_values_under_a_square_root_are_drawn_positive(by):
    inputs = {
        "x": {"axes": ["n"], "channels": 2},
        "edges": {"axes": ["n", "n"], "sparse": True, "channels": 1},
    }
    layers = [
        {"self_loops": {}, "from": "edges"},
        {"degree_norm": by, "name": "adjacency"},
        {"propagate": {"weights": "adjacency"}, "from": "x"},
    ]
    model = commutant.compile({"group": "S_n", "inputs": inputs, "layers": layers})
    report = check(model, examples=5, backends=[])
    assert report["equivariance"].status == report["gradients"].status == "passed"


def test_a_compiled_model_passes_on_batches_of_graphs():
    model = commutant.compile({**GRAPH, "layers": [{"propagate": "max", "from": "x"}, {"pool": "mean"}]})
    report = check(model, backends=["torch"], examples=15)
    assert {report[name].status for name in ("batch", "equivariance", "gradients")} == {"passed"}
