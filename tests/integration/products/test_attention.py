"""Softmax and fused attention against brute force."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import commutant
from commutant.benchmark.timing import measure_workspace_bytes
from commutant_compiler.codegen.numba import CPU_SCHEDULE_OPTIONS
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.passes.partition import partition_program
from commutant_compiler.pipeline import schedule_program
from tests.integration.products.reference import (
    assert_matches_reference,
    build_model,
    compute_attention,
    generate_operands,
)

TRIANGULAR = "ik,kj,ik,kj->ij"
CASES = {
    "triangular": (TRIANGULAR, 2, [8] * 4),
    "sets, odd heads": ("i,j,j->i", 3, [9] * 3),
    "pooling": (",j,j->", 2, [4] * 3),
    "along rows, wider values": ("ri,rj,rj->ri", 2, [2, 2, 6]),
    "over all pairs": ("i,jk,jk->i", 1, [3] * 3),
}


def build_case(name, backend):
    equation, heads, widths = CASES[name]
    terms = equation.split("->")[0].split(",")
    types = [("n" * len(term), width) for term, width in zip(terms, widths, strict=True)]
    model = build_model({"attention": {"equation": equation, "heads": heads}}, types, backend)
    return model, types, lambda *operands: compute_attention(equation, operands, heads)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "torch") for name in CASES), *((name, "numba") for name in list(CASES)[:3])],
)
def test_values_and_gradients_with_padding(name, backend):
    model, types, reference = build_case(name, backend)
    assert_matches_reference(model, reference, generate_operands(types, 4, {"n": 6}), sizes=[6, 0, 1, 5])


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("sign", [1, -1])
def test_large_magnitude_scores(sign, backend):
    model, types, reference = build_case("triangular", backend)
    query, key, *values = generate_operands(types, 2, {"n": 5})
    assert_matches_reference(model, reference, [query + 30, sign * (key + 30), *values], sizes=[5, 3])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_large_input_matches_reference_without_cubic_workspace(backend):
    model, types, reference = build_case("triangular", backend)
    assert_matches_reference(model, reference, generate_operands(types, 1, {"n": 70}), sizes=[69])
    operands = [x.requires_grad_() for x in generate_operands(types, 1, {"n": 160})]

    def run_forward_and_backward():
        return torch.autograd.grad(model(*operands, sizes={"n": torch.tensor([160])}).sum(), operands)

    assert (
        measure_workspace_bytes(run_forward_and_backward, torch.device("cpu")) < 160 * operands[0].nbytes / 4
    )


def test_backward_pass_computes_each_exponential_once():
    (step,) = build_case("triangular", "torch")[0].graph.steps
    backward = differentiate_program(partition_program(step.program())[-2], (True,) * 4).backward
    (kernel,) = (
        kernel
        for kernel in schedule_program(backward, CPU_SCHEDULE_OPTIONS).kernels
        if len(kernel.domain) == 4
    )
    assert kernel.blocked
    assert len(kernel.writes) == 4


def test_second_derivatives_and_torch_func():
    model, types, reference = build_case("triangular", "torch")
    operands = generate_operands(types, 1, {"n": 3})
    assert_close(*(torch.func.jacrev(f)(*operands) for f in (model, reference)))
    assert torch.autograd.gradgradcheck(model, [x.requires_grad_() for x in operands], fast_mode=True)


def test_default_attention_matches_scaled_dot_product_attention():
    types = [("n", 8)] * 3
    operands = generate_operands(types, 2, {"n": 5})
    expected = functional.scaled_dot_product_attention(
        *(x.unflatten(-1, (2, 4)).transpose(1, 2) for x in operands)
    )
    actual = build_model({"attention": {"heads": 2}}, types, "torch")(*operands)
    assert_close(actual, expected.transpose(1, 2).flatten(-2))


@pytest.mark.parametrize(
    ("over", "backend", "reference"),
    [
        (0, "torch", lambda x: x.softmax(1)),
        (1, "numba", lambda x: x.softmax(2)),
        ("channels", "torch", lambda x: x.softmax(-1)),
        ([0, 1], "torch", lambda x: x.flatten(1, 2).softmax(1).view(x.shape)),
    ],
)
def test_softmax(over, backend, reference):
    types = [("nn", 3)]
    (x,) = generate_operands(types, 3, {"n": 5})
    assert_matches_reference(
        build_model({"softmax": over}, types, backend), reference, [x - 2000], sizes=[5, 0, 3]
    )


@pytest.mark.parametrize(
    ("layer", "types", "message"),
    [
        ({"softmax": "n"}, [("nn", 2)], "ambiguous"),
        ({"softmax": 2}, [("nn", 2)], "has no axis 2"),
        ({"softmax": "n"}, [("nm", 2)], "not be equivariant"),
        ({"attention": {}}, [("n", 2)] * 2, "at least one value"),
        ({"attention": {}}, [("nn", 2)] * 3, "no default equation"),
        ({"attention": {}}, [("n", 2), ("n", 4), ("n", 2)], "the key has 4"),
        ({"attention": {"equation": "i,i,j->i"}}, [("n", 2)] * 3, "what to attend over"),
    ],
)
def test_invalid_spec_is_rejected(layer, types, message):
    with pytest.raises(commutant.SpecError, match=message):
        build_model(layer, types, "torch", {"n": "symmetric", "m": {"within": "n"}})
