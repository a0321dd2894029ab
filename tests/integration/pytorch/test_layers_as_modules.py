"""PyTorch's tools that act on one layer of a model."""

import pytest
import torch
from torch.nn.utils import parametrizations, prune, spectral_norm

import commutant

SPEC = {"group": "S_n", "inputs": {"x": {"order": 2, "channels": 3}}, "layers": ["linear", "batch_norm"]}


@pytest.mark.parametrize(
    "reparametrize",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), spectral_norm, parametrizations.weight_norm],
)
def test_a_computed_weight_trains_and_loads(reparametrize):
    torch.manual_seed(0)
    model, other = commutant.compile(SPEC, "torch"), commutant.compile(SPEC, "torch")
    reparametrize(model.linear_0)
    reparametrize(other.linear_0)
    x, optimizer = torch.randn(2, 4, 4, 3), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in model.parameters())
    other.load_state_dict(model.state_dict())
    torch.testing.assert_close(other.eval()(x), model.eval()(x))


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_norm_in_a_different_training_mode_is_rejected(training):
    model = commutant.compile(SPEC, "torch").train(training)
    model.batch_norm_0.train(not training)
    with pytest.raises(RuntimeError, match=f"batch_norm_0.training={not training} differs from model"):
        model(torch.randn(2, 4, 4, 3))
