"""Each sparse layer against a loop over nodes, or against PyG."""

import itertools

import pytest
import torch

import commutant
from tests.runtime.execution.sparse.graphs import (
    BATCH,
    CHANNELS,
    EDGE_INDEX,
    EDGE_TYPE,
    EDGES,
    GRAPHS,
    NODES,
    RELATIONS,
    assert_same_with_gradients,
    build,
    normal,
    on,
)

SOURCE, TARGET = EDGE_INDEX
AGGREGATES = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
BATCHED = {"batch": BATCH, "num_graphs": GRAPHS}


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric")


def segment_reduce(rows, keys, count, aggregate="sum"):
    parts = [rows[keys == key] for key in range(count)]
    return torch.stack([AGGREGATES[aggregate if len(part) else "sum"](part, 0) for part in parts])


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("to", ["target", "source"])
@pytest.mark.parametrize("message", ["copy", "multiply", "add"])
def test_propagate_with_relations(aggregate, to, message):
    options = {"aggregate": aggregate, "to": to} | (
        {} if message == "copy" else {"with": "z", "message": message}
    )
    x, z = normal(NODES, CHANNELS), normal(RELATIONS, CHANNELS)
    sender, receiver = EDGE_INDEX if to == "target" else EDGE_INDEX.flip(0)
    messages = {"copy": x[sender], "multiply": x[sender] * z[EDGE_TYPE], "add": x[sender] + z[EDGE_TYPE]}[
        message
    ]
    y = build({"propagate": options}, ends="nnr", z=on("r"))(x, EDGE_INDEX, EDGE_TYPE, z)
    leaves = [x] if message == "copy" else [x, z]
    assert_same_with_gradients(y, segment_reduce(messages, receiver, NODES, aggregate), *leaves)


