"""Learned values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from pydantic import Field, StrictStr

from commutant_compiler.basis.partitions import MAX_ORDER
from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.layers.sparse.edge_values import get_endpoint_axis
from commutant_compiler.layers.sparse.edges import get_value_edges
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.spec.model import Shaped
from commutant_compiler.spec.options import Channels
from commutant_compiler.types.groups import Finite, Group
from commutant_compiler.types.tensors import TensorType


class LearnedTable(LoweredLayer, Shaped):
    """A learned vector for each point of the `trivial` axes, constant along other axes. It has no input."""

    kind = "table"
    takes_input = False

    channels: Channels = Field(description="The length of each vector.")
    over: StrictStr | None = Field(
        None, description="Instead of `axes`: the name of a value on edges, whose relations get the vectors."
    )

    def resolve_options(self, group: Group, inputs: Types, type_of: Callable[[str], TensorType]) -> Self:
        axes = self.resolve_axes(group, MAX_ORDER)
        if (axes is None) == (self.over is None):
            raise SpecError(f"{self.kind!r} needs either 'axes' or 'over'", "Give one, as in `axes: [r]`.")
        if self.over is not None:
            axes = (
                get_endpoint_axis("relation", get_value_edges(group, type_of(self.over), "'over'")[1].ends),
            )
        return self.model_copy(update={"axes": axes, "order": None, "over": None})

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType(self.axes or (), self.channels)

    def _get_fixed_sizes(self, group: Group) -> dict[int, int]:
        """Return the size of each axis on which the group acts trivially, by position."""
        factors = enumerate(group[axis] for axis in self.axes or ())
        return {position: f.size for position, f in factors if isinstance(f, Finite) and not f.generators}

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        return (Parameter("weight", (*self._get_fixed_sizes(group).values(), self.channels), (1.0,)),)

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        y = builder.tensor("table", builder.dims(self.result(builder.group, inputs)))
        indices = (
            *(y.indices[1 + position] for position in self._get_fixed_sizes(builder.group)),
            y.indices[-1],
        )
        return builder.define(y, builder.input("weight", tuple(index.dim for index in indices))[indices])
