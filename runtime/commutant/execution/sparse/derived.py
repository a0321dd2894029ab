"""Sets that are derived from a graph's tables, once for each graph."""

from __future__ import annotations

from collections.abc import Callable

import torch

from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.sparse.relations import add_inverse_edges, build_relation_edges
from commutant_compiler.types.index_sets import (
    Derivation,
    Edges,
    IndexSet,
    UniqueKeys,
    format_origin_key,
    format_part_key,
    format_rows_key,
)

# It adds the extent and the tables of the axis in its first argument. It changes no other table.
Derive = Callable[[str, IndexSet, Derivation, Extents, AuxiliaryInputs], None]


def add_edges(axis: str, ends: torch.Tensor, extents: Extents, tables: AuxiliaryInputs) -> None:
    """Add the edges `ends`, [source, target and optionally relation; edges]. The table is a new tensor."""
    extents[axis] = ends.shape[1]
    tables[format_rows_key(axis)] = prepend_row_numbers(ends)


def prepend_row_numbers(columns: torch.Tensor) -> torch.Tensor:
    """The table with its row numbers as a first column."""
    return torch.cat([torch.arange(columns.shape[1], device=columns.device).unsqueeze(0), columns])


def _derive_self_loops(
    axis: str, edges: IndexSet, derivation: Derivation, extents: Extents, tables: AuxiliaryInputs
) -> None:
    """A loop at each node, after the other edges. An existing loop is kept, or supplies the value."""
    assert isinstance(edges, Edges)
    rows = tables[format_rows_key(derivation.sources[0])]
    nodes = torch.arange(extents[edges.ends[0]], device=rows.device)
    positions, sources, targets = rows.unbind()
    kept, indices = rows[1:], positions
    if derivation.options != ("keep",) and (replaced := sources == targets).any():
        kept = rows[1:, ~replaced]
        positions = torch.where(replaced, kept.shape[1] + sources, (~replaced).cumsum(0) - 1)
    add_edges(axis, torch.cat([kept, nodes.expand(2, -1)], 1), extents, tables)
    tables[format_origin_key(axis)] = torch.stack([positions, indices])


def _derive_doubled_axis(
    axis: str, items: IndexSet, derivation: Derivation, extents: Extents, tables: AuxiliaryInputs
) -> None:
    extents[axis] = 2 * extents[derivation.sources[0]]


def _derive_inverse_edges(
    axis: str, edges: IndexSet, derivation: Derivation, extents: Extents, tables: AuxiliaryInputs
) -> None:
    """Its two parts give the relation of each forward relation, and of each inverse."""
    source, relations = derivation.sources
    rows = tables[format_rows_key(source)]
    count = int(derivation.options[0]) if derivation.options else extents[relations]
    add_edges(axis, add_inverse_edges(rows[1:], count), extents, tables)
    tables[format_origin_key(axis)] = prepend_row_numbers(rows[:1].repeat(1, 2))
    indices = torch.arange(count, device=rows.device)
    for half in range(2):
        tables[format_part_key(axis, half)] = torch.stack([indices + half * count, indices])


def _derive_relation_graph(
    axis: str, edges: IndexSet, derivation: Derivation, extents: Extents, tables: AuxiliaryInputs
) -> None:
    add_edges(axis, build_relation_edges(tables[format_rows_key(derivation.sources[0])][1:]), extents, tables)


def _derive_unique_keys(
    axis: str, cells: IndexSet, derivation: Derivation, extents: Extents, tables: AuxiliaryInputs
) -> None:
    assert isinstance(cells, UniqueKeys)
    parts = []
    for view in cells.views:
        rows = tables[format_rows_key(view.edges)]
        rows = rows[:, rows[1] == rows[2]] if view.loops_only else rows
        parts.append(rows[[0, *(1 + column for column in view.columns)]])
    edges, *columns = all_rows = torch.cat(parts, 1)
    # Numbering one column at a time keeps the keys small, and is far faster than unique rows.
    indices = torch.zeros_like(edges)
    for column in columns if len(edges) else ():
        indices = (indices * (column.max() + 1) + column).unique(return_inverse=True)[1]
    extents[axis] = int(indices.max()) + 1 if len(edges) else 0
    positions = all_rows.new_empty(len(columns), extents[axis])
    positions[:, indices] = all_rows[1:]
    tables[format_rows_key(axis)] = prepend_row_numbers(positions)
    for index, part in enumerate(torch.stack([edges, indices]).split([p.shape[1] for p in parts], 1)):
        tables[format_part_key(axis, index)] = part.contiguous()


def _derive_hubs(
    axis: str, hubs: IndexSet, derivation: Derivation, extents: Extents, tables: AuxiliaryInputs
) -> None:
    """Its table is (hub, hub, node): a sum needs one column beside the two that it is keyed by."""
    edges, nodes = derivation.sources
    count, limit = map(int, derivation.options)
    degrees = tables[format_rows_key(edges)][2].bincount(minlength=extents[nodes])
    min_degree = degrees.topk(min(count, len(degrees))).values[-1:]
    marked = (degrees >= min_degree).nonzero().T
    extents[axis] = marked.shape[1]
    if extents[axis] > max(4 * count, limit // max(len(degrees), 1)):
        raise ValueError(
            f"ties at degree {int(min_degree)} make {extents[axis]:,} of the {len(degrees):,} nodes hubs, "
            f"and hubs times nodes may be at most {limit:,}. "
            "Raise `limit` in the layer 'hubs' if memory allows"
        )
    tables[format_rows_key(axis)] = prepend_row_numbers(prepend_row_numbers(marked))


DERIVATIONS: dict[str, Derive] = {
    "self_loops": _derive_self_loops,
    "cells": _derive_unique_keys,
    "doubled": _derive_doubled_axis,
    "hubs": _derive_hubs,
    "inverse_relations": _derive_inverse_edges,
    "relation_graph": _derive_relation_graph,
}
