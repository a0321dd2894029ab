"""`check`: validates its arguments, and restores all global state."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from commutant import backends as all_backends
from commutant.checking import strategies
from commutant.checking.cases import Example
from commutant.checking.model_under_test import ModelUnderTest
from commutant.checking.report import CheckFailed, Report, VacuousCheckWarning
from commutant.checking.search import use_temporary_storage
from commutant.checking.signature import Signature, SpecLike
from commutant.checking.suite import PROPERTIES, Suite
from commutant.nn.model import Model
from commutant.nn.warmup import isolate_global_state


def check(
    model: Callable[..., Any],
    spec: SpecLike | None = None,
    *,
    examples: int = 50,
    seed: int = 0,
    backends: Sequence[str] | None = None,
    lengths: strategies.Lengths | None = None,
    new_weights: bool = True,
    skip: Sequence[str] = (),
    device: torch.device | str | None = None,
    replay: Example | None = None,
) -> Report:
    """Test a model on random examples. Return a report, or raise `CheckFailed` with a shrunk example.

    model: a compiled model, or any module or function together with a `spec` that gives its types.
    examples: how many to draw for each property.
    backends: those to compare with the torch backend. Default: all that can run on the model's device.
    lengths: for an axis, its length or (minimum, maximum), if the model cannot take every one.
    new_weights: whether to try random trainable weights as well as the model's own.
    skip: the names of properties to skip.
    device: where to run. Default: where the module's weights are, or the CPU.
    replay: run this one example, as a failure printed it, and draw none.
    """
    if not callable(model):
        raise TypeError(
            f"check takes a module or a function, not {type(model).__name__}; compile a spec first"
        )
    if spec is None:
        model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        if not isinstance(model, Model):
            raise TypeError(
                "check needs a spec for a model that Commutant did not compile: check(model, spec)"
            )
        spec = model
    if examples < 1:
        raise ValueError(f"examples must be at least 1, not {examples}")
    skip = _validate_names("skip", skip, PROPERTIES[1:])

    signature = Signature.of(spec)
    for name, value in signature.outputs.items():
        if signature.is_derived(value):
            raise ValueError(f"check cannot relabel output '{name}', which lies on the derived {value}")
    if replay is not None and (
        not isinstance(replay, Example) or {*replay.lengths} != {*signature.call_time_axes}
    ):
        raise ValueError(f"replay must be an Example from a failure on the same spec, not {replay!r}")
    ranges = strategies.get_length_ranges(signature, lengths)
    probe = Example(2, {axis: min(max(low, 3), high) for axis, (low, high) in ranges.items()})
    with isolate_global_state(), use_temporary_storage():
        subject = ModelUnderTest(model, signature, probe, device)
        available = all_backends.list_available_backends(subject.device)
        selected = (
            available
            if backends is None
            else _validate_names(f"on {subject.device}, backends", backends, available)
        )
        others = tuple(name for name in selected if name != "torch")
        suite = Suite(subject, probe, examples, seed, others, lengths or {}, new_weights, skip, replay)
        report = suite.run_properties()

    if report.failures:
        rerun = partial(check, model, spec, examples=examples, seed=seed, backends=backends, lengths=lengths)
        rerun = partial(rerun, new_weights=new_weights, skip=skip, device=device)
        raise CheckFailed(report, lambda example: rerun(replay=example)) from report.failures[0].cause
    if report.vacuous and replay is None:
        message = f"the equivariance check was vacuous: {report['equivariance'].detail}"
        warnings.warn(message, VacuousCheckWarning, stacklevel=2)
    return report


def _validate_names(argument: str, names: Sequence[str], valid_names: Sequence[str]) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    for name in names:
        if name not in valid_names:
            raise ValueError(f"{argument} can name {', '.join(valid_names)}, but not '{name}'")
    return names
