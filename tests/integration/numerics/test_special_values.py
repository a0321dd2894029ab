"""NaN, infinities, values near zero and values of very different sizes, on every backend."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from commutant_compiler.layers.dense.activations import ACTIVATIONS
from tests.integration.numerics.models import (
    EDGES,
    NO_EDGES,
    NODES,
    build_model,
    parametrize_cases,
    sample_normal,
)

INF, NAN = math.inf, math.nan


def compute_value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


@parametrize_cases(list(ACTIVATIONS), numba=["elu", "relu"])
def test_activation_matches_pytorch_near_zero_and_at_infinity(backend, name):
    magnitudes = torch.tensor([1e-30, 1e-8, 1e-4, 0.1, 0.34, 0.36, 1.1, 1e30, INF])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([0.0, NAN])]).view(1, -1, 4)
    actual = compute_value_and_gradient(build_model([{name: {}}], backend), x)
    expected = compute_value_and_gradient(getattr(functional, name), x.double())
    assert_close(actual, [y.float() for y in expected], rtol=3e-6, atol=0, equal_nan=True)


def test_elu_keeps_its_gradient_far_below_zero(backend):
    x = torch.full((1, 1, 4), -20.0)
    _, gradient = compute_value_and_gradient(build_model([{"elu": {}}], backend), x)
    assert_close(gradient, x.exp(), rtol=3e-6, atol=0)


# One candidate in each row, and one case in each channel.
CANDIDATES = torch.tensor([[NAN, INF, -INF, 1], [1, INF, -INF, 2]])
MAXIMA = torch.tensor([NAN, INF, -INF, 2])
MAXIMUM_GRADIENTS = torch.tensor([[NAN, 0.5, 0.5, 0], [NAN, 0.5, 0.5, 1]])


def build_maximum(name, backend):
    """A function from candidates [2, channels] to their maxima."""
    if name == "sparse":
        model = build_model([{"pool": "max"}], backend, x=NODES, edges=EDGES)
        return lambda x: model(x, NO_EDGES)[0]
    model = build_model([{"contract": {"equation": "i->", "reduce": "max"}}], backend)
    if name == "padded":
        return lambda x: model(functional.pad(x, (0, 0, 0, 3))[None], sizes={"n": torch.tensor([2])})[0]
    return lambda x: model(x[None])[0]


@parametrize_cases(["dense", "padded", "sparse"], numba=["sparse"])
def test_gradient_of_a_maximum(backend, name):
    actual = compute_value_and_gradient(build_maximum(name, backend), CANDIDATES)
    assert_close(actual, (MAXIMA, MAXIMUM_GRADIENTS), equal_nan=True)


@pytest.mark.parametrize("name", ["dense", "padded", "sparse"])
def test_gradient_of_a_maximum_under_a_transform(name):
    maximum = build_maximum(name, "torch")
    assert_close(torch.func.grad(lambda x: maximum(x).sum())(CANDIDATES), MAXIMUM_GRADIENTS, equal_nan=True)


def test_long_sum_keeps_infinities(backend):
    x = torch.ones(600, 4)
    x[0] = torch.tensor([INF, -INF, NAN, 1])
    model = build_model([{"pool": "sum"}], backend, x=NODES, edges=EDGES)
    assert_close(model(x, NO_EDGES)[0], torch.tensor([INF, -INF, NAN, 600]), equal_nan=True)


def build_degree_norm(by, backend):
    """A function of the weights of two edges into node 2."""
    inputs = {"edges": EDGES | {"channels": 1}}
    model = build_model([{"degree_norm": by}], backend, **inputs)
    edge_index = torch.tensor([[0, 1], [2, 2]])
    return lambda weights: model(edge_index=edge_index, edge_attr=weights[:, None], num_nodes=3)[:, 0]


def test_degree_norm_divides_by_a_negative_degree(backend):
    normalize, weights = build_degree_norm("target", backend), torch.tensor([-3.0, 1.0])
    assert_close(normalize(weights), torch.tensor([1.5, -0.5]))
    assert_close(normalize(torch.tensor([-1.0, 1.0])), torch.zeros(2))
    assert normalize(torch.tensor([NAN, 1.0])).isnan().all()


@pytest.mark.parametrize(("by", "weights"), [("symmetric", [-3.0, 1.0]), ("both", [-1.0, 3.0])])
def test_degree_norm_rejects_the_root_of_a_negative_degree(backend, by, weights):
    with pytest.raises(ValueError, match="square root of a negative degree"):
        build_degree_norm(by, backend)(torch.tensor(weights))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_running_statistics_ignore_autocast(backend, dtype):
    model, reference = (
        build_model([{"batch_norm": {"momentum": 1}}], backend),
        torch.nn.BatchNorm1d(4, momentum=1),
    )
    x = sample_normal((1, 50, 4), mean=100.0, std=300.0)
    for training in (True, False):
        with torch.autocast("cpu", dtype):
            y = model.train(training)(x)
        assert_close(y[0], reference.train(training)(x[0]).to(dtype))
    assert_close(model.batch_norm_0.running_mean, reference.running_mean)
    assert_close(model.batch_norm_0.running_var, reference.running_var)