@pytest.mark.parametrize(
    ("backend", "aggregate", "heads"),
    [
        *(("torch", aggregate, heads) for aggregate in AGGREGATES for heads in (1, 2, 4)),
        ("numba", "mean", 2),
        ("numba", "min", 1),
    ],
)
def test_propagate_with_edge_features_and_weights(backend, aggregate, heads):
    options = {
        "aggregate": aggregate,
        "with": "edges",
        "message": "add",
        "activation": "relu",
        "weights": "w",
    }
    model = build(
        {"propagate": options}, edge_channels=CHANNELS, backend=backend, w=on("edges", channels=heads)
    )
    x, features, weights = normal(NODES, CHANNELS), normal(EDGES, CHANNELS), normal(EDGES, heads)
    messages = (x[SOURCE] + features).relu() * weights.repeat_interleave(CHANNELS // heads, 1)
    expected = segment_reduce(messages, TARGET, NODES, aggregate)
    assert_same_with_gradients(model(x, EDGE_INDEX, features, weights), expected, x, features, weights)


@pytest.mark.parametrize("axes", [["n"], ["n", "r"]])
def test_propagate_per_relation(axes):
    model = build({"propagate": {"per_relation": True, "aggregate": "mean"}}, ends="nnr", x=on(*axes))
    x = normal(*(NODES, RELATIONS)[: len(axes)], CHANNELS)
    messages = x[(SOURCE, EDGE_TYPE)[: len(axes)]]
    expected = segment_reduce(messages, TARGET * RELATIONS + EDGE_TYPE, NODES * RELATIONS, "mean")
    y = model(x, EDGE_INDEX, EDGE_TYPE, num_relations=RELATIONS)
    assert_same_with_gradients(y, expected.view(NODES, RELATIONS, CHANNELS), x)


def test_propagate_between_two_sets_carries_other_axes():
    x = normal(2, NODES, CHANNELS)
    y = build({"propagate": "mean"}, ends="nm", x=on("r", "n"))(x, EDGE_INDEX, sizes={"m": 5})
    assert_same_with_gradients(
        y, segment_reduce(x.transpose(0, 1)[SOURCE], TARGET, 5, "mean").transpose(0, 1), x
    )


def test_a_hub_with_a_hundred_thousand_neighbors():
    count = 100_000
    star = torch.stack([torch.arange(1, count + 1), torch.zeros(count, dtype=torch.int64)])
    x = normal(count + 1, CHANNELS)
    y = build({"propagate": "mean"}, backend="numba")(x, star)
    assert_same_with_gradients(y, torch.cat([x[1:].mean(0, keepdim=True), 0 * x[1:]]), x)


@pytest.mark.parametrize(
    ("endpoint", "keys"), [("source", SOURCE), ("target", TARGET), ("relation", EDGE_TYPE)]
)
def test_gather_softmax_and_pool_at_each_endpoint(endpoint, keys):
    count, axis = (RELATIONS, "r") if endpoint == "relation" else (NODES, "n")
    arguments = {
        "edge_index": EDGE_INDEX,
        "edge_type": EDGE_TYPE,
        "num_nodes": NODES,
        "num_relations": RELATIONS,
    }
    x, scores = normal(count, CHANNELS), normal(EDGES, CHANNELS)
    assert_same_with_gradients(
        build({"gather": endpoint}, ends="nnr", x=on(axis))(x, **arguments), x[keys], x
    )
    pooled = build({"pool": {"to": endpoint, "aggregate": "max"}}, ends="nnr", x=on("edges"))(
        scores, **arguments
    )
    assert_same_with_gradients(pooled, segment_reduce(scores, keys, count, "max"), scores)
    probabilities = build({"edge_softmax": endpoint}, ends="nnr", x=on("edges"))(scores + 1e4, **arguments)
    assert_same_with_gradients(
        probabilities, scores.exp() / segment_reduce(scores.exp(), keys, count)[keys], scores
    )


@pytest.mark.parametrize("by", ["symmetric", "both", "source", "target"])
def test_degree_norm(by):
    weights = normal(EDGES, 1)
    w = weights.exp()
    incoming, outgoing = segment_reduce(w, TARGET, NODES), segment_reduce(w, SOURCE, NODES)
    squared = {
        "symmetric": incoming[SOURCE] * incoming[TARGET],
        "both": outgoing[SOURCE] * incoming[TARGET],
        "source": outgoing[SOURCE] ** 2,
        "target": incoming[TARGET] ** 2,
    }[by]
    expected = w * squared.where(squared > 0, torch.inf).rsqrt()
    y = build({"degree_norm": by}, x=on("edges", channels=1))(weights.exp(), EDGE_INDEX, num_nodes=NODES)
    assert_same_with_gradients(y, expected, weights)


def test_self_loops_merge_or_keep_existing_loops():
    w, is_loop = normal(EDGES, 1), SOURCE == TARGET

    def add_self_loops(existing):
        model = build({"self_loops": {"fill": 2.0, "existing": existing}}, x=on("edges", channels=1))
        return model(w, EDGE_INDEX, num_nodes=NODES)

    loop_weights = torch.full((NODES, 1), 2.0, dtype=w.dtype)
    assert_same_with_gradients(add_self_loops("keep"), torch.cat([w, loop_weights]), w)
    loop_weights[2] = w[is_loop].mean()
    assert_same_with_gradients(add_self_loops("merge"), torch.cat([w[~is_loop], loop_weights]), w)


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize(("axis", "graph_index"), [("n", BATCH), ("edges", BATCH[SOURCE])])
def test_pool_to_graphs_and_broadcast_back(aggregate, axis, graph_index):
    x = normal(len(graph_index), CHANNELS)
    pooled = build({"pool": aggregate}, x=on(axis))(x, EDGE_INDEX, **BATCHED)
    assert_same_with_gradients(pooled, segment_reduce(x, graph_index, GRAPHS, aggregate), x)
    broadcast = build({"pool": aggregate}, {"broadcast": "x"}, x=on(axis))(x, EDGE_INDEX, **BATCHED)
    assert_same_with_gradients(broadcast, segment_reduce(x, graph_index, GRAPHS, aggregate)[graph_index], x)


def test_graph_norm_matches_pyg(pyg):
    model, reference, x = build("graph_norm"), pyg.nn.GraphNorm(CHANNELS).double(), normal(NODES, CHANNELS)
    weights = {name: normal(CHANNELS, seed=len(name)) for name in reference.state_dict()}
    reference.load_state_dict(weights)
    model.graph_norm_0.load_state_dict(weights)
    assert_same_with_gradients(model(x, EDGE_INDEX, BATCH), reference(x, BATCH), x)


@pytest.mark.parametrize("axes", [["n"], ["r", "n"]])
def test_instance_norm_normalizes_each_graph_separately(axes):
    x = normal(*(2, NODES)[-len(axes) :], CHANNELS)
    dense = commutant.compile({"group": "S_n x S_r", "inputs": {"x": on(*axes)}, "layers": ["instance_norm"]})
    expected = torch.cat([dense.double()(part[None])[0] for part in x.split([3, 4], -2)], -2)
    assert_same_with_gradients(build("instance_norm", x=on(*axes))(x, EDGE_INDEX, BATCH), expected, x)


@pytest.mark.parametrize(("axis", "rows"), [("n", NODES), ("edges", EDGES), ("graphs", GRAPHS)])
def test_channel_wise_layers_work_on_every_set(axis, rows):
    layers = [
        "mlp",
        "gelu",
        "layer_norm",
        "batch_norm",
        {"scale": 2.0},
        {"maximum": "x"},
        {"concat": "x"},
        "bias",
    ]
    model, x = build(*layers, x=on(axis)), normal(rows, CHANNELS)
    dense = commutant.compile({"group": "S_n", "inputs": {"x": on("n")}, "layers": layers}).double()
    dense.load_state_dict(model.state_dict())
    assert_same_with_gradients(model(x, EDGE_INDEX, **BATCHED), dense(x[None])[0], x)


def test_linear_on_graphs_has_one_map():
    model, x = build("pool", {"linear": {"channels": 2}}), normal(NODES, CHANNELS)
    assert model.linear_0.weight.shape == (1, CHANNELS, 2)
    expected = segment_reduce(x, BATCH, GRAPHS) @ model.linear_0.weight[0] + model.linear_0.bias
    assert_same_with_gradients(model(x, EDGE_INDEX, **BATCHED), expected, x, *model.parameters())


@pytest.mark.parametrize(
    "layers",
    [
        ["linear"],
        [{"softmax": {"over": "n"}}],
        [{"contract": {"equation": "i,j->i", "with": "x"}}],
        [{"linear": {"axes": []}}],
        [{"gather": "source"}, {"pool": {"to": "relation"}}],
        [{"gather": "source"}, {"edge_softmax": "relation"}],
    ],
)
def test_layers_that_reduce_across_graphs_reject_a_batch(layers):
    model = build(*layers, ends="nnr")
    arguments = (normal(NODES, CHANNELS), EDGE_INDEX, EDGE_TYPE)
    assert model(*arguments, num_relations=RELATIONS).isfinite().all()
    with pytest.raises(ValueError, match="would mix the 4 graphs"):
        model(*arguments, num_relations=RELATIONS, **BATCHED)


@pytest.mark.parametrize("mode", ["concat", "max", "sum"])
def test_jumping_knowledge_combines_all_iterations(mode):
    x = normal(NODES, CHANNELS)
    iterations = [segment_reduce(x[SOURCE], TARGET, NODES)]
    iterations += [segment_reduce(iterations[0][SOURCE], TARGET, NODES)]
    expected = {
        "concat": torch.cat(iterations, 1),
        "max": torch.maximum(*iterations),
        "sum": sum(iterations),
    }[mode]
    repeated = [{"repeat": {"times": 2, "layers": ["propagate"]}}, {"jumping_knowledge": mode}]
    named = [{"propagate": {}, "name": "a"}, {"propagate": {}, "name": "b"}]
    named += [{"jumping_knowledge": {"mode": mode, "with": "b"}, "from": "a"}]
    for layers in (repeated, named):
        torch.testing.assert_close(build(*layers)(x, EDGE_INDEX), expected)


def test_jumping_knowledge_after_one_iteration_is_the_identity():
    model = build({"repeat": {"times": 1, "layers": ["propagate"]}}, "jumping_knowledge")
    x = normal(NODES, CHANNELS)
    torch.testing.assert_close(model(x, EDGE_INDEX), segment_reduce(x[SOURCE], TARGET, NODES))


@pytest.mark.parametrize(
    ("name", "per_graph", "backend"),
    [*itertools.product(["gcn", "gin", "gat"], [False, True], ["torch"]), ("gat", True, "numba")],
)
@pytest.mark.usefixtures("require_pyg_message_passing")
def test_builtin_specs_match_pyg(pyg, name, per_graph, backend):
    from benchmarks.baselines.graph_networks import adapted_spec
    from benchmarks.baselines.pyg import MODELS

    reference = MODELS[name](CHANNELS).double().eval()
    for index, parameter in enumerate(reference.parameters()):
        parameter.data = normal(*parameter.shape, seed=index).detach() / 2
    model = commutant.compile(adapted_spec(name, CHANNELS, per_graph), backend).double().eval()
    model.load_state_dict(reference.weights())
    x, options = normal(NODES, CHANNELS), BATCHED if per_graph else {}
    assert_same_with_gradients(model(x, EDGE_INDEX, **options), reference(x, EDGE_INDEX, **options), x)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"propagate": {}, "from": "edges"}], "has the axis 'n' once"),
        ([{"propagate": {"over": "x"}}], "needs a value on edges"),
        ([{"propagate": {"with": "x"}}], r"must lie on \[edges\]"),
        ([{"propagate": {"message": "add"}}], "needs features"),
        ([{"propagate": {"per_relation": True}}], "no relations"),
        ([{"gather": "relation"}], "no relations"),
        ([{"head_scores": 3}], "do not split into 3 heads"),
        (["edge_softmax"], "needs a value on edges"),
        (["pool", "pool"], "one axis of nodes or edges"),
        (["pool", "instance_norm"], "one axis of nodes or edges"),
        (["broadcast"], "has the axis 'graphs' once"),
        (["jumping_knowledge"], "follow a `repeat`"),
        (
            [
                {"self_loops": {}, "from": "edges", "name": "a"},
                {"propagate": {"weights": "a", "over": "edges"}, "from": "x"},
            ],
            "must lie on",
        ),
    ],
)
def test_invalid_layers_are_rejected(layers, message):
    with pytest.raises(commutant.SpecError, match=message):
        build(*layers)


@pytest.mark.parametrize("layer", ["propagate", "pool", "graph_norm", "broadcast"])
def test_a_dense_spec_has_no_graph(layer):
    with pytest.raises(commutant.SpecError, match="needs a sparse graph"):
        commutant.compile({"group": "S_n", "inputs": {"x": on("n")}, "layers": [layer]})
