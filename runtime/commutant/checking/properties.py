"""The properties that are tested on random examples. Each takes the model under test and one case."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from commutant.checking.cases import Case, Tensors
from commutant.checking.compare import (
    ComparisonResult,
    Mismatch,
    Perturbation,
    compare_outputs,
    get_max_magnitude,
    get_perturbation_size,
    get_tolerance,
)
from commutant.checking.layout import Layout
from commutant.checking.model_under_test import (
    ModelError,
    ModelUnderTest,
    NotFiniteError,
    get_typical_magnitude,
)
from commutant.checking.search import Outcome
from commutant_compiler.types.tensors import TensorType

# A GPU's atomic additions may differ by this many tolerances from one run to the next.
REPEAT_TOLERANCE_FACTOR = 64
# Below float32's precision, so a backend that rounds to float32 shows as a systematic difference.
FLOAT64_PERTURBATION_SIZE = 2**-40
PADDING_SCALE = 100.0
MAX_CURVATURE = 0.05


def check_outputs(subject: ModelUnderTest, case: Case) -> Outcome:
    """The outputs have the declared types, are finite, and are deterministic."""
    weights = subject.get_weights(case)
    first, second = (subject.compute_outputs(case.inputs, case.layout, weights) for _ in range(2))
    for mismatch in _compare_tensors(subject, "output", first, second):
        if mismatch.error > REPEAT_TOLERANCE_FACTOR * mismatch.allowed:
            return Outcome(
                f"two calls on the same input disagree, so the model is random or keeps state: {mismatch}"
            )
    return Outcome()


def depends_on_input(subject: ModelUnderTest, case: Case, name: str) -> bool:
    """Whether other inputs change the named output by more than rounding does."""
    weights, others = subject.get_weights(case), case.draw(subject.signature.inputs, "other input")

    def measure(perturb: Perturbation) -> list[Mismatch]:
        first, second = (
            subject.compute_outputs(_map_values(perturb, inputs), case.layout, _map_values(perturb, weights))[
                name
            ]
            for inputs in (case.inputs, others)
        )
        return _compare_tensors(subject, "output", {name: first}, {name: second})

    try:
        return compare_outputs(measure, get_perturbation_size(subject.precision)).failure is not None
    except ModelError:
        return False


def check_equivariance(subject: ModelUnderTest, case: Case) -> Outcome:
    """Transforming the inputs by a group element transforms the outputs by the same element."""
    if not (case.example.moves or case.example.maps):
        return Outcome(vacuous_reason="the group element was the identity", trivial=True)
    weights, signature = subject.get_weights(case), subject.signature

    def measure(perturb: Perturbation) -> list[Mismatch]:
        inputs, perturbed_weights = _map_values(perturb, case.inputs), _map_values(perturb, weights)
        expected = case.move(
            subject.compute_outputs(inputs, case.layout, perturbed_weights), signature.outputs
        )
        actual = subject.compute_outputs(
            case.move_inputs(inputs), case.element.moved_layout, perturbed_weights
        )
        return _compare_tensors(subject, "output", actual, expected)

    result = compare_outputs(measure, get_perturbation_size(subject.precision), zeros=case.example.ties)
    mapped = ", where g maps each column's values" * case.example.maps
    return _create_outcome(result, f"f(g x) is not g f(x){mapped}")


def check_batch(subject: ModelUnderTest, case: Case) -> Outcome:
    """Each batch element gives the same outputs in a batch of size 1."""
    if case.layout.batch == 1:
        return Outcome(vacuous_reason="the batch had one element", trivial=True)
    weights, signature = subject.get_weights(case), subject.signature

    def compare_elements(inputs: Tensors, perturbed_weights: Tensors, queries: bool) -> list[Mismatch]:
        batched = subject.compute_outputs(inputs, case.layout, perturbed_weights, queries)
        mismatches = []
        for element in range(case.layout.batch):
            layout = case.layout.select_element(element)
            individual = subject.compute_outputs(
                _select_element(inputs, signature.inputs, element, layout), layout, perturbed_weights
            )
            actual = _select_element(batched, signature.outputs, element, layout)
            mismatches += _compare_tensors(
                subject, f"in {'query' if queries else 'element'} {element}, output", actual, individual
            )
        return mismatches

    def measure(perturb: Perturbation) -> list[Mismatch]:
        inputs, perturbed_weights = _map_values(perturb, case.inputs), _map_values(perturb, weights)
        mismatches = compare_elements(inputs, perturbed_weights, queries=False) if subject.batches else []
        if subject.takes_queries:
            one_graph = {name: inputs[name][:1].expand_as(inputs[name]) for name in signature.pointers}
            mismatches += compare_elements(inputs | one_graph, perturbed_weights, queries=True)
        return mismatches

    result = compare_outputs(measure, get_perturbation_size(subject.precision), zeros=case.example.ties)
    return _create_outcome(result, "the rest of the batch has an effect")


def check_padding(subject: ModelUnderTest, case: Case, gradients: bool) -> Outcome:
    """With large numbers or NaN in its padding, each batch element equals a run without the padding."""
    signature = subject.signature
    if all(case.layout.mask(value.axes).all() for value in signature.types):
        return Outcome(vacuous_reason="nothing was padding", trivial=True)
    weights, cotangents = subject.get_weights(case), _draw_cotangents(case)
    unpadded = subject.create_case(replace(case.example, sizes={}))
    large_values = _map_values(
        lambda x: x * PADDING_SCALE if x.is_floating_point() else x, unpadded.draw(signature.inputs, "junk")
    )
    nans = {
        name: torch.full_like(x, torch.nan) if x.is_floating_point() else x
        for name, x in large_values.items()
    }

    def run(
        inputs: Tensors, element: int, layout: Layout, perturb: Perturbation
    ) -> tuple[Tensors, Tensors, Tensors]:
        arguments = (
            _map_values(perturb, _select_element(inputs, signature.inputs, element, layout)),
            layout,
            _map_values(perturb, weights),
        )
        if not gradients:
            return subject.compute_outputs(*arguments), {}, {}
        return subject.differentiate(
            *arguments, _map_values(perturb, _select_element(cotangents, signature.outputs, element, layout))
        )

    def measure(filled: Tensors, perturb: Perturbation) -> list[Mismatch]:
        mismatches = []
        for element in range(case.layout.batch):
            padded = case.layout.select_element(element)
            trimmed = padded.trim_padding()
            expected = run(case.inputs, element, trimmed, perturb)
            y, input_grads, weight_grads = run(filled, element, padded, perturb)
            actual = (
                _select_element(y, signature.outputs, 0, trimmed),
                _select_element(input_grads, signature.inputs, 0, trimmed),
                weight_grads,
            )
            mismatches += _compare_with_gradients(subject, actual, expected)
        return mismatches

    for content, values in (("large numbers", large_values), ("NaN", nans)):
        filled = {
            name: case.layout.fill(x, signature.inputs[name].axes, values[name])
            for name, x in case.inputs.items()
        }
        context = f"with {content} in the padding"
        try:
            outcome = _create_outcome(
                compare_outputs(partial(measure, filled), get_perturbation_size(subject.precision)), context
            )
        except NotFiniteError as error:
            raise NotFiniteError(f"{context}: {error}") from None
        if outcome.failure:
            break
    return outcome


def check_gradients(subject: ModelUnderTest, case: Case) -> Outcome:
    """Along a random direction of the inputs and weights, autograd agrees with a central difference."""
    weights, cotangents = subject.get_weights(case), _draw_cotangents(case)
    along_inputs = case.draw(subject.signature.inputs, "direction")
    directions = {
        ("input", name): x for name, x in subject.signature.select_differentiable(along_inputs).items()
    }
    for name, weight in weights.items():
        # Zero weights stay zero: perturbing them could start exactly on the kink of a relu.
        direction = (
            case.normal_like(weight, f"direction {name}") * get_typical_magnitude(weight) * (weight != 0)
        )
        directions["weight", name] = direction
    eps = torch.finfo(subject.precision).eps

    def measure(
        label: str, varied: dict[tuple[str, str], torch.Tensor], perturb: Perturbation
    ) -> list[Mismatch]:
        start = {"input": _map_values(perturb, case.inputs), "weight": _map_values(perturb, weights)}
        grad_outputs = _map_values(perturb, cotangents)
        y, input_grads, weight_grads = subject.differentiate(
            start["input"], case.layout, start["weight"], grad_outputs
        )
        grads = {"input": input_grads, "weight": weight_grads}
        terms = torch.cat(
            [(grads[kind][name] * vector.cpu()).flatten() for (kind, name), vector in varied.items()]
        )

        def compute_loss_terms(step: float) -> torch.Tensor:
            point = {kind: dict(tensors) for kind, tensors in start.items()}
            for (kind, name), vector in varied.items():
                point[kind][name] = point[kind][name] + step * vector
            return _multiply_cotangents(
                subject.compute_outputs(point["input"], case.layout, point["weight"]), grad_outputs
            )

        # The step varies by trial, so that neither curvature nor a kink gives a systematic mismatch.
        step = eps ** (1 / 3) / 2 ** (perturb.number % 6)
        before, center, after = (
            compute_loss_terms(-step),
            _multiply_cotangents(y, grad_outputs),
            compute_loss_terms(step),
        )
        slope = (after - before).sum() / (2 * step)
        scale = max(terms.norm().item(), get_max_magnitude(slope), center.norm().item())
        # Where the model is nonlinear within a step, the slope cannot confirm a mismatch.
        is_nonlinear = (
            perturb.number and (after - 2 * center + before).norm() > MAX_CURVATURE * (after - before).norm()
        )
        return [Mismatch(label, (terms.sum() - slope) * (not is_nonlinear), scale, 500 * eps ** (2 / 3))]

    def compare_slopes(label: str, varied: dict[tuple[str, str], torch.Tensor]) -> ComparisonResult:
        return compare_outputs(partial(measure, label, varied), get_perturbation_size(subject.precision))

    result = compare_slopes("the gradient", directions)
    if result.failure:
        individual = (
            compare_slopes(f"the gradient of {key[0]} '{key[1]}'", {key: vector})
            for key, vector in directions.items()
        )
        result = next((narrower for narrower in individual if narrower.failure), result)
    return _create_outcome(result, "autograd disagrees with finite differences")


def check_backend(subject: ModelUnderTest, case: Case, name: str) -> Outcome:
    """Backend `name` gives the outputs and gradients of the torch backend, with `sizes` and without."""
    variants = [case, subject.create_case(replace(case.example, sizes={}))] if case.example.sizes else [case]
    weights = subject.get_weights(case)

    def measure(perturb: Perturbation) -> list[Mismatch]:
        mismatches = []
        for variant in variants:
            inputs, cotangents = (
                _map_values(perturb, variant.inputs),
                _map_values(perturb, _draw_cotangents(variant)),
            )
            run = partial(
                subject.differentiate, inputs, variant.layout, _map_values(perturb, weights), cotangents
            )
            mismatches += _compare_with_gradients(subject, run(name), run("torch"))
        return mismatches

    size = (
        FLOAT64_PERTURBATION_SIZE
        if subject.precision == torch.float64
        else get_perturbation_size(subject.precision)
    )
    return _create_outcome(compare_outputs(measure, size), "it disagrees with torch")


def _map_values(function: Callable[[torch.Tensor], torch.Tensor], tensors: Tensors) -> Tensors:
    return {name: function(tensor) for name, tensor in tensors.items()}


def _select_element(tensors: Tensors, types: dict[str, TensorType], element: int, layout: Layout) -> Tensors:
    """One batch element of each tensor, cropped to its layout."""
    return {name: layout.crop(tensor[element:], types[name].axes) for name, tensor in tensors.items()}


def _draw_cotangents(case: Case) -> Tensors:
    return case.draw(case.signature.outputs, "cotangent")


def _multiply_cotangents(outputs: Tensors, cotangents: Tensors) -> torch.Tensor:
    return torch.cat([(y * cotangents[name]).flatten() for name, y in outputs.items()])


def _compare_tensors(
    subject: ModelUnderTest, role: str, actual: Tensors, expected: Tensors
) -> list[Mismatch]:
    allowed = get_tolerance(subject.precision)
    return [Mismatch.between(f"{role} '{name}'", actual[name], expected[name], allowed) for name in actual]


def _compare_with_gradients(
    subject: ModelUnderTest, actual: tuple[Tensors, ...], expected: tuple[Tensors, ...]
) -> list[Mismatch]:
    roles = "output", "the gradient of input", "the gradient of weight"
    of_outputs, of_inputs, of_weights = (
        _compare_tensors(subject, *row) for row in zip(roles, actual, expected, strict=True)
    )
    scale = max((mismatch.scale for mismatch in of_inputs + of_weights), default=0.0)
    return of_outputs + [replace(mismatch, context_scale=scale) for mismatch in of_inputs + of_weights]


def _create_outcome(result: ComparisonResult, description: str) -> Outcome:
    if result.failure:
        return Outcome(f"{description}: {result.failure}")
    if result.is_inconclusive:
        return Outcome(vacuous_reason="rounding or a kink left too few digits to compare")
    return Outcome(error=result.error)
