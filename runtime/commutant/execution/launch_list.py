"""Runs a call graph on one backend, without autograd.

Consecutive kernel calls are linked into segments, each of which is one call into the backend. A segment
keeps its temporaries in one workspace. Large values end a segment, so that they are freed at their last use.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import torch

from commutant.backends.linking import KernelCall, Linkable
from commutant.execution.call_graph import Call, CallGraph, find_external_inputs
from commutant.execution.operators import Role
from commutant.execution.steps import Step, add_releases, run_steps
from commutant.execution.torch_compat import is_zero_tensor
from commutant_compiler.ir.nodes import Operand

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run

# A segment ends once its results have this many elements. Python's overhead is then negligible.
MAX_SEGMENT_ELEMENTS = 1 << 21
SEGMENTATION_CACHE_SIZE = 64


class LaunchList:
    def __init__(self, graph: CallGraph, backend: str) -> None:
        self.graph, self.backend = graph, backend
        self._get_steps = lru_cache(SEGMENTATION_CACHE_SIZE)(self._create_steps)
        self._segments: dict[tuple[int, int, torch.dtype], Step] = {}
        # Results must own their memory, but a library call may return a view of its operand.
        owned = {v for call in graph.calls if call.operator.role is Role.KERNELS for v in call.outputs}
        self.may_alias = [
            position
            for position, value in enumerate(graph.outputs)
            if value not in owned or graph.outputs.index(value) < position
        ]

    @cached_property
    def callables(self) -> list[Run]:
        return [call.operator.build(self.backend) for call in self.graph.calls]

    def run(
        self, tensors: list[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> list[torch.Tensor]:
        """Empties `tensors`, so that each is freed after its last use unless the caller also holds it."""
        graph = self.graph
        if any(map(is_zero_tensor, tensors)) or any(map(torch.Tensor.is_neg, tensors)):
            tensors[:] = map(_materialize_tensor, tensors)
        magnitudes = tuple(map(int.bit_length, map(extents.__getitem__, graph.dynamic_axes)))
        steps = self._get_steps(tensors[graph.dtype_position].dtype, magnitudes)
        values = dict(zip(graph.inputs, tensors, strict=True))
        tensors.clear()
        run_steps(steps, values, extents, sizes)
        results = [values[value] for value in graph.outputs]
        for position in self.may_alias:
            if graph.outputs[position] in (*graph.inputs, *graph.outputs[:position]):
                results[position] = results[position].clone()
        return results

    def _create_steps(self, dtype: torch.dtype, magnitudes: tuple[int, ...]) -> tuple[Step, ...]:
        extents = {a: 1 << m >> 1 for a, m in zip(self.graph.dynamic_axes, magnitudes, strict=True)}
        if executables := [run for run in self.callables if isinstance(run, Linkable)]:
            executables[0].load_kernels(executables, dtype)
        steps = []
        for start, stop in itertools.pairwise(self._find_boundaries(dtype, extents)):
            if (start, stop, dtype) not in self._segments:
                self._segments[start, stop, dtype] = self._create_step(start, stop, dtype)
            steps.append(self._segments[start, stop, dtype])
        return add_releases(steps, self.graph.outputs)

    def _find_boundaries(self, dtype: torch.dtype, extents: Extents) -> Iterator[int]:
        """The index of each segment's first call, and then the number of calls."""
        element_count = math.inf
        for index, (call, run) in enumerate(zip(self.graph.calls, self.callables, strict=True)):
            is_linked = _is_linkable(run, dtype)
            call_elements = sum(
                math.prod(self.graph.operands[value].shape(extents)) for value in call.outputs
            )
            element_count += call_elements if is_linked else math.inf
            if element_count > MAX_SEGMENT_ELEMENTS:
                yield index
                element_count = call_elements if is_linked else math.inf
        yield len(self.graph.calls)

    def _create_step(self, start: int, stop: int, dtype: torch.dtype) -> Step:
        graph, calls, runs = self.graph, self.graph.calls[start:stop], self.callables[start:stop]
        if not _is_linkable(runs[0], dtype):
            return Step(bind_call(calls[0], runs[0], graph), calls[0].reads, calls[0].outputs)
        live = {*graph.outputs, *(value for call in graph.calls[stop:] for value in call.reads)}
        inputs = find_external_inputs(calls)
        outputs = tuple(value for call in calls for value in call.outputs if value in live)
        kernel_calls = [
            KernelCall(run, call.inputs, call.outputs, dict(call.integer_inputs))
            for call, run in zip(calls, runs, strict=True)
        ]
        assert isinstance(runs[0], Linkable)
        return Step(type(runs[0]).link(kernel_calls, inputs, outputs, graph.operands, dtype), inputs, outputs)


def _is_linkable(run: Run, dtype: torch.dtype) -> bool:
    return isinstance(run, Linkable) and dtype in run.linkable_dtypes


def bind_integer_inputs(call: Call, run: Run) -> Run:
    """`run` as a function of `call.reads`."""
    names, count = [name for name, _ in call.integer_inputs], len(call.inputs)
    if not names:
        return run

    def run_call(
        tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> Sequence[torch.Tensor]:
        return run(tensors[:count], extents, {**sizes, **dict(zip(names, tensors[count:], strict=True))})

    return run_call


def bind_call(call: Call, run: Run, graph: CallGraph) -> Run:
    """`run` as a function of `call.reads`, which takes and returns values in their stored shapes."""
    run = bind_integer_inputs(call, run)
    stored_inputs = [graph.operands[value] for value in call.reads]
    stored_outputs = [graph.operands[value] for value in call.outputs]
    input_views = _find_views(stored_inputs, call.read_operands)
    output_views = _find_views(call.operator.signature.outputs, stored_outputs)
    if not input_views and not output_views:
        return run

    def run_call(
        tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> list[torch.Tensor]:
        return _reshape(run(_reshape(tensors, input_views, extents), extents, sizes), output_views, extents)

    return run_call


def _find_views(old: Sequence[Operand], new: Sequence[Operand]) -> list[tuple[int, Operand]]:
    pairs = enumerate(zip(old, new, strict=True))
    return [(position, after) for position, (before, after) in pairs if before.template != after.template]


def _reshape(
    tensors: Sequence[torch.Tensor], views: list[tuple[int, Operand]], extents: Extents
) -> list[torch.Tensor]:
    result = list(tensors)
    for position, operand in views:
        # Autograd forbids in-place changes to a view that a custom function returns.
        result[position] = result[position].reshape(operand.shape(extents)).detach()
    return result


def _materialize_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd creates zero tensors without storage, as for `sgn`, and views whose sign is only a flag."""
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg()
