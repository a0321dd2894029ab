import csv
import importlib
import io
import math

import networkx as nx
import pytest
import torch

import commutant
from commutant.checkpoints import read_notes
from tests.paths import ROOT

SMILES = [
    "C",
    "CCO",
    "c1ccccc1",
    "C1CC1.[Na+]",
    "c1ccc2ccccc2c1",
    "CC(=O)O",
    "C1CCCCC1N",
    "OC1CCC1",
    "CCN",
    "CCCl",
]
TINY_SPEC = """
group: S_n
inputs: {x: {axes: [n], categories: 192}, edges: {axes: [n, n], sparse: true, categories: 5}}
families: {rings: {cycles: [3, 6]}}
layers:
  - {embedding: 8, name: atoms}
  - linear: {family: rings, order: 1}
  - linear: {family: n}
  - add: atoms
  - pool: sum
  - mlp: {channels: 1, hidden: 8}
"""


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def run_script(import_example, tmp_path, capsys):
    """Return a function that runs subcommand `name` on a CSV file of `text` and captures its output."""
    pytest.importorskip("rdkit")
    (tmp_path / "tiny.yaml").write_text(TINY_SPEC)

    def run_command(name, text, *options, output_directory="run"):
        (tmp_path / "data.csv").write_bytes(text.encode())
        model = ["--model", str(tmp_path / "tiny.yaml"), "--batch-size", "8"] * (name == "train")
        paths = [str(tmp_path / "data.csv"), str(tmp_path / output_directory)]
        capsys.readouterr()
        import_example("molecules").main(
            [name, *paths, "--backend", "torch", "--device", "cpu", *model, *options]
        )
        return capsys.readouterr()

    return run_command


