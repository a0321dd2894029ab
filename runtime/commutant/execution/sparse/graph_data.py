"""The data that depends only on the graph: sizes, tables, and values such as normalized weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property

import torch

from commutant.backends.segments import SortedTable, get_segments, sort_on_device
from commutant.cache import compute_digest
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.dispatch import select_backend
from commutant.execution.execution_plan import ExecutionPlan, FusionGroup
from commutant.execution.model_executor import Mode, ModelExecutor
from commutant.execution.sparse.call import CallReader
from commutant.execution.sparse.graph_cache import get_graph
from commutant.execution.sparse.prepared import PreparedGraph, Values
from commutant.execution.sparse.tables import Indices, TableBuilder
from commutant.execution.torch_compat import disable_autocast, disable_tracing_modes
from commutant.locking import import_atomically
from commutant_compiler.types.groups import Finite
from commutant_compiler.types.index_sets import (
    GRAPHS,
    IndexSet,
    format_membership_key,
    format_rows_key,
    get_edge_inputs,
)

GraphData = tuple[Extents, AuxiliaryInputs, Values]  # the values are [1, *axes, channels]


class GraphDataSource:
    tables: dict[str, int]  # those that the other steps read, each with its number of columns
    _axes: list[str]  # the graph's sets that the other steps run over

    def __init__(self, execution_plan: ExecutionPlan, reader: CallReader, weighted: bool = False) -> None:
        """`weighted` is for calls that pass edge weights, whose normalization cannot be cached."""
        self.weighted = weighted
        self._execution_plan = execution_plan
        self.index_names, self.indexed_axes = reader.index_names, reader.indexed_axes
        self._ones = _find_unit_values(execution_plan, weighted)
        self._steps = _find_constant_steps(execution_plan, set(self._ones))
        self.computed = {*self._ones, *(step.output for step in self._steps)}
        self._remaining_steps = [step for step in execution_plan.steps if step.output not in self.computed]
        read = self.computed.intersection(
            value_id for step in self._remaining_steps for value_id in step.inputs
        )
        types = dict(enumerate(execution_plan.inputs.values())) | {
            s.output: s.type for s in execution_plan.steps
        }
        self.constants = {value_id: types[value_id] for value_id in sorted(read)}
        self._executors: dict[str, ModelExecutor] = {}  # of the constant steps, by backend
        self._token = object()  # names these constants without keeping the plan alive

    def get_remaining_steps(self) -> list[FusionGroup]:
        """The steps that run in each call. It records their tables and axes, which traced code could not."""
        programs = [
            step.operator(frozenset(), False).signature for step in self._remaining_steps if step.operator
        ]
        self.tables = {name: columns for program in programs for name, columns in program.table_columns}
        types = (*self.constants.values(), *(step.type for step in self._remaining_steps))
        used = {dim.name for program in programs for dim in program.dims}.union(*(t.axes for t in types))
        self._axes = [
            a for a, f in self._execution_plan.group.factors if isinstance(f, IndexSet) and a in used
        ]
        return self._remaining_steps

    @cached_property
    def _builder(self) -> TableBuilder:
        return TableBuilder(self._execution_plan.group, self._execution_plan.batching().members)

    @cached_property
    def sorted_tables(self) -> tuple[SortedTable, ...]:
        """The tables that the remaining steps read, forward and backward, with every gradient required."""
        results, mode = tuple(self._execution_plan.results.values()), Mode("numba", training=True)
        tables: list[SortedTable] = []
        for region in ModelExecutor(
            self._execution_plan, self._remaining_steps, results, mode
        ).executor.regions:
            floats = region.inputs[: region.graph.float_input_count]
            derivative = region.differentiate(
                tuple(v in floats and v not in self.computed for v in region.inputs)
            )
            backward = derivative.get_backward(derivative.differentiable_outputs)[0]
            for call in (*region.graph.calls, *derivative.forward.graph.calls, *backward.graph.calls):
                tables += call.operator.list_sorted_tables()
        return tuple(dict.fromkeys(tables))

    @cached_property
    def structure_key(self) -> str:
        """Equal for two specs if the graphs that are prepared for one serve the other, in any process."""
        steps = [(s.inputs, s.output, s.operator(frozenset(), False).key) for s in self._steps if s.operator]
        labels = [(name, value_type.categories) for name, value_type in self._execution_plan.inputs.items()]
        tables = sorted((table.name, keys, values) for table, keys, values in self.sorted_tables)
        constants = (self._ones, steps, list(self.constants))
        mixes = bool(self._execution_plan.batching().cross_graph_layer)
        return compute_digest(repr((self._builder.key, labels, constants, tables, mixes)))

    def get_graph_data(
        self, indices: Indices, extents: Extents, dtype: torch.dtype, backend: str
    ) -> GraphData:
        """Look up the graph in the graph cache. `extents` may lack the number of graphs."""
        graph = get_graph(self._builder, indices, self._select_extents(indices, extents))
        return self._read_graph(graph, (self._token, dtype, backend), dtype, backend)

    def read_prepared(self, graph: PreparedGraph, dtype: torch.dtype, backend: str) -> GraphData:
        """The constants are stored in full precision, so that they serve a call in any half type."""
        stored_dtype = torch.promote_types(dtype, torch.float32)
        extents, tables, constants = self._read_graph(
            graph, (self.weighted, str(stored_dtype)), stored_dtype, backend
        )
        return extents, tables, {value_id: value.to(dtype) for value_id, value in constants.items()}

    def build_graph(
        self, indices: Indices, extents: Extents, dtype: torch.dtype, backend: str
    ) -> PreparedGraph:
        """A graph with the constants and sorted forms that a call reads. It bypasses the graph cache."""
        with disable_tracing_modes():
            graph = PreparedGraph(*self._builder.build(indices, self._select_extents(indices, extents))[:2])
            self.read_prepared(graph, dtype, backend)
            sort = sort_on_device
            if select_backend(backend, next(iter(indices.values()))) == "numba":
                sort = import_atomically("...backends.numba.sorting", __package__).counting_sort
            for table in self.sorted_tables:
                get_segments(*table, graph._extents, graph._tables, sort)
        return graph

    def _select_extents(self, indices: Indices, extents: Extents) -> Extents:
        if GRAPHS not in extents:
            # No value has a row for each graph, so empty graphs at the end change nothing.
            batch = indices["batch"]
            extents = extents | {GRAPHS: max(int(batch.max()) + 1, 1) if len(batch) else 1}
        if extents[GRAPHS] > 1 and (cross_graph_layer := self._execution_plan.batching().cross_graph_layer):
            raise ValueError(
                f"{cross_graph_layer} would mix the {extents[GRAPHS]} "
                "graphs of this batch. Pass one graph at a time, or use `mlp`, `pool` and `broadcast` instead"
            )
        return {axis: extents[axis] for axis in self.indexed_axes}

    def _read_graph(self, graph: PreparedGraph, key: Hashable, dtype: torch.dtype, backend: str) -> GraphData:
        constants = graph._constants.get(key) if self.constants else {}  # read once: a thread may evict it
        if constants is None:
            constants = self._compute_constants(graph, dtype, backend)
            graph._add_constants(key, constants)
        return graph._extents, graph._tables, constants

    def create_placeholders(
        self,
        reference: torch.Tensor,
        known_extents: Extents,
        dtype: torch.dtype,
        create_size: Callable[[], int],
    ) -> GraphData:
        """Empty tensors for a graph with no data. `create_size` supplies each data-dependent size."""
        extents = known_extents | {axis: create_size() for axis in self.list_unknown_axes(known_extents)}
        fixed = {axis: f.size for axis, f in self._execution_plan.group.factors if isinstance(f, Finite)}
        rows = {
            name: length
            for axis, length in extents.items()
            for name in (axis, format_rows_key(axis), format_membership_key(axis))
        }
        tables = {
            name: reference.new_empty(columns, rows[name] if name in rows else create_size())
            for name, columns in self.tables.items()
        }
        constants = {
            value_id: reference.new_empty(
                1, *[(extents | fixed)[a] for a in value.axes], value.channels, dtype=dtype
            )
            for value_id, value in self.constants.items()
        }
        return extents, tables, constants

    def list_unknown_axes(self, known_extents: Mapping[str, int]) -> list[str]:
        return [axis for axis in self._axes if axis not in known_extents]

    def _compute_constants(self, graph: PreparedGraph, dtype: torch.dtype, backend: str) -> Values:
        device, extents = graph.device, graph._extents | {"batch": 1}
        with disable_tracing_modes(), disable_autocast(device):
            # Degrees are too large to count in half precision.
            sum_dtype = torch.promote_types(dtype, torch.float32)
            values = {
                value_id: torch.ones(1, extents[axis], 1, dtype=sum_dtype, device=device)
                for value_id, axis in self._ones.items()
            }
            executor = self._get_executor(select_backend(backend, next(iter(values.values()))))
            results = executor(None, values, extents, graph._tables)
            return {value_id: y.to(dtype) for value_id, y in zip(self.constants, results, strict=True)}

    def _get_executor(self, backend: str) -> ModelExecutor:
        if backend not in self._executors:
            executor = ModelExecutor(self._execution_plan, self._steps, tuple(self.constants), Mode(backend))
            self._executors.setdefault(backend, executor)
        return self._executors[backend]


def _find_unit_values(execution_plan: ExecutionPlan, weighted: bool) -> dict[int, str]:
    """The values that hold a one on each edge, with their edges."""
    inputs = get_edge_inputs(execution_plan.group).items()
    featureless = {name for name, edges in inputs if not (edges.valued or (weighted and edges.weighted))}
    ones = {value_id: name for value_id, name in enumerate(execution_plan.inputs) if name in featureless}
    for step in execution_plan.steps:
        keeps_ones = step.options.get("keeps_ones") and step.inputs[0] in ones
        if keeps_ones and step.output not in execution_plan.results.values():
            ones[step.output] = step.type.axes[0]
    return ones


def _find_constant_steps(execution_plan: ExecutionPlan, ones: set[int]) -> list[FusionGroup]:
    """The steps whose results depend only on the values `ones`."""
    graph_axes = {axis for factor in get_edge_inputs(execution_plan.group).values() for axis in factor.ends}
    graph_axes |= {axis for axis, factor in execution_plan.group.factors if isinstance(factor, IndexSet)}
    constant, steps = set(ones), []
    for step in execution_plan.steps:
        if (
            step.operator
            and step.output not in constant
            and not step.parameters
            and not step.seed
            and constant.issuperset(step.inputs)
            and graph_axes.issuperset(execution_plan.group.select_dynamic_axes(step.type.axes))
            and step.output not in execution_plan.results.values()  # the caller may mutate a result
        ):
            constant.add(step.output)
            steps.append(step)
    return steps
