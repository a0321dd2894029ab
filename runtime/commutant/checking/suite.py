"""Choosing the properties that apply to a model, drawing their examples, and summarizing the results."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from hypothesis import strategies as st

from commutant.checking import properties, strategies
from commutant.checking.cases import Case, Example
from commutant.checking.completeness import check_completeness
from commutant.checking.model_under_test import ModelError, ModelRaisedError, ModelUnderTest, NotFiniteError
from commutant.checking.modules import check_modules, has_module_layers
from commutant.checking.report import Report, Result
from commutant.checking.search import Outcome, search_examples
from commutant.progress import track_progress

# In this order, the first failure names the cause: a leak within the batch also breaks equivariance.
PROPERTIES = (
    "outputs",
    "batch",
    "equivariance",
    "padding",
    "modules",
    "gradients",
    "backends",
    "completeness",
)
# These take no derivatives, so they can be tested at ties and on the kink of a relu.
VALUE_PROPERTIES = ("outputs", "batch", "equivariance")

# Triton's interpreter is far slower than any device, so it gets a few short examples.
INTERPRETED_EXAMPLES = 3
INTERPRETED_LENGTHS = (2, 3)

Test = Callable[[ModelUnderTest, Case], Outcome]


@dataclass
class Suite:
    """One check of one model. The fields after `probe` are `check`'s options."""

    subject: ModelUnderTest
    probe: Example
    examples: int
    seed: int
    backends: tuple[str, ...]
    lengths: strategies.Lengths
    new_weights: bool
    skip: tuple[str, ...]
    replay: Example | None
    _tested: list[Example] = field(default_factory=list)

    def run_properties(self) -> Report:
        subject = self.subject
        precision = str(subject.precision).removeprefix("torch.")
        notes = [f"Ran in {precision} on {subject.device}, with seed {self.seed}."]
        names = [name for name in PROPERTIES[1:] if name != "modules" or has_module_layers(subject)]
        with track_progress("Checking", 1 + len(names)) as advance:
            advance("outputs", steps=0)
            results = [self._check_property("outputs", properties.check_outputs)]
            if results[0].status == "failed":
                results += [Result(name, "skipped", "it needs usable outputs") for name in names]
                return Report(tuple(results), tuple(notes))
            for name in names:
                advance(name)
                reason = self._get_skip_reason(name)
                results += [Result(name, "skipped", reason)] if reason else self._run_checks(name)
        if subject.precision != torch.float64:
            notes.append("The model does not run in float64, so very small errors can pass as rounding.")

        if self.replay is None:
            constant = self._find_constant_outputs(self._tested)
            if len(constant) == len(subject.signature.outputs):
                results = [_mark_vacuous(result) for result in results]
            elif constant:
                notes.append(f"These outputs are constant, so their pass is vacuous: {', '.join(constant)}.")
            elif self._find_constant_outputs(
                [replace(example, new_weights=False) for example in self._tested]
            ):
                notes.append("Its own weights give a constant output, a vacuous pass; new weights do not.")
        return Report(tuple(results), tuple(notes))

    def _get_skip_reason(self, name: str) -> str | None:
        subject = self.subject
        match name:
            case _ if name in self.skip:
                return "as asked"
            case "batch" if not (subject.batches or subject.takes_queries):
                return "the model takes one graph at a time"
            case "equivariance" if subject.signature.is_positional:
                return "nothing permutes an axis that is ordered by position"
            case "padding" if subject.signature.is_sparse:
                return "sparse graphs have no padding"
            case "padding" if not subject.signature.call_time_axes:
                return "no axis is sized at call time"
            case "padding" if not subject.takes_sizes:
                return "the model takes no `sizes`"
            case "gradients" if not subject.is_differentiable(self.probe):
                return "the output carries no gradient"
            case "backends" | "completeness" if not subject.models:
                return "there is no compiled layer"
            case "backends" if not self.backends:
                return "there is none to compare with torch"
        return None

    def _run_checks(self, name: str) -> list[Result]:
        match name:
            case "backends":
                return [self._check_backend(backend) for backend in self.backends]
            case "completeness":
                return list(check_completeness(model.graph for model in self.subject.models))
            case "modules":
                return [self._check_property(name, check_modules, [()])]
            case "padding":
                test = partial(properties.check_padding, gradients=self.subject.is_differentiable(self.probe))
                return [self._check_property(name, test, self._list_paddings()[1:])]
        return [self._check_property(name, getattr(properties, f"check_{name}"))]

    def _check_backend(self, name: str) -> Result:
        suite, label = self, name
        if name == "triton" and self.subject.device.type == "cpu":
            ranges = strategies.get_length_ranges(self.subject.signature, None)
            short = {axis: INTERPRETED_LENGTHS for axis, (low, high) in ranges.items() if low < high}
            count, label = min(self.examples, INTERPRETED_EXAMPLES), "triton (interpreted)"
            suite = replace(self, examples=count, lengths={**short, **self.lengths})
        # Every axis is padded, or none is: each other choice would compile kernels of its own.
        result = suite._check_property(
            "backends", partial(properties.check_backend, name=name), self._list_paddings()[-1:]
        )
        return replace(result, detail=f"{label}: {result.detail}")

    def _list_paddings(self) -> list[tuple[str, ...]]:
        """The choices of padded axes: none first, and all last."""
        axes = self.subject.signature.call_time_axes if self.subject.takes_sizes else ()
        singles = [(axis,) for axis in axes] if self.subject.compiled else []
        return list(dict.fromkeys([(), *singles, axes]))

    def _create_strategy(self, name: str, paddings: list[tuple[str, ...]]) -> st.SearchStrategy[Example]:
        signature = self.subject.signature
        # Only a compiled model must accept empty sets.
        ranges = strategies.get_length_ranges(
            signature, self.lengths, min_length=0 if self.subject.compiled else 1
        )
        layouts = st.sampled_from(paddings).flatmap(partial(strategies.layouts_within, signature, ranges))
        new_weights = None
        if self.new_weights and self.subject.has_weights:
            # The model's own zeros can sit exactly on a kink.
            new_weights = st.booleans() if name in VALUE_PROPERTIES else st.just(True)
        return strategies.examples(
            signature,
            layouts,
            moves=name == "equivariance",
            ties=name in VALUE_PROPERTIES,
            new_weights=new_weights,
        )

    def _check_property(self, name: str, test: Test, paddings: list[tuple[str, ...]] | None = None) -> Result:
        attempt = partial(self._run_example, test)
        if self.replay is None:
            runs = search_examples(
                self._create_strategy(name, paddings or self._list_paddings()),
                attempt,
                self.examples,
                self.seed,
            )
        else:
            example = self.replay if name in VALUE_PROPERTIES else replace(self.replay, ties=False)
            runs = [(example, attempt(example))]
        if name in ("outputs", "equivariance"):
            self._tested += [example for example, outcome in runs if not outcome.trivial]

        example, first = runs[0]
        if first.failure:
            return Result(name, "failed", first.failure, self.subject.create_case(example), first.cause)
        return _summarize_outcomes(name, [outcome for _, outcome in runs])

    def _run_example(self, test: Test, example: Example) -> Outcome:
        case = self.subject.create_case(example)
        torch.default_generator.manual_seed(example.seed)
        try:
            return test(self.subject, case)
        except ModelError as error:
            return self._classify_error(error, case)

    def _classify_error(self, error: ModelError, case: Case) -> Outcome:
        """A model that Commutant did not compile need not be defined on every degenerate input."""
        hints = []
        if not self.subject.compiled:
            singleton = any((case.layout.get_valid_sizes(axis) == 1).any() for axis in case.layout.lengths)
            if isinstance(error, ModelRaisedError) and singleton:
                return Outcome(vacuous_reason="the model rejected a set of one element")
            if isinstance(error, ModelRaisedError | NotFiniteError) and case.example.missing:
                return Outcome(vacuous_reason="the model did not take missing values")
            if isinstance(error, NotFiniteError) and case.example.ties:
                return Outcome(vacuous_reason="ties or zeros in the input gave NaN or an infinity")
            if (
                case.layout.lengths
                and not self._tested
                and isinstance(error, ModelRaisedError | NotFiniteError)
            ):
                hints.append("if the model is not meant for these lengths, pass `lengths`")
        if isinstance(error, NotFiniteError) and case.example.new_weights and not self._tested:
            hints.append("if its weights are constrained, pass `new_weights=False`")
        return Outcome(f"{error} ({'; '.join(hints)})" if hints else str(error), cause=error.__cause__)

    def _find_constant_outputs(self, examples: list[Example]) -> list[str]:
        cases = [self.subject.create_case(example) for example in examples]
        return [
            name
            for name in self.subject.signature.outputs
            if not any(properties.depends_on_input(self.subject, case, name) for case in cases)
        ]


def _summarize_outcomes(name: str, outcomes: list[Outcome]) -> Result:
    errors = [outcome.error for outcome in outcomes if not outcome.vacuous_reason]
    discarded = Counter(
        outcome.vacuous_reason for outcome in outcomes if outcome.vacuous_reason and not outcome.trivial
    )
    if not errors:
        reasons = discarded or {str(outcomes[0].vacuous_reason)}
        return Result(name, "vacuous", f"in every example, {' or '.join(reasons)}")
    detail = f"{len(errors)} example{'s' if len(errors) > 1 else ''}"
    if statistics.median(errors):
        detail += f", median relative error {statistics.median(errors):.0e}"
    detail += "".join(f"; in {count} more, {reason}" for reason, count in discarded.items())
    return Result(name, "passed", detail)


def _mark_vacuous(result: Result) -> Result:
    if result.status in ("passed", "vacuous") and result.name in ("batch", "equivariance", "padding"):
        return Result(result.name, "vacuous", "the output is constant: no input changed it beyond rounding")
    return result
