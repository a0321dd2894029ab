"""Padding a prepared graph to fixed capacities, so that one CUDA graph replays on batches of many sizes.

The padded axes are ragged dimensions, as in a padded dense batch: kernels stop at their true lengths, which
are tensors. No table has a row for a padding entry.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch.nn import functional

from commutant.backends.linking import round_up_to_bucket
from commutant.backends.segments import get_sorted_tables
from commutant.execution.execution_plan import ExecutionPlan
from commutant.execution.sparse.call import CallReader
from commutant.execution.sparse.graph_data import GraphDataSource
from commutant.execution.sparse.prepared import PreparedGraph, pack_graph
from commutant_compiler.types.index_sets import GRAPHS, IndexSet, get_node_axis

HEADROOM = 8  # a capacity exceeds the length that it grows for by at least 1 / HEADROOM


class GraphPadder:
    """Pads each graph to the capacities that suffice for all graphs so far. They only grow.

    The axes of the outputs are never padded, so a loss sees no padding.
    """

    def __init__(self, execution_plan: ExecutionPlan, reader: CallReader, source: GraphDataSource) -> None:
        self._reader, self._source = reader, source
        self._capacities: dict[Hashable, int] = {}
        group, steps = execution_plan.group, source.get_remaining_steps()
        types = [*execution_plan.inputs.values(), *(step.type for step in execution_plan.steps)]
        unpadded = {
            GRAPHS,
            *(a for s in steps if s.output in execution_plan.results.values() for a in s.type.axes),
        }
        axes = [axis for axis, factor in group.factors if isinstance(factor, IndexSet)] + [
            get_node_axis(group)
        ]
        # Rank statistics read a graph's tables unsorted, and a module gets its rows by a host-side count.
        is_paddable = not (execution_plan.modules or any(value_type.values for value_type in types))
        self._axes = [axis for axis in axes if is_paddable and axis not in unpadded]
        self._ragged_axes = tuple(axis for axis in self._axes if any(axis in t.axes for t in types))

    def __call__(self, graph: PreparedGraph) -> PreparedGraph:
        inputs = {name: graph._fields[name] for name in self._reader.input_axes if name in graph._fields}
        if not self._axes or any(self._reader.has_queries(name, x) for name, x in inputs.items()):
            return graph
        lengths = graph._extents
        extents = lengths | {
            axis: self._ensure_capacity(axis, lengths[axis]) for axis in self._axes if axis in lengths
        }
        tables = {axis: torch.full([1], lengths[axis], device=graph.device) for axis in self._ragged_axes}
        for table, keys, values in self._source.sorted_tables:
            rows = graph._tables[table.name]
            old, new = (tuple(dim.extent(each) for dim in table.dims) for each in (lengths, extents))
            offsets, entries = get_sorted_tables(rows)[old, keys, values]
            counts = _pad(offsets.diff().view([old[key] for key in keys]), [new[key] for key in keys])
            # Only the sorted forms keep the rows.
            get_sorted_tables(tables.setdefault(table.name, rows[:, :0]))[new, keys, values] = (
                functional.pad(counts.flatten().cumsum(0), (1, 0)),
                _pad(entries, [self._ensure_capacity(("rows", table.name), len(entries))]),
            )
        padded = PreparedGraph(extents, tables)
        for key, constants in graph._constants.items():
            shapes = {v: [1, *(extents.get(a, 0) for a in self._source.constants[v].axes)] for v in constants}
            padded._add_constants(key, {v: _pad(x, shapes[v]) for v, x in constants.items()})
        fields = {
            n: _pad(x, [extents.get(a, 0) for a in self._reader.input_axes[n]]) for n, x in inputs.items()
        }
        origin = graph._origin._replace(padded=self._ragged_axes)
        return pack_graph(padded, self._select_other_fields(graph) | fields, origin)

    def _ensure_capacity(self, key: Hashable, length: int) -> int:
        if length > self._capacities.get(key, -1):
            self._capacities[key] = round_up_to_bucket(length + length // HEADROOM + 1)
        return self._capacities[key]

    def _select_other_fields(self, graph: PreparedGraph) -> dict[str, object]:
        """`num_graphs`, and the tensors that have no row for each node or edge, such as the targets."""
        graph_count = graph._extents[GRAPHS]
        varying = {graph._extents[axis] for axis in self._reader.indexed_axes if axis in self._axes}
        fields: Mapping[str, object] = graph._fields
        return {"num_graphs": graph_count} | {
            name: field
            for name, field in fields.items()
            if isinstance(field, torch.Tensor)
            and name not in self._reader.index_names
            and (not field.dim() or len(field) == graph_count or len(field) not in varying)
        }


def _pad(tensor: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """Append zeros to each leading dimension that is shorter than its entry of `lengths`."""
    amounts = [max(length - size, 0) for length, size in zip(lengths, tensor.shape, strict=False)]
    amounts += [0] * (tensor.dim() - len(amounts))
    return functional.pad(tensor, [amount for each in reversed(amounts) for amount in (0, each)])
