"""A spec as a PyTorch module."""

from __future__ import annotations

import json
import textwrap

import torch

from commutant.execution.compiled_model import CompiledModel, register_compiled_model
from commutant.execution.sparse.run import SparseRunner
from commutant.jit.execution_plans import build_execution_plan
from commutant.nn.base import CompiledModuleBase, Modules
from commutant.nn.parameters import ParameterContainer
from commutant.nn.signatures import get_class_with_signature
from commutant_compiler.errors import SpecError
from commutant_compiler.explain.formatting import escape_name
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.layers.dense.module import Module
from commutant_compiler.spec.document import Source
from commutant_compiler.types.index_sets import is_sparse


def compile(spec: Source, backend: str = "auto", modules: Modules | None = None) -> Model:
    """Build the model of a spec: a path, a dict or a built-in spec's name.

    `modules` has the channel-wise modules that the spec's `module` layers name.
    """
    return Model(build_graph(spec), backend, modules)


class JitCompiledModel(CompiledModel):
    def __init__(self, graph: ModelGraph, text: str) -> None:
        execution_plan = build_execution_plan(graph)
        super().__init__(
            execution_plan, text, SparseRunner(execution_plan, text) if is_sparse(graph.group) else None
        )
        self.graph = graph


def get_compiled_model(graph: ModelGraph) -> CompiledModel:
    text = json.dumps(graph.spec)
    return register_compiled_model(text, lambda: JitCompiledModel(graph, text))


def compile_spec_text(text: str) -> CompiledModel:
    return get_compiled_model(build_graph(json.loads(text), self_contained=True))


class Model(CompiledModuleBase):
    """An equivariant model. `compile` creates one."""

    _plan: JitCompiledModel

    def __init__(self, graph: ModelGraph, backend: str = "auto", modules: Modules | None = None) -> None:
        try:
            super().__init__(get_compiled_model(graph), backend, modules)
        except SpecError as error:
            given = modules or {}
            missing = next(n for n in graph.nodes if isinstance(n.layer, Module) and n.layer.use not in given)
            raise SpecError(error.cause, error.remedy, missing.location) from None
        self._set_forward_signature()

    def _set_forward_signature(self) -> None:
        if type(self) is Model:
            self.__class__ = get_class_with_signature(Model, *self._plan.parameter_names)

    @property
    def graph(self) -> ModelGraph:
        return self._plan.graph

    def __repr__(self) -> str:
        graph = self.graph
        lines = [f"group: {textwrap.shorten(str(graph.spec['group']), 100)}, backend: {self.backend}"]
        lines += [f"input {name}: {value_type}" for name, value_type in graph.inputs.items()]
        for node in graph.nodes:
            maps = f", {node.basis.size} maps" if node.basis else ""
            lines.append(f"{node.name}: {node.kind} -> {node.type}{maps}")
        lines = list(map(escape_name, lines))
        lines += [
            f"{name}: {child!r}"
            for name, child in self.named_children()
            if type(child) is not ParameterContainer
        ]
        lines.append(
            f"{sum(p.numel() for p in self.parameters() if not torch.nn.parameter.is_lazy(p)):,} parameters"
        )
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"
