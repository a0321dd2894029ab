"""The custom operator that builds a graph's tables. Import this module to load an exported sparse model.

It takes the spec as text, so a saved program needs nothing else from the process that exported it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from commutant.backends.segments import clone_with_segments
from commutant.execution.compiled_model import find_compiled_model
from commutant.execution.registration import register_custom_operator

if TYPE_CHECKING:
    from commutant.execution.sparse.graph_data import GraphData, GraphDataSource

Tensors = list[torch.Tensor]
Indices = list[torch.Tensor | None]


@lru_cache(maxsize=16)
def _get_source(spec: str, weighted: bool) -> GraphDataSource:
    plan = find_compiled_model(bytes.fromhex(spec).decode())
    assert plan.sparse
    source = plan.sparse.get_source(weighted)
    source.get_remaining_steps()
    return source


@torch.compiler.assume_constant_result
def get_structure_key(spec: str, weighted: bool) -> str:
    """Dynamo calls this while it traces, since it cannot trace the compiler."""
    return _get_source(spec, weighted).structure_key


def _bind_indices(
    source: GraphDataSource, indices: Indices, lengths: list[int]
) -> tuple[dict, dict[str, int]]:
    given = {name: x for name, x in zip(source.index_names, indices, strict=True) if x is not None}
    return given, dict(zip(source.indexed_axes, lengths, strict=False))


def _flatten_graph_data(
    source: GraphDataSource, data: GraphData, known_extents: dict[str, int], reference: torch.Tensor
) -> Tensors:
    """A size is encoded as the length of an empty tensor."""
    extents, tables, constants = data
    sizes = [reference.new_empty(extents[axis], 0) for axis in source.list_unknown_axes(known_extents)]
    return [*sizes, *[tables[name] for name in source.tables], *constants.values()]


def trace_graph_data(
    source: GraphDataSource,
    spec: str,
    indices: dict[str, torch.Tensor],
    extents: dict[str, int],
    dtype: torch.dtype,
    backend: str,
) -> GraphData:
    """As `source.get_graph_data`, through the operator. `spec` is hexadecimal, to be a safe literal."""
    lengths = [extents[axis] for axis in source.indexed_axes if axis in extents]
    given = [indices.get(name) for name in source.index_names]
    flat = graph_tables(given, lengths, spec, dtype, backend, source.weighted)
    axes = source.list_unknown_axes(extents)
    return (
        {axis: size.shape[0] for axis, size in zip(axes, flat, strict=False)},
        dict(zip(source.tables, flat[len(axes) :], strict=False)),
        dict(zip(source.constants, flat[len(axes) + len(source.tables) :], strict=True)),
    )


def _compute_tables(
    indices: list[torch.Tensor | None],
    lengths: list[int],
    spec: str,
    dtype: torch.dtype,
    backend: str,
    weighted: bool = False,
) -> list[torch.Tensor]:
    source = _get_source(spec, weighted)
    given, extents = _bind_indices(source, indices, lengths)
    data = source.get_graph_data(given, extents, dtype, backend)
    # Copies, since a compiled graph may overwrite a result after its last use.
    return list(
        map(clone_with_segments, _flatten_graph_data(source, data, extents, next(iter(given.values()))))
    )


def _create_fake_tables(
    indices: Indices, lengths: list[int], spec: str, dtype: torch.dtype, backend: str, weighted: bool = False
) -> Tensors:
    source = _get_source(spec, weighted)
    given, extents = _bind_indices(source, indices, lengths)
    reference = next(iter(given.values()))
    create_size: Callable[[], Any] = torch.library.get_ctx().new_dynamic_size
    return _flatten_graph_data(
        source, source.create_placeholders(reference, extents, dtype, create_size), extents, reference
    )


def _vmap_tables(
    info: Any, in_dims: tuple[Any, ...], indices: Indices, *shared: Any
) -> tuple[Tensors, list[int]]:
    graphs = [
        [
            x if x is None or dim is None else x.select(dim, index)
            for x, dim in zip(indices, in_dims[0], strict=True)
        ]
        for index in range(info.batch_size)
    ]
    columns = list(zip(*[graph_tables(graph, *shared) for graph in graphs], strict=True))
    if not graphs or any(len({x.shape for x in column}) > 1 for column in columns):
        raise ValueError(
            "vmap needs tensors of one shape, but the sets that the model derives from these graphs, such as "
            "subgraphs or edges with loops, differ in size. Join the graphs into one batch, or loop over them"
        )
    return [torch.stack(column) for column in columns], [0] * len(columns)


graph_tables = register_custom_operator(
    "graph_tables", _compute_tables, _create_fake_tables, torch.Tag.cudagraph_unsafe, batched=_vmap_tables
)
