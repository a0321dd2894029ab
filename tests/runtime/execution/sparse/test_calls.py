"""Calling a sparse model: PyG's conventions, sizes, invalid input, and the index table cache."""

import copy
import re
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant.execution.sparse import graph_cache
from tests.paths import ROOT
from tests.runtime.execution.sparse.graphs import (
    BATCH,
    CHANNELS,
    EDGE_INDEX,
    EDGE_TYPE,
    EDGES,
    GRAPHS,
    NODES,
    PTR,
    RELATIONS,
    build,
    normal,
    on,
)

X = normal(NODES, CHANNELS).detach()
NO_EDGES = torch.zeros(2, 0, dtype=torch.int64)
CONVOLUTION = [
    {"self_loops": {}, "from": "edges"},
    {"degree_norm": {}, "name": "a"},
    {"propagate": {"weights": "a"}, "from": "x"},
]


@pytest.fixture
def built_graphs(monkeypatch):
    """The graphs whose tables were built during the test."""
    commutant.forget_graphs()
    graphs, original = [], graph_cache.PreparedGraph
    monkeypatch.setattr(
        graph_cache, "PreparedGraph", lambda *arguments: graphs.append(original(*arguments)) or graphs[-1]
    )
    return graphs


def test_all_batch_calling_conventions_agree():
    model = build(*CONVOLUTION, "pool")
    expected = model(X, EDGE_INDEX, BATCH, num_graphs=GRAPHS)
    assert expected.shape == (GRAPHS, CHANNELS)
    assert_close(expected[0], model(X[:3], EDGE_INDEX[:, :7])[0])
    assert_close(model(edge_index=EDGE_INDEX.int(), x=X, ptr=PTR), expected)
    assert_close(model(SimpleNamespace(x=X, edge_index=EDGE_INDEX, batch=BATCH, ptr=PTR)), expected)
    assert_close(model(SimpleNamespace(edge_index=EDGE_INDEX), X, ptr=PTR), expected)


def test_pyg_objects():
    pyg = pytest.importorskip("torch_geometric")
    model = build(*CONVOLUTION, "pool")
    graphs = [pyg.data.Data(x, edges) for x, edges in [(X, EDGE_INDEX), (X[:1], NO_EDGES), (X[:0], NO_EDGES)]]
    assert_close(model(pyg.data.Batch.from_data_list(graphs)), torch.cat([model(graph) for graph in graphs]))
    assert_close(model(X, pyg.EdgeIndex(EDGE_INDEX)), model(graphs[0]))

    degrees = build({"pool": {"to": "target"}, "from": "edges"}, x=on("edges"))
    with pytest.raises(ValueError, match="pass num_nodes"):
        degrees(pyg.data.Data(edge_index=EDGE_INDEX), x=normal(EDGES, CHANNELS))
    y = degrees(pyg.data.Data(edge_index=EDGE_INDEX, num_nodes=NODES), x=normal(EDGES, CHANNELS))
    assert y.flatten().tolist() == [2, 2, 3, 2, 1, 0, 0]


def test_queries_share_the_graph_and_the_inputs_that_lack_them():
    model = build(*CONVOLUTION, {"multiply": "q"}, "pool", q=on())
    queries = normal(3, CHANNELS)
    y = model(X, EDGE_INDEX, queries, ptr=PTR)
    assert_close(y, torch.stack([model(X, EDGE_INDEX, query, ptr=PTR) for query in queries]))
    assert model(X, EDGE_INDEX, queries[:0], ptr=PTR).shape == (0, GRAPHS, CHANNELS)


def test_labels_and_single_channels_accept_pyg_shapes():
    model = build(
        {"embedding": 2},
        {"propagate": {"weights": "edges"}},
        edge_channels=1,
        x={"axes": ["n"], "categories": 3},
    )
    labels, weights = torch.arange(NODES) % 3, normal(EDGES, 1)
    assert_close(model(labels[:, None], EDGE_INDEX, weights[:, 0]), model(labels, EDGE_INDEX, weights))


