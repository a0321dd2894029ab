"""The builtin `stage`, its example and its benchmark."""

import csv
import importlib

import pytest
import torch
from torch_geometric.data import Batch, Data

import commutant
from tests.integration.values.reference import generate_table
from tests.paths import ROOT

KINDS = ["ordered", "categorical", "ordered"]
INCREASING_MAPS = {"exp": torch.exp, "cube": lambda x: x**3, "rescale": lambda x: x * 1e-7}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return commutant.compile("stage", "torch").eval()


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("zero_shot_nodes")


def build_graph_data(node_count, edge_count, seed=0):
    x = generate_table(node_count, 3, seed) / 100
    return Data(x, torch.randint(node_count, (2, edge_count), generator=torch.manual_seed(seed)), kinds=KINDS)


@pytest.mark.parametrize("name", INCREASING_MAPS)
def test_output_is_bitwise_invariant_to_increasing_maps(model, name):
    data = build_graph_data(30, 80)
    data.x[:, 0] = 1 + torch.arange(30, dtype=torch.float64) % 7 * 1e-12  # ties in float32
    expected = model(data)
    assert expected.dtype == torch.float32 and expected.std(0).min() > 1e-3
    for column in (0, 2):
        data.x[:, column] = INCREASING_MAPS[name](data.x[:, column])
        assert torch.equal(model(data), expected)
    data.x[:, 0] *= -1
    assert not torch.allclose(model(data), expected)


def test_batch_output_matches_per_graph_outputs(model):
    graphs = [build_graph_data(9, 20), build_graph_data(4, 0, 1), build_graph_data(12, 30, 2)]
    model.double()
    torch.testing.assert_close(model(Batch.from_data_list(graphs)), torch.cat(list(map(model, graphs))))
    graphs[1].kinds = KINDS[:1] * 3
    with pytest.raises(ValueError, match="same 'kinds'"):
        model(Batch.from_data_list(graphs))


def test_stage_passes_check(model):
    assert commutant.check(model, examples=6, backends=["torch"])["equivariance"].status == "passed"


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_edge_chunking_preserves_results_and_saves_no_large_tensor(
    interpret_kernels, model, monkeypatch, backend
):
    data, model = build_graph_data(20, 100), model.double()
    model.backend = backend

    def run_training_step():
        saved_numels = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved_numels.append(x.numel()) or x, lambda x: x
        ):
            y = model(data)
        return (y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))), max(saved_numels)

    expected, unchunked_numel = run_training_step()
    assert unchunked_numel == 100 * 6 * 6 * 32
    monkeypatch.setattr("commutant.execution.chunks.MAX_UNCHUNKED_ENTRIES", 0)
    monkeypatch.setattr("commutant.execution.chunks.CHUNK_ENTRIES", unchunked_numel * 3 // 10)
    actual, max_saved_numel = run_training_step()
    torch.testing.assert_close(actual, expected)
    assert max_saved_numel <= unchunked_numel / 30


def write_graph(directory, name, node_count, column_count, classes, seed):
    """Nodes of the second class have a rare value in the first column, and one neighbor of their class."""
    generator = torch.manual_seed(seed)
    values = torch.randint(50, (node_count, column_count), generator=generator)
    labels = torch.arange(node_count) // 2 % 4 == 0
    values[:, 0] = 1000 * seed + 5 - 3 * labels
    rows = [
        [f"{name}{index}", *row, classes[int(labels[index])]] for index, row in enumerate(values.tolist())
    ]
    header = ["id", *(f"{name} {index}" for index in range(column_count)), "label"]
    edges = [
        ["source", "target"],
        *([f"{name}{index}", f"{name}{index + 1}"] for index in range(0, node_count, 2)),
    ]
    paths = [directory / f"{name}_nodes.csv", directory / f"{name}_edges.csv"]
    for path, table in zip(paths, ([header, *rows], edges), strict=True):
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows(table)
    return list(map(str, paths))


def test_example_transfers_order_based_rule(example, tmp_path, capsys):
    files = write_graph(tmp_path, "a", 80, 1, ["no", "yes"], 1) + write_graph(
        tmp_path, "b", 48, 1, ["No", "YES"], 2
    )
    outputs = ["--predictions", str(tmp_path / "y.csv"), "--save", str(tmp_path / "stage.safetensors")]
    options = ["--epochs", "25", "--seeds", "1", "--backend", "torch", "--device", "cpu"]
    results = example.main([*files, *options, *outputs])
    assert results["stage"] == [1.0] and results["majority class"] == [0.75]
    assert "ordered: b 0" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "y.csv").read_text().splitlines()))
    assert [(row["id"], row["predicted"]) for row in rows[1:3]] == [("b1", "yes"), ("b2", "no")]
    assert commutant.load(tmp_path / "stage.safetensors")(build_graph_data(5, 9)).shape == (5, 2)


def test_example_rejects_mismatched_classes(example, tmp_path, capsys):
    files = write_graph(tmp_path, "a", 40, 2, ["no", "yes"], 1) + write_graph(
        tmp_path, "b", 8, 3, ["m", "f"], 2
    )
    with pytest.raises(SystemExit):
        example.main(files)
    assert "has the classes f, m" in capsys.readouterr().err


def test_pokec_outputs_are_invariant_to_increasing_maps(model, example, shared):
    pokec = example.read_graph(shared / "data/social/pokec_nodes.csv", shared / "data/social/pokec_edges.csv")
    x, other_inputs = pokec.values(), (pokec.undirected_edges(), pokec.kinds)
    ordered = torch.tensor([kind == "ordered" for kind in pokec.kinds])
    with torch.no_grad():
        expected = model(x, *other_inputs)
        for function in INCREASING_MAPS.values():
            assert torch.equal(model(torch.where(ordered, function(x), x), *other_inputs), expected)
