"""`Model.warmup`: calls that build a model's kernels and leave its state unchanged."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from commutant.progress import track_progress


def warm_up_model(model: torch.nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    modes = {module: module.training for module in model.modules()}
    try:
        with isolate_global_state(), track_progress("Warming up", 4) as advance:
            for training, has_gradients in itertools.product((True, False), repeat=2):
                mode = "training" if training else "evaluation"
                advance(f"{mode}, {'with' if has_gradients else 'without'} gradients", steps=0)
                model.train(training)
                with torch.set_grad_enabled(has_gradients):
                    _run_passes(model, inputs, keywords)
                advance()
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def isolate_global_state() -> Iterator[None]:
    """Enable autograd, whatever the caller's mode, and restore the RNG state afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        yield


def _run_passes(model: torch.nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    buffers = {name: b.clone() for name, b in model.named_buffers() if not torch.nn.parameter.is_lazy(b)}
    result = torch.func.functional_call(model, buffers, inputs, keywords)
    losses = [y.sum() for y in (result.values() if isinstance(result, dict) else [result]) if y.requires_grad]
    arguments = (*inputs, *keywords.values(), *model.parameters())
    sources = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    if losses and sources:
        # The inputs may have a graph of their own, which the caller still needs.
        torch.autograd.grad(losses, sources, retain_graph=True, allow_unused=True)
