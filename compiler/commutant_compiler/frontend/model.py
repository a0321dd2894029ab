"""A type-checked model: its layers as nodes, and the layer groups that run them."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from commutant_compiler.errors import Location
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import select_per_graph_axes
from commutant_compiler.types.tensors import TensorType

if TYPE_CHECKING:
    from commutant_compiler.basis.linear import LinearBasis
    from commutant_compiler.frontend.layer_groups import LayerGroup
    from commutant_compiler.layers.base import Layer


@dataclass(frozen=True)
class Value:
    """A tensor that flows between layers. The model's inputs have the first numbers, in order."""

    number: int
    type: TensorType


@dataclass(frozen=True)
class Parameter:
    """A parameter or buffer of a layer. Layers that share weights have equal parameters.

    It starts as `mean` plus normal noise, with one of `variances` for each row or a single one for all.
    One that is not `trainable` is a running statistic.
    """

    name: str  # its key in the model's state_dict
    shape: tuple[int, ...]
    variances: tuple[float, ...] = (0.0,)
    mean: float = 0.0
    trainable: bool = True


@dataclass(frozen=True)
class Position:
    """An entry of a list of layers. If it holds further layers, it has their `rounds` or their `block`."""

    index: int
    rounds: int | None = None
    block: str | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One use of a layer, after blocks and repeats are expanded."""

    name: str  # the display name: arbitrary text, which must not enter generated source
    layer: Layer
    inputs: tuple[Value, ...]
    output: Value
    parameters: tuple[Parameter, ...]
    basis: LinearBasis | None
    location: Location
    nesting: tuple[Position, ...] = ()  # the path to its entry, equal in every iteration

    @property
    def kind(self) -> str:
        return self.layer.kind

    @property
    def type(self) -> TensorType:
        return self.output.type


@dataclass(frozen=True, eq=False)
class ModelGraph:
    _spec: dict[str, Any]
    group: Group
    inputs: dict[str, TensorType]
    results: dict[str, Value]  # the outputs, by name
    nodes: tuple[Node, ...]
    steps: tuple[LayerGroup, ...]

    @property
    def spec(self) -> dict[str, Any]:
        """The spec with its files inlined. It is a copy, since equal models share their graph."""
        return copy.deepcopy(self._spec)

    @property
    def outputs(self) -> dict[str, TensorType]:
        return {name: value.type for name, value in self.results.items()}

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """Every parameter and running statistic, shared ones once."""
        return tuple({p.name: p for node in self.nodes for p in node.parameters}.values())

    @cached_property
    def mixing(self) -> Node | None:
        """The first layer through which the graphs of a sparse batch would affect each other."""
        for step in self.steps:
            if select_per_graph_axes(self.group, step.pooled_axes):
                return step.nodes[0]
            for node in step.nodes:
                pairs = len(select_per_graph_axes(self.group, node.type.axes)) > 1
                if pairs or node.layer.reduces_across_graphs(
                    self.group, tuple(value.type for value in node.inputs)
                ):
                    return node
        return None
