"""Selecting the specialization of `linear` for a pair of types."""

from __future__ import annotations

from collections.abc import Callable

from commutant_compiler.basis.linear import LinearBasis, build_linear_basis
from commutant_compiler.errors import SpecError
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import Layer, Types
from commutant_compiler.layers.dense.linear import Linear
from commutant_compiler.layers.ordered.linear import match_ordered_linear
from commutant_compiler.layers.sparse.linear import match_edge_linear
from commutant_compiler.layers.subgraph.linear import match_family_linear
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.pointwise import lower_dense
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import GRAPHS, IndexSet
from commutant_compiler.types.tensors import TensorType


class PerGraphLinear(Linear):
    """Each graph's value is an invariant of that graph, so there is one map."""

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType((GRAPHS,), self.channels or inputs[0].channels)

    def get_linear_basis(self, group: Group, inputs: Types) -> LinearBasis:
        return build_linear_basis(group, (), (), self.basis)

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        return False

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        return lower_dense(builder, tensors[0], self.result(builder.group, inputs).channels, self.bias, True)


def match_per_graph_linear(layer: Linear, group: Group, inputs: Types) -> Linear | None:
    if inputs[0].axes != (GRAPHS,) or layer.result(group, inputs).axes not in ((GRAPHS,), ()):
        return None
    layer.get_linear_reduction()
    return PerGraphLinear.model_construct(**dict(layer))


def match_dense_linear(layer: Linear, group: Group, inputs: Types) -> Linear | None:
    axes = inputs[0].axes + layer.result(group, inputs).axes
    return None if any(isinstance(group[axis], IndexSet) for axis in axes) else layer


# Each returns a specialized layer, or None if it does not apply. The first match is used.
LINEAR_LOWERINGS: list[Callable[[Linear, Group, Types], Linear | None]] = [
    match_family_linear,
    match_ordered_linear,
    match_dense_linear,
    match_per_graph_linear,
    match_edge_linear,
]


def specialize_linear(layer: Layer, group: Group, inputs: Types) -> Layer:
    if type(layer) is not Linear:
        return layer
    for match_layer in LINEAR_LOWERINGS:
        if specialized := match_layer(layer, group, inputs):
            return specialized
    source, target = inputs[0], layer.result(group, inputs)
    raise SpecError(
        f"'linear' has no maps from [{', '.join(source.axes)}] to [{', '.join(target.axes)}]",
        "Mix channels with `mlp`, and move values with `propagate`, `gather`, `pool` or `broadcast`.",
    )
