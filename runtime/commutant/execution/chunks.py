"""Chunked checkpointing of consecutive calls that process each edge independently.

On a large graph they run on one chunk of edges at a time. Their intermediates are then never stored
in full: the backward pass recomputes each chunk.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from commutant.execution.binding.arguments import Argument
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.call_graph import CallGraphBuilder
from commutant.execution.execution_plan import ExecutionPlan, FusionGroup
from commutant.execution.executor import Executor
from commutant.execution.operators import create_boundary_operator

MAX_UNCHUNKED_ENTRIES, CHUNK_ENTRIES = 2**25, 2**22  # in the largest value of a chunkable region


def _count_row_entries(execution_plan: ExecutionPlan, region: Sequence[int], extents: Extents) -> int:
    """The entries for each edge, in the largest value of the region with the outputs `region`."""
    rows = (
        Argument("", s.type, execution_plan.group).dims[2:]
        for s in execution_plan.steps
        if s.output in region
    )
    return extents["batch"] * max(
        math.prod(extents[d] if isinstance(d, str) else d for d in row) for row in rows
    )


def needs_chunks(execution_plan: ExecutionPlan, extents: Extents) -> bool:
    for region in execution_plan.batching().chunkable_regions:
        axis = next(step.type.axes[0] for step in execution_plan.steps if step.output == region[0])
        if _count_row_entries(execution_plan, region, extents) * extents[axis] > MAX_UNCHUNKED_ENTRIES:
            return True
    return False


def add_chunked_call(
    builder: CallGraphBuilder,
    executor: Executor,
    inputs: Sequence[int],
    row_input_count: int,
    execution_plan: ExecutionPlan,
    last_step: FusionGroup,
) -> int:
    """Append one call that runs `executor` in chunks. The first `row_input_count` inputs are edge values."""
    region = next(
        region for region in execution_plan.batching().chunkable_regions if region[-1] == last_step.output
    )
    axis, (output,) = last_step.type.axes[0], executor.outputs

    def run_in_chunks(
        tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> torch.Tensor:
        def run_chunk(*operands: torch.Tensor) -> torch.Tensor:
            values = dict(zip(inputs, operands, strict=True))
            executor(values, {**extents, axis: operands[0].shape[1]}, sizes)
            return values[output]

        row_count = max(CHUNK_ENTRIES // _count_row_entries(execution_plan, region, extents), 1)
        chunks = zip(*(x.split(row_count, 1) for x in tensors[:row_input_count]), strict=True)
        function = (
            partial(checkpoint, run_chunk, use_reentrant=False) if torch.is_grad_enabled() else run_chunk
        )
        return torch.cat([function(*chunk, *tensors[row_input_count:]) for chunk in chunks], 1)

    return builder.add_call(create_boundary_operator("chunks", run_in_chunks), inputs)[0]
