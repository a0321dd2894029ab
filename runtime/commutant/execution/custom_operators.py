"""Regions under `torch.compile`, which sees a launch list as one custom operator that takes its key.

The operator has no autograd rule: the traced graph holds the forward and backward launch lists.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from commutant import backends
from commutant.execution.registration import register_custom_operator
from commutant.execution.torch_compat import disable_autocast

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run
    from commutant.execution.launch_list import LaunchList

# A traced graph refers to these by key and may outlive its model, so entries are never removed.
_REGIONS: dict[str, Run] = {}
_LAUNCH_LISTS: dict[str, LaunchList] = {}


@torch.compiler.assume_constant_result
def call_while_tracing(function: Callable[..., object], *constants: object) -> None:
    """Call the function now, and omit it from the traced graph."""
    function(*constants)


@torch.compiler.assume_constant_result
def get_default_backend(device_type: str) -> str:
    return backends.get_default_backend(device_type)


def hide_from_dynamo(key: str, region: Run) -> Run:
    """The region as one node of Dynamo's graph. AOTAutograd then traces its autograd function."""
    _REGIONS.setdefault(key, region)
    return partial(_call_region, key)


def _call_region(
    key: str, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
) -> Sequence[torch.Tensor]:
    return _run_region(key, list(tensors), dict(extents), dict(sizes))


@torch.compiler.allow_in_graph
def _run_region(
    key: str, tensors: list[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
) -> Sequence[torch.Tensor]:
    return _REGIONS[key](tensors, extents, sizes)


def launch(
    launch_list: LaunchList, tensors: list[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
) -> list[torch.Tensor]:
    graph, key = launch_list.graph, f"{launch_list.backend} {launch_list.graph.key}"
    _LAUNCH_LISTS.setdefault(key, launch_list)
    lengths = [extents[axis] for axis in graph.dynamic_axes]
    reads_graph = any(call.operator.signature.reads_graph_tables for call in graph.calls)
    return (_launch_on_graph if reads_graph else _launch)(
        tensors, lengths, [sizes[name] for name in graph.table_names], key
    )


def _compute_results(
    tensors: list[torch.Tensor], lengths: list[int], tables: list[torch.Tensor], key: str
) -> list[torch.Tensor]:
    launch_list = _LAUNCH_LISTS[key]
    graph = launch_list.graph
    extents = dict(zip(graph.dynamic_axes, lengths, strict=True))
    with disable_autocast(tensors[0].device):
        results = launch_list.run(list(tensors), extents, dict(zip(graph.table_names, tables, strict=True)))
    # A library call may return a view of its operand, but a custom operator's results own their memory.
    for position in launch_list.may_alias:
        results[position] = results[position].clone(memory_format=torch.contiguous_format)
    return results


def _create_empty_results(
    tensors: list[torch.Tensor], lengths: list[int], tables: list[torch.Tensor], key: str
) -> list[torch.Tensor]:
    graph = _LAUNCH_LISTS[key].graph
    reference, extents = tensors[graph.dtype_position], dict(zip(graph.dynamic_axes, lengths, strict=True))
    accumulator = torch.promote_types(reference.dtype, torch.float32)
    return [
        reference.new_empty(
            output.shape(extents),
            dtype=torch.int64
            if output.parts[0].exact
            else accumulator
            if output.saved_for_backward
            else None,
        )
        for output in (graph.operands[value] for value in graph.outputs)
    ]


_launch = register_custom_operator("launch", _compute_results, _create_empty_results)
# A CUDA graph would replay the sorted tables of the first call.
_launch_on_graph = register_custom_operator(
    "launch_on_graph", _compute_results, _create_empty_results, torch.Tag.cudagraph_unsafe
)
