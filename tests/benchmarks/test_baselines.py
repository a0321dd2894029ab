"""The dense baselines compute the same function as our layers."""

import pytest
import torch

from benchmarks import cases
from benchmarks.baselines import handwritten, pelican_lite, stacked
from benchmarks.cases import Case
from benchmarks.compare import PASSES
from benchmarks.dense import Problem
from benchmarks.roofline import Roofline
from commutant.benchmark.timing import compute_relative_error

CPU = torch.device("cpu")
SMALL_CASES = [
    *(Case(kind, 2, 5, 3, r=4 * (kind == "nnr")) for kind in cases.SIGNATURES),
    Case("2to2", 5, 7, 3, ragged=True),
    Case(cases.NETWORK, 5, 7, ragged=True),
]


def assert_baselines_agree(problem, baselines):
    for work in PASSES:
        expected = problem.create_implementation(work).warm_up()
        errors = {
            name: compute_relative_error(problem.create_implementation(work, baseline).warm_up(), expected)
            for name, baseline in baselines.items()
        }
        assert max(errors.values()) < 1e-12, errors


@pytest.mark.parametrize("module", [handwritten, stacked])
@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_every_variant_has_our_outputs_and_gradients(case, module):
    problem = Problem.from_case(case, CPU, torch.float64, "torch")
    assert_baselines_agree(problem, problem.create_variants(module.create_variants))


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_the_variants_for_torch_compile_have_our_outputs_and_gradients(case, monkeypatch):
    monkeypatch.setattr(handwritten, "is_compiling", lambda: True)
    problem = Problem.from_case(case, CPU, torch.float64, "torch")
    assert_baselines_agree(problem, problem.create_variants(handwritten.create_variants))


@pytest.mark.parametrize("kind", ["2to2", "2to1", "2to0"])
def test_pelican_has_our_outputs_and_gradients(kind):
    pytest.importorskip("pelican", reason="pelican-lite comes with the optional extra `bench`")
    problem = Problem.from_case(Case(kind, 2, 5, 3), CPU, torch.float64, "torch")
    assert_baselines_agree(problem, {"pelican": pelican_lite.create_layer(problem.weights, problem.x)})


def test_the_roofline_counts_matrix_products_or_memory_traffic():
    case = Case("2to2", 2, 5, 3)
    basis = Problem.from_case(case, CPU, torch.float32, "torch").weights.basis
    flops = 2 * 2 * (2 * 25 + 9 * 5 + 4) * 3 * 3
    tensor_bytes = 2 * 25 * 3 * 4
    assert Roofline({"slow": 0.5, "fast": 1}, 1e9).compute_min_seconds(case, basis, 4, False) == flops
    assert Roofline({"mm": 1}, 1e9).compute_min_seconds(case, basis, 4, True) == 3 * flops
    assert Roofline({"mm": 1e9}, 1).compute_min_seconds(case, basis, 4, False) == 2 * tensor_bytes
    assert Roofline({"mm": 1e9}, 1).compute_min_seconds(case, basis, 4, True) == 5 * tensor_bytes


def test_random_shapes_depend_on_the_seed():
    drawn = cases.draw_cases(200, 1, "cpu")
    assert drawn == cases.draw_cases(200, 1, "cpu") != cases.draw_cases(200, 2, "cpu")
    assert {case.kind for case in drawn} == set(cases.SIGNATURES)
    assert all(1 <= size <= case.n for case in drawn for size in case.draw_sizes())
