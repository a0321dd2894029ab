"""`check` and the commands on sparse specs."""

import json

import pytest
import torch
from typer.testing import CliRunner

import commutant
from commutant.cli import app
from commutant.execution.sparse import run
from tests.runtime.execution.sparse.graphs import build, on

GRAPH = {"group": "S_n", "inputs": {"x": on("n"), "edges": {"axes": ["n", "n"], "sparse": True}}}
QUICK_CHECK_OPTIONS = {"backends": ["torch"], "examples": 6}


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("name", ["gcn", "gin", "gat"])
def test_builtin_specs_pass(name):
    report = commutant.check(commutant.compile(name), **QUICK_CHECK_OPTIONS)
    assert {report[property_name].status for property_name in ("batch", "equivariance", "gradients")} == {
        "passed"
    }


def test_a_model_of_the_graph_alone_passes():
    spec = {
        **GRAPH,
        "inputs": {"edges": GRAPH["inputs"]["edges"]},
        "layers": [{"pool": {"to": "target"}}, "mlp"],
    }
    assert commutant.check(commutant.compile(spec), **QUICK_CHECK_OPTIONS)["equivariance"].status == "passed"


@pytest.mark.usefixtures("require_pyg_message_passing")
def test_pyg_layers_are_checked():
    pyg = pytest.importorskip("torch_geometric")
    spec = {**GRAPH, "outputs": {"y": on("n")}}
    assert commutant.check(pyg.nn.GATConv(4, 4), spec, examples=6)["equivariance"].status == "passed"


def test_queries_that_affect_each_other_fail(monkeypatch):
    call = run.SparseRunner.__call__

    def leak_across_queries(*arguments):
        return [y + y.mean(0) if y.dim() == 3 else 2 * y for y in call(*arguments)]

    monkeypatch.setattr(run.SparseRunner, "__call__", leak_across_queries)
    with pytest.raises(commutant.CheckFailed, match="in query"):
        commutant.check(
            build("propagate", "linear"), skip=["gradients", "completeness"], **QUICK_CHECK_OPTIONS
        )


def infer_node_count_from_edges(x, edge_index):
    return torch.zeros(int(edge_index.max()) + 1, 4, dtype=x.dtype).index_add(
        0, edge_index[1], x[edge_index[0]]
    )


def overwrite_messages(x, edge_index):
    return torch.zeros_like(x).index_put((edge_index[1],), x[edge_index[0]])


def divide_by_zero_degree(x, edge_index):
    degree = torch.bincount(edge_index[1], minlength=len(x))
    return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]]) / degree[:, None]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (infer_node_count_from_edges, "has shape"),
        (overwrite_messages, "equivariance"),
        (divide_by_zero_degree, "NaN"),
    ],
)
def test_common_message_passing_bugs_fail(model, message):
    with pytest.raises(commutant.CheckFailed, match=message):
        commutant.check(model, {**GRAPH, "outputs": {"y": on("n")}}, examples=20, skip=["gradients"])


def test_explain_counts_a_propagation_by_its_edges():
    result = run_cli("explain", "gin", "--json", "--size", "n=10,edges=100,batch=1")
    layer = next(layer for layer in json.loads(result.stdout)["layers"] if layer["kind"] == "propagate")
    assert (layer["flops"]["forward"], layer["memory"]["forward"]) == ("6400", "640")


@pytest.mark.parametrize(("name", "edges"), [("gin", "edges"), ("gat", "edges"), ("ultra", "facts")])
def test_bench_generates_a_random_graph(name, edges):
    options = ["--seconds", 0, "--device", "cpu", "--backend", "torch", "--batch", 2, "--json"]
    result = run_cli("bench", name, *options, "--size", "n=9,r=2" if name == "ultra" else "n=9")
    assert result.exit_code == 0, result.output
    data = json.loads(result.stdout)
    assert data["sizes"][edges] == 72 and data["backends"][0]["agrees"]
    assert run_cli("bench", name, "--padded").exit_code == 2