def test_a_second_sparse_input_has_its_own_arguments():
    bonds = {"axes": ["n", "n"], "sparse": True}
    y = build({"propagate": {"over": "bonds"}}, bonds=bonds)(X, NO_EDGES, bonds_index=EDGE_INDEX)
    assert_close(y, build("propagate")(X, EDGE_INDEX))
    with pytest.raises(commutant.SpecError, match="Select one with `over`"):
        build("propagate", bonds=bonds)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("nodes", [0, 3])
def test_no_edges_and_no_nodes(backend, nodes):
    x = normal(nodes, CHANNELS)
    y = build(*CONVOLUTION, backend=backend)(x, NO_EDGES)
    assert_close([y, *torch.autograd.grad(y.sum(), x)], [x, torch.ones_like(x)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"edge_index": EDGE_INDEX + 2}, r"edge_index\[0\] holds 7, outside 0 to 6"),
        ({"edge_index": EDGE_INDEX - 1}, "holds -1"),
        ({"edge_index": EDGE_INDEX.T}, r"needs \[2, edges\]"),
        ({"edge_index": EDGE_INDEX.double()}, "must hold integers"),
        ({"edge_index": EDGE_INDEX.tolist()}, "but is a list"),
        ({"edge_index": EDGE_INDEX.to("meta")}, "is on meta"),
        ({"edge_type": EDGE_TYPE + 2}, "edge_type holds 3"),
        ({"edge_type": EDGE_TYPE[1:]}, r"needs \[10\]"),
        ({"edge_type": None}, "not given its input 'edge_type'"),
        ({"edge_attr": normal(3, 2)}, "there are 10 edges"),
        ({"num_relations": None}, "pass num_relations"),
        ({"num_nodes": 9}, "num_nodes is 9, but"),
        ({"num_graphs": 2}, "pass batch or ptr"),
        ({"batch": BATCH}, "pass num_graphs"),
        ({"batch": BATCH, "num_graphs": 2}, "batch holds 2"),
        ({"batch": BATCH[1:], "num_graphs": 3}, "the length of batch is 6"),
        ({"batch": 3, "num_graphs": 3}, "but is a int"),
        ({"ptr": torch.tensor([0, 5, 3, 7])}, "ptr must be nondecreasing"),
        ({"ptr": torch.tensor([0, 2, 7])}, "edge 5 of edge_index joins graph 1 to graph 0"),
        ({"batch": BATCH, "ptr": torch.tensor([0, 3, 7, 7, 7])}, "batch puts node 3 in graph 2, and ptr in"),
        ({"batch": BATCH, "ptr": torch.tensor([0, 3, 3, 6, 6])}, "ptr must be nondecreasing"),
        ({"sizes": {"n": [3, 4]}}, "must be an integer"),
        ({"edge_idx": EDGE_INDEX}, "Did you mean 'edge_index'"),
        ({"edge_weight": normal(EDGES)}, "passed as 'edge_attr'"),
        ({"batch": BATCH, "batch_size": GRAPHS}, "passed as 'num_graphs'"),
    ],
)
def test_invalid_input_errors_name_the_argument(overrides, message):
    arguments = {
        "edge_index": EDGE_INDEX,
        "edge_type": EDGE_TYPE,
        "edge_attr": normal(EDGES, 2),
        "num_relations": RELATIONS,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        build("propagate", "pool", ends="nnr", edge_channels=2)(X, **arguments | overrides)


def test_edge_weights_passed_as_batch_are_rejected():
    model, cycle = build("propagate"), torch.tensor([[0, 1, 2], [1, 2, 0]])
    with pytest.raises(TypeError, match="passed as 'edge_attr'"):
        model(X, EDGE_INDEX, normal(EDGES))
    with pytest.raises(TypeError, match="an entry for each edge"):
        model(X[:3], cycle, torch.tensor([2, 2, 2]))
    batch = torch.zeros(3, dtype=torch.int64)
    assert_close(model(X[:3], cycle, batch=batch), X[[2, 0, 1]])
    assert_close(model(X[:3], cycle, batch, num_graphs=1), X[[2, 0, 1]])
    assert_close(model(X, EDGE_INDEX, BATCH), model(X, EDGE_INDEX))


@pytest.mark.parametrize("shape", [(3, 9), (3, 3)])
def test_label_columns_are_not_read_as_queries(shape):
    model = build({"embedding": 2}, "propagate", "pool", x={"axes": ["n"], "categories": 3})
    labels, edge_index = torch.ones(shape, dtype=torch.int64), torch.tensor([[0, 1], [1, 2]])
    with pytest.raises(ValueError, match=f"{shape[1]} label columns"):
        model(SimpleNamespace(x=labels, edge_index=edge_index))
    with pytest.raises(ValueError, match="9 label columns"):
        model(labels[:, :1].repeat(1, 9), edge_index, num_nodes=3)
    assert model(SimpleNamespace(edge_index=edge_index), x=labels).shape == (3, 1, 2)
    assert model(SimpleNamespace(x=labels[:2], edge_index=edge_index, num_nodes=shape[1])).shape == (2, 1, 2)
    assert model(SimpleNamespace(x=labels[:1, :1], edge_index=NO_EDGES, num_nodes=1)).shape == (1, 2)


def test_second_node_type_is_pooled_as_one_graph():
    y = normal(NODES + 1, CHANNELS)
    model = build({"pool": "mean", "from": "y"}, {"broadcast": "y"}, ends="nm", y=on("m"))
    assert_close(model(X, EDGE_INDEX, y), y.mean(0).expand_as(y))
    pooled = build({"pool": "sum", "from": "y"}, ends="nm", y=on("m"))
    assert_close(pooled(X, EDGE_INDEX, y), y.sum(0, keepdim=True))
    with pytest.raises(ValueError, match="the graph of each element of axis 'm'"):
        pooled(X, EDGE_INDEX, y, ptr=PTR)
    assert commutant.check(build("propagate", "pool", ends="nm"), examples=3, backends=[]).passed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_on_the_meta_device(dtype):
    model = build(*CONVOLUTION, "mlp").to("meta", dtype)
    sparse = model(X.to("meta", dtype), EDGE_INDEX.to("meta"))
    assert (sparse.shape, sparse.dtype) == (X.shape, dtype)
    spec = {"group": "S_n", "inputs": {"x": on("n")}, "layers": ["linear", "batch_norm"]}
    dense = commutant.compile(spec).to("meta", dtype)(X[None].to("meta", dtype))
    dense.sum().backward()
    assert (dense.shape, dense.dtype) == ((1, *X.shape), dtype)


def test_pyg_batch_that_stores_num_relations():
    pyg = pytest.importorskip("torch_geometric")
    model = build({"propagate": {"per_relation": True}}, ends="nnr")
    graph, other = (pyg.data.Data(X, EDGE_INDEX, edge_type=EDGE_TYPE, num_relations=n) for n in (3, 4))
    assert_close(model(pyg.data.Batch.from_data_list([graph, graph])), model(graph).repeat(2, 1, 1))
    with pytest.raises(ValueError, match=r"num_relations are \[3, 4\]"):
        model(pyg.data.Batch.from_data_list([graph, other]))


@pytest.mark.parametrize("name", ["edge_index", "edge_type", "batch"])
@pytest.mark.parametrize("view", [torch.Tensor.numpy, lambda tensor: tensor.data], ids=["numpy", "data"])
def test_tables_are_cached_until_an_index_is_mutated(built_graphs, name, view):
    model = build({"propagate": {"with": "z"}}, {"add": "x"}, "pool", ends="nnr", z=on("r"))
    indices = {"edge_index": EDGE_INDEX.clone(), "edge_type": EDGE_TYPE.clone(), "batch": BATCH.clone()}

    def run_model():
        return model(X, z=normal(RELATIONS, CHANNELS), num_graphs=GRAPHS, **indices)

    before = run_model()
    assert run_model().equal(before) and len(built_graphs) == 1
    view(indices[name])[..., -1] = {"edge_index": 6, "edge_type": 2, "batch": 3}[name]
    after = run_model()
    commutant.forget_graphs()
    assert not after.equal(before) and after.equal(run_model())


def test_mutating_edges_before_backward_does_not_change_gradients():
    model, x, edges = build(*CONVOLUTION, backend="numba"), normal(NODES, CHANNELS), EDGE_INDEX.clone()
    expected, y = torch.autograd.grad(model(x, edges).sum(), x), model(x, edges)
    edges.zero_()
    assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_graph_cache_is_bounded(built_graphs, monkeypatch):
    model = build("propagate")
    for nodes in range(NODES, NODES + 40):
        model(normal(nodes, CHANNELS), EDGE_INDEX)
    assert len(graph_cache._cache) == graph_cache.MAX_CACHED_GRAPHS
    monkeypatch.setattr(graph_cache, "MAX_CACHED_ENTRIES", 0)
    model(X, NO_EDGES)
    assert [graph for _, _, graph, _ in graph_cache._cache] == built_graphs[:-3:-1]


@pytest.mark.parametrize("mode", ["inference", "transform", "autocast"])
def test_tables_cached_in_another_mode_are_reused_in_training(built_graphs, mode):
    model, x = build(*CONVOLUTION), normal(NODES, CHANNELS).float()
    if mode == "transform":
        torch.func.vmap(torch.func.grad(lambda x: model(x, EDGE_INDEX).sum()))(x.expand(2, -1, -1))
    else:
        with torch.inference_mode() if mode == "inference" else torch.autocast("cpu"):
            model(x, EDGE_INDEX.clone())
    actual = torch.autograd.grad(model(x, EDGE_INDEX).square().sum(), x)
    assert len(built_graphs) == 1
    commutant.forget_graphs()
    assert_close(actual, torch.autograd.grad(model(x, EDGE_INDEX).square().sum(), x), rtol=0, atol=0)


@pytest.mark.parametrize("after", [[], ["dropout", "dropout"]], ids=str)
def test_graph_only_output_does_not_alias_the_cache(after):
    model = build({"pool": {"to": "target"}, "from": "edges"}, *after).eval()
    model(X, EDGE_INDEX).zero_()
    assert model(X, EDGE_INDEX).sum() == EDGES


def test_copies_checkpoints_and_torch_compile(tmp_path):
    model = build(*CONVOLUTION, "mlp", "pool")
    expected = model(X, EDGE_INDEX, ptr=PTR)
    commutant.save(model, tmp_path / "model.safetensors")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for other in (copy.deepcopy(model), commutant.load(tmp_path / "model.safetensors"), compiled):
        assert_close(other(X, EDGE_INDEX, ptr=PTR), expected)
    assert_close(compiled(X, EDGE_INDEX.flip(0), ptr=PTR), model(X, EDGE_INDEX.flip(0), ptr=PTR))


def test_second_derivatives_through_attention():
    layers = [{"head_scores": 2}, {"gather": "source"}, {"edge_softmax": {}, "name": "a"}]
    model = build(*layers, {"propagate": {"weights": "a"}, "from": "x"})
    assert torch.autograd.gradgradcheck(
        lambda x: model(x, EDGE_INDEX), normal(NODES, CHANNELS), fast_mode=True
    )


def test_the_documented_spec_runs(tmp_path):
    page = (ROOT / "docs" / "graphs.md").read_text(encoding="utf-8")
    (tmp_path / "spec.yaml").write_text(re.search("```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert commutant.compile(tmp_path / "spec.yaml")(torch.ones(NODES, 16), EDGE_INDEX).shape == (1, 32)
