"""`contract` against brute force, and its type rule against the group's action."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant.benchmark.timing import measure_workspace_bytes
from tests.integration.products.reference import (
    assert_matches_reference,
    build_model,
    compute_contraction,
    generate_operands,
)

MAX_PLUS = {"reduce": "max", "combine": "sum"}
CASES = {
    "matrix product": ("ik,kj->ij", {}, 19),
    "max-plus": ("ik,kj->ij", MAX_PLUS, 9),
    "min-plus chain": ("ik,kl,lj->ij", {"reduce": "min", "combine": "sum"}, 2),
    "four-cliques": ("ij,ik,il,jk,jl,kl->i", {}, 2),
    "weights for each head": ("ij,j->i", {"heads": 2}, (2, 6)),
    "scores for each head": ("ik,kj->ij", {"heads": 2, "per": "head"}, 6),
}
TORCH_ONLY_CASES = {
    "triangles": ("ij,jk,ki->", {}, 2),
    "max-product": ("ik,kj,k->ij", {"reduce": "max"}, 2),
    "triplets": ("i,j,k,ij,ik,jk,->jk", MAX_PLUS, 2),
    "mean of transposes": ("ki,jk->ij", {"reduce": "mean"}, 3),
    "sum of sums": ("ik,kj->ij", {"combine": "sum"}, 2),
    "mean of sums": ("ik,l->i", {"combine": "sum", "reduce": "mean"}, 2),
    "chain": ("ik,kl,lm,mj,ij->ij", {"reduce": "mean"}, 2),
    "diagonals": ("ii,ij->j", {}, 2),
    "outer": ("i,j->ij", {"reduce": "max"}, 2),
    "disjoint indices": ("ik,jl->ij", MAX_PLUS, 2),
    "max-plus to a scalar": ("ij,jk,kl->", MAX_PLUS, 2),
    "one channel": ("ik,kj->ij", {}, (1, 3)),
    "minimum score": ("i,j->i", {"heads": 2, "per": "head", "reduce": "min"}, 4),
}


def build_case(name, backend):
    equation, options, widths = (CASES | TORCH_ONLY_CASES)[name]
    terms = equation.split("->")[0].split(",")
    widths = widths if isinstance(widths, tuple) else (widths,) * len(terms)
    types = [("n" * len(term), width) for term, width in zip(terms, widths, strict=True)]
    model = build_model({"contract": {"equation": equation, **options}}, types, backend)
    return model, types, lambda *operands: compute_contraction(equation, operands, **options)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*itertools.product(CASES, ["torch", "numba"]), *itertools.product(TORCH_ONLY_CASES, ["torch"])],
)
def test_values_and_gradients_with_ties_and_padding(name, backend):
    model, types, reference = build_case(name, backend)
    assert_matches_reference(
        model, reference, generate_operands(types, 4, {"n": 6}, integers=True), sizes=[6, 0, 1, 5]
    )


@pytest.mark.parametrize("name", CASES | TORCH_ONLY_CASES)
def test_gradients_under_torch_func(name):
    """PyTorch differentiates the generated calls here, and must split gradients among ties as the IR does."""
    model, types, reference = build_case(name, "torch")
    operands = generate_operands(types, 2, {"n": 4}, integers=True)
    gradients = [torch.func.grad(lambda xs, f=f: f(*xs).square().sum())(operands) for f in (model, reference)]
    assert_close(*gradients)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("name", ["matrix product", "max-plus"])
def test_sizes_exceeding_one_block(name, thread_count):
    model, types, _ = build_case(name, "numba")
    operands = generate_operands(types, 1, {"n": 135}, integers=True, dtype=torch.float32)
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        assert_matches_reference(
            model.float(), build_case(name, "torch")[0].float(), operands, atol=1e-4, rtol=1e-4
        )
    finally:
        torch.set_num_threads(previous_thread_count)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_missing_edges_and_nan(backend):
    model, types, reference = build_case("max-plus", backend)
    left, right = generate_operands(types, 1, {"n": 6})
    left[left < 0.5], right[0, 2, 3] = -torch.inf, torch.nan
    sizes = {"n": torch.tensor([6])}
    assert_close(model(left, right, sizes=sizes), reference(left, right), equal_nan=True)


@pytest.mark.parametrize("name", ["matrix product", "min-plus chain", "max-product"])
def test_second_derivatives(name):
    model, types, _ = build_case(name, "torch")
    operands = [x.requires_grad_() for x in generate_operands(types, 1, {"n": 3})]
    assert torch.autograd.gradgradcheck(model, operands, fast_mode=True)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_max_plus_allocates_no_cubic_workspace(backend):
    model, types, _ = build_case("max-plus", backend)
    operands = [x.requires_grad_() for x in generate_operands(types, 1, {"n": 135}, dtype=torch.float32)]

    def run_forward_and_backward():
        return torch.autograd.grad(model.float()(*operands).sum(), operands)

    run_forward_and_backward()
    assert (
        measure_workspace_bytes(run_forward_and_backward, torch.device("cpu")) < 135 * operands[0].nbytes / 4
    )


def test_results_on_a_diagonal_and_broadcast():
    types = [("nn", 2), ("n", 2)]
    x, v = generate_operands(types, 2, {"n": 4})
    maxima = compute_contraction("ij,j->i", [x, v], **MAX_PLUS)
    on_diagonal = build_model({"contract": {"equation": "ij,j->ii", **MAX_PLUS}}, types, "torch")
    assert_close(on_diagonal(x, v), torch.diag_embed(maxima.mT, dim1=1, dim2=2))
    broadcast = build_model({"contract": {"equation": "ij,j->ki", **MAX_PLUS}}, types, "torch")
    assert_close(broadcast(x, v), maxima[:, None].expand(-1, 4, -1, -1))


def test_reduction_over_one_empty_axis_returns_zero():
    types = [("nr", 2), ("rn", 2), ("nn", 2)]
    model = build_model({"contract": {"equation": "ik,kl,lj->ij", **MAX_PLUS}}, types, "torch", "S_n x S_r")
    assert not model(*generate_operands(types, 1, {"n": 3, "r": 0})).any()


MIXED_GROUP = {
    "n": "symmetric",
    "m": {"within": "n"},
    "r": "symmetric",
    "p": {"cyclic": 3},
    "q": {"cyclic": 3},
}
MIXED_GROUP |= {"s": {"trivial": 3}, "t": {"trivial": 3}}


@pytest.mark.parametrize(
    ("equation", "axes", "options"),
    [
        ("ia,ic->iac", ["nm", "nm"], {}),
        ("ia,jc,ij->ia", ["nm", "nm", "nn"], {"reduce": "mean"}),
        ("ia,jc,ij->ia", ["nm", "nm", "nn"], MAX_PLUS),
        ("iac,ica->i", ["nmm", "nmm"], {"reduce": "min"}),
        ("ikp,kjp->ijp", ["nnp", "nnp"], {}),
        ("pk,kq,qr->pr", ["pp", "pp", "pp"], MAX_PLUS),
        ("ik,kj->ij", ["ns", "tr"], {}),
    ],
)
def test_within_and_finite_axes(equation, axes, options):
    types = [(operand_axes, 2) for operand_axes in axes]
    group = {axis: factor for axis, factor in MIXED_GROUP.items() if axis in "".join(axes)}
    model = build_model({"contract": {"equation": equation, **options}}, types, "torch", group)
    operands = generate_operands(types, 2, dict.fromkeys(MIXED_GROUP, 3), integers=True)
    assert_matches_reference(model, lambda *xs: compute_contraction(equation, xs, **options), operands)
    commutant.check(model, backends=["torch"], examples=3)


@pytest.mark.parametrize(
    ("options", "types", "message"),
    [
        ("ik,kj->ij", ["nr", "nr"], "both the axes 'r' and 'n'"),
        ("ik,kj->ij", ["np", "qn"], "both the axes 'p' and 'q'"),
        ("ia,ja->ij", ["nm", "nm"], "lies within both 'i' and 'j'"),
        ("ia,j->ija", ["nm", "n"], "lies within both 'i' and 'j'"),
        ("ia,i->a", ["nm", "n"], "no 'n' comes before it"),
        ("ik,kj", ["nn", "nn"], "cannot read the equation"),
        ("bikc,bkjc->bijc", ["nn", "nn"], "none to the batch"),
        ("i,j,k->i", ["n", "n"], "has 3 operands, but the layer is given 2"),
        ("i,j->k", ["n", "n"], "its axis is unknown"),
        ({"equation": "i,i->", "heads": 3}, ["n", "n"], "cannot be split into 3 heads"),
    ],
)
def test_invalid_spec_is_rejected(options, types, message):
    with pytest.raises(commutant.SpecError, match=message):
        build_model({"contract": options}, [(axes, 2) for axes in types], "torch", MIXED_GROUP)