def test_regression_converges_resumes_and_reports_invalid_rows(
    run_script, import_example, tmp_path, monkeypatch
):
    rows = [f"{smiles},{100 + smiles.upper().count('C')}" for smiles in SMILES * 2]
    text = "\n".join(["smiles,carbons", "C1CC,3", *rows])
    options = ("--epochs", "12", "--learning-rate", "0.03", "--validation", str(tmp_path / "data.csv"))
    assert "line 2: cannot parse 'C1CC'" in run_script("train", text, *options).err
    assert (tmp_path / "run" / "curve.png").read_bytes().startswith(b"\x89PNG")
    predicted = run_script("predict", text).out
    header, invalid_row, *table = csv.reader(io.StringIO(predicted))
    assert (header[-1], invalid_row) == ("predicted carbons", ["C1CC", "3", ""])
    assert sum(abs(float(row[1]) - float(row[2])) for row in table) / len(table) < 0.5

    training = import_example("molecule_training").Training
    original_epoch = training._epoch

    def interrupt_epoch(self, *arguments):
        if len(self.history) == 5:
            raise KeyboardInterrupt
        return original_epoch(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(training, "_epoch", interrupt_epoch)
        run_script("train", text, *options, output_directory="resumed")
    for invalid_options in ([], ["--resume", "--seed", "1"]):
        with pytest.raises(SystemExit, match="2"):
            run_script("train", text, *options, *invalid_options, output_directory="resumed")
    assert "epoch 5:" not in run_script("train", text, *options, "--resume", output_directory="resumed").out
    assert run_script("predict", text, output_directory="resumed").out == predicted


def test_long_schedule_can_be_extended_and_time_limit_stops_training(run_script):
    text = "\n".join(["smiles,length", *(f"{smiles},{len(smiles)}" for smiles in SMILES)])
    assert "Test MAE" in run_script("train", text, "--schedule", "long", "--epochs", "1").out
    assert (
        "after epoch 2 " in run_script("train", text, "--schedule", "long", "--epochs", "2", "--resume").out
    )
    assert (
        "after epoch 1 " in run_script("train", text, "--cpu-minutes", "1e-9", output_directory="short").out
    )


def test_classification_skips_missing_labels(run_script, tmp_path):
    rows = [
        f"{smiles};{'NA' if index % 7 == 3 else int('1' in smiles)};"
        f"{'' if index % 4 == 1 else int('O' in smiles)};m{index}"
        for index, smiles in enumerate(SMILES * 3)
    ]
    text = "\ufeffMy assay\r\n\r\n" + "\r\n".join(["SMILES;ring;oxygen;name", *rows, ";;;"])
    options = ("--epochs", "25", "--learning-rate", "0.05", "--validation", str(tmp_path / "data.csv"))
    assert "Best validation ROC-AUC: 1.0000" in run_script("train", text, *options).out
    table = list(csv.DictReader(io.StringIO(run_script("predict", text).out)))
    for target, substring in (("ring", "1"), ("oxygen", "O")):
        ranked = sorted(table, key=lambda row: float(row[f"predicted {target}"]))
        assert [substring in row["SMILES"] for row in ranked] == sorted(
            substring in smiles for smiles in SMILES * 3
        )


@pytest.mark.parametrize("is_classification", [False, True])
def test_missing_label_has_zero_gradient(import_example, is_classification):
    labels = torch.tensor([[1, math.nan], [math.nan, 0], [0, 1]])
    task = import_example("molecule_training").Task.of(["a", "b"], is_classification, labels)
    outputs = torch.full((3, 2), 0.3, requires_grad=True)
    task.loss(outputs, labels).backward()
    assert torch.equal(outputs.grad == 0, labels.isnan())


def test_ambiguous_number_is_rejected_with_line_number(import_example, tmp_path):
    tables = import_example("smiles_table")
    (tmp_path / "data.csv").write_text("smiles;y\nC;1\n\nCC;1,234\n")
    table = tables.read_table(tmp_path / "data.csv", "smiles")
    with pytest.raises(tables.DataError, match=r"line 4: '1,234'.*--decimal-comma"):
        table.numbers("y", False)
    assert table.numbers("Y", True) == {2: 1, 4: 1.234}


def test_roc_auc_counts_ties_as_half(import_example):
    roc_auc = import_example("molecule_training").roc_auc
    assert roc_auc(torch.tensor([0.1, 0.5, 0.5, 0.9]), torch.tensor([0.0, 0, 1, 1])) == 3.5 / 4
    assert math.isnan(roc_auc(torch.rand(3), torch.ones(3)))


@pytest.mark.parametrize("name", ["ptensor", "ptensor2", "schurnet", "gine"])
def test_builtin_models_are_invariant_to_smiles_atom_order(import_example, name):
    pytest.importorskip("rdkit")
    graphs = import_example("molecule_graphs")
    texts = ["Oc1ccc2CCCc2c1", "c1c2CCCc2ccc1O", "Oc1cccc2CCCc12", "[Na+].[Cl-]", "C"]
    torch.manual_seed(0)
    model = commutant.compile(import_example("molecules").create_spec(name, 3, 4), "torch").double()
    y = model(graphs.collate(list(map(graphs.parse_smiles, texts)), "cpu"))
    torch.testing.assert_close(y[0], y[1])
    assert y.shape == (5, 3) and y.isfinite().all() and (y[0] - y[2]).abs().max() > 1e-6


def test_rings_distinguish_rook_graph_from_shrikhande_graph(import_example):
    rook = nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4))
    shrikhande = nx.Graph(
        ((i, j), ((i + a) % 4, (j + b) % 4)) for i, j in rook for a, b in ((0, 1), (1, 0), (1, 1))
    )
    script = import_example("strongly_regular")
    distances = script.distances(list(map(nx.convert_node_labels_to_integers, (rook, shrikhande))), 5, 0)
    assert distances.relabelled.max() < script.THRESHOLD < distances.between.min()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,smiles,logS\n1,C,0.5\n2,CC,1.5\n", ["logS"]),
        (",compound,smiles,y,Remarks\n0,methane,C,0.5,ok\n1,ethane,CC,1.5,ok\n", ["y"]),
        ("Mol_ID,smiles,a,b\n0,C,0,1\n1,CC,1,\n", ["a", "b"]),
        ("id;smiles;logS\n1;C;0,5\n2;CC;1,5\n", ["logS"]),
        ("id,smiles,activity\n1,C,active\n2,CC,inactive\n3,CCC,active\n", ["activity"]),
    ],
)
def test_inferred_targets_exclude_ids(import_example, tmp_path, text, expected):
    (tmp_path / "data.csv").write_text(text)
    assert (
        import_example("smiles_table").read_table(tmp_path / "data.csv", "smiles").infer_targets(False)
        == expected
    )


