"""The built-in specs, and valid arguments for any model, for tests that apply to every spec."""

from __future__ import annotations

import math
from typing import Any

import torch

import commutant
from commutant.checking import sparse
from commutant.checking.cases import Case, Example
from commutant.checking.layout import Layout, get_outer_axes
from commutant.checking.signature import Signature
from commutant.cli.placeholder_modules import create_model_with_placeholders
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.spec.builtin import list_builtin_specs
from commutant_compiler.types.index_sets import GRAPHS, get_edge_inputs, get_node_axis, is_sparse

EDGES_PER_NODE = 2

SPECS = list(list_builtin_specs())
SPARSE = [name for name in SPECS if is_sparse(build_graph(name).group)]
DENSE = [name for name in SPECS if name not in SPARSE]


def create_seeded_model(spec: Any, backend: str = "auto", seed: int = 0) -> commutant.Model:
    torch.manual_seed(seed)
    model = create_model_with_placeholders(build_graph(spec))
    model.backend = backend
    return model


def create_example_arguments(
    model: commutant.Model,
    size: int = 5,
    batch: int = 2,
    *,
    seed: int = 0,
    padded: bool = False,
    dtype: torch.dtype = torch.float32,
    **lengths: int,
) -> dict[str, Any]:
    """Keywords for `model(**arguments)`. Each call-time axis that `lengths` leaves out has length `size`.

    A sparse model gets a PyG batch of graphs if it can take one, or else a batch of queries on one graph,
    or else one graph. `padded` adds `sizes` to the call of a dense model.
    """
    signature = Signature.of(model)
    chosen = dict.fromkeys(signature.call_time_axes, size)
    chosen |= dict.fromkeys(get_edge_inputs(signature.group), EDGES_PER_NODE * size) | {GRAPHS: 1} | lengths
    chosen = {axis: chosen[axis] for axis in signature.call_time_axes}
    case = Case(signature, Example(batch, chosen, seed=seed), dtype)
    for name in signature.tables:  # as integers, which no test nudges or differentiates
        case.inputs[name] = (case.inputs[name] * 1000).long()
    if not signature.is_sparse:
        sizes = {axis: _real_sizes(case.layout, axis) for axis in chosen if padded}
        return case.inputs | ({"sizes": sizes} if sizes else {})

    joined = sparse.is_batchable(signature) and not model.graph.mixing
    if joined:
        arguments, options = sparse.convert_to_batch(signature, case.inputs, case.layout)
        graph_arguments = {"batch": options["batch"], "num_graphs": batch}
    else:
        arguments, options = sparse.convert_to_queries(signature, case.inputs, case.layout)
        graph_arguments = {}
    # Sizes are stated only where no input's shape gives them.
    shown = {axis for value in model.graph.inputs.values() for axis in value.axes}
    shown |= {get_node_axis(signature.group)} if joined else set()
    sizes = {axis: length for axis, length in options["sizes"].items() if axis not in shown}
    return arguments | graph_arguments | ({"sizes": sizes} if sizes else {})


def list_outputs(result: torch.Tensor | dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return list(result.values()) if isinstance(result, dict) else [result]


def _real_sizes(layout: Layout, axis: str) -> torch.Tensor:
    """From the whole length down to half of it, and round again."""
    length, shape = layout.length(axis), layout.shape(get_outer_axes(layout.group, axis))
    return length - torch.arange(math.prod(shape)).view(shape) % (length // 2 + 1)
