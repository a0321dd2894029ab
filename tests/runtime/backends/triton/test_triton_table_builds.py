"""Loops over run-time index tables, maxima, and computed subscripts and masks build for a real GPU."""

import json
import subprocess
import sys

import pytest

from tests.paths import ROOT

pytest.importorskip("triton", reason="Triton is not installed")

SPEC = {
    "group": "S_n x S_r",
    "inputs": {
        "x": {"axes": ["n"], "channels": 64},
        "relations": {"axes": ["r"], "channels": 64},
        "edges": {"axes": ["n", "n", "r"], "sparse": True},
    },
    "layers": [
        {"propagate": {"with": "relations"}},
        {"propagate": {"with": "relations", "aggregate": "max"}},
        {"gather": "source"},
        {"edge_softmax": {}},
    ],
}


LABELED_SPEC = {
    "group": "S_n",
    "inputs": {
        "x": {"axes": ["n"], "categories": 50_000},
        "edges": {"axes": ["n", "n"], "sparse": True, "categories": 5},
    },
    "layers": [
        {"embedding": 64, "from": "x", "name": "atoms"},
        {"embedding": 64, "from": "edges", "name": "bonds"},
        {"propagate": {"with": "bonds", "message": "add", "activation": "relu"}, "from": "atoms"},
        {"concat": "atoms"},
        {"dropout": 0.5},
    ],
}


@pytest.mark.parametrize("spec", [SPEC, LABELED_SPEC], ids=["tables", "labels"])
def test_message_passing_builds_for_sm_90_with_no_spills(spec):
    command = [sys.executable, "-m", "tests.runtime.backends.triton.build_spec", json.dumps(spec)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert len(lines) >= (8 if spec is SPEC else 6)
    assert [line for line in lines if not line.endswith(" 0")] == []
