"""Control characters in a spec's names, and checkpoints at the limits of names and headers."""

import io

import pytest
import torch
from rich.console import Console

import commutant
from commutant import checkpoints
from commutant.export.vendored_runtime import tensor_files

ESCAPE = "\x1b[2J"
SPEC = {
    "group": "S_n",
    "inputs": {f"x{ESCAPE}": {"axes": ["n"], "channels": 2}},
    "layers": [{"linear": {}, "name": f"y{ESCAPE}"}],
}


def test_control_characters_are_escaped():
    model, console = commutant.compile(SPEC), Console(file=io.StringIO())
    report = commutant.check(model, examples=2, backends=[])
    console.print(report)
    with pytest.raises(commutant.SpecError) as spec_error:
        commutant.compile(SPEC | {"group": f"S_n{ESCAPE}"})
    with pytest.raises(commutant.CheckFailed) as failure:
        commutant.check(lambda x: x[:, :0], SPEC, examples=2, lengths={"n": 2})
    for text in map(str, (model, report, console.file.getvalue(), spec_error.value, failure.value)):
        assert "\x1b" not in text and r"\x1b[2J" in text
    assert "\x1b" not in torch.nn.Module.__repr__(model)  # as a standalone model prints itself


def test_save_to_the_longest_file_name(tmp_path):
    model, path = commutant.compile(SPEC), tmp_path / ("m" * 255)
    commutant.save(model, path)
    torch.testing.assert_close(commutant.load(path).state_dict(), model.state_dict())
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "encode", [checkpoints.encode_safetensors, tensor_files.encode_tensors], ids=["library", "standalone"]
)
def test_oversized_header_is_rejected_before_writing(tmp_path, monkeypatch, encode):
    monkeypatch.setattr(checkpoints, "encode_safetensors", encode)
    with pytest.raises(checkpoints.CheckpointError, match="header too large"):
        commutant.save(commutant.compile(SPEC), tmp_path / "model", {"text": "a" * 100_000_000})
    assert list(tmp_path.iterdir()) == []
