"""The property `modules`: the module of each `module` layer acts on every entry separately.

Equivariance does not imply that. Nothing permutes an ordered axis, and batch statistics are symmetric.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from commutant.checking.cases import Case
from commutant.checking.compare import (
    Mismatch,
    Perturbation,
    compare_outputs,
    get_max_magnitude,
    get_perturbation_size,
    get_tolerance,
)
from commutant.checking.model_under_test import (
    ModelUnderTest,
    copy_module,
    report_as_model_error,
    use_evaluation_mode,
)
from commutant.checking.search import Outcome

Module = Callable[[torch.Tensor], torch.Tensor]
ModuleCall = tuple[str, Module, torch.Tensor]  # the name in the spec, the module, and its input


def has_module_layers(subject: ModelUnderTest) -> bool:
    return any(model._plan.execution_plan.modules for model in subject.models)


def check_modules(subject: ModelUnderTest, case: Case) -> Outcome:
    """Test each module on the input that the model passes to it in this case."""
    calls = [call for call in _record_module_calls(subject, case) if call[2].shape[:-1].numel() > 1]
    if not calls:
        return Outcome(vacuous_reason="no module got more than one entry", trivial=True)
    for name, module, x in calls:
        permutation = torch.from_numpy(
            case.create_generator(f"module {name}").permutation(x.shape[:-1].numel())
        )
        selected = permutation[: len(permutation) // 2].to(x.device)
        with report_as_model_error(f"module {name!r}, called on some of its entries,"):
            measure = partial(_compare_with_packed_entries, subject, module, x, selected)
            if mismatch := compare_outputs(measure, get_perturbation_size(subject.precision)).failure:
                return Outcome(
                    f"module {name!r} depends on an entry's position or on other entries: {mismatch}"
                )
        with report_as_model_error(f"module {name!r}, in training mode,"):
            if _mixes_entries_in_training(subject, case, module, x, selected):
                return Outcome(
                    f"in training mode, module {name!r} makes an entry depend on other entries; "
                    "for batch statistics use the spec's `batch_norm`"
                )
    return Outcome()


def _record_module_calls(subject: ModelUnderTest, case: Case) -> list[ModuleCall]:
    calls: list[ModuleCall] = []

    def record_call(name: str, module: Module, x: torch.Tensor) -> torch.Tensor:
        calls.append((name, module, x.detach().clone()))
        return module(x)

    layers = [
        (model, name, attribute, getattr(model, attribute))
        for model in subject.models
        for name, attribute in model._plan.execution_plan.modules.items()
    ]
    try:
        for model, name, attribute, module in layers:
            vars(model)[attribute] = partial(record_call, name, module)  # this shadows a submodule
        subject.compute_outputs(case.inputs, case.layout, subject.get_weights(case))
    finally:
        for model, _, attribute, module in layers:
            vars(model)[attribute] = module
            if attribute in model._modules:
                del vars(model)[attribute]
    return calls


@torch.no_grad()
def _compare_with_packed_entries(
    subject: ModelUnderTest, module: Module, x: torch.Tensor, selected: torch.Tensor, perturb: Perturbation
) -> list[Mismatch]:
    """Compare the `selected` entries' outputs with a call on those alone, packed as for a padded batch."""
    x = perturb(x)
    packed = x.flatten(0, -2)[selected].view(len(selected), *[1] * (x.dim() - 2), -1)
    with use_evaluation_mode():
        actual, expected = module(x.clone()).flatten(0, -2)[selected], module(packed).flatten(0, -2)
    return [Mismatch.between("its output", actual, expected, get_tolerance(subject.precision))]


def _mixes_entries_in_training(
    subject: ModelUnderTest, case: Case, module: Module, x: torch.Tensor, selected: torch.Tensor
) -> bool:
    """Whether the `selected` entries' outputs have a gradient in other entries.

    It takes one call, so dropout does not affect the result. Each submodule keeps the user's mode.
    """
    if not isinstance(module, nn.Module) or subject.training_modules.isdisjoint(module.modules()):
        return False
    clone = copy_module(module)  # training updates running statistics
    for original, copied in zip(module.modules(), clone.modules(), strict=True):
        copied.training = original in subject.training_modules
    leaf = x.clone().requires_grad_()
    y = clone(leaf.clone()).flatten(0, -2)[selected]
    if not y.requires_grad:
        return False
    (gradient,) = torch.autograd.grad(y, leaf, case.normal_like(y, "cotangent"), materialize_grads=True)
    gradient = gradient.flatten(0, -2).nan_to_num(0, 0, 0)
    return get_max_magnitude(gradient.index_fill(0, selected, 0)) > get_tolerance(
        subject.precision
    ) * get_max_magnitude(gradient)
