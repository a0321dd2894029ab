"""The command-line interface, end to end."""

import json
import subprocess
import sys
from importlib.metadata import version

import jsonschema
import pytest
import torch
from ruamel.yaml import YAML
from typer.testing import CliRunner

from commutant.cli import app
from commutant.cli.placeholder_modules import PlaceholderModule
from commutant_compiler.spec.builtin import list_builtin_specs

SMALL_SPEC = """
group: S_n
inputs:
  x: {order: 1, channels: 2}
layers:
  - {linear: {order: 1, channels: 3}, name: "[/bold]first"}
"""
QUICK_CHECK_OPTIONS = ("--examples", "5", "--backend", "torch")


def run_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def spec_path(tmp_path):
    path = tmp_path / "small.yaml"
    path.write_text(SMALL_SPEC)
    return path


def test_version():
    assert run_cli("--version").stdout == f"commutant {version('commutant')}\n"


def test_specs_lists_each_builtin_spec_with_its_description():
    descriptions = dict(line.split(maxsplit=1) for line in run_cli("specs").stdout.splitlines())
    assert list(descriptions) == list(list_builtin_specs())
    assert descriptions["deepsets"].startswith("Deep Sets")


def test_printed_spec_validates_against_the_printed_schema():
    printed_spec = YAML(typ="safe").load(run_cli("specs", "ign").stdout)
    schema = json.loads(run_cli("schema").stdout)
    jsonschema.validate(printed_spec, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(printed_spec | {"layer": []}, schema)


@pytest.mark.parametrize("command", [["explain"], ["check"], ["bench"], ["compile", "-o", "out"]])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMALL_SPEC.replace("linear", "liner").encode(), "Did you mean 'linear'?"),
        (SMALL_SPEC.replace("linear", "'[/red]'").encode(), "bad.yaml:6: unknown layer '[/red]'"),
        (b"group: [", "bad.yaml"),
        (b"\x89PNG\r\n\x1a\n\x00\xff", "bad.yaml"),
        (b"", "bad.yaml"),
        (None, "no such file"),
    ],
)
def test_invalid_spec_prints_an_error_and_exits_with_2(tmp_path, monkeypatch, command, content, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "bad.yaml").write_bytes(content)
    result = run_cli(*command, "bad.yaml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain"], "SPEC"),
        (["explain", "ign", "--json", "--latex"], "not both"),
        (["explain", "ign", "--size", "n"], "n=32"),
        (["explain", "ign", "--size", "n=-1"], "n=32"),
        (["explain", "ign", "--size", "bach=3"], "Did you mean 'batch'?"),
        (["check", "ign", "--examples", "0"], "--examples"),
        (["check", "ign", "--backend", "[/cuda]"], "[/cuda]"),
        (["compile", "ign"], "--output"),
        (["specs", "deepset"], "Did you mean 'deepsets'?"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_invalid_usage_prints_an_error_and_exits_with_2(arguments, message):
    result = run_cli(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(("command", "option"), [("compile", "-o"), ("explain", "--plot")])
def test_directory_creation_failure_prints_an_error(spec_path, command, option):
    result = run_cli(command, spec_path, option, spec_path / "directory")
    assert result.exit_code == 2
    assert "small.yaml" in result.stderr
    assert spec_path.read_text() == SMALL_SPEC


def test_help_and_explain_load_no_heavy_library():
    script = """
import sys
from commutant.cli import app
for arguments in (["--help"], ["specs"], ["explain", "ign"], ["explain", "ign3", "--latex"]):
    app(arguments, standalone_mode=False)
heavy = {"torch", "numba", "triton", "matplotlib", "scipy", "networkx", "igraph", "hypothesis"}
sys.exit(", ".join(heavy & set(sys.modules)) or None)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_python_m_commutant_escapes_unencodable_characters(spec_path, monkeypatch):
    spec_path.write_text(SMALL_SPEC.replace("first", "層"), encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    result = subprocess.run([sys.executable, "-m", "commutant", "explain", spec_path], capture_output=True)
    assert result.returncode == 0
    assert rb"[/bold]\u5c64" in result.stdout


def test_check_passes_a_correct_model_and_prints_names_verbatim(spec_path):
    result = run_cli("check", spec_path, *QUICK_CHECK_OPTIONS)
    assert result.exit_code == 0
    assert "equivariance" in result.stdout
    assert "[/bold]first" in result.stdout


def test_check_reports_placeholder_modules(spec_path):
    spec_path.write_text(SMALL_SPEC + "  - module: {use: update, channels: 4}\n  - module: {use: update}\n")
    result = run_cli("check", spec_path, *QUICK_CHECK_OPTIONS)
    assert result.exit_code == 0
    assert "stand in for the module 'update'" in result.stderr


def test_failed_property_prints_an_example_and_exits_with_1(spec_path, monkeypatch):
    spec_path.write_text(SMALL_SPEC + "  - module: update\n")
    monkeypatch.setattr(PlaceholderModule, "forward", lambda self, x: x.cumsum(1))
    result = run_cli("check", spec_path, *QUICK_CHECK_OPTIONS)
    assert result.exit_code == 1
    assert "Smallest example for equivariance" in result.stdout


def test_check_rejects_an_unavailable_backend(spec_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    result = run_cli("check", spec_path, "--backend", "triton")
    assert result.exit_code == 2
    assert "TRITON_INTERPRET" in result.stderr
