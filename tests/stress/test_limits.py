"""Specs past a size limit are rejected early, specs at a limit work, and memory grows as predicted."""

import pytest
import torch

import commutant
from benchmarks import scaling
from commutant_compiler.spec.limits import MAX_JOINED

NODE_INPUT = {"axes": ["n"], "channels": 2}
TRIPLES = {"axes": ["n", "n", "r"], "sparse": True}
RINGS = {
    "inputs": {"x": NODE_INPUT, "edges": {"order": 2, "sparse": True}},
    "families": {"f": {"cycles": [3, 64]}},
}


def create_spec(*layers, **overrides):
    return {"group": "S_n", "inputs": {"x": NODE_INPUT}, "layers": list(layers), **overrides}


def create_repeat(times, *layers, **overrides):
    return {"repeat": {"times": times, "layers": list(layers), **overrides}}


@pytest.mark.parametrize(
    ("oversized_spec", "message"),
    [
        (
            create_spec({"relu": {}, "name": "h"}, create_repeat(80, {"concat": "h"}, carry=["h"])),
            "2,097,152 channels",
        ),
        (create_spec({"mlp": {"with": ["x"] * 3000}}), "3,001 values"),
        (create_spec(create_repeat(600, "relu"), {"jumping_knowledge": "max"}), "600 values"),
        (create_spec("relu", group={f"a{i}": {"dihedral": 2**20} for i in range(200)}), "more axes"),
        (create_spec("relu", group=" x ".join(f"S_a{i}" for i in range(20_000))), "more axes"),
        (
            create_spec(create_repeat(40, "inverse_relations"), inputs={"e": TRIPLES})
            | {"group": {"n": "symmetric", "r": {"trivial": 3}}},
            "1,572,864 relations",
        ),
        (
            create_spec(
                {"linear": {"family": "f", "order": 3}}, {"linear": {"basis": "automorphisms"}}, **RINGS
            ),
            "past the limit",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_spec_is_rejected(oversized_spec, message):
    with pytest.raises(commutant.SpecError, match=message):
        commutant.compile(oversized_spec)


@pytest.mark.parametrize("kind", ["add", "maximum", "mlp"])
def test_a_layer_joins_as_many_values_as_the_limit_allows(kind):
    model = commutant.compile(create_spec({kind: {"with": ["x"] * (MAX_JOINED - 1)}}), "torch")
    x = torch.randn(1, 3, 2, requires_grad=True)
    model(x).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "torch") for name in ("2to2", "max-plus", "propagate")),
        *(pytest.param(name, "numba", marks=pytest.mark.long) for name in scaling.CASES),
    ],
)
def test_memory_grows_no_faster_than_explain_predicts(name, backend):
    case = scaling.CASES[name].scale_sizes(1 if backend == "numba" else 1 / 4)
    steps = [
        scaling.Step.from_spec(case.spec, sizes, backend) for sizes in (case.sizes, case.get_grown_sizes())
    ]
    before, after = (step.measure_peak_bytes() / step.predicted_bytes for step in steps)
    assert 0 < after < max(1.25 * before, 1)
