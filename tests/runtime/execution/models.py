"""Models on the numba backend beside copies on the torch backend, which PyTorch differentiates."""

import copy

import torch

import commutant
from tests.builtin_specs import list_outputs

LINEAR = {"linear": {"channels": 4}}
# `trunk` has three readers, and the heads `left` and `right` have weights of their own.
BRANCHED = {
    "inputs": {"x": {"order": 1, "channels": 4}},
    "layers": [
        LINEAR | {"name": "trunk"},
        LINEAR | {"name": "hidden"},
        LINEAR | {"name": "left"},
        LINEAR | {"from": "trunk", "name": "branch"},
        {"multiply": "trunk", "name": "right"},
    ],
    "outputs": ["left", "right"],
}


def create_models(spec):
    torch.manual_seed(0)
    model = commutant.compile({"group": "S_n"} | spec, "numba").double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    reference = copy.deepcopy(model)
    reference.backend = "torch"
    return model, reference


def create_input(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compute_loss(result):
    return sum((y + position).sin().sum() for position, y in enumerate(list_outputs(result)))


def run_step(model, inputs, loss=compute_loss, order=1):
    """The result, and its gradients up to `order`. A tensor that the loss does not reach has None."""
    leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
    result = model(*inputs)
    scalar, derivatives = loss(result), []
    for remaining in reversed(range(order)):
        derivatives.append(torch.autograd.grad(scalar, leaves, create_graph=remaining > 0, allow_unused=True))
        scalar = sum(gradient.sin().sum() for gradient in derivatives[-1] if gradient is not None)
    return result, derivatives


def assert_same_step(models, inputs, loss=compute_loss, order=1):
    actual, expected = (run_step(model, inputs, loss, order) for model in models)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
