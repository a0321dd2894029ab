"""Helpers and the base class of layers on sparse graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from pydantic import Field, StrictStr

from commutant_compiler.errors import SpecError
from commutant_compiler.layers.base import Layer, Types
from commutant_compiler.spec.messages import format_names
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import Edges, get_edge_inputs, get_edge_sets, is_sparse
from commutant_compiler.types.tensors import TensorType


def require_sparse(group: Group, kind: str) -> None:
    if not is_sparse(group):
        raise SpecError(
            f"{kind!r} needs a sparse graph, but the spec has none",
            "Add an input such as `edges: {axes: [n, n], sparse: true}`. Dense axes are pooled and "
            "broadcast by `linear` or `contract`, as in `linear: {axes: []}`.",
        )


def get_value_edges(group: Group, value_type: TensorType, subject: str) -> tuple[str, Edges]:
    """Return the name and factor of the first axis of `value_type`, which must be an edge set."""
    sets = get_edge_sets(group)
    if not value_type.axes or value_type.axes[0] not in sets:
        raise SpecError(
            f"{subject} needs a value on edges, but is given {value_type}",
            "Name a sparse input, or a layer's result on its edges.",
        )
    return value_type.axes[0], sets[value_type.axes[0]]


def require_one_node_set(edges: Edges, subject: str) -> None:
    if edges.ends[0] != edges.ends[1]:
        raise SpecError(
            f"{subject} needs edges within one set of nodes, but these join [{', '.join(edges.ends[:2])}]",
            "Use a sparse input over [n, n].",
        )


def find_axis_position(axis: str, value_type: TensorType, kind: str) -> int:
    """Return the position of `axis`, which must occur exactly once in `value_type`."""
    if value_type.axes.count(axis) != 1:
        raise SpecError(
            f"{kind!r} needs a value that has the axis {axis!r} once, but is given {value_type}",
            "Choose its input with `from`.",
        )
    return value_type.axes.index(axis)


def replace_axis(value_type: TensorType, position: int, axis: str) -> TensorType:
    axes = value_type.axes
    return TensorType((*axes[:position], axis, *axes[position + 1 :]), value_type.channels)


class AlongEdges(Layer):
    """A layer on an edge set. After `resolve_options`, `over` is the name of the edge axis."""

    over: StrictStr | None = Field(
        None, description="The name of any value on the edges to follow. Default: the only sparse input."
    )

    def resolve_options(self, group: Group, inputs: Types, type_of: Callable[[str], TensorType]) -> Self:
        require_sparse(group, self.kind)
        if self.over:
            axis, _ = get_value_edges(group, type_of(self.over), "'over'")
            return self.model_copy(update={"over": axis})
        implied = [
            axis for value_type in inputs[1:] for axis in value_type.axes if axis in get_edge_sets(group)
        ]
        candidates = implied[:1] or list(get_edge_inputs(group))
        if len(candidates) > 1:
            raise SpecError(
                f"{self.kind!r} could follow any of {format_names(candidates)}", "Select one with `over`."
            )
        return self.model_copy(update={"over": candidates[0]})

    @property
    def edge_axis(self) -> str:
        assert self.over
        return self.over

    def get_endpoints(self, group: Group) -> tuple[str, ...]:
        return get_edge_sets(group)[self.edge_axis].ends
