"""Optional edge weights: used by a `weighted` input, and never ignored by another."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant.execution.sparse.prepared import PreparedGraph
from tests.runtime.execution.sparse.graphs import (
    CHANNELS,
    EDGE_INDEX,
    EDGES,
    NODES,
    assert_same_with_gradients,
    build,
    normal,
    on,
)

WEIGHTED = {"axes": ["n", "n"], "sparse": True, "weighted": True}
CONVOLUTION = [
    {"self_loops": {}, "from": "edges"},
    {"degree_norm": {}, "name": "a"},
    {"propagate": {"weights": "a"}, "from": "x"},
]
X = normal(NODES, CHANNELS).detach()
WEIGHTS = normal(EDGES).detach().exp()


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_gcn_matches_pyg_with_gradients(backend):
    pyg = pytest.importorskip("torch_geometric")
    torch.manual_seed(0)
    model = commutant.compile("gcn", backend).double().eval()
    first, second = pyg.nn.GCNConv(1433, 16).double(), pyg.nn.GCNConv(16, 7).double()
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    first.lin.weight.data, second.lin.weight.data = (matrix.detach().T for matrix in matrices)
    edge_mask = torch.arange(EDGES) != 3  # PyG keeps an arbitrary one of a node's duplicate loops
    x, edge_index, weights = (
        normal(NODES, 1433),
        EDGE_INDEX[:, edge_mask],
        WEIGHTS[edge_mask].requires_grad_(),
    )
    expected = second(first(x, edge_index, weights).relu(), edge_index, weights)
    assert_close(model(x, edge_index, edge_weight=weights), expected)
    assert_same_with_gradients(model(pyg.data.Data(x, edge_index, edge_weight=weights)), expected, x, weights)


def test_unweighted_calls_reuse_their_normalization(monkeypatch):
    model, stored, add_constants = build(*CONVOLUTION, edges=WEIGHTED), [], PreparedGraph._add_constants
    monkeypatch.setattr(
        PreparedGraph, "_add_constants", lambda *arguments: stored.append(add_constants(*arguments))
    )
    commutant.forget_graphs()
    expected = model(X, EDGE_INDEX)
    assert_close(model(X, EDGE_INDEX, edge_weight=torch.ones_like(WEIGHTS)), expected)
    assert not torch.allclose(model(X, EDGE_INDEX, edge_weight=WEIGHTS), expected)
    assert_close(model(X, EDGE_INDEX), expected)
    assert len(stored) == 1


def test_weights_under_compile_export_and_queries():
    model = build(*CONVOLUTION, edges=WEIGHTED)
    expected = build(*CONVOLUTION, edge_channels=1)(X, EDGE_INDEX, WEIGHTS)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(model, (X, EDGE_INDEX), {"edge_weight": WEIGHTS}).module()
    for run in (model, compiled, exported):
        assert_close(run(X, EDGE_INDEX, edge_weight=WEIGHTS), expected)
    assert_close(compiled(X, EDGE_INDEX), model(X, EDGE_INDEX))
    assert_close(model(X, EDGE_INDEX, edge_weight=WEIGHTS.expand(2, -1)[..., None])[1], expected)


def test_omitted_weights_of_a_second_input_are_ones():
    layers = [{"propagate": {"weights": "edges"}}, {"propagate": {"weights": "bonds"}}]
    model = build(*layers, edges=WEIGHTED, bonds=WEIGHTED)
    arguments = {"x": X, "edge_index": EDGE_INDEX, "bonds_index": EDGE_INDEX}
    assert_close(model(**arguments, bonds_weight=torch.full_like(WEIGHTS, 2)), 2 * model(**arguments))


@pytest.mark.parametrize("edges", [WEIGHTED, WEIGHTED | {"weighted": False}], ids=["unread", "undeclared"])
def test_unusable_weights_raise_for_field_and_keyword(edges):
    model = build("propagate", edges=edges)
    data = SimpleNamespace(x=X, edge_index=EDGE_INDEX, edge_weight=WEIGHTS)
    with pytest.raises(TypeError, match="no input 'edge_weight'") as from_keyword:
        model(X, EDGE_INDEX, edge_weight=WEIGHTS)
    with pytest.raises(TypeError) as from_field:
        model(data)
    assert str(from_field.value) == str(from_keyword.value)
    assert_close(model(data, edge_weight=None), model(X, EDGE_INDEX))


def test_field_may_be_passed_as_another_input():
    model = build({"propagate": {"weights": "edges"}}, edge_channels=1)
    data = SimpleNamespace(x=X, edge_index=EDGE_INDEX, edge_weight=WEIGHTS)
    assert_close(model(data, edge_attr=data.edge_weight), model(X, EDGE_INDEX, WEIGHTS))
    data.edge_attr = -WEIGHTS
    with pytest.raises(TypeError, match="no input 'edge_weight'"):
        model(data)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"edges": WEIGHTED | {"channels": 1}}, "sparse input with no features"),
        ({"y": on("n") | {"weighted": True}}, "sparse input with no features"),
        ({"edges": WEIGHTED, "edge_weight": on("edges")}, "is the model's argument"),
    ],
)
def test_invalid_weighted_inputs(inputs, message):
    with pytest.raises(commutant.SpecError, match=message):
        build("propagate", **inputs)
