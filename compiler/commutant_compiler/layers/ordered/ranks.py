"""Layers on tables whose values can only be compared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, StrictStr

from commutant_compiler.basis.partitions import MAX_ORDER
from commutant_compiler.errors import SpecError
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, NewAxes, Types
from commutant_compiler.layers.sparse.edges import get_value_edges, require_one_node_set, require_sparse
from commutant_compiler.lowering import rank_statistics as codes
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.spec.options import allow_single_item
from commutant_compiler.types.groups import Axes, Finite, Group
from commutant_compiler.types.index_sets import GRAPHS, is_sparse
from commutant_compiler.types.tensors import TensorType

ENDS = "ends"  # the axis of an edge's source and target
Frequency = Literal["marginal", "joint", "conditional"]


class Sort(LoweredLayer):
    """Computes a table's rank statistics. The compiler inserts one for each input that a layer compares."""

    kind = "sort"

    def result(self, group: Group, inputs: Types) -> TensorType:
        table = inputs[0]
        return TensorType(table.axes, table.channels, values=table.values, coded=True)

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        return is_sparse(group) and inputs[0].axes[0] == GRAPHS

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        return codes.lower_sort(builder, tensors[0])


class RankLayer(LoweredLayer):
    """A layer that counts a table's rows. After `resolve_options`, `over` is the name of the edge axis."""

    over: StrictStr | None = Field(
        None,
        description="The name of any value on edges. The rows are then these edges, with the columns of "
        "both endpoints along a new axis, as in `[edges, ends, f]`.",
    )

    def compares_input(self, position: int) -> bool:
        return position == 0

    def resolve_options(self, group: Group, inputs: Types, type_of: Callable[[str], TensorType]) -> Self:
        if not self.over:
            return self
        require_sparse(group, "over")
        axis, edges = get_value_edges(group, type_of(self.over), "'over'")
        require_one_node_set(edges, f"{self.kind!r} with 'over'")
        if inputs[0].axes[0] != edges.ends[0]:
            raise SpecError(
                f"'over' needs a table whose rows are the nodes {edges.ends[0]!r}, but is given {inputs[0]}",
                "Put that axis first in the input, or remove 'over'.",
            )
        return self.model_copy(update={"over": axis})

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        return {ENDS: Finite.trivial(2)} if self.over else {}

    def _get_axes(self, table: TensorType) -> Axes:
        """Return the row axis, then the column axes."""
        return (self.over, ENDS, *table.axes[1:]) if self.over else table.axes

    def _lower_statistics(self, builder: Builder, tensors: list[Tensor]) -> Tensor:
        return codes.lower_endpoint_sort(builder, tensors[0], self.over, ENDS) if self.over else tensors[0]


class Ranks(RankLayer):
    """For each entry of a table, the fractions of its column that are below, equal to and above it.

    The result has the table's axes. An entry equals itself. A categorical table has only the second channel;
    in a mixed table, a categorical column's other two are zero.
    """

    kind = "ranks"

    def _get_spans(self, table: TensorType) -> list[codes.Span]:
        slots = (codes.EQUAL,) if table.values == "categorical" else (codes.BELOW, codes.EQUAL, codes.ABOVE)
        return [(slot, slot + 1) for slot in slots]

    def result(self, group: Group, inputs: Types) -> TensorType:
        return TensorType(self._get_axes(inputs[0]), inputs[0].channels * len(self._get_spans(inputs[0])))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        table, kinds = inputs[0], tensors[1:]
        return codes.lower_rank_fractions(
            builder, self._lower_statistics(builder, tensors), kinds, table, self._get_spans(table)
        )


class Frequencies(RankLayer):
    """For each row of a table `[n, f]`, the frequencies of its events among the rows that have those columns.

    A row's event in a column is "at most this row's value" (ordered) or "equal to it" (categorical). The
    result's channels run over the first column's channels, then the second's, then `of`.
    """

    kind = "frequencies"
    shorthand = "of"

    of: Annotated[tuple[Frequency, ...], Field(min_length=1), allow_single_item(Frequency)] = Field(
        ("joint", "conditional"),
        description="For each pair of columns, on `[n, f, f]`: both events (`joint`) or the first given the "
        "second (`conditional`). Or `marginal`, for each column alone, on `[n, f]`.",
    )

    def result(self, group: Group, inputs: Types) -> TensorType:
        (rows, *columns), channels = self._get_axes(inputs[0]), inputs[0].channels
        if self.of == ("marginal",):
            return TensorType((rows, *columns), channels)
        if "marginal" in self.of or len(set(self.of)) < len(self.of):
            raise SpecError(
                f"'of' cannot be [{', '.join(self.of)}]",
                "List `joint` and `conditional` at most once each. Give `marginal` a layer of its own.",
            )
        if 1 + 2 * len(columns) > MAX_ORDER:
            raise SpecError(
                f"pairs of columns over [{', '.join(columns)}] have order {1 + 2 * len(columns)}, "
                f"past the limit of {MAX_ORDER}",
                "Put the columns along one axis.",
            )
        return TensorType((rows, *columns, *columns), channels**2 * len(self.of))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        table = self._lower_statistics(builder, tensors), tensors[1:], inputs[0]
        if self.of == ("marginal",):
            return codes.lower_rank_fractions(builder, *table, [(codes.BELOW, codes.ABOVE)])
        return codes.lower_pairs(builder, *table, [name == "conditional" for name in self.of])
