"""The built-in `graphany` and `holognn`."""

import networkx as nx
import pytest
import torch

import commutant
from benchmarks.baselines.transfer import GraphAny, HoloGNN
from tests.builtin_specs import create_seeded_model
from tests.runtime.execution.sparse.graphs import assert_same_with_gradients, normal

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")
BACKENDS = ["torch", *(pytest.param(name, marks=pytest.mark.long) for name in ("numba", "triton"))]


def create_edge_index(graph):
    return torch.tensor(list(graph.to_directed().edges)).T


def create_membership_index(sets):
    return torch.tensor([(node, index) for index, nodes in enumerate(sets) for node in nodes]).T


@pytest.mark.parametrize("name", ["graphany", "holognn"])
def test_check_passes(name):
    report = commutant.check(commutant.compile(name), backends=["torch"], examples=6)
    assert {report[part].status for part in ("batch", "equivariance", "gradients")} == {"passed"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_graphany_matches_its_definition(backend):
    model, edges = (
        create_seeded_model("graphany", backend).double().eval(),
        create_edge_index(nx.gnm_random_graph(14, 30, seed=0)),
    )
    x, labels = normal(14, 4).detach(), torch.tensor([[0, 3, 5, 6, 9, 13], [0, 1, 2, 0, 1, 2]])
    expected = GraphAny(edges, 14, x.dtype, bisections=45)(model.state_dict(keep_vars=True), x, labels, 3)
    scores = model(x[..., None], edges, labels, sizes={"c": 3})["scores"]
    assert_same_with_gradients(scores[..., 0], expected, *model.parameters())


@pytest.mark.parametrize("backend", BACKENDS)
def test_holognn_matches_its_definition_on_sets_of_mixed_sizes(backend):
    model, edges = (
        create_seeded_model("holognn", backend).double().eval(),
        create_edge_index(nx.gnm_random_graph(14, 30, 0)),
    )
    x, sets = normal(14, 1433).detach(), [[3], [0, 7], [1, 2, 13], [4, 4, 5, 6, 9]]
    reference, weights = HoloGNN(edges, 14, x.dtype), dict(model.named_parameters())
    expected = torch.cat([reference(weights, x, torch.tensor(nodes)[:, None]) for nodes in sets])
    scores = model(x, edges, create_membership_index(sets), sizes={"s": len(sets)})["head"]
    assert_same_with_gradients(scores, expected, *model.parameters())


def test_holognn_distinguishes_links_on_a_regular_graph():
    """All nodes of a cycle are equivalent, so node embeddings alone give every pair the same score."""
    model, edges = (
        create_seeded_model("holognn", "torch").double().eval(),
        create_edge_index(nx.cycle_graph(12)),
    )
    x, sets = normal(1, 1433).expand(12, -1), [[0, 1], [5, 6], [0, 6]]
    near, also_near, far = model(x, edges, create_membership_index(sets), sizes={"s": 3})["sets"]
    torch.testing.assert_close(near, also_near)
    assert (near - far).abs().max() > 1e-3
