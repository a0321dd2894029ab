"""Verify and time a model on each backend, for `commutant bench`."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from commutant.benchmark.timing import (
    TOLERANCES,
    Workload,
    compute_relative_error,
    measure_median_seconds,
    measure_workspace_bytes,
)
from commutant.checking import sparse
from commutant.checking.layout import Layout, get_outer_axes
from commutant.checking.signature import Signature
from commutant.execution.binding.ordinal_inputs import OrdinalInputReader
from commutant.nn.model import Model
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.types.index_sets import GRAPHS, get_edge_inputs
from commutant_compiler.types.tensors import TensorType

# An axis without a given length gets the largest, up to DEFAULT_SIZE, that keeps tensors in DEFAULT_NUMEL.
DEFAULT_SIZE = 64
# In a sparse graph that length applies to relations. Node and edge counts are these multiples of it.
NODES_PER_DEFAULT, EDGES_PER_NODE = 256, 8
DEFAULT_NUMEL = 2**22
MAX_NUMEL = 2**32


class BatchTooLargeError(ValueError):
    """A tensor of the requested batch has more than `MAX_NUMEL` elements."""


@dataclass(frozen=True)
class Cost:
    forward_seconds: float
    forward_backward_seconds: float
    workspace_bytes: int


@dataclass(frozen=True)
class Timing:
    backend: str
    error: float  # relative to the torch backend in float64
    agrees: bool
    first_call_seconds: float
    cost: Cost | None = None  # measured only if every backend agrees


def choose_layout(graph: ModelGraph, batch: int, lengths: Mapping[str, int], padded: bool) -> Layout:
    """Return a layout with `lengths`. If `padded`, draw sizes from the upper half of each length."""
    signature = Signature.of_graph(graph)
    axes = signature.call_time_axes
    for default in range(DEFAULT_SIZE, 1, -1):
        layout = Layout(signature.group, batch, _resolve_lengths(signature, lengths, default), {})
        numel = max(math.prod(layout.shape(value.axes)) * value.channels for value in signature.types)
        if numel <= DEFAULT_NUMEL:
            break
    if numel > MAX_NUMEL:
        raise BatchTooLargeError(f"a tensor would have {numel:,} elements, above the limit of {MAX_NUMEL:,}")

    generator = torch.Generator().manual_seed(0)
    for axis in axes if padded else ():
        length, shape = layout.lengths[axis], layout.shape(get_outer_axes(signature.group, axis))
        layout.sizes[axis] = torch.randint(math.ceil(length / 2), length + 1, shape, generator=generator)
    return layout


def _resolve_lengths(signature: Signature, given: Mapping[str, int], default: int) -> dict[str, int]:
    lengths = {axis: given.get(axis, default) for axis in signature.call_time_axes}
    for name, edges in get_edge_inputs(signature.group).items():
        lengths |= {axis: given.get(axis, NODES_PER_DEFAULT * default) for axis in edges.ends[:2]}
        lengths[name] = given.get(name, EDGES_PER_NODE * lengths[edges.ends[0]])
    return lengths | {GRAPHS: 1} if signature.is_sparse and GRAPHS in lengths else lengths


def time_backends(
    model: Model,
    layout: Layout,
    names: Sequence[str],
    device: torch.device,
    dtype: torch.dtype,
    seconds: float,
) -> list[Timing]:
    """Time the backends in `names`. Evaluation mode disables dropout, so their results are comparable."""
    generator = torch.Generator().manual_seed(0)
    inputs, options = create_random_arguments(model, layout, device, dtype, generator)
    grad_outputs: list[Tensor] = []
    tables = OrdinalInputReader(model._plan.execution_plan).types

    def create_workload(backend: str, precision: torch.dtype) -> Workload:
        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(device, precision if tensor.is_floating_point() else None, copy=True)

        def call() -> list[Tensor]:
            result = model_copy(**arguments, **options)
            return list(result.values()) if isinstance(result, dict) else [result]

        model_copy = copy.deepcopy(model).to(dtype).to(device, precision).eval()
        model_copy.backend = backend
        arguments = {name: convert(tensor) for name, tensor in inputs.items()}
        differentiable = (tensor for name, tensor in arguments.items() if name not in tables)
        leaves = [tensor.requires_grad_() for tensor in differentiable if tensor.is_floating_point()]
        if not grad_outputs:  # the size of a derived index set is known only after a call
            grad_outputs.extend(torch.randn(y.shape, dtype=dtype, generator=generator) for y in call())
        leaves += [parameter for parameter in model_copy.parameters() if parameter.requires_grad]
        return Workload(call, leaves, [convert(tensor) for tensor in grad_outputs])

    reference = create_workload("torch", torch.float64).forward_backward()
    workloads = {name: create_workload(name, dtype) for name in names}
    timings = [
        _verify_backend(name, workloads[name], create_workload(name, torch.float64), reference)
        for name in names
    ]
    if not all(timing.agrees for timing in timings):
        return timings
    forward = measure_median_seconds({name: workloads[name].forward for name in names}, device, seconds)
    forward_backward = measure_median_seconds(
        {name: workloads[name].forward_backward for name in names}, device, seconds
    )
    memory = {name: measure_workspace_bytes(workloads[name].forward_backward, device) for name in names}
    return [
        replace(timing, cost=Cost(forward[name], forward_backward[name], memory[name]))
        for name, timing in zip(names, timings, strict=True)
    ]


def create_random_arguments(
    model: Model, layout: Layout, device: torch.device, dtype: torch.dtype, generator: torch.Generator
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return random inputs on the CPU, and the call's other keyword arguments."""
    signature = Signature.of(model)
    index_inputs = {
        name: replace(signature.inputs[name], categories=layout.length(axis))
        for name, axis in signature.pointers.items()
    }
    inputs = {
        name: _create_random_input(value, layout, dtype, generator)
        for name, value in (signature.inputs | index_inputs).items()
    }
    options: dict[str, Any] = {
        "sizes": {axis: table.to(device) for axis, table in layout.sizes.items()} or None
    }
    if signature.is_sparse:
        inputs, options = sparse.convert_to_queries(signature, inputs, layout)
    return inputs, options


def _create_random_input(
    value: TensorType, layout: Layout, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    if value.categories:
        return torch.randint(value.categories, layout.shape(value.axes), generator=generator)
    return torch.randn(*layout.shape(value.axes), value.channels, dtype=dtype, generator=generator)


def _verify_backend(backend: str, timed: Workload, double: Workload, reference: Sequence[Tensor]) -> Timing:
    """Compare with `reference`. Gradients are compared in float64 only, because rounding flips some ReLUs."""
    start = time.perf_counter()
    outputs = timed.forward_backward()[: len(timed.grad_outputs)]
    torch.get_device_module(outputs[0].device).synchronize()
    elapsed = time.perf_counter() - start
    output_error = compute_relative_error(outputs, reference[: len(outputs)])
    # A gradient that is zero in theory, such as that of a bias before a norm, contains only rounding error.
    floor = 1e-3 * max(tensor.abs().max().item() for tensor in reference)
    double_error = compute_relative_error(double.forward_backward(), reference, floor)
    agrees = output_error <= TOLERANCES[outputs[0].dtype] and double_error <= TOLERANCES[torch.float64]
    return Timing(backend, max(output_error, double_error), agrees, elapsed)
