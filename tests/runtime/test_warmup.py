"""`Model.warmup`, and the progress that builds and checks report."""

import copy
import io
import logging
import sys

import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant.backends.numba import units
from commutant.progress import track_progress

LAYERS = [{"linear": {"channels": 5}}, "batch_norm", {"dropout": 0.5}]
SPEC = {"group": "S_n", "inputs": {"x": {"order": 1, "channels": 3}}, "layers": LAYERS}


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("training", [True, False])
def test_warmup_changes_no_state(backend, training):
    torch.manual_seed(0)
    model, source = commutant.compile(SPEC, backend).train(training), torch.randn(2, 4, 3, requires_grad=True)
    x = source.exp()
    pending_loss = model(x).square().sum()
    state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        model.warmup(x, sizes={"n": [4, 2]})
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert {module.training for module in model.modules()} == {training}
    assert all(tensor.grad is None for tensor in (source, *model.parameters()))
    pending_loss.backward()
    assert source.grad.any()


def test_a_failed_warmup_restores_the_mode():
    model = commutant.compile(SPEC, "torch").eval()
    with pytest.raises(ValueError, match="channels"):
        model.warmup(torch.zeros(2, 4, 7))
    assert not model.training


def test_no_call_loads_a_kernel_after_warmup():
    spec = SPEC | {"inputs": {"x": {"order": 1, "channels": 11}}}
    model = commutant.compile(spec, "numba")
    model.warmup(x=torch.ones(2, 4, 11))
    loaded = set(units._loaded)
    for training in (True, False):
        model.train(training)(torch.ones(9, 300, 11)).sum().backward()
        with torch.no_grad():
            model(torch.ones(1, 2, 11))
    assert set(units._loaded) == loaded


@pytest.mark.parametrize(("is_terminal", "has_rich"), [(True, True), (False, True), (True, False)])
def test_the_progress_bar_needs_a_terminal_and_rich(monkeypatch, is_terminal, has_rich):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    with track_progress("Outer", 2) as advance:
        advance("first")
        with track_progress("Inner", 3) as advance_inner:
            advance_inner()
    if is_terminal and has_rich:
        assert all(text in stream.getvalue() for text in ("Outer: first", "1/2", "Inner", "1/3"))
    else:
        assert not stream.getvalue()
    assert sys.stderr is stream


def test_check_names_each_property_as_it_starts(caplog):
    model = commutant.compile(SPEC | {"layers": LAYERS[:1]}, "torch")
    with caplog.at_level(logging.INFO, "commutant"):
        report = commutant.check(model, examples=3, backends=["torch"])
    assert all(f"Checking: {result.name}" in caplog.messages for result in report.results)
