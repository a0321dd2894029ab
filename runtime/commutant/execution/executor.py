"""The executor: runs a list of calls as a differentiable function, with one autograd node for each region."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from commutant.execution.autocast import CastPolicy, cast_inputs
from commutant.execution.binding.arguments import require_alike
from commutant.execution.call_graph import Call, eliminate_dead_calls
from commutant.execution.operators import Role
from commutant.execution.region import Region, create_reference_step
from commutant.execution.steps import Step, Values, add_releases, run_steps
from commutant.execution.torch_compat import disable_autocast

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run

# The torch backend with no region at all, for transforms and tracers that must see every operation.
ATEN = "aten"


class Executor:
    """`names` describes values for error messages. A `traced` executor is for Dynamo.

    The values `observed` reach the user, who may differentiate later values with respect to them. So no
    region both computes and reads one.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        outputs: Sequence[int],
        backend: str,
        names: Mapping[int, str],
        traced: bool = False,
        autocast: bool = False,
        observed: Collection[int] = (),
    ) -> None:
        self.calls, self.outputs = eliminate_dead_calls(calls, outputs), tuple(outputs)
        self.backend, self._names, self._traced, self._autocast = backend, names, traced, autocast
        self.regions: list[Region] = []
        self.steps = add_releases(self._create_steps(set(observed)), outputs)

    def __call__(self, values: Values, extents: Extents, sizes: AuxiliaryInputs) -> None:
        """Replace the inputs in `values` by the outputs."""
        run_steps(self.steps, values, extents, sizes)

    def _is_in_region(self, call: Call) -> bool:
        operator = call.operator
        if self.backend == "torch":
            return operator.role is Role.KERNELS and operator.signature.has_fused_reductions
        return self.backend != ATEN and operator.role is not Role.BOUNDARY

    def _number_segments(self, observed: set[int]) -> Iterator[int]:
        """Each call's segment index. A call that reads an observed value of its segment starts the next."""
        segment, computed = 0, set[int]()
        for call in self.calls:
            if not computed.isdisjoint(call.reads):
                segment, computed = segment + 1, set()
            computed |= observed.intersection(call.outputs)
            yield segment

    def _create_steps(self, observed: set[int]) -> list[Step]:
        steps, position, segments = [], 0, self._number_segments(observed)
        # All floating-point values of a region have one dtype, which under autocast only a cast ensures.
        groups = itertools.groupby(
            self.calls,
            lambda call: (
                next(segments),
                self._is_in_region(call),
                self._autocast and (call if call.cast_policy is CastPolicy.KEEP else call.cast_policy),
            ),
        )
        for (_, in_region, _), group in groups:
            calls = list(group)
            position += len(calls)
            if not in_region or all(call.operator.role is Role.VIEW for call in calls):
                steps += [self._add_checks(create_reference_step(call), call) for call in calls]
                continue
            live = {*self.outputs, *(value for call in self.calls[position:] for value in call.reads)}
            region = Region(calls, [v for call in calls for v in call.outputs if v in live], self.backend)
            self.regions.append(region)
            run: Run = region
            if self._traced:
                from commutant.execution.custom_operators import hide_from_dynamo

                run = hide_from_dynamo(f"{self.backend} {region.key}", region)
            step = Step(run, region.inputs, region.outputs)
            steps.append(self._add_operand_checks(step, region.graph.float_input_count, calls[0].cast_policy))
        return steps

    def _add_checks(self, step: Step, call: Call) -> Step:
        if not call.operator.signature.inputs or call.operator.role is Role.VIEW:
            return step
        return self._add_operand_checks(step, len(call.inputs), call.cast_policy)

    def _add_operand_checks(self, step: Step, float_count: int, policy: CastPolicy) -> Step:
        """The first `float_count` inputs must have one dtype, after autocast, and all must share a device."""
        run, is_autocast_enabled = step.run, self._autocast
        names = [self._names.get(value, "an intermediate value") for value in step.inputs]

        def run_checked(
            tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
        ) -> Sequence[torch.Tensor]:
            if is_autocast_enabled:
                tensors = [*cast_inputs(tensors[:float_count], policy), *tensors[float_count:]]
            require_alike(tensors, names, float_count)
            if not is_autocast_enabled or policy is CastPolicy.LOWER_PRECISION:
                return run(tensors, extents, sizes)
            with disable_autocast(tensors[0].device):
                return run(tensors, extents, sizes)

        return replace(step, run=run_checked)
