"""Comparing a model on each backend with a reference written in PyTorch."""

import torch
from torch.testing import assert_close

import commutant


def build_model(backend, device, inputs, layers, group="S_n"):
    """A seeded float64 model."""
    torch.manual_seed(0)
    model = commutant.compile({"group": group, "inputs": inputs, "layers": layers}, backend)
    return model.to(device, torch.float64)


def assert_same_derivatives(actual, expected, leaves, order=1):
    """Compare two results, and their derivatives up to `order` with respect to `leaves`."""
    assert_close(actual, expected)
    if order:
        weights = torch.randn_like(expected)
        gradients = (
            torch.autograd.grad((weights * y).square().sum(), leaves, create_graph=order > 1)
            for y in (actual, expected)
        )
        flattened = (torch.cat([gradient.flatten() for gradient in each]) for each in gradients)
        assert_same_derivatives(*flattened, leaves, order - 1)
