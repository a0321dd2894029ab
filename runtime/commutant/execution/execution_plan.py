"""A model as plain data: everything that the executor reads.

The library builds an execution plan from a spec's graph, and `commutant compile` serializes one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import ConstantArray
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType

if TYPE_CHECKING:
    from commutant.execution.operators import Operator


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """A layer and those that are fused into it. Value IDs start with the model's inputs.

    `operator` maps the padded axes and the training flag to an operator. It is None for a user's module.
    """

    kind: str  # of the first layer
    layers: tuple[str, ...]
    inputs: tuple[int, ...]
    output: int
    type: TensorType
    parameters: tuple[str, ...] = ()
    statistics: tuple[str, ...] = ()  # those of `parameters` that training updates instead of reading
    options: Mapping[str, Any] = field(default_factory=dict)
    operator: Callable[[frozenset[str], bool], Operator] | None = None
    exact: Mapping[str, int] = field(default_factory=dict)  # its integer inputs, by their keys in `sizes`
    labels: tuple[str, ...] = ()  # the keys of `exact` that index an embedding table
    seed: str = ""  # in training, the key in `sizes` of a random int64 scalar, drawn for each call


@dataclass(frozen=True)
class Batching:
    """How a sparse model treats a batch of graphs."""

    members: tuple[str, ...] = ()  # the axes that some step processes per graph
    cross_graph_layer: str = ""  # a description of the first layer that reduces across graphs
    # The output value IDs of consecutive steps that process each edge independently.
    chunkable_regions: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class NestedWeights:
    """A weight or a bias, viewed along one axis that has candidate symmetries."""

    parameter: str
    axis: str
    shape: tuple[int, ...]  # of its basis
    position: int  # of the axis in that shape
    blocks: tuple[int, ...]  # the number of elements in each
    levels: tuple[int, ...]  # the number of blocks that keep equally many candidates
    matrices: ConstantArray  # [elements, outputs, inputs]
    orbits: Mapping[str, ConstantArray]  # for each candidate, the orbit of each entry of a matrix


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    group: Group
    inputs: dict[str, TensorType]
    steps: tuple[FusionGroup, ...]
    results: dict[str, int]  # the outputs' values, by name
    parameters: tuple[Parameter, ...]
    modules: dict[str, str] = field(default_factory=dict)  # the attribute that holds each user's module
    batching: Callable[[], Batching] = Batching
    nested: Callable[[], tuple[NestedWeights, ...]] = tuple
    full_precision: str = ""  # the first layer that does not support half precision

    @cached_property
    def value_descriptions(self) -> dict[int, str]:
        """A description of each value for error messages, by value ID."""
        inputs = {value_id: f"input {name!r}" for value_id, name in enumerate(self.inputs)}
        return inputs | {step.output: f"the result of layer {step.layers[-1]!r}" for step in self.steps}
