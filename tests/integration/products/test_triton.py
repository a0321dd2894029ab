"""Products on the Triton backend: on a GPU, or else in Triton's interpreter."""

import json
import subprocess
import sys

import pytest

from commutant_compiler.ir.nodes import ExternCall
from commutant_compiler.passes.extern_matmul import lower_to_extern_matmul
from tests.integration.products import test_attention, test_contract
from tests.integration.products.reference import assert_matches_reference, build_model, generate_operands
from tests.paths import ROOT
from tests.runtime.backends.triton.programs import DEVICE

pytest.importorskip("triton", reason="Triton is not installed")


def wrap_for_cpu_tensors(model):
    model.to(DEVICE)
    return lambda *operands, sizes: model(*(x.to(DEVICE) for x in operands), sizes=sizes).cpu()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *((test_contract, name) for name in ("matrix product", "min-plus chain", "scores for each head")),
        *((test_attention, n) for n in ("triangular", "sets, odd heads")),
    ],
)
def test_triton_matches_brute_force(module, name):
    model, types, reference = module.build_case(name, "triton")
    operands = generate_operands(types, 3, {"n": 5}, integers=True)
    assert_matches_reference(wrap_for_cpu_tensors(model), reference, operands, sizes=[5, 0, 3])


@pytest.mark.parametrize(
    ("layer", "types"),
    [
        ({"linear": {"reduce": ["min", "max"]}}, [("nn", 3)]),
        ({"bilinear": {"order": 1}}, [("n", 2), ("n", 2)]),
    ],
)
def test_triton_matches_reference_backend(layer, types):
    model, reference_model = (build_model(layer, types, backend) for backend in ("triton", "torch"))
    operands = generate_operands(types, 2, {"n": 5}, integers=True)
    assert_matches_reference(wrap_for_cpu_tensors(model), reference_model, operands, sizes=[5, 3])


def test_large_magnitude_scores():
    model, types, reference = test_attention.build_case("triangular", "triton")
    query, key, *values = generate_operands(types, 2, {"n": 3})
    assert_matches_reference(
        wrap_for_cpu_tensors(model), reference, [query + 30, -key - 30, *values], sizes=[3, 2]
    )


def test_each_matrix_product_of_chain_is_lowered_to_extern_call():
    (step,) = test_contract.build_case("chain", "triton")[0].graph.steps
    program = lower_to_extern_matmul(step.program())
    assert [node.operation for node in program.nodes() if isinstance(node, ExternCall)] == ["einsum"] * 3


def test_kernels_compile_for_sm_90_without_spills():
    layers = [
        {"attention": {"with": ["x", "x", "x"], "heads": 4}},
        {"contract": {"equation": "ik,kj->ij", "with": "x", "combine": "sum", "reduce": "max"}},
    ]
    spec = {"group": "S_n", "inputs": {"x": {"order": 2, "channels": 64}}, "layers": layers}
    command = [sys.executable, "-m", "tests.runtime.backends.triton.build_spec", json.dumps(spec)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert len(lines) >= 6
    assert [line for line in lines if not line.endswith(" 0")] == []
