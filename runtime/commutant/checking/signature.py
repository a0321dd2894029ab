"""The part of a spec that a check needs: the group, and the input and output types."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import Field, StrictStr

from commutant.checking import sparse, subgraphs
from commutant.checking.layout import get_outer_axes
from commutant.nn.model import Model
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.inputs import read_inputs, read_output
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.layers.sparse.edge_values import DegreeNorm
from commutant_compiler.spec.document import Source, SpecPath, read_document
from commutant_compiler.spec.groups import parse_group
from commutant_compiler.spec.options import Options
from commutant_compiler.types.groups import Axes, Group, Positional
from commutant_compiler.types.index_sets import IndexSet, is_sparse
from commutant_compiler.types.tensors import TensorType

SpecLike = Source | Model


class _TypesOnly(Options):
    """A spec without layers, for a model that is written by other means."""

    group: Any = Field(description="A product such as `S_n x S_r`, or a mapping from axis name to factor.")
    inputs: dict[StrictStr, Any] = Field(
        min_length=1, description="Such as `x: {axes: [n, n], channels: 4}`."
    )
    outputs: dict[StrictStr, Any] = Field(
        min_length=1, description="Give `layers`, or the outputs' types, as in `y: {axes: [n], channels: 1}`."
    )


@dataclass(frozen=True)
class Signature:
    group: Group = field(repr=False)  # Hypothesis warns of a long repr
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    hidden: tuple[TensorType, ...] = field(default=(), compare=False, repr=False)  # the types of all layers
    folded: dict[str, str] = field(default_factory=dict)  # the axis of each output that lies on subgraphs
    positive_inputs: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @staticmethod
    def of(spec: SpecLike) -> Signature:
        if isinstance(spec, Model):
            graph = spec.graph
        else:
            data, root = read_document(spec)
            if isinstance(data, dict) and "layers" not in data:
                return _read_declared_signature(data, root)
            graph = build_graph(spec)
        return Signature.of_graph(graph)

    @staticmethod
    def of_graph(graph: ModelGraph) -> Signature:
        inputs = sparse.add_index_columns(graph.group, graph.inputs)
        group, outputs = graph.group, graph.outputs
        folded = {name: y.axes[0] for name, y in outputs.items() if subgraphs.is_on_subgraphs(group, y)}
        outputs |= {name: subgraphs.get_folded_type(group, outputs[name]) for name in folded}
        hidden = tuple(node.type for node in graph.nodes)
        return Signature(group, inputs, outputs, hidden, folded, _find_positive_inputs(graph))

    @property
    def is_sparse(self) -> bool:
        return is_sparse(self.group)

    @property
    def is_positional(self) -> bool:
        """Whether its inputs are sequences of numbers or labels, on which no symmetry acts."""
        factors = {type(self.group[axis]) for axis in self.axes}
        return factors == {Positional} and not any(value.values for value in self.inputs.values())

    @cached_property
    def pointers(self) -> dict[str, str]:
        """The inputs whose entries are indices, with the axis that each points into."""
        return {name: axis for name, (_, axis) in sparse.list_index_columns(self.group).items()}

    @property
    def has_values(self) -> bool:
        """Whether any input is more than an edge list, and so can differ between queries."""
        return len(self.inputs) > len(self.pointers)

    @property
    def tables(self) -> list[str]:
        """The inputs whose values can only be compared."""
        return [name for name, value in self.inputs.items() if value.values]

    def select_differentiable(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs that can have gradients."""
        return {name: x for name, x in inputs.items() if not self.inputs[name].exact}

    def is_derived(self, value: TensorType) -> bool:
        """Whether it lies on a set that the model derives, such as the edges with loops added."""
        if subgraphs.is_on_subgraphs(self.group, value):
            return True
        return any(isinstance(f := self.group[axis], IndexSet) and f.derivation for axis in value.axes)

    @cached_property
    def types(self) -> tuple[TensorType, ...]:
        """The types whose sizes a caller chooses."""
        all_types = (*self.inputs.values(), *self.outputs.values(), *self.hidden)
        return tuple(value for value in all_types if not self.is_derived(value))

    @cached_property
    def axes(self) -> Axes:
        """The axes in use, each after those it lies within."""
        named = {*self.pointers.values(), *(axis for value in self.types for axis in value.axes)}
        used = [axis for axis in self.group.axes if axis in named]
        return tuple(sorted(used, key=lambda axis: len(get_outer_axes(self.group, axis))))

    @property
    def call_time_axes(self) -> Axes:
        return self.group.select_dynamic_axes(self.axes)


def _find_positive_inputs(graph: ModelGraph) -> frozenset[str]:
    """Return the inputs that reach a `degree_norm` that rejects negative degrees."""
    numbers: set[int] = set()
    for node in reversed(graph.nodes):
        if node.output.number in numbers or (isinstance(node.layer, DegreeNorm) and node.layer.takes_roots):
            numbers.update(value.number for value in node.inputs)
    return frozenset(name for number, name in enumerate(graph.inputs) if number in numbers)


def _read_declared_signature(data: dict[str, Any], root: SpecPath) -> Signature:
    spec = _TypesOnly.read(data, root, "a spec without layers")
    with root.at("group").attach_location():
        group, _ = parse_group(spec.group, root.directory)
    group, inputs = read_inputs(group, spec.inputs, root)
    outputs = {
        name: read_output(group, name, entry, root.at("outputs", name))
        for name, entry in spec.outputs.items()
    }
    return Signature(group, sparse.add_index_columns(group, inputs), outputs)
