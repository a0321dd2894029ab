import re

import networkx as nx
import pytest
import torch

import commutant
from commutant.benchmark.timing import compute_relative_error


@pytest.fixture
def script(import_example):
    return import_example("graph_classification")


@pytest.fixture
def three_families(tmp_path):
    """Cycles, stars and cliques in the TU format."""
    families = [nx.cycle_graph, nx.star_graph, nx.complete_graph]
    graphs = [(family(n), label) for label, family in enumerate(families) for n in [5, 6, 7] * 2]
    union = nx.disjoint_union_all(graph for graph, _ in graphs).to_directed()
    parts = {
        "A": [f"{i + 1}, {j + 1}" for i, j in union.edges],
        "graph_indicator": [index for index, (graph, _) in enumerate(graphs, start=1) for _ in graph],
        "graph_labels": [label for _, label in graphs],
    }
    for part, lines in parts.items():
        (tmp_path / f"SHAPES_{part}.txt").write_text("\n".join(map(str, lines)), encoding="utf-8")
    return ["--data", str(tmp_path), "--backend", "torch"]


def test_the_script_learns_generated_graphs(auto_uses_kernels, script, three_families, capsys):
    script.main([*three_families, "--backend", "auto", "--folds", "2", "--epochs", "60"])
    summary = capsys.readouterr().out.splitlines()[-1]
    assert float(re.match(r"Test accuracy over 2 folds: ([\d.]+)%", summary)[1]) > 85
    assert "Majority class: 33.3%" in summary


def test_validation_neither_trains_nor_scores_on_the_test_fold(script, three_families, monkeypatch):
    trained, scored = [], []
    monkeypatch.setattr(script, "train", lambda model, graphs, indices, *_: trained.append(indices.tolist()))
    monkeypatch.setattr(
        script, "compute_accuracy", lambda m, g, indices, _: scored.append(indices.tolist()) or 0.0
    )
    script.main([*three_families, "--folds", "3"])
    script.main([*three_families, "--folds", "3", "--validate"])
    assert sorted(index for fold in scored[:3] for index in fold) == list(range(18))
    for fold in range(3):
        assert sorted(trained[fold] + scored[fold]) == list(range(18))
        assert sorted(trained[3 + fold] + scored[3 + fold]) == trained[fold]


def test_folds_are_stratified(script):
    labels = torch.tensor([0] * 63 + [1] * 125)
    folds = script.assign_stratified_folds(labels, 10, seed=0)
    assert set(folds[labels == 0].bincount().tolist()) == {6, 7}
    assert set(folds.bincount().tolist()) == {18, 19}


def test_a_missing_file_is_a_usage_error(script, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.main(["--data", str(tmp_path)])
    assert "NAME_graph_labels.txt" in capsys.readouterr().err


def test_a_mutag_step_on_triton_matches_torch(script, shared):
    pytest.importorskip("triton")
    graphs = script.read_graphs(shared / "data" / "MUTAG")
    batch = torch.arange(4)
    assert len(graphs.sizes[batch].unique()) > 1
    torch.manual_seed(0)
    model = commutant.compile(script.create_spec(graphs)).to("cuda" if torch.cuda.is_available() else "cpu")

    def compute_loss_and_gradients(backend):
        model.backend = backend
        loss = torch.nn.functional.cross_entropy(*script.predict(model, graphs, batch))
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    assert (
        compute_relative_error(compute_loss_and_gradients("triton"), compute_loss_and_gradients("torch"))
        < 1e-4
    )
