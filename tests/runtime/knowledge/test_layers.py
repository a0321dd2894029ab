"""The layers of knowledge graphs, against their definitions."""

import itertools

import networkx as nx
import pytest
import torch

import commutant

TRIPLES = torch.tensor(
    [[0, 1, 0], [1, 2, 1], [1, 2, 1], [2, 3, 0], [3, 3, 2], [4, 0, 1]]
)  # head, tail, relation
GRAPH = {"edge_index": TRIPLES.T[:2], "edge_type": TRIPLES[:, 2], "num_nodes": 6, "num_relations": 4}


def build_model(layers, group="S_n x S_r", **inputs):
    inputs = {name: {"axes": axes, "channels": channels} for name, (axes, channels) in inputs.items()}
    inputs["facts"] = {"axes": ["n", "n", "r"], "sparse": True}
    return commutant.compile({"group": group, "inputs": inputs, "layers": layers}, "torch")


@pytest.mark.parametrize("factor", ["symmetric", {"trivial": 4}, {"cyclic": 4}])
def test_inverse_edges_take_the_second_half_of_the_channels(factor):
    layers = [
        {"inverse_relations": {}, "from": "facts", "name": "edges"},
        {"inverse_relations": {}, "from": "w", "name": "directed"},
        {"propagate": {"over": "edges", "with": "directed"}, "from": "x"},
    ]
    model = build_model(layers, {"n": "symmetric", "r": factor}, x=(["n"], 3), w=(["r"], 6))
    x, w, expected = torch.randn(6, 3), torch.randn(4, 6), torch.zeros(6, 3)
    for head, tail, relation in TRIPLES:
        expected[tail] += x[head] * w[relation, :3]
        expected[head] += x[tail] * w[relation, 3:]
    actual = model(x=x, w=w, edge_index=GRAPH["edge_index"], edge_type=GRAPH["edge_type"])
    torch.testing.assert_close(actual, expected)


def test_relation_graph_connects_relations_that_share_an_endpoint():
    layers = [
        {"relation_graph": {}, "from": "facts", "name": "meetings"},
        {"propagate": {"over": "meetings", "to": "source", "per_relation": True}, "from": "x"},
    ]
    expected = torch.zeros(4, 4, 4)
    for first, second in itertools.product(TRIPLES, repeat=2):
        for edge_type, (a, b) in enumerate([(0, 0), (1, 1), (0, 1), (1, 0)]):
            if first[a] == second[b]:
                expected[first[2], edge_type, second[2]] = 1
    assert torch.equal(build_model(layers, x=(["r"], 4))(x=torch.eye(4), **GRAPH), expected)


def test_distances_are_shortest_paths_up_to_the_limit():
    actual = build_model([{"distance": 3}], x=(["n"], 1))(x=torch.eye(6)[..., None], **GRAPH)
    graph = nx.DiGraph(TRIPLES[:, :2].tolist())
    graph.add_node(5)
    assert actual[..., 0].tolist() == nx.floyd_warshall_numpy(graph, range(6)).clip(max=3).tolist()


def test_fuzzy_marks_select_and_mark():
    layers = [{"select": "a", "name": "vector"}, {"mark": {"at": "b", "with": "vector"}, "from": "x"}]
    x, a, b = torch.randn(4, 6, 3), torch.rand(4, 1), torch.rand(6, 1)
    layers[0]["from"] = "v"
    model = build_model(layers, x=(["r", "n"], 3), v=(["r"], 3), a=(["r"], 1), b=(["n"], 1))
    torch.testing.assert_close(model(x=x, v=x[:, 0], a=a, b=b, **GRAPH), x + b * (a.T @ x[:, 0]))


def test_a_table_varies_along_trivial_axes_alone():
    spec = {
        "group": {"n": "symmetric", "k": {"trivial": 3}, "c": {"cyclic": 4}},
        "inputs": {"x": {"axes": ["n"], "channels": 1}},
        "layers": [{"table": {"axes": ["n", "k", "c"], "channels": 2}}],
    }
    model = commutant.compile(spec, "torch")
    assert torch.equal(model(torch.zeros(2, 5, 1)), model.table_0.weight[:, None].expand(2, 5, 3, 4, 2))


def test_mlp_with_extra_inputs_matches_concat_then_mlp():
    inputs = {
        name: {"order": order, "channels": 2 + order} for name, order in zip("abc", (1, 2, 0), strict=True)
    }
    join = {"with": ["b", "c"], "onto": 1}
    joined, reference = (
        commutant.compile({"group": "S_n", "inputs": inputs, "layers": layers}, "torch")
        for layers in ([{"mlp": {"channels": 5, **join}}], [{"concat": join}, {"mlp": {"channels": 5}}])
    )
    reference.load_state_dict(joined.state_dict())
    values = torch.randn(2, 4, 3), torch.randn(2, 4, 4, 4), torch.randn(2, 2)
    sizes = {"n": torch.tensor([4, 2])}
    torch.testing.assert_close(joined(*values, sizes=sizes), reference(*values, sizes=sizes))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"inverse_relations": {}, "from": "w"}, "even number"),
        ({"inverse_relations": {}}, "has the axis 'r' once"),
        ({"relation_graph": {}}, "value on edges"),
        ({"mark": "w"}, "one axis and one channel"),
        ({"mark": {"with": "w"}}, "must have no axes"),
        ({"select": "x", "from": "w"}, "has the axis 'n' once"),
        ({"table": {"channels": 2}}, "either 'axes' or 'over'"),
    ],
)
def test_invalid_layers_are_rejected(layer, message):
    with pytest.raises(commutant.SpecError, match=message):
        build_model([layer], x=(["n"], 1), w=(["r"], 3))