@pytest.mark.parametrize(
    "text",
    [
        "id,smiles\n7,C\n3,CC\n",
        "entry,smiles\n1,C\n2,CC\n3,CCC\n",
        "entry;smiles;logS\n17;C;0,5\n4;CC;1,5\n",
        "entry,smiles,activity\n17,C,active\n4,CC,inactive\n",
        "entry,smiles,activity\n0,C,active\n1,CC,inactive\n",
        "weight,smiles,activity\n16.0,C,active\n30.1,CC,active\n",
    ],
)
def test_ambiguous_targets_are_rejected(import_example, tmp_path, text):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(ValueError, match="--target"):
        import_example("smiles_table").read_table(tmp_path / "data.csv", "smiles").infer_targets(False)


@pytest.mark.parametrize(("explicit", "implicit"), [("C/C=N/[H]", "CC=N"), ("[2H]N([2H])CC", "NCC")])
def test_explicit_hydrogens_are_counted_in_their_neighbor(import_example, explicit, implicit):
    pytest.importorskip("rdkit")
    parse_smiles = import_example("molecule_graphs").parse_smiles
    actual, expected = parse_smiles(explicit), parse_smiles(implicit)
    for name in ("x", "edge_index", "edge_attr"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))
    assert [len(parse_smiles(smiles).x) for smiles in ("[H+]", "[H][H]")] == [1, 2]


def test_checkpoint_preserves_featurizer_version(run_script, tmp_path, import_example):
    def predict_pair():
        rows = list(
            csv.reader(io.StringIO(run_script("predict", "@name,smiles\n=1+1,CC=N\n-1.5,C/C=N/[H]\n").out))
        )
        assert [row[0] for row in rows] == ["'@name", "'=1+1", "-1.5"]
        return [float(row[2]) for row in rows[1:]]

    text = "\n".join(
        ["id,smiles,length", *(f"{i},{smiles},{len(smiles)}" for i, smiles in enumerate(SMILES))]
    )
    assert "Targets (regression): length\n" in run_script("train", text, "--epochs", "1").out
    implicit, explicit = predict_pair()
    assert explicit == pytest.approx(implicit)

    # Version 1 checkpoints do not record a featurizer.
    model_path, state_path = tmp_path / "run" / "model.safetensors", tmp_path / "run" / "training.pt"
    commutant.save(commutant.load(model_path), model_path, {"task": read_notes(model_path)["task"]})
    state = torch.load(state_path)
    del state["identity"]["featurizer"]
    torch.save(state, state_path)
    assert predict_pair()[1] != pytest.approx(implicit)
    assert import_example("molecule_graphs").parse_smiles("C/C=N/[H]", 1).x.tolist() == [7, 5, 16, 184]
    run_script("train", text, "--epochs", "2", "--resume")
    assert torch.load(state_path)["identity"]["featurizer"] == 1


def test_strongly_regular_script_handles_acyclic_and_invalid_graphs(import_example, tmp_path, capsys):
    script, path = import_example("strongly_regular"), tmp_path / "graphs.g6"
    distances = script.distances([nx.path_graph(4), nx.star_graph(3), nx.empty_graph(2), nx.Graph()], 5, 0)
    assert distances.between.isfinite().all() and distances.relabelled.max() < script.THRESHOLD
    path.write_text("Ch\n~\n")
    with pytest.raises(SystemExit, match="2"):
        script.main([str(path)])
    assert "graphs.g6, line 2: '~' ends within the node count" in capsys.readouterr().err
