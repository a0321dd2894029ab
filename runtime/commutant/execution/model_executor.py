"""A model's fusion groups as one executor, for one combination of the static properties of a call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from commutant.execution.autocast import CastPolicy, cast_inputs
from commutant.execution.binding.labels import LabelReader
from commutant.execution.binding.ordinal_inputs import DTYPE_REFERENCE
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.call_graph import CallGraphBuilder, find_external_inputs
from commutant.execution.chunks import add_chunked_call
from commutant.execution.execution_plan import ExecutionPlan, FusionGroup
from commutant.execution.executor import ATEN, Executor
from commutant.execution.modules import create_module_operator
from commutant.execution.operators import Role, create_boundary_operator, create_squeeze_operator
from commutant.execution.steps import Values
from commutant.execution.torch_compat import foreach_lerp_

SEED_LIMIT = 2**63 - 1

Path = tuple[tuple[str, ...], str]  # the submodules that lead to a parameter, and its name in the last
# From a fusion group's output value to the context in which its random numbers are drawn.
RandomScope = Callable[[int], AbstractContextManager[Any]]


class Mode(NamedTuple):
    """The properties of a call that select an executor. Sizes are not among them."""

    backend: str
    training: bool = False
    padded: tuple[str, ...] = ()
    autocast: bool = False
    traced: bool = False  # by Dynamo
    squeezed: bool = False  # the outputs have no batch dimension
    weighted: bool = False  # the optional edge weights are given
    chunked: bool = False  # the chunkable regions run on one chunk of edges at a time


def parse_path(parameter: str) -> Path:
    *modules, name = parameter.split(".")
    return tuple(modules), name


@dataclass(frozen=True)
class _StatisticsUpdate:
    """Running statistics, each with the value IDs of the batch's statistic and of its rate."""

    paths: tuple[Path, ...]
    statistics: tuple[int, ...]
    rates: tuple[int, ...]


class ModelExecutor:
    """Runs `steps` of a plan, up to the values `outputs`. It holds no tensor of any model."""

    def __init__(
        self, execution_plan: ExecutionPlan, steps: Sequence[FusionGroup], outputs: Sequence[int], mode: Mode
    ) -> None:
        lowering = _ModelLowering(execution_plan, mode, outputs)
        lowering.add_steps(steps)
        self._outputs = [lowering.add_output(value) for value in outputs]
        self._updates = _group_updates(lowering.updates)
        update_values = [value for update in self._updates for value in (*update.statistics, *update.rates)]
        self.executor = Executor(
            lowering.calls,
            (*self._outputs, *update_values),
            mode.backend,
            lowering.names,
            mode.traced,
            mode.autocast,
            observed=self._outputs,
        )
        self.parameter_values, self.module_values = lowering.parameters, [v for v, *_ in lowering.modules]
        self._parameter_values = tuple(lowering.parameters.values())
        self._parameter_paths = tuple(map(parse_path, lowering.parameters))
        self._labels = [(value, LabelReader(execution_plan, value)) for value in lowering.labels]
        self._seeds, self._modules = tuple(lowering.seeds.items()), tuple(lowering.modules)
        self._norm_paths = tuple({parse_path(name)[0]: 0 for step in steps for name in step.statistics})
        self._uses_foreach = mode.backend != ATEN

    def __call__(
        self,
        model: Any,
        values: Values,
        extents: Extents,
        sizes: AuxiliaryInputs,
        random_scope: RandomScope = nullcontext,
        validated: Collection[int] = (),
    ) -> list[torch.Tensor]:
        """`model` holds the parameters and modules. `values` has the inputs by value ID, and is consumed.

        The labels among the inputs `validated` are known to be in range.
        """
        _require_same_mode(model, self._norm_paths)
        for value, read_labels in self._labels:
            labels = values[value]
            values[value] = labels.long() if value in validated else read_labels(labels, extents, sizes)
        for output, value in self._seeds:
            with random_scope(output):
                values[value] = torch.randint(SEED_LIMIT, (), device=next(iter(values.values())).device)
        if self._parameter_paths:
            values.update(zip(self._parameter_values, model._get_tensors(self._parameter_paths), strict=True))
        for value, attribute, output in self._modules:
            values[value] = _bind_random_scope(getattr(model, attribute), random_scope, output)
        self.executor(values, extents, sizes)
        for update in self._updates:
            self._update_statistics(model._get_tensors(update.paths), update, values)
        return [values[value] for value in self._outputs]

    def _update_statistics(
        self, buffers: list[torch.Tensor], update: _StatisticsUpdate, values: Values
    ) -> None:
        statistics, rates = [values[v] for v in update.statistics], [values[v] for v in update.rates]
        dtypes = {tensor.dtype for tensor in (*buffers, *statistics)}
        if self._uses_foreach and len(dtypes) == 1 and True not in [x.requires_grad for x in statistics]:
            foreach_lerp_(buffers, statistics, rates)
            return
        for buffer, statistic, rate in zip(buffers, statistics, rates, strict=True):
            buffer.lerp_(statistic.detach().to(buffer.dtype), rate.detach().to(buffer.dtype))


def _bind_random_scope(
    module: Callable[..., Any], random_scope: RandomScope, output: int
) -> Callable[..., Any]:
    if random_scope is nullcontext:
        return module

    def call_module(x: torch.Tensor) -> Any:
        with random_scope(output):
            return module(x)

    return call_module


