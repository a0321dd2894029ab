"""The adjoint rules of external calls, against PyTorch's differentiation of the calls themselves."""

import pytest
import torch

from commutant_compiler.ir.nodes import ExternCall
from tests.runtime.execution.models import assert_same_step, create_input, create_models


def get_extern_calls(model):
    """The external calls inside the regions that `model` has run, which only their rules differentiate."""
    executors = [each.executor for mode, each in model._plan._executors.items() if mode.backend == "numba"]
    calls = [call for executor in executors for region in executor.regions for call in region.calls]
    values = [statement.value for call in calls for statement in call.operator.program.statements]
    return {value.operation for value in values if isinstance(value, ExternCall)}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("size", [1024, 1025])
@pytest.mark.parametrize(("kind", "transform"), [("cyclic", "fourier"), ("dihedral", "even_fourier")])
def test_fft_layers(interpret_kernels, kind, transform, size, order):
    spec = {
        "group": {"p": {kind: size}},
        "inputs": {"x": {"order": 1, "channels": 2}},
        "layers": [{"linear": {"channels": 3}}, "tanh"],
    }
    models = create_models(spec)
    assert_same_step(models, [create_input(2, size, 2)], order=order)
    assert get_extern_calls(models[0]) >= {"hartley", transform}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("equation", ["ik,kj->ij", "ki,jk->ij", "ik,jk->ji"])
@pytest.mark.parametrize("operands", [["x", "z"], ["x", "x"]], ids=["distinct", "same"])
def test_einsum(interpret_kernels, equation, operands, order):
    """With one channel, matrix products go to the library on a CPU too."""
    spec = {
        "inputs": {name: {"order": 2, "channels": 1} for name in "xz"},
        "layers": [{"contract": equation, "from": operands}, {"multiply": "z"}],
    }
    models = create_models(spec)
    assert_same_step(models, [create_input(2, 3, 3, 1) for _ in "xz"], order=order)
    assert "einsum" in get_extern_calls(models[0])


@pytest.mark.parametrize("create_graph", [False, True])
def test_autocast_around_the_backward_pass_alone_changes_no_gradient(interpret_kernels, create_graph):
    spec = {
        "inputs": {"x": {"order": 2, "channels": 1}},
        "layers": [{"contract": "ik,kj->ij", "from": ["x", "x"]}],
    }
    x = torch.randn(2, 3, 3, 1, requires_grad=True)
    loss = create_models(spec)[0](x).square().sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(loss, x, create_graph=create_graph), expected)
