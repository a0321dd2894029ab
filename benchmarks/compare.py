"""The comparison that every suite uses: verify each implementation, then measure its time and memory."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.records import Measurement, Row
from commutant.benchmark.timing import (
    TOLERANCES,
    Workload,
    compute_relative_error,
    measure_median_seconds,
    measure_workspace_bytes,
)

FORWARD, FORWARD_BACKWARD = PASSES = ("forward", "forward+backward")
OURS = "Commutant"
# A baseline's second variant is also measured if its selection time is within this factor of the fastest.
MAX_SELECTION_RATIO = 1.25

Call = Callable[[], Sequence[Tensor]]


class MismatchError(Exception):
    """An implementation does not compute the expected results, so the case is not timed."""


@dataclass(frozen=True)
class Implementation:
    """`call` is timed. Its results are verified, unless `get_results` computes others for that purpose."""

    call: Call
    get_results: Call | None = None

    def warm_up(self) -> Sequence[Tensor]:
        """Run `call` once, which builds its kernels, and return the results to verify."""
        if self.get_results is None:
            return self.call()
        results = self.get_results()
        self.call()
        return results


def compare(
    options: Namespace,
    work: str,
    ours: Implementation,
    variants_by_baseline: Mapping[str, Mapping[str, Implementation]],
    expected: Sequence[Tensor] | None = None,
    tolerance: float = TOLERANCES[torch.float32],
    interleave: bool = True,
) -> Row:
    """Measure `ours` and the fastest variant of each baseline.

    Without `expected`, every variant must agree with `ours`. With it, `ours` must agree with `expected`, and
    a variant that does not is listed in the row's `skipped`.
    """
    has_reference = expected is not None
    actual = ours.warm_up()
    expected = actual if expected is None else expected
    errors = {(OURS, ""): compute_relative_error(actual, expected)}
    del actual
    if errors[OURS, ""] > tolerance:
        raise MismatchError(f"{OURS} has a relative error of {errors[OURS, '']:.1e}, above {tolerance:.0e}")
    calls, skipped = {OURS: {"": ours.call}}, {}
    for name, variants in variants_by_baseline.items():
        for variant, implementation in variants.items():
            label = f"{name} ({variant})" if variant else name
            errors[name, variant] = error = compute_relative_error(implementation.warm_up(), expected)
            if error <= tolerance:
                calls.setdefault(name, {})[variant] = implementation.call
            elif has_reference:
                skipped[label] = f"its relative error is {error:.1e}"
            else:
                raise MismatchError(f"{label} differs from {OURS} by {error:.1e}, above {tolerance:.0e}")
    if options.warmup_only:
        return Row(work, Measurement(math.nan), skipped=skipped)

    selected = {
        (name, variant): variants[variant]
        for name, variants in calls.items()
        for variant in _select_variants(variants, options, interleave)
    }
    seconds = _measure_seconds(selected, options.device, options.seconds, interleave)
    measurements = {}
    for name in calls:
        key = min((key for key in selected if key[0] == name), key=seconds.__getitem__)
        workspace_bytes = measure_workspace_bytes(selected[key], options.device)
        measurements[name] = Measurement(seconds[key], workspace_bytes, errors[key], key[1])
    return Row(work, measurements.pop(OURS), measurements, skipped)


def compare_passes(
    options: Namespace,
    ours: Workload,
    variants_by_baseline: Mapping[str, Mapping[str, Workload]],
    reference: Workload | None = None,
    interleave: bool = True,
) -> Iterator[Row]:
    """Yield a comparison for each of `options.passes`."""
    for work in options.passes:
        baselines = {
            name: {variant: Implementation(get_pass(each, work)) for variant, each in variants.items()}
            for name, variants in variants_by_baseline.items()
        }
        expected = get_pass(reference, work)() if reference else None
        implementation = Implementation(get_pass(ours, work))
        yield compare(options, work, implementation, baselines, expected, interleave=interleave)


def get_pass(workload: Workload, work: str) -> Call:
    return workload.forward if work == FORWARD else workload.forward_backward


def _select_variants(variants: Mapping[str, Call], options: Namespace, interleave: bool) -> list[str]:
    """Return the one or two fastest variants in a short measurement."""
    if len(variants) <= 2:
        return list(variants)
    selection_seconds = _measure_seconds(variants, options.device, options.seconds / 4, interleave)
    first, second, *_ = sorted(variants, key=selection_seconds.__getitem__)
    is_close = selection_seconds[second] <= MAX_SELECTION_RATIO * selection_seconds[first]
    return [first, second] if is_close else [first]


def _measure_seconds[Key](
    calls: Mapping[Key, Call], device: torch.device, seconds: float, interleave: bool
) -> dict[Key, float]:
    groups = [calls] if interleave else [{key: call} for key, call in calls.items()]
    medians = {}
    for group in groups:
        medians |= measure_median_seconds(group, device, seconds, warmup_calls=0)
    return medians
