"""The data about a model that all output formats of `explain` share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from commutant_compiler.basis.bilinear import BilinearBasis
from commutant_compiler.basis.finite import SpectralBasis
from commutant_compiler.explain.axes import compute_table_lengths
from commutant_compiler.explain.communication import Communication, compute_communication
from commutant_compiler.explain.costs import Cost, compute_layer_cost, compute_model_cost
from commutant_compiler.explain.counting import is_counted
from commutant_compiler.explain.families import FamilyMaps, describe_family_maps
from commutant_compiler.explain.finite import FiniteGroupSummary
from commutant_compiler.explain.formulas import Formula, iter_bias_formulas, iter_weight_formulas
from commutant_compiler.explain.terms import iter_term_formulas
from commutant_compiler.frontend.layer_groups import ProgramGroup
from commutant_compiler.frontend.model import ModelGraph, Node, Parameter, Value
from commutant_compiler.types.groups import Finite


@dataclass(frozen=True, eq=False)
class LayerSummary:
    """The properties shared by all layers with the same options and input types."""

    nodes: tuple[Node, ...]
    parameter_shapes: dict[str, tuple[int, ...]]  # the trainable ones, under the layer's own names for them
    cost: Cost
    on_families: FamilyMaps | None = None

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def parameter_count(self) -> int:
        return count_parameters(self.node.parameters)

    @property
    def reductions(self) -> tuple[str, ...]:
        reduce = getattr(self.node.layer, "reduce", "sum")
        return (reduce,) if isinstance(reduce, str) else reduce

    @property
    def reduce(self) -> str:
        return self.reductions[0]

    @property
    def basis_size(self) -> int:
        if self.on_families:
            return len(self.on_families.weights)
        return self.node.basis.size if self.node.basis else 0

    @property
    def bias_size(self) -> int:
        if self.on_families:
            return len(self.on_families.biases)
        return self.node.basis.bias_size if self.node.basis and "bias" in self.parameter_shapes else 0

    def get_weight_formulas(self) -> Iterable[Formula]:
        if self.on_families:
            return self.on_families.weights
        if isinstance(self.node.basis, BilinearBasis):
            return iter_term_formulas(self.node.basis, self.reduce)
        return iter_weight_formulas(self.node.basis, self.reduce) if self.node.basis else ()

    def get_bias_formulas(self) -> Iterable[Formula]:
        if self.on_families:
            return self.on_families.biases
        return iter_bias_formulas(self.node.basis, self.reduce) if self.node.basis and self.bias_size else ()


@dataclass(frozen=True, eq=False)
class Explanation:
    title: str
    graph: ModelGraph
    sizes: Mapping[str, int]  # the sizes substituted into the costs
    layers: Mapping[Node, LayerSummary]
    cost: Cost
    processes: int | None = None

    @cached_property
    def communication(self) -> list[Communication]:
        """The communication volume for each shardable axis."""
        return compute_communication(self.graph, self.sizes, self.processes)

    @property
    def distinct_layers(self) -> list[LayerSummary]:
        return list(dict.fromkeys(self.layers.values()))

    @property
    def parameter_count(self) -> int:
        return count_parameters(self.graph.parameters)

    @cached_property
    def finite_groups(self) -> list[FiniteGroupSummary]:
        parts = (part for node in self.graph.nodes if node.basis for part in node.basis.finite)
        spectral = {part.axis for part in parts if isinstance(part, SpectralBasis)}
        return [
            FiniteGroupSummary(axis, factor, axis in spectral)
            for axis, factor in self.graph.group.factors
            if isinstance(factor, Finite) and not factor.candidates
        ]

    def get_value_name(self, value: Value) -> str:
        inputs = list(self.graph.inputs)
        after = value.number - len(inputs)
        return inputs[value.number] if after < 0 else self.graph.nodes[after].name

    def collect_remarks(self) -> dict[Node, str]:
        """Return, per layer, why it adds less to the model's totals than its own counts."""
        steps = {node: step for step in self.graph.steps for node in step.nodes}
        owners: dict[str, Node] = {}
        remarks = {}
        for node in self.graph.nodes:
            owner = owners.setdefault(node.parameters[0].name, node) if node.parameters else node
            if node not in steps:
                remarks[node] = "left out: no output reads its values"
            elif owner is not node:
                remarks[node] = f"shares the weights of {owner.name}"
            elif not isinstance(steps[node], ProgramGroup):
                remarks[node] = "a PyTorch call: FLOPs not counted"
            elif not is_counted(ProgramGroup(self.graph.group, (node,)).program()):
                remarks[node] = "has a library call: its FLOPs not counted"
        return remarks


def count_parameters(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters if parameter.trainable)


def explain_graph(
    graph: ModelGraph, title: str, sizes: Mapping[str, int] | None = None, processes: int | None = None
) -> Explanation:
    sizes, lengths = sizes or {}, compute_table_lengths(graph.group)
    equivalent: dict[object, list[Node]] = {}
    for node in graph.nodes:
        # A join of a value with itself is a different program from a join of two values.
        inputs = tuple((node.inputs.index(value), value.type) for value in node.inputs)
        equivalent.setdefault((node.layer.strip_names(), inputs), []).append(node)
    layers: dict[Node, LayerSummary] = {}
    for nodes in equivalent.values():
        first = nodes[0]
        parameters = first.layer.parameters(graph.group, tuple(value.type for value in first.inputs))
        shapes = {parameter.name: parameter.shape for parameter in parameters if parameter.trainable}
        cost = compute_layer_cost(graph.group, first).at(lengths).at(sizes)
        details = LayerSummary(tuple(nodes), shapes, cost, describe_family_maps(graph.group, first))
        layers |= dict.fromkeys(nodes, details)
    in_order = {node: layers[node] for node in graph.nodes}
    return Explanation(
        title, graph, sizes, in_order, compute_model_cost(graph).at(lengths).at(sizes), processes
    )
