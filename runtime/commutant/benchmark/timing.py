"""Measure the error, time and peak memory of calls, for `commutant bench` and the benchmark suites."""

from __future__ import annotations

import itertools
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The maximum error that counts as agreement, relative to a tensor's largest magnitude.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# A round samples every call once. MIN_SLOW_ROUNDS applies if it takes more than SLOW_ROUND_SECONDS.
MIN_ROUNDS, MIN_SLOW_ROUNDS, SLOW_ROUND_SECONDS = 5, 3, 1.0
# A sample repeats a short call for this long, to amortize the clock and device synchronization.
MIN_SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Workload:
    """A computation on fixed inputs, the leaves to differentiate, and the gradient of each output."""

    call: Callable[[], Sequence[Tensor]]
    leaves: Sequence[Tensor]
    grad_outputs: Sequence[Tensor]

    def forward(self) -> list[Tensor]:
        with torch.no_grad():
            return list(self.call())

    def forward_backward(self) -> list[Tensor]:
        """Return the outputs, then the gradient of each leaf."""
        outputs = self.call()
        pairs = [pair for pair in zip(outputs, self.grad_outputs, strict=True) if pair[0].requires_grad]
        if not pairs:  # no output is differentiable, as for `ranks`
            return list(outputs)
        differentiable, grad_outputs = zip(*pairs, strict=True)
        return [
            *outputs,
            *torch.autograd.grad(differentiable, self.leaves, grad_outputs, materialize_grads=True),
        ]


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor], floor: float = 0.0) -> float:
    """Return the maximum error, relative to each expected tensor's largest magnitude or to `floor`.

    NaN or a shape mismatch gives infinity.
    """
    errors = [0.0]
    for result, reference in zip(actual, expected, strict=True):
        if result.shape != reference.shape:
            return math.inf
        if reference.numel():
            difference = (result.detach() - reference.detach()).abs().max().item()
            scale = max(reference.detach().abs().max().item(), floor) or 1.0
            errors.append(difference / scale if math.isfinite(difference) else math.inf)
    return max(errors)


def measure_median_seconds(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float, warmup_calls: int = 2
) -> dict[str, float]:
    """Return the median time of each call, spending about `seconds` on each.

    The calls are interleaved in a shuffled order, so that clock drift and cache state affect all equally.
    """
    estimates = {}
    for name, call in calls.items():
        for _ in range(warmup_calls):
            call()
        estimates[name] = measure_mean_seconds(call, device)
    repeats = {name: math.ceil(MIN_SAMPLE_SECONDS / estimate) for name, estimate in estimates.items()}
    min_rounds = MIN_SLOW_ROUNDS if sum(estimates.values()) > SLOW_ROUND_SECONDS else MIN_ROUNDS
    samples: dict[str, list[float]] = {name: [] for name in calls}
    generator = random.Random(0)
    deadline = time.perf_counter() + seconds * len(calls)
    for round_count in itertools.count():
        if round_count >= min_rounds and time.perf_counter() >= deadline:
            break
        for name in generator.sample(list(calls), len(calls)):
            samples[name].append(measure_mean_seconds(calls[name], device, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_mean_seconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the mean time of `repeats` consecutive calls, including their work on `device`."""
    module = torch.get_device_module(device)
    module.synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    module.synchronize(device)
    return (time.perf_counter() - start) / repeats


def measure_workspace_bytes(call: Callable[[], Sequence[Tensor]], device: torch.device) -> int:
    """Return the peak memory that `call` allocates through PyTorch, excluding the tensors that it returns."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        results = call()
        peak = torch.cuda.max_memory_allocated(device) - before
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # suppresses the profiler's start and stop messages
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            results = call()
        assert profile.kineto_results is not None
        changes = sorted(
            (event for event in profile.kineto_results.events() if event.name() == "[memory]"),
            key=lambda event: event.start_ns(),
        )
        peak = max(itertools.accumulate(event.nbytes() for event in changes), default=0)
    return max(peak - sum(result.nbytes for result in results), 0)
