import json

import pytest
from typer.testing import CliRunner

from commutant import Model
from commutant.cli import app

FAST_OPTIONS = ["--seconds", "0", "--batch", "2", "--device", "cpu"]
MIXED_SPEC = """
group: {n: symmetric, m: {within: n}, c: {cyclic: 3}}
inputs:
  x: {axes: [n, m, c], channels: 2}
  kind: {axes: [n], categories: 4}
layers:
  - {embedding: 3, from: kind, name: embedded}
  - {linear: {axes: [n], channels: 3}, from: x}
  - dropout
  - {module: update}
  - {add: embedded, name: nodes}
  - {linear: {axes: [], channels: 1}, name: pooled}
outputs: [nodes, pooled]
"""


def run_bench(*arguments):
    return CliRunner().invoke(app, ["bench", *FAST_OPTIONS, *map(str, arguments)])


@pytest.fixture
def spec_path(tmp_path):
    path = tmp_path / "layer.yaml"
    path.write_text("{group: S_n, inputs: {x: {order: 1, channels: 2}}, layers: [linear]}", encoding="utf-8")
    return path


def test_each_backend_is_timed(spec_path):
    result = run_bench(spec_path, "--size", "n=5", "--dtype", "float64", "--json")
    assert result.exit_code == 0, result.output
    data = json.loads(result.stdout)
    assert (data["batch"], data["sizes"]) == (2, {"n": 5})
    assert [row["backend"] for row in data["backends"]] == ["torch", "numba"]
    assert all(row["agrees"] and row["cost"]["forward_backward_seconds"] > 0 for row in data["backends"])


def test_labels_modules_dropout_nested_padding_and_several_outputs(tmp_path):
    path = tmp_path / "mixed.yaml"
    path.write_text(MIXED_SPEC, encoding="utf-8")
    result = run_bench(path, "--size", "n=4,m=3", "--padded", "--backend", "torch")
    assert result.exit_code == 0, result.output
    assert "batch=2, n=4, m=3, padded" in result.stdout
    assert "1.00x" in result.stdout


def test_backends_that_disagree_are_not_timed(spec_path, monkeypatch):
    call = Model.__call__

    def call_with_error(self, **arguments):
        factor, self.backend = 1.00001 if self.backend == "numba" else 1, "torch"
        return factor * call(self, **arguments)

    monkeypatch.setattr(Model, "__call__", call_with_error)
    result = run_bench(spec_path, "--json")
    assert result.exit_code == 1
    assert "numba differs" in result.stderr
    assert [(row["agrees"], row["cost"]) for row in json.loads(result.stdout)["backends"]] == [
        (True, None),
        (False, None),
    ]


@pytest.mark.parametrize(
    ("size", "cause"), [("m=3", "not sized at call time"), ("n=0", "empty"), ("n=9999999999", "limit")]
)
def test_bad_sizes_are_rejected(spec_path, size, cause):
    result = run_bench(spec_path, "--size", size)
    assert result.exit_code == 2
    assert cause in result.stderr
