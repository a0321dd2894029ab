"""The counter-based random mask: `dropout` on each backend, and the statistics of its mask."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.ir.verify import verify_program
from commutant_compiler.lowering.builder import RANDOM_SEED
from tests.reference import oracle
from tests.runtime.backends.assertions import assert_same_derivatives, build_model

MAX_DEVIATIONS = 5.5  # of a statistic from its expected value, in standard deviations


def build_set_model(backend, device, channel_count, layers):
    return build_model(backend, device, {"x": {"order": 1, "channels": channel_count}}, layers)


@pytest.mark.parametrize(("order", "channel_count"), [(1, 70), (2, 1)])
def test_every_backend_computes_the_mask_of_the_oracle(backend, device, order, channel_count):
    inputs = {"x": {"order": order, "channels": channel_count}}
    model = build_model(backend, device, inputs, [{"dropout": 0.3}])
    program = verify_program(model.graph.steps[0].program(frozenset("n"), training=True))
    extents = {"batch": 2, "n": 17}
    # The low half of the seed overflows when the row index is added.
    sizes = {"n": [17, 3], RANDOM_SEED.name: 0x7FFFFFF0_FFFFFFF8}
    sizes = {name: torch.tensor(value, device=device) for name, value in sizes.items()}
    x = torch.randn(program.inputs[0].shape(extents), dtype=torch.float64, device=device)
    (expected,) = oracle.evaluate(program, [x], extents, sizes)
    assert_close(
        run_operator(get_operator(program), [x], extents, sizes, backend)[0].cpu(), torch.from_numpy(expected)
    )


def test_derivatives_of_a_fused_dropout_use_the_same_mask(backend, device):
    model = build_set_model(backend, device, 4, [{"mlp": {"hidden": [], "bias": False}}, {"dropout": 0.25}])
    (step,) = model.graph.steps
    assert len(differentiate_program(step.program(training=True), (True, True)).forward.outputs) == 1
    x = torch.randn(2, 9, 4, dtype=torch.float64, device=device, requires_grad=True)
    (weight,) = model.parameters()
    y = model(x)
    assert 0 < y.eq(0).sum() < y.numel()
    assert_same_derivatives(y, x @ weight * y.ne(0) / 0.75, [x, weight], order=2)


def test_dropout_after_attention_uses_the_same_mask_in_the_backward_pass():
    model = build_set_model("torch", "cpu", 4, [{"attention": {"with": ["x", "x"]}}, {"dropout": 0.5}])
    x = torch.randn(2, 9, 4, dtype=torch.float64, requires_grad=True)
    results = []
    for model.backend in ("numba", "torch"):
        torch.manual_seed(1)
        results.append(model(x))
    assert_same_derivatives(*results, [x])


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.9])
def test_entries_are_independent_and_have_the_specified_rate(probability):
    model = build_set_model("torch", "cpu", 64, [{"dropout": probability}])
    ones = torch.ones(4, 4096, 64)
    y = model(ones)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    first, second = (
        (each.eq(0).flatten(0, 1).double() - probability) / (probability * (1 - probability)) ** 0.5
        for each in (y, model(ones))
    )
    # Each entry has mean 0 and variance 1, as does a product of independent entries.
    samples = [first, first * second, first[:4096] * first[4096:8192]]
    samples += [first * first.roll(lag, dim) for lag in (1, 2, 8) for dim in (0, 1)]
    assert max(abs(sample.mean()) * sample.numel() ** 0.5 for sample in samples) < MAX_DEVIATIONS
    assert (first.mean(0).abs() * len(first) ** 0.5).max() < MAX_DEVIATIONS
    assert first.sum(1).var() / 64 == pytest.approx(1, abs=0.15)
    if probability >= 0.1:  # otherwise these products are too rarely large to be normally distributed
        correlations = (first.T @ first / len(first)).fill_diagonal_(0)
        assert correlations.abs().max() * len(first) ** 0.5 < MAX_DEVIATIONS
        squares = first[::2, ::2] * first[1::2, ::2] * first[::2, 1::2] * first[1::2, 1::2]
        assert abs(squares.mean()) * squares.numel() ** 0.5 < MAX_DEVIATIONS


def test_equal_layers_share_a_program_but_not_a_mask():
    model = build_set_model("torch", "cpu", 64, [{"dropout": 0.5}, {"dropout": 0.5}])
    first, second = (step.program(training=True) for step in model.graph.steps)
    assert first == second
    assert model(torch.ones(1, 1024, 64)).ne(0).double().mean() == pytest.approx(0.25, abs=0.01)


def test_the_mask_follows_manual_seed_and_activation_checkpointing():
    model = build_set_model("torch", "cpu", 8, [{"dropout": 0.5}])
    x = torch.randn(2, 9, 8, requires_grad=True)
    torch.manual_seed(1)
    expected = model(x)
    torch.manual_seed(1)
    actual = checkpoint(model, x, use_reentrant=False)
    assert not model(x).equal(expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_controls_the_randomness(randomness):
    model = build_set_model("numba", "cpu", 8, [{"dropout": 0.5}, {"add": "x"}])
    first, second = torch.vmap(model, randomness=randomness)(torch.ones(2, 1, 9, 8))
    assert first.equal(second) == (randomness == "same")


def test_probabilities_of_zero_and_one():
    x = torch.randn(1, 9, 8, requires_grad=True)
    assert build_set_model("torch", "cpu", 8, [{"dropout": 0}])(x).equal(x)
    y = build_set_model("torch", "cpu", 8, [{"dropout": 1}])(x)
    assert not y.any()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_evaluation_mode_lowers_to_nothing():
    with_dropout, without = (build_set_model("torch", "cpu", 8, ["mlp", *rest]) for rest in (["dropout"], []))
    assert with_dropout.graph.steps[0].program() == without.graph.steps[0].program()


def test_dropout_on_constant_edge_weights_draws_a_mask_for_each_call():
    inputs = {"x": {"axes": ["n"], "channels": 1}, "edges": {"axes": ["n", "n"], "sparse": True}}
    layers = [
        {"dropout": 0.5, "from": "edges", "name": "kept"},
        {"propagate": {"weights": "kept"}, "from": "x"},
    ]
    model = build_model("torch", "cpu", inputs, layers)
    x, edge_index = torch.ones(64, 1), torch.arange(64).expand(2, -1)
    assert not model(x, edge_index).equal(model(x, edge_index))
    assert model.eval()(x, edge_index).equal(x)
