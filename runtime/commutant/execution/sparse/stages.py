"""Runs many queries on one graph in chunks, and computes their common values once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from commutant.execution.binding.padding import Extents
from commutant.execution.compiled_model import CompiledModel
from commutant.execution.execution_plan import FusionGroup
from commutant.execution.model_executor import Mode, ModelExecutor
from commutant.execution.sparse.graph_data import Values
from commutant_compiler.caching import cache_on_instance
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.types.groups import Finite

if TYPE_CHECKING:
    from commutant.nn.model import Model

# The entries of the largest value in one chunk of queries: what a CPU's cache holds, and what fills a GPU.
CPU_ENTRIES = 1 << 19
ACCELERATOR_ENTRIES = 1 << 26


@torch.no_grad()
def call_in_stages(model: Model, shared: str, /, **inputs: Any) -> Any:
    """What a sparse model in evaluation mode returns for a batch of queries, without gradients.

    The layers that need only the graph and the input `shared` run once for each distinct value of it.
    """
    plan, graph = model._plan, model.graph
    if not plan.sparse or model.training or shared not in graph.inputs:
        raise ValueError(f"the model must be sparse, be in evaluation mode and have the input {shared!r}")
    call, tables = plan.sparse.prepare(model, (), inputs, None)
    if not call.batched or not call.extents["batch"]:
        return model(**inputs)
    shared_id = list(graph.inputs).index(shared)
    distinct, rows = call.values[shared_id].unique(dim=0, return_inverse=True)
    # An input that all queries share is a broadcast view.
    common = {
        key: value[:1] for key, value in call.values.items() if not value.stride(0) and key != shared_id
    }
    mode = model._get_mode(distinct, call.values, weighted=call.weighted)
    early, late = _split_model(plan, frozenset([shared_id, *common]), mode)

    def run_stage(stage: _Stage, values: Values, count: int) -> list[torch.Tensor]:
        values |= {key: value.expand(count, *value.shape[1:]) for key, value in common.items()}
        return model._run(stage.executor, values, call.extents | {"batch": count}, tables)

    early_size, late_size = (
        _compute_chunk_size(graph, stage.steps, call.extents, rows.device) for stage in (early, late)
    )
    per_query = call.values.keys() - common.keys() - {shared_id}
    order, parts = [], []
    for start in range(0, len(distinct), early_size):
        group = distinct[start : start + early_size]
        early_values = dict(zip(early.outputs, run_stage(early, {shared_id: group}, len(group)), strict=True))
        for queries in ((rows >= start) & (rows < start + len(group))).nonzero()[:, 0].split(late_size):
            group_rows = rows[queries] - start
            values = {key: call.values[key].index_select(0, queries) for key in per_query}
            values |= {
                key: early_values[key].index_select(0, group_rows)
                for key in early_values.keys() - common.keys()
            }
            order.append(queries)
            parts.append(run_stage(late, values, len(queries)))
    inverse_order = torch.cat(order).argsort()
    return plan.pack_outputs(
        [torch.cat(part).index_select(0, inverse_order) for part in zip(*parts, strict=True)]
    )


class _Stage:
    def __init__(
        self, plan: CompiledModel, steps: list[FusionGroup], outputs: Iterable[int], mode: Mode
    ) -> None:
        self.steps, self.outputs = steps, tuple(outputs)
        self.executor = ModelExecutor(plan.execution_plan, steps, self.outputs, mode)


@cache_on_instance
def _split_model(plan: CompiledModel, given: frozenset[int], mode: Mode) -> tuple[_Stage, _Stage]:
    """The steps that need only the `given` values, and the other steps."""
    assert plan.sparse
    early: list[FusionGroup] = []
    late: list[FusionGroup] = []
    early_values = set(given)
    for step in plan.sparse.get_source(mode.weighted).get_remaining_steps():
        if early_values.issuperset(step.inputs):
            early_values.add(step.output)
        (early if step.output in early_values else late).append(step)
    results = plan.results.values()
    passed = early_values & {*results, *(value for step in late for value in step.inputs)}
    return _Stage(plan, early, sorted(passed), mode), _Stage(plan, late, results, mode)


def _compute_chunk_size(
    graph: ModelGraph, steps: list[FusionGroup], extents: Extents, device: torch.device
) -> int:
    sizes = extents | {axis: f.size for axis, f in graph.group.factors if isinstance(f, Finite)}
    types = (step.type for step in steps)
    entries = [math.prod(sizes[axis] for axis in type_.axes) * type_.channels for type_ in types]
    if device.type != "cpu":
        return max(ACCELERATOR_ENTRIES // max([1, *entries]), 1)
    threads = torch.get_num_threads()
    return max(CPU_ENTRIES // max([1, *entries]) // threads, 1) * threads
