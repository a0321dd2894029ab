"""Saving and loading."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import commutant
from commutant.checkpoint_format import compute_checksum
from commutant_compiler.spec import limits

PINNED = Path(__file__).parent / "pinned"
SPEC = {
    "group": "S_n",
    "inputs": {"x": {"order": 2, "channels": 3}},
    "layers": [
        {"repeat": {"times": 2, "share": True, "layers": ["linear", "batch_norm", {"module": "my own"}]}},
        "dropout",
    ],
}


def create_user_modules():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return {"my own": nn.Sequential(first, second)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.skipif(os.name != "posix", reason="permissions differ on Windows")
def test_overwriting_a_file_preserves_its_permissions(path):
    path.touch(0o600)
    commutant.save(commutant.Linear("S_n", 1, 1, 2, 2), path)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_round_trip_preserves_the_model(path, dtype):
    model = commutant.compile(SPEC, "torch", create_user_modules()).to(dtype)
    x = torch.randn(2, 3, 3, 3, dtype=dtype)
    model(x)
    commutant.save(model.eval(), path)
    modules, random_state = create_user_modules(), torch.get_rng_state()
    loaded = commutant.load(path, "torch", modules)
    assert torch.get_rng_state().equal(random_state)
    path.write_bytes(b"")
    assert loaded(x).equal(model(x))
    assert modules["my own"][0].weight is modules["my own"][1].weight
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_linear_loads_as_linear(path):
    layer = commutant.Linear("S_n x S_r", ["n", "r"], ["n"], 2, 3, bias=False)
    commutant.save(layer, path)
    loaded = commutant.load(path)
    assert type(loaded) is commutant.Linear
    assert loaded.weight.equal(layer.weight) and loaded.bias is None


def test_a_checkpoint_needs_no_other_file_and_reads_none(path, tmp_path):
    edges = tmp_path / "path.txt"
    edges.write_text("0 1\n1 2\n")
    group = {"v": {"automorphisms": {"file": str(edges)}}}
    model = commutant.compile({"group": group, "inputs": SPEC["inputs"], "layers": ["layer_norm"]})
    commutant.save(model, path)
    edges.rename(tmp_path / "moved")
    assert commutant.load(path).graph.group == model.graph.group
    (tmp_path / "moved").rename(edges)
    rewrite_checkpoint(path, spec=json.dumps(model.graph.spec | {"group": group}))
    with pytest.raises(commutant.CheckpointError):
        commutant.load(path)


def test_graph_too_large_to_reload_is_rejected_at_construction(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 100)
    with pytest.raises(commutant.SpecError, match="with its graphs inlined"):
        commutant.Linear({"v": {"automorphisms": "c60"}}, 1, 1, 1, 1)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    commutant.save(commutant.compile("deepsets"), path)
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    before = path.read_bytes()

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*/model\.safetensors'"):
        commutant.save(commutant.compile("deepsets"), path)
    assert path.read_bytes() == before
    assert sorted(os.listdir(path.parent)) == [path.name, "plain"]


def test_a_model_that_could_not_be_loaded_is_not_saved(path):
    layer = nn.utils.parametrizations.weight_norm(commutant.Linear("S_n", 1, 1, 2, 2))
    with pytest.raises(commutant.CheckpointError, match="lacks 'weight'"):
        commutant.save(layer, path)
    with pytest.raises(TypeError, match="state_dict"):
        commutant.save(nn.Linear(1, 1), path)


def rewrite_checkpoint(path, tensors=None, **metadata):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | metadata
    tensors = tensors or safetensors.torch.load_file(path)
    path.write_bytes(
        safetensors.torch.save(tensors, metadata | {"checksum": compute_checksum(metadata, tensors)})
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "damaged"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "has no spec"),
        (
            lambda path: rewrite_checkpoint(path, format_version="2"),
            "version 2, but this Commutant reads version 1",
        ),
        (lambda path: rewrite_checkpoint(path, spec="{"), "not a JSON object"),
        (lambda path: rewrite_checkpoint(path, spec='"ign"'), "not a JSON object"),
        (lambda path: rewrite_checkpoint(path, spec="{}"), "needs 'group'"),
        (
            lambda path: rewrite_checkpoint(path, {"other": torch.ones(1)}),
            "lacks 'weight', and it also has 'other'",
        ),
        (lambda path: rewrite_checkpoint(path, {"weight": torch.ones(1)}), "has shape [1]"),
        (lambda path: rewrite_checkpoint(path, {"weight": torch.ones(2, 1, 1).long()}), "torch.int64"),
    ],
)
def test_invalid_file_error_names_the_path(path, corrupt, message):
    commutant.save(commutant.Linear("S_n", 1, 1, 1, 1, bias=False), path)
    corrupt(path)
    with pytest.raises(commutant.CheckpointError) as caught:
        commutant.load(path)
    assert message in str(caught.value) and str(path) in str(caught.value)


def test_version_1_file_reproduces_its_recorded_output():
    case = safetensors.torch.load_file(PINNED / "case.safetensors")
    model = commutant.load(PINNED / "model.safetensors", "torch")
    y = model(case["x"], case["labels"], sizes={"n": case["n"], "m": case["m"]})
    assert_close(y, case["y"])


@pytest.mark.parametrize("name", ["finite", "spectral", "candidates", "sparse", "ordered"])
def test_version_1_files_fix_the_order_of_bases_and_the_layout_of_weights(name):
    case = safetensors.torch.load_file(PINNED / f"{name}_case.safetensors")
    model = commutant.load(PINNED / f"{name}.safetensors", "torch").double()
    expected = {output: case.pop(f"y.{output}") for output in model.graph.outputs}
    assert_close(model(**case), expected)


def test_notes_must_be_strings(tmp_path):
    with pytest.raises(TypeError, match="text to text, but has 'epoch': 3"):
        commutant.save(commutant.Linear("S_n", 1, 1, 1, 1), tmp_path / "layer.safetensors", {"epoch": 3})


@pytest.mark.parametrize(
    ("old", "new"), [(b"kelvin", b"Kelvin"), (b'"train"', b'"eval" '), (b'"checksum"', b'"note.sum"')]
)
def test_modified_metadata_is_rejected(path, old, new):
    commutant.save(commutant.Linear("S_n", 1, 1, 1, 1), path, {"unit": "kelvin"})
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(commutant.CheckpointError, match="changed since it was saved"):
        commutant.load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    with pytest.raises(commutant.CheckpointError, match="not a regular file"):
        commutant.save(commutant.Linear("S_n", 1, 1, 1, 1), path)
    assert path.is_fifo()


def test_first_release_pickles_reproduce_their_outputs():
    script = f"""
import torch
stored = torch.load({str(PINNED / "pickled_models.pt")!r}, weights_only=False)
torch.testing.assert_close([model(stored["x"]) for model in stored["models"]], stored["outputs"])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
