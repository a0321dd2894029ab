"""Validating a graph's indices, and building its tables. No table shares memory with an argument."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from commutant.execution.binding.arguments import require_range
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.sparse.derived import DERIVATIONS, add_edges, prepend_row_numbers
from commutant.subgraphs.tables import FamilyTables, get_subgraphs, list_search_arguments
from commutant_compiler.types.families import has_families
from commutant_compiler.types.groups import Finite, Group
from commutant_compiler.types.index_sets import (
    GRAPHS,
    IndexSet,
    format_membership_key,
    format_rows_key,
    get_argument_name,
    get_edge_inputs,
    get_edge_sets,
    get_node_axis,
    get_unbatched_sets,
)

Indices = Mapping[str, torch.Tensor]  # edge_index, edge_type, batch and so on, by their names in a call


class TableBuilder:
    """Builds the tables of `group`, with a membership table for each axis in `members`."""

    def __init__(self, group: Group, members: tuple[str, ...]) -> None:
        self._group, self._members, self._node_axis = group, members, get_node_axis(group)
        self.key = repr((group, members))
        self._fixed_sizes = {axis: f.size for axis, f in group.factors if isinstance(f, Finite)}
        self._edges = [
            (
                axis,
                edges.ends,
                get_argument_name(group, axis, "index"),
                get_argument_name(group, axis, "type"),
            )
            for axis, edges in get_edge_inputs(group).items()
        ]
        self._derived = [
            (a, f, f.derivation) for a, f in group.factors if isinstance(f, IndexSet) and f.derivation
        ]
        self._search_names = list_search_arguments(group) if has_families(group) else []

    def build(
        self, indices: Indices, extents: Extents
    ) -> tuple[Extents, AuxiliaryInputs, dict[str, torch.Tensor]]:
        """The extents with those of the derived sets, the tables, and a private copy of `indices`."""
        extents, tables = dict(extents), AuxiliaryInputs()
        copies = {name: indices[name].clone() for name in ("ptr", *self._search_names) if name in indices}
        node_graphs = self._read_batch(indices, extents)
        if node_graphs is not None and "batch" in indices:
            copies["batch"] = node_graphs
        for axis, ends, index, relation in self._edges:
            columns = torch.cat([indices[index], indices[relation][None]]) if ends[2:] else indices[index]
            add_edges(axis, columns, extents, tables)
            rows = tables[format_rows_key(axis)]
            copies[index] = pairs = rows[1:3]
            # One reduction checks both ends. They are checked separately only to name the invalid one.
            if ends[0] != ends[1] or not _is_within(pairs, self._get_size(ends[0], extents)):
                self._require_within(pairs[0], f"{index}[0]", ends[0], extents)
                self._require_within(pairs[1], f"{index}[1]", ends[1], extents)
            if ends[2:]:
                copies[relation] = rows[3]
                self._require_within(copies[relation], relation, ends[2], extents)
            if node_graphs is not None and ends[0] == ends[1] == self._node_axis:
                _require_within_graphs(pairs, node_graphs, index)
        for axis, factor, derivation in self._derived:
            DERIVATIONS[derivation.operation](axis, factor, derivation, extents, tables)
        families = None
        if self._search_names:
            families = FamilyTables(self._group, get_subgraphs(self._group, indices, extents, tables))
            families.add_to(extents, tables, rows.device)
        for axis in self._members:
            node_graphs = rows.new_zeros(extents[self._node_axis]) if node_graphs is None else node_graphs
            owners = (
                node_graphs
                if axis == self._node_axis
                else self._find_graphs(axis, node_graphs, families, extents, tables)
            )
            tables[format_membership_key(axis)] = prepend_row_numbers(owners.unsqueeze(0))
        return extents, tables, copies

    def _find_graphs(
        self,
        axis: str,
        node_graphs: torch.Tensor,
        families: FamilyTables | None,
        extents: Extents,
        tables: AuxiliaryInputs,
    ) -> torch.Tensor:
        """The graph of each element of `axis`, from that of each node."""
        if get_unbatched_sets(self._group, (axis,)):
            if extents[GRAPHS] != 1:
                raise ValueError(
                    f"a layer needs the graph of each element of axis {axis!r}, but batch and ptr give "
                    f"only those of {self._node_axis!r}, in {extents[GRAPHS]} graphs. "
                    "Pass one graph at a time"
                )
            return node_graphs.new_zeros(extents[axis])
        if edges := get_edge_sets(self._group).get(axis):
            return node_graphs[tables[format_rows_key(axis)][1 + edges.ends.index(self._node_axis)]]
        assert families
        return families.compute_graph_indices(axis, node_graphs)

    def _get_size(self, axis: str, extents: Extents) -> int:
        return self._fixed_sizes.get(axis) or extents[axis]

    def _require_within(self, values: torch.Tensor, subject: str, axis: str, extents: Extents) -> None:
        size = self._get_size(axis, extents)
        require_range(values, size - 1, subject, f"axis {axis!r} has size {size}", synchronous=True)

    def _read_batch(self, indices: Indices, extents: Extents) -> torch.Tensor | None:
        """The graph of each node as a new tensor, if the call gives it."""
        batch, ptr, node_count = indices.get("batch"), indices.get("ptr"), extents[self._node_axis]
        if ptr is None:
            if batch is not None:
                self._require_within(batch := batch.clone(), "batch", GRAPHS, extents)
            return batch
        boundaries = ptr.tolist()
        if boundaries[0] != 0 or boundaries[-1] != node_count or boundaries != sorted(boundaries):
            raise ValueError(f"ptr must be nondecreasing from 0 to the number of nodes, {node_count}")
        from_ptr = torch.repeat_interleave(ptr.diff(), output_size=node_count)
        if batch is not None and not torch.equal(batch, from_ptr):
            self._require_within(batch, "batch", GRAPHS, extents)
            node = int((batch != from_ptr).nonzero()[0])
            raise ValueError(
                f"batch and ptr disagree: batch puts node {node} in graph {int(batch[node])}, and ptr "
                f"in graph {int(from_ptr[node])}. Pass one of them; num_graphs=... can replace ptr"
            )
        return from_ptr


def _is_within(values: torch.Tensor, size: int) -> bool:
    low, high = map(int, values.aminmax()) if values.numel() else (0, -1)
    return low >= 0 and high < size


def _require_within_graphs(pairs: torch.Tensor, node_graphs: torch.Tensor, name: str) -> None:
    left, right = node_graphs.index_select(0, pairs.view(-1)).view(pairs.shape).unbind()
    if not torch.equal(left, right):
        edge = int((left != right).nonzero()[0])
        raise ValueError(
            f"edge {edge} of {name} joins graph {int(left[edge])} to graph {int(right[edge])}; "
            "number nodes across the batch"
        )
