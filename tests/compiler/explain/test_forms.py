"""Text, JSON and LaTeX."""

import json
import shutil
import subprocess

import pytest
import sympy

import commutant
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.explain.json_form import to_json
from commutant_compiler.explain.latex_form import escape_latex, to_latex
from commutant_compiler.explain.text_form import to_text
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.spec.builtin import list_builtin_specs

SPECIAL_CHARACTERS = '[a]_%$#&{~^\\input{b}<|>"`--é層\n\x1b[2J'
SPECIAL_CHARACTER_SPEC = {
    "group": {"_n__1": "symmetric", "alpha": {"within": "_n__1"}, "i": "symmetric"},
    "inputs": {SPECIAL_CHARACTERS: {"axes": ["_n__1", "alpha", "i"], "channels": 2}},
    "layers": [{"linear": {}, "name": f"*{SPECIAL_CHARACTERS}"}, "dropout", "batch_norm"],
}
FINITE_SPEC = {
    "group": {"v": {"automorphisms": "petersen"}, "t": {"candidates": {"a_turn": {"cyclic": 3}}}},
    "inputs": {"x": {"axes": ["v", "v"], "channels": 1}},
    "layers": [{"linear": {"basis": "spectral"}}, {"linear": {"axes": ["v", "t"]}}],
}


def explain_spec(spec, sizes=None):
    return explain_graph(build_graph(spec), "a_title", sizes)


def test_json_has_the_bell_numbers_and_expressions_in_the_sizes():
    data = json.loads(to_json(explain_spec("ign3")))
    linear = [layer for layer in data["layers"] if layer["kind"] == "linear"]
    assert [layer["basis_size"] for layer in linear] == [sympy.bell(5), sympy.bell(6), sympy.bell(3)]
    assert [len(set(layer["basis"])) for layer in linear] == [layer["basis_size"] for layer in linear]
    assert data["layers"][1]["from"] == [linear[0]["name"]]
    assert sympy.sympify(data["flops"]["forward"]).free_symbols == set(sympy.symbols("batch n"))


@pytest.mark.parametrize("name", list_builtin_specs())
def test_every_builtin_spec_is_explained_in_every_format(name):
    explanation = explain_spec(name)
    parameters = sum(parameter.numel() for parameter in commutant.compile(name).parameters())
    assert json.loads(to_json(explanation))["parameters"] == parameters
    assert f"{parameters:,}" in to_text(explanation)
    assert f"{parameters:,}" in to_latex(explanation)


def test_sizes_are_substituted_into_the_costs():
    symbolic, numeric = explain_spec("ign").cost, explain_spec("ign", {"n": 10, "batch": 3})
    expected = int(symbolic.backward_flops.subs({"n": 10, "batch": 3}))
    assert json.loads(to_json(numeric))["flops"]["backward"] == str(expected)
    assert f"{expected:,}" in to_text(numeric)


def test_a_large_basis_is_truncated_unless_everything_is_set():
    explanation = explain_spec("ign3")
    last = "202  y[i,j,k] = mean(l,m,i1: x[l,m,i1])"
    assert last in to_text(explanation, everything=True)
    assert last not in to_text(explanation)
    assert "and 187 more" in to_text(explanation)


def test_special_characters_in_names_are_escaped():
    explanation = explain_spec(SPECIAL_CHARACTER_SPEC)
    assert list(json.loads(to_json(explanation))["inputs"]) == [SPECIAL_CHARACTERS]
    assert "é層\\n\\x1b[2J" in to_text(explanation)
    document = to_latex(explanation)
    assert document.isascii()
    assert r"\input" not in document
    assert escape_latex("a_b%") == r"a\_b\%"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("spec", ["ign3", FINITE_SPEC, SPECIAL_CHARACTER_SPEC])
def test_latex_compiles(tmp_path, spec):
    (tmp_path / "model.tex").write_text(to_latex(explain_spec(spec), everything=True))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "model.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
