"""`any_features.py` and `link_pretraining.py`, from CSV files to predictions by name."""

import csv
import io
import random
import re

import networkx as nx
import pytest
import torch

import commutant

NODE_COUNT = 60


def write_graph(directory, classes, columns, graph=None):
    """Communities whose noisy columns correlate with their class. Every tenth node has no label."""
    directory.mkdir()
    generator, size = random.Random(0), NODE_COUNT // len(classes)
    graph = graph or nx.planted_partition_graph(len(classes), size, 0.3, 0.01, seed=0)
    rows = [["Name", *(f"x{column}" for column in range(columns)), "Class"]]
    for node in graph:
        features = [(node // size == column) * 2 + generator.gauss(0, 1) for column in range(columns)]
        rows.append([f"n{node}", *features, classes[node // size] if node % 10 else ""])
    (directory / "nodes.csv").write_text("\n".join(";".join(map(str, row)) for row in rows))
    (directory / "edges.csv").write_text("from,to\n" + "".join(f"n{a},n{b}\n" for a, b in graph.edges))
    return directory / "nodes.csv", directory / "edges.csv"


@pytest.fixture
def load_script(import_example, capsys):
    def load_script(name):
        def run_script(*arguments):
            import_example(name).main([*map(str, arguments), "--backend", "torch", "--device", "cpu"])
            return capsys.readouterr().out

        def capture_usage_error(*arguments):
            with pytest.raises(SystemExit, match="2"):
                run_script(*arguments)
            return capsys.readouterr().err

        return run_script, capture_usage_error

    return load_script


def parse_predictions(text):
    return {row["id"]: row["predicted"] for row in csv.DictReader(io.StringIO(text))}


def parse_percentage(text, label):
    return float(re.search(rf"{re.escape(label)} +([\d.]+)%", text)[1])


def test_graphany_runs_on_other_columns_and_classes(load_script, tmp_path):
    (run_script, capture_usage_error), model = load_script("any_features"), tmp_path / "model.safetensors"
    run_script("train", *write_graph(tmp_path / "first", ["no", "yes"], 2), model, "--steps", 5)
    other = write_graph(tmp_path / "second", ["red", "green", "blue"], 4)
    assert parse_percentage(run_script("evaluate", *other, model), "graphany") > 90
    expected = {f"n{node}": ["red", "green", "blue"][node // 20] for node in range(0, NODE_COUNT, 10)}
    assert parse_predictions(run_script("predict", *other, model)) == expected
    assert parse_predictions(run_script("predict", *other, model, "--node", "n41", "n3")) == {
        "n41": "blue",
        "n3": "red",
    }
    assert "has no node 'nobody'" in capture_usage_error("predict", *other, model, "--node", "nobody")
    assert "uses that file for something else" in capture_usage_error("train", *other, other[0])
    assert "no attribute" in capture_usage_error(
        "evaluate", *other, model, "--ignore", "x0", "x1", "x2", "x3"
    )


def test_a_new_head_alone_classifies_nodes(load_script, tmp_path):
    (run_script, capture_usage_error), links, classes = (
        load_script("link_pretraining"),
        tmp_path / "links",
        tmp_path / "classes",
    )
    files = write_graph(tmp_path / "graph", ["red", "green", "blue"], 4)
    run_script("pretrain", *files, links, "--link-steps", 10)
    assert parse_percentage(run_script("adapt", *files, links, classes, "--steps", 60), "test nodes:") > 90
    before, after = (commutant.load(path).state_dict() for path in (links, classes))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"mlp_head.0.weight", "mlp_head.0.bias"}
    assert parse_predictions(run_script("predict", *files, classes, "--node", "n50", "n0")) == {
        "n50": "blue",
        "n0": "red",
    }
    assert "the command adapt" in capture_usage_error("predict", *files, links)
    assert "they differ in x1" in capture_usage_error("predict", *files, classes, "--ignore", "x1")
    assert "not trained by this script" in load_script("any_features")[1]("predict", *files, classes)


def test_the_comparison_runs_on_a_regular_graph(load_script, tmp_path):
    run_script, capture_usage_error = load_script("link_pretraining")
    files = write_graph(tmp_path / "ring", ["a", "b"], 2, nx.cycle_graph(NODE_COUNT))
    table = run_script("compare", *files, "--seeds", 1, "--link-steps", 2, "--steps", 10)
    assert min(parse_percentage(table, "holognn"), parse_percentage(table, "GCN")) > 70
    assert "60 of the 60 nodes hubs" in capture_usage_error("compare", *files, "--hub-limit", 100)


def get_geom_gcn_arguments(directory, split):
    files = directory / "out1_node_feature_label.txt.gz", directory / "out1_graph_edges.txt"
    return *files, "--splits", directory / "splits.tsv", "--split-column", split


def test_the_five_fits_have_their_published_accuracies_on_cora(load_script, import_example, shared, tmp_path):
    commutant.save(
        commutant.compile("graphany"), tmp_path / "model", {import_example("any_features").NOTE: "{}"}
    )
    nodes, edges, *split = get_geom_gcn_arguments(shared / "data" / "cora", "public")
    table = load_script("any_features")[0]("evaluate", nodes, edges, tmp_path / "model", *split)
    actual = [parse_percentage(table, f"fit to {name}") for name in import_example("any_features").FITS]
    assert actual == pytest.approx([52.8, 74.3, 78.2, 22.5, 23.8], abs=0.5)