def _require_same_mode(model: Any, paths: tuple[tuple[str, ...], ...]) -> None:
    for modules in paths:
        layer: Any = model
        for key in modules:
            layer = layer._modules[key]
        if layer.training != model.training:
            raise RuntimeError(
                f"{'.'.join(modules)}.training={layer.training} differs from "
                f"model.training={model.training}. Per-layer modes are not supported; "
                "call model.train() or model.eval()"
            )


def _group_updates(updates: list[tuple[str, int, int]]) -> list[_StatisticsUpdate]:
    """A layer with shared weights updates a buffer several times, so each group has a buffer at most once."""
    groups: list[dict[str, tuple[int, int]]] = []
    for name, statistic, rate in updates:
        if not groups or name in groups[-1]:
            groups.append({})
        groups[-1][name] = (statistic, rate)
    return [_StatisticsUpdate(tuple(map(parse_path, g)), *zip(*g.values(), strict=True)) for g in groups]


class _ModelLowering(CallGraphBuilder):
    """Turns fusion groups into calls. The plan's value IDs stay those of the inputs."""

    def __init__(self, execution_plan: ExecutionPlan, mode: Mode, outputs: Sequence[int]) -> None:
        super().__init__(mode.backend, 1 + max(execution_plan.value_descriptions))
        self._execution_plan, self._mode, self._outputs = execution_plan, mode, outputs
        self._results: dict[int, int] = {}  # from the plan's value ID to the call's
        self.names.update(execution_plan.value_descriptions)
        self.parameters: dict[str, int] = {}
        self.labels: dict[int, None] = {}
        self.seeds: dict[int, int] = {}  # by the output of the group that draws it
        self.modules: list[tuple[int, str, int]] = []  # (value ID, the model's attribute, the group's output)
        self.updates: list[tuple[str, int, int]] = []  # (buffer, the batch's statistic, its rate)

    def add_steps(self, steps: Sequence[FusionGroup]) -> None:
        regions = self._execution_plan.batching().chunkable_regions if self._mode.chunked else ()
        region_by_value, first_call = {value: region for region in regions for value in region}, 0
        for step in steps:
            region = region_by_value.get(step.output, (None,))
            if step.output == region[0]:
                first_call = len(self.calls)
            self._results[step.output] = self._add_step(step) if step.operator else self._add_module(step)
            if step.output == region[-1]:
                self._results[step.output] = self._chunk_calls(first_call, step)
            self.names.setdefault(
                self._results[step.output], self._execution_plan.value_descriptions[step.output]
            )

    def add_output(self, value: int) -> int:
        result = self._results.get(value, value)
        if not self._mode.squeezed:
            return result
        operand = None
        for call in self.calls:
            if result in call.outputs and call.operator.role is not Role.BOUNDARY:
                operand = call.operator.signature.outputs[call.outputs.index(result)]
                self.cast_policy = call.cast_policy
        return self.add_call(create_squeeze_operator(operand), (result,))[0]

    def _get_parameter(self, name: str) -> int:
        if name not in self.parameters:
            self.parameters[name] = self.create_value(f"the model's {name}")
        return self.parameters[name]

    def _add_step(self, step: FusionGroup) -> int:
        assert step.operator
        mode = self._mode
        inputs = [self._results.get(v, v) for v in step.inputs if v not in step.exact.values()]
        integer_inputs = {name: self._results.get(value, value) for name, value in step.exact.items()}
        self.labels.update(dict.fromkeys(step.exact[name] for name in step.labels))
        if step.seed and mode.training:
            integer_inputs[step.seed] = self.seeds[step.output] = self.create_value("a random seed")
        elif (
            step.options.get("is_identity")
            and not mode.padded
            # An output is never the caller's own tensor.
            and (step.output not in self._outputs or any(inputs[0] in call.outputs for call in self.calls))
        ):
            return inputs[0]
        updated = step.statistics if mode.training else ()
        inputs += [self._get_parameter(name) for name in step.parameters if name not in updated]
        self.cast_policy = CastPolicy.LOWER_PRECISION
        if step.statistics:  # these overflow in float16 and stall in bfloat16, so only the result is cast
            self.cast_policy = CastPolicy.FLOAT32
        elif not inputs or step.options.get("keeps_dtype"):  # counts stay exact until a layer reads them
            self.cast_policy = CastPolicy.KEEP
        operator = step.operator(frozenset(mode.padded), mode.training)
        result, *statistics = operator.add_calls(self, inputs or [DTYPE_REFERENCE], integer_inputs)
        self.updates += zip(updated, statistics[::2], statistics[1::2], strict=True)
        if step.statistics and mode.autocast:
            cast = create_boundary_operator(
                "cast", lambda xs, *_: cast_inputs(xs, CastPolicy.LOWER_PRECISION)[0]
            )
            (result,) = self.add_call(cast, (result,))
        return result

    def _add_module(self, step: FusionGroup) -> int:
        module, (source,) = self.create_value(), step.inputs
        self.modules.append((module, self._execution_plan.modules[step.options["name"]], step.output))
        operator = create_module_operator(self._execution_plan, step)
        return self.add_call(operator, (self._results.get(source, source), module))[0]

    def _chunk_calls(self, first_call: int, last_step: FusionGroup) -> int:
        calls, self.calls = self.calls[first_call:], self.calls[:first_call]
        shared = {DTYPE_REFERENCE, *self.parameters.values()}
        inputs = sorted(find_external_inputs(calls), key=shared.__contains__)
        output, mode = self._results[last_step.output], self._mode
        executor = Executor(calls, (output,), mode.backend, self.names, autocast=mode.autocast)
        row_input_count = sum(value not in shared for value in inputs)
        return add_chunked_call(self, executor, inputs, row_input_count, self._execution_plan, last_step)
