"""Running the steps of a model on one process's shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from commutant.distributed.collectives import ProcessGroupOps
from commutant.execution.autocast import CastPolicy
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.call_graph import CallGraphBuilder
from commutant.execution.model_executor import Mode, ModelExecutor
from commutant.execution.operators import Operator, ProgramSignature, Role, create_boundary_operator
from commutant.jit.operators import get_operator
from commutant_compiler.frontend.layer_groups import LayerGroup
from commutant_compiler.frontend.model import Node
from commutant_compiler.passes.sharding import collectives
from commutant_compiler.passes.sharding.axis import ShardedAxis
from commutant_compiler.passes.sharding.collectives import Collective, ShardedProgram
from commutant_compiler.passes.sharding.layer_groups import shard_group

if TYPE_CHECKING:
    from commutant.execution.operators import TorchFunction
    from commutant.nn.model import Model


class ShardedOperator(Operator):
    """The local programs of a fusion group, and the collectives between them."""

    def __init__(
        self, program: ShardedProgram, axis: ShardedAxis, processes: ProcessGroupOps, is_float16: bool
    ) -> None:
        super().__init__("sharded", Role.BOUNDARY, ProgramSignature())
        self._program, self._axis, self._processes = program, axis, processes
        # Sums and counts pass between the stages, and would overflow in float16.
        self._upcasts = is_float16 and 0 < len(program.moves) < len(program.stages)

    def add_calls(
        self, builder: CallGraphBuilder, inputs: Sequence[int], integer_inputs: Mapping[str, int]
    ) -> tuple[int, ...]:
        def add_boundary(name: str, function: TorchFunction, *operands: int) -> int:
            return builder.add_call(create_boundary_operator(name, function), operands)[0]

        program = self._program
        if self._upcasts:
            inputs = [add_boundary("upcast", lambda xs, *_: xs[0].float(), value) for value in inputs]
            builder.cast_policy = CastPolicy.FLOAT32
        values = dict(zip(program.inputs, inputs, strict=True)) | dict(integer_inputs)
        if program.diagonal:
            values[program.diagonal] = add_boundary("diagonal", self._create_diagonal, inputs[0])
        for stage in program.stages:
            if isinstance(stage, Collective):
                operands = (values[name] for name in stage.operands)
                values[stage.result.name] = add_boundary(
                    "collective", partial(self._run_collective, stage), *operands
                )
            else:
                outputs = get_operator(stage).add_calls(
                    builder, [values[o.name] for o in stage.inputs], values
                )
                values.update(zip([operand.name for operand in stage.outputs], outputs, strict=True))
        result, *statistics = (values[name] for name in program.outputs)
        if self._upcasts:
            result = add_boundary("downcast", lambda xs, *_: xs[0].half(), result)
        return result, *statistics

    def _create_diagonal(self, inputs: Sequence[Tensor], extents: Extents, sizes: AuxiliaryInputs) -> Tensor:
        size = extents[self._axis.name]
        shard = self._processes.get_shard_range(size)
        diagonal = inputs[0].new_zeros(len(shard), size)
        diagonal.diagonal(shard.start).fill_(1)
        return diagonal[None, ..., None].expand(extents["batch"], -1, -1, -1)

    def _run_collective(
        self, collective: Collective, inputs: Sequence[Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> Tensor:
        operands = [x if collective.differentiable else x.detach() for x in inputs]
        size = extents[self._axis.name]
        processes, tensor = self._processes, operands[0]
        match collective.operation, collective.positions:
            case collectives.ALL_GATHER, (position,):
                return processes.all_gather(tensor, position, size)
            case collectives.ALL_TO_ALL, (old, new):
                return processes.all_to_all(tensor, old, new, size)
            case collectives.ALL_REDUCE_MAX, _:
                return processes.all_reduce_max(*operands)
            case collectives.ALL_REDUCE, positions:
                pairs = zip(operands, positions, strict=True)
                first, *others = (
                    processes.pad_shard(part, dim, size) if dim else part for part, dim in pairs
                )
                return processes.all_reduce(sum(others, first))
        for position in collective.positions:
            tensor = processes.get_local_shard(tensor, position)
        return tensor.contiguous()


class ShardedSteps:
    """The executors of a model whose plan has shards for types, and sharded programs for operators."""

    def __init__(self, model: Model, axis: ShardedAxis, processes: ProcessGroupOps) -> None:
        self._steps, self._axis, self._processes = model.graph.steps, axis, processes
        for step in self._steps:
            shard_group(step, axis, training=model.training)  # raise now, and not at the first call
        self._execution_plan = model._plan.execution_plan
        self._executors: dict[tuple[Mode, bool], ModelExecutor] = {}
        # Shards need different random numbers, and the copies of a replicated value the same ones.
        self._streams = {
            step.output.number: 1 + processes.rank if axis.name in node.type.axes else 0
            for step in self._steps
            if (node := _find_random_node(step))
        }
        self.uses_rng = bool(self._streams)
        self.seed = 0

    def get_executor(self, mode: Mode, is_float16: bool) -> ModelExecutor:
        if (mode, is_float16) not in self._executors:
            plan, axis = self._execution_plan, self._axis
            steps = tuple(
                replace(
                    planned,
                    type=replace(planned.type, axes=axis.local_axes(planned.type.axes)),
                    operator=partial(self._create_operator, step, is_float16) if planned.operator else None,
                )
                for planned, step in zip(plan.steps, self._steps, strict=True)
            )
            inputs = {name: replace(t, axes=axis.local_axes(t.axes)) for name, t in plan.inputs.items()}
            local_plan = replace(plan, group=axis.local_group, inputs=inputs, steps=steps)
            self._executors[mode, is_float16] = ModelExecutor(
                local_plan, steps, tuple(plan.results.values()), mode
            )
        return self._executors[mode, is_float16]

    def seed_generators(self, device: torch.device, output: int) -> AbstractContextManager[None]:
        """The context in which the fusion group with the value ID `output` draws random numbers."""
        return _fork_seeded_rng(
            self.seed + output * (1 + self._processes.count) + self._streams[output], device
        )

    def _create_operator(
        self, step: LayerGroup, is_float16: bool, padded: frozenset[str], training: bool
    ) -> Operator:
        program = shard_group(step, self._axis, padded, training)
        assert program
        return ShardedOperator(program, self._axis, self._processes, is_float16)


def _find_random_node(step: LayerGroup) -> Node | None:
    return next((node for node in step.nodes if node.layer.is_random or node.kind == "module"), None)


@contextmanager
def _fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield
