"""Collects a model's programs, by building its executors from operators that record each request."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from commutant.execution.autodiff import find_active_values
from commutant.execution.execution_plan import ExecutionPlan, FusionGroup
from commutant.execution.executor import ATEN
from commutant.execution.model_executor import Mode, ModelExecutor
from commutant.execution.operators import AutogradPrograms, Mask, Operator
from commutant.export.vendored_runtime.operators import StepOperators
from commutant.jit.operators import JitOperator
from commutant_compiler.types.index_sets import is_sparse

if TYPE_CHECKING:
    from commutant.backends import Run

MAX_KINDS_IN_NAME = 3


class RecordingOperator(Operator):
    """Records the stages, derivatives and backends that are requested of `source`. It builds nothing."""

    def __init__(self, collector: ProgramCollector, source: JitOperator, step: str, variant: str) -> None:
        super().__init__(source.key, source.role, source.signature, source.has_numba_routines)
        self._collector, self.source = collector, source
        # `step` names the first step that runs it. These names hold no text from the spec.
        self.step, self.variant, self.name = step, variant, f"{step}_{variant}"
        self.backends: set[str] = set()
        self.stages: dict[str, list[RecordingOperator]] = {}
        self.derivatives: dict[tuple[Mask, Mask], AutogradPrograms] = {}

    def get_stages(self, backend: str) -> Sequence[Operator]:
        if stages := self.source.get_stages(backend):
            self.stages[backend] = [self._wrap(stage, "stage") for stage in stages]
        return self.stages.get(backend, ())

    def get_forward_operator(self, needs_input_grad: Mask) -> Operator:
        return self._wrap(self.source.get_forward_operator(needs_input_grad), "forward")

    def differentiate(self, needs_input_grad: Mask, accumulates: Mask) -> AutogradPrograms:
        programs = self.source.differentiate(needs_input_grad, accumulates)
        forward, backward = (
            self.get_forward_operator(needs_input_grad),
            self._wrap(programs.backward, "backward"),
        )
        recorded = replace(programs, forward=forward, backward=backward)
        return self.derivatives.setdefault((needs_input_grad, programs.accumulates), recorded)

    def _build(self, backend: str) -> Run:
        self.backends.add(backend)
        return lambda *_: ()

    def _wrap(self, operator: Operator, suffix: str) -> RecordingOperator:
        return self._collector.wrap_operator(operator, self.step, f"{self.variant}_{suffix}")


class ProgramCollector:
    """`layer_kinds` maps each step's output value ID to the kinds of its fused layers."""

    def __init__(
        self,
        execution_plan: ExecutionPlan,
        layer_kinds: Mapping[int, Sequence[str]],
        kernel_backends: Iterable[str],
    ) -> None:
        self.operators: dict[Operator, RecordingOperator] = {}
        self.step_operators: dict[str, StepOperators] = {}  # of the distinct steps, by name
        self.step_names: dict[int, str] = {}  # by output value ID
        self._names_by_programs: dict[tuple[Operator, ...], str] = {}
        group = execution_plan.group
        self._padded_axes = () if is_sparse(group) else group.select_dynamic_axes(group.axes)
        steps = tuple(self._wrap_step(step, layer_kinds[step.output]) for step in execution_plan.steps)
        execution_plan = replace(execution_plan, steps=steps)
        has_training_mode = any(step.statistics or step.seed for step in steps)
        for backend, training, padded in itertools.product(
            (ATEN, "torch", *kernel_backends),
            (False, True)[: 1 + has_training_mode],
            dict.fromkeys([(), self._padded_axes]),
        ):
            _request_programs(execution_plan, Mode(backend, training, padded))
        # A derivative is selected without regard to the backend, so each needs code for all of them.
        for operator in self.operators.values():
            derivatives = operator.derivatives.values()
            backends = {name for each in derivatives for name in _get_backends(each.backward)}
            for programs, backend in itertools.product(derivatives, backends):
                programs.forward.build(backend)
                programs.backward.build(backend)

    def wrap_operator(self, operator: Operator, step: str, variant: str) -> RecordingOperator:
        assert isinstance(operator, JitOperator)
        if operator not in self.operators:
            used = {each.variant for each in self.operators.values() if each.step == step}
            numbered = (f"{variant}{number}" for number in range(2, len(used) + 2))
            variant = next(name for name in (variant, *numbered) if name not in used)
            self.operators[operator] = RecordingOperator(self, operator, step, variant)
        return self.operators[operator]

    def _wrap_step(self, step: FusionGroup, kinds: Sequence[str]) -> FusionGroup:
        if not step.operator:
            return step
        padded = frozenset(self._padded_axes)
        variants = {"unpadded": step.operator(frozenset(), False), "padded": step.operator(padded, False)}
        if step.statistics or step.seed:
            variants["training"] = step.operator(frozenset(), True)
            variants["padded_training"] = step.operator(padded, True)
        new_name = "_".join([f"step{len(self._names_by_programs) + 1}", *kinds[:MAX_KINDS_IN_NAME]])
        name = self._names_by_programs.setdefault(tuple(variants.values()), new_name)
        self.step_names[step.output] = name
        wrapped = {variant: self.wrap_operator(each, name, variant) for variant, each in variants.items()}
        return replace(step, operator=self.step_operators.setdefault(name, StepOperators(**wrapped)))


def _get_backends(operator: Operator) -> set[str]:
    assert isinstance(operator, RecordingOperator)
    return operator.backends


def _request_programs(execution_plan: ExecutionPlan, mode: Mode) -> None:
    """Request the programs of inference, of training the weights, and of a gradient for every input."""
    model = ModelExecutor(execution_plan, execution_plan.steps, tuple(execution_plan.results.values()), mode)
    buffers = {parameter.name for parameter in execution_plan.parameters if not parameter.trainable}
    weights = [value for name, value in model.parameter_values.items() if name not in buffers]
    active = find_active_values(model.executor.calls, [*weights, *model.module_values])
    for region in model.executor.regions:
        graphs = [region.graph]
        for mask in (tuple(value in active for value in region.inputs), (True,) * len(region.inputs)):
            derivative = region.differentiate(mask)
            if any(derivative.differentiable_outputs):
                backward, *_ = derivative.get_backward(derivative.differentiable_outputs)
                graphs += [derivative.forward.graph, backward.graph]
        for call in region.calls:  # for higher derivatives
            call.operator.build("torch")
        for call in (call for graph in graphs for call in graph.calls):
            call.operator.build(mode.backend)
