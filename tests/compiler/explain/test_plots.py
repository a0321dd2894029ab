"""The images that `commutant explain --plot` writes."""

import itertools

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

import commutant
from commutant.cli import app
from commutant_compiler.explain.plots.picture import create_palette
from commutant_compiler.explain.plots.sharing import compute_sharing_classes

LENGTH = 4


def run_plot_command(spec, path):
    return CliRunner().invoke(app, ["explain", str(spec), "--plot", str(path)], catch_exceptions=False)


def count_colors(file):
    return len(np.unique(imread(file)[::4, ::4].reshape(-1, 4), axis=0))


@pytest.mark.parametrize(
    ("group", "in_axes", "out_axes"),
    [
        ("S_n", "nn", "nn"),
        ("S_n x S_r", "nr", "rn"),
        ({"n": "symmetric", "m": {"within": "n"}}, "nm", "nm"),
        ({"n": "symmetric", "t": {"dihedral": LENGTH}}, "tn", "tt"),
    ],
)
def test_entries_have_one_color_exactly_where_the_layer_has_one_weight(group, in_axes, out_axes):
    torch.manual_seed(0)
    layer = {"linear": {"axes": list(out_axes), "bias": False}}
    spec = {"group": group, "inputs": {"x": {"axes": list(in_axes), "channels": 1}}, "layers": [layer]}
    model = commutant.compile(spec, backend="torch").double().requires_grad_(False)
    rows, columns = (
        np.array(list(itertools.product(range(LENGTH), repeat=len(axes)))) for axes in (out_axes, in_axes)
    )
    units = torch.eye(len(columns), dtype=torch.float64).view(-1, *[LENGTH] * len(in_axes), 1)
    weights = model(units).reshape(len(columns), -1).T.flatten().numpy()
    classes = compute_sharing_classes(model.graph.nodes[0].basis, rows, columns).flatten()
    np.testing.assert_array_equal(classes[:, None] == classes, abs(weights[:, None] - weights) < 1e-12)


@pytest.mark.parametrize("count", [1, 20, 21, 1000])
def test_every_class_has_its_own_color(count):
    assert len(np.unique(create_palette(count), axis=0)) == count


def test_a_directory_gets_the_layers_and_two_pictures_for_each_distinct_basis(tmp_path):
    assert run_plot_command("ign", tmp_path / "new").exit_code == 0
    files = sorted((tmp_path / "new").iterdir())
    assert [file.name for file in files] == [
        "1_layers.png",
        "2_partitions_n_n_to_n_n.png",
        "3_sharing_n_n_to_n_n.png",
        "4_partitions_n_n_to.png",
        "5_sharing_n_n_to.png",
    ]
    assert count_colors(files[2]) > 15


def test_an_image_file_gets_one_sheet(tmp_path):
    assert run_plot_command("exchangeable", tmp_path / "sheet.svg").exit_code == 0
    sheet = (tmp_path / "sheet.svg").read_text()
    assert "4 partitions" in sheet
    assert "4 distinct weights" in sheet


def test_a_spec_with_no_basis_gets_its_layers_alone(tmp_path):
    (tmp_path / "plain.yaml").write_text("{group: S_n, inputs: {x: {order: 1, channels: 1}}, layers: [relu]}")
    assert run_plot_command(tmp_path / "plain.yaml", tmp_path / "pictures").exit_code == 0
    assert [file.name for file in (tmp_path / "pictures").iterdir()] == ["1_layers.png"]
