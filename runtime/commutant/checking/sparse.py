"""Sparse graphs as cases, and calling a model on them in PyG's conventions.

In a case each batch element is one graph, and each column of an edge list is an input of its own: a pointer,
whose entries are indices of another axis. A group element reorders a pointer and relabels its entries.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from commutant.checking.layout import Layout
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import (
    get_argument_name,
    get_declared_group,
    get_edge_inputs,
    get_node_axis,
    select_per_graph_axes,
)
from commutant_compiler.types.tensors import TensorType

if TYPE_CHECKING:
    from commutant.checking.cases import Tensors
    from commutant.checking.signature import Signature

COLUMN_NAMES = ("source", "target", "relation")

# From the inputs, the optional arguments, and the shape of each output, to the outputs.
Invoke = Callable[["Tensors", dict[str, Any], dict[str, list[int]]], "Tensors"]


def list_index_columns(group: Group) -> dict[str, tuple[str, str]]:
    """For each column of each edge list, the axis that it lies along and the axis that it points into."""
    return {
        f"{name}.{end}": (name, axis)
        for name, edges in get_edge_inputs(group).items()
        for end, axis in zip(COLUMN_NAMES, edges.ends, strict=False)
    }


def add_index_columns(group: Group, inputs: dict[str, TensorType]) -> dict[str, TensorType]:
    """The inputs with each edge list's columns before its features, if it has any."""
    expanded = {}
    for name, value in inputs.items():
        for pointer, (along, _) in list_index_columns(group).items():
            if along == name:
                expanded[pointer] = TensorType((name,), 1, categories=1)
        if name not in get_edge_inputs(group) or get_edge_inputs(group)[name].valued:
            expanded[name] = value
    return expanded


def is_batchable(signature: Signature) -> bool:
    """Whether every value belongs to one graph, so that several graphs can share a call."""
    group = signature.group
    is_per_graph = all(
        value.axes and select_per_graph_axes(group, value.axes) == value.axes[:1] for value in signature.types
    )
    return is_per_graph and all(
        {*edges.ends[:2]} == {get_node_axis(group)} for edges in get_edge_inputs(group).values()
    )


def call_sparse_model(
    signature: Signature, inputs: Tensors, layout: Layout, batched: bool, invoke: Invoke
) -> Tensors:
    """The outputs [batch, *axes, channels], from one call on a PyG batch or else from one for each graph."""
    if batched:
        return _call_batched(signature, inputs, layout, invoke)
    graphs = [
        _call_batched(
            signature, {name: x[[index]] for name, x in inputs.items()}, layout.select_element(index), invoke
        )
        for index in range(layout.batch)
    ]
    return {name: torch.cat([outputs[name] for outputs in graphs]) for name in signature.outputs}


def convert_to_queries(
    signature: Signature, inputs: Tensors, layout: Layout
) -> tuple[Tensors, dict[str, Any]]:
    """The arguments and options of one call, whose queries are the batch and whose graph is its first."""
    tensors = {name: x[0] if name in signature.pointers else x for name, x in inputs.items()}
    return _create_arguments(signature, tensors), {"sizes": _get_sizes(signature, layout)}


def _get_sizes(signature: Signature, layout: Layout) -> dict[str, int]:
    return {
        axis: layout.lengths[axis]
        for axis in get_declared_group(signature.group).axes
        if axis in layout.lengths
    }


def _create_arguments(signature: Signature, tensors: Tensors) -> Tensors:
    """The inputs under their names in a call, with each edge list's endpoints stacked."""
    group, arguments = signature.group, {}
    for name, tensor in tensors.items():
        edges, _, end = name.rpartition(".") if name in signature.pointers else (name, "", "")
        if end == "source":
            arguments[get_argument_name(group, edges, "index")] = torch.stack(
                [tensor, tensors[f"{edges}.target"]]
            )
        elif end == "relation":
            arguments[get_argument_name(group, edges, "type")] = tensor
        elif not end:
            arguments[get_argument_name(group, name, "attr") if name in get_edge_inputs(group) else name] = (
                tensor
            )
    return arguments


def convert_to_batch(signature: Signature, inputs: Tensors, layout: Layout) -> tuple[Tensors, dict[str, Any]]:
    """The arguments and options of one call, on all the graphs joined as PyG joins them."""
    nodes = get_node_axis(signature.group)
    graph_indices = torch.arange(layout.batch, device=next(iter(inputs.values())).device)

    def concatenate_graphs(name: str) -> torch.Tensor:
        x = inputs[name]
        if signature.pointers.get(name) == nodes:
            x = x + graph_indices[:, None] * layout.length(nodes)
        return x.flatten(0, 1) if signature.inputs[name].axes else x[0]

    arguments = _create_arguments(signature, {name: concatenate_graphs(name) for name in inputs})
    sizes = _get_sizes(signature, layout)
    sizes[nodes] *= layout.batch
    options: dict[str, Any] = {"batch": graph_indices.repeat_interleave(layout.length(nodes)), "sizes": sizes}
    options |= {"num_nodes": sizes[nodes], "num_graphs": layout.batch}
    relations = [axis for name, axis in signature.pointers.items() if name.endswith(".relation")]
    if relations and relations[0] in sizes:
        options["num_relations"] = sizes[relations[0]]
    return arguments, options


def _call_batched(signature: Signature, inputs: Tensors, layout: Layout, invoke: Invoke) -> Tensors:
    arguments, options = convert_to_batch(signature, inputs, layout)
    shapes = {name: layout.get_tensor_shape(value) for name, value in signature.outputs.items()}
    expected = {
        name: [batch * rest[0], *rest[1:]] if signature.outputs[name].axes else rest
        for name, (batch, *rest) in shapes.items()
    }
    return {name: y.reshape(shapes[name]) for name, y in invoke(arguments, options, expected).items()}
