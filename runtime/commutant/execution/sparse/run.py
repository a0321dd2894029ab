"""Running a sparse model. Graph-only values, such as normalized weights, are computed once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from commutant.execution.binding.labels import LabelReader
from commutant.execution.binding.padding import AuxiliaryInputs
from commutant.execution.chunks import needs_chunks
from commutant.execution.execution_plan import ExecutionPlan
from commutant.execution.executor import ATEN
from commutant.execution.sparse.call import Arguments, CallReader, SparseCall
from commutant.execution.sparse.graph_data import GraphData, GraphDataSource
from commutant.execution.sparse.padding import GraphPadder
from commutant.execution.sparse.prepared import Origin, PreparedGraph, pack_graph
from commutant.execution.torch_compat import is_functorch_active, is_tracing_or_in_dispatch_mode
from commutant_compiler.spec.messages import format_names

if TYPE_CHECKING:
    from commutant.nn.base import CompiledModuleBase


class SparseRunner:
    def __init__(self, execution_plan: ExecutionPlan, text: str) -> None:
        self._read, self._spec = CallReader(execution_plan), text.encode().hex()
        self.source = GraphDataSource(execution_plan, self._read)
        self._weighted_source = GraphDataSource(execution_plan, self._read, weighted=True)
        self.parameter_names = self._read.parameter_names
        self._results = list(execution_plan.results.values())
        self._result_axes = {
            a for step in execution_plan.steps if step.output in self._results for a in step.type.axes
        }
        self._execution_plan = execution_plan

    def get_source(self, weighted: bool) -> GraphDataSource:
        return self._weighted_source if weighted else self.source

    def __call__(
        self, model: CompiledModuleBase, positional: tuple[Any, ...], named: Arguments, sizes: Any
    ) -> list[torch.Tensor]:
        call = self._read_call(positional, named, sizes)
        padded = call.graph._origin.padded if call.graph else ()
        mode = model._get_mode(
            call.first_index, call.values, padded, squeezed=not call.batched, weighted=call.weighted
        )
        if padded and (mode.backend in (ATEN, "torch") or call.batched):
            raise ValueError(
                "a graph that commutant.capture has padded takes no queries and no torch.func transform"
            )
        executor = model._plan.get_executor(mode)
        tables = self._add_graph_data(model, call)
        if mode.backend != ATEN and not mode.traced and needs_chunks(self._execution_plan, call.extents):
            executor = model._plan.get_executor(mode._replace(chunked=True))
        return model._run(executor, call.values, call.extents, tables, validated=call.validated)

    def prepare_graph(
        self, model: CompiledModuleBase, positional: tuple[Any, ...], named: Arguments, sizes: Any
    ) -> PreparedGraph:
        call, fields = self._read.read_graph(positional, named, sizes)
        for value_id, value_type in enumerate(self._execution_plan.inputs.values()):
            if value_type.categories and value_id in call.values:
                LabelReader(self._execution_plan, value_id).validate(call.values[value_id], synchronous=True)
        source = self.get_source(call.weighted)
        # The data need not be on the model's device yet, so a kernel backend is chosen by the data's.
        backend = (
            "torch" if model._get_requested_backend(call.first_index, call.values) == "torch" else "auto"
        )
        graph = source.build_graph(call.indices, call.extents, model._get_dtype(call.values), backend)
        counts = {name: graph._extents[axis] for name, axis in self._read.counts.items()}
        return pack_graph(graph, fields | counts, Origin(source.structure_key, call.weighted))

    def create_padder(self, weighted: bool) -> GraphPadder:
        return GraphPadder(self._execution_plan, self._read, self.get_source(weighted))

    def prepare(
        self, model: CompiledModuleBase, positional: tuple[Any, ...], named: Arguments, sizes: Any
    ) -> tuple[SparseCall, AuxiliaryInputs]:
        """The call with the sizes and values that its graph adds, and its tables."""
        call = self._read_call(positional, named, sizes)
        self.get_source(call.weighted).get_remaining_steps()
        return call, self._add_graph_data(model, call)

    def _read_call(self, positional: tuple[Any, ...], named: Arguments, sizes: Any) -> SparseCall:
        if not (positional and isinstance(graph := positional[0], PreparedGraph)):
            return self._read(positional, named, sizes)
        if torch.compiler.is_compiling():
            from commutant import ops

            structure_key = ops.get_structure_key(self._spec, graph._origin.weighted)
        else:
            structure_key = self.get_source(graph._origin.weighted).structure_key
        if graph._origin.structure_key != structure_key:
            raise ValueError(
                "the PreparedGraph is for a spec with other inputs or other graph layers; "
                "call this model's prepare(data)"
            )
        return self._read.read_prepared(graph, positional[1:], named, sizes)

    def _add_graph_data(self, model: CompiledModuleBase, call: SparseCall) -> AuxiliaryInputs:
        backend = model._get_requested_backend(call.first_index, call.values)
        extents, tables, constants = self._get_graph_data(call, model._get_dtype(call.values), backend)
        call.extents.update(extents)
        for value_id, value in constants.items():
            call.values[value_id] = value.expand(call.extents["batch"], *value.shape[1:])
        return tables

    def _get_graph_data(self, call: SparseCall, dtype: torch.dtype, backend: str) -> GraphData:
        source, reference = self.get_source(call.weighted), call.first_index
        if call.graph:
            return source.read_prepared(call.graph, dtype, backend)
        if reference.is_meta:
            if unknown := self._result_axes.intersection(source.list_unknown_axes(call.extents)):
                raise ValueError(
                    f"the edges are on meta, but an output lies on {format_names(sorted(unknown))}, "
                    "whose size depends on their values"
                )
            return source.create_placeholders(reference, call.extents, dtype, lambda: 0)
        if is_tracing_or_in_dispatch_mode() or is_functorch_active():
            from commutant import ops  # imported lazily, since its operator loads the compiler

            return ops.trace_graph_data(source, self._spec, call.indices, call.extents, dtype, backend)
        return source.get_graph_data(call.indices, call.extents, dtype, backend)
