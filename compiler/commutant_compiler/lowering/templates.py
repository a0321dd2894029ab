"""Maps within each subgraph that commute with its template's automorphisms.

The occurrences of one template are gathered into a dense tensor, on which the template is a finite axis.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property

from commutant_compiler.basis.linear import LinearBasis, build_linear_basis
from commutant_compiler.ir.algebra import add
from commutant_compiler.ir.nodes import BATCH, BATCH_INDEX, IndexTable, Tensor
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.linear import Reduce, lower_linear
from commutant_compiler.lowering.ptensors import create_index_set_dim
from commutant_compiler.lowering.tables import Rows
from commutant_compiler.types.families import Family, Occurrences, TupleLayout, Tuples
from commutant_compiler.types.graphs import find_automorphisms
from commutant_compiler.types.groups import Factor, Group, Symmetric

VERTEX = "vertex"


@dataclass(frozen=True)
class TemplateMaps:
    family: Family
    size: int
    in_order: int
    out_order: int
    kind: str  # of the basis

    @property
    def occurrences(self) -> Occurrences:
        return Occurrences(f"{self.family.name}_of{self.size}", self.size, self.family)

    @cached_property
    def group(self) -> Group:
        vertices = find_automorphisms(self.family.build_template(self.size))
        return Group(((self.occurrences.name, Symmetric()), (VERTEX, vertices)))

    @property
    def basis(self) -> LinearBasis:
        """The maps on one occurrence."""
        return build_linear_basis(
            self.group, (VERTEX,) * self.in_order, (VERTEX,) * self.out_order, self.kind
        )

    @property
    def basis_on_all(self) -> LinearBasis:
        """The same maps on every occurrence: of the partitions of their axis, only the identity."""
        one, axis = self.basis, (self.occurrences.name,)
        partitions = build_linear_basis(self.group, axis, axis).partitions
        return replace(
            one,
            in_axes=axis + one.in_axes,
            out_axes=axis + one.out_axes,
            partitions=replace(partitions, levels=partitions.levels[:1]),
        )

    @property
    def axes(self) -> dict[str, Factor]:
        axes: dict[str, Factor] = {self.occurrences.name: Tuples(domains=self.occurrences, order=0)}
        for order in (self.in_order, self.out_order):
            axes[self.family.axis(order)] = Tuples(domains=self.family, order=order)
            axes[self._format_table_name(order)] = TupleLayout(occurrences=self.occurrences, order=order)
        return axes

    def _format_table_name(self, order: int) -> str:
        return f"{self.occurrences.name}_layout{order}"

    def table(self, order: int) -> IndexTable:
        dense = Builder(self.group).axis_dims((self.occurrences.name, *(VERTEX,) * order))
        name = self._format_table_name(order)
        return IndexTable(
            name, (create_index_set_dim(self.family.axis(order)), *dense), length=create_index_set_dim(name)
        )


def lower_templates(
    builder: Builder,
    x: Tensor,
    templates: tuple[TemplateMaps, ...],
    channels: int,
    reduce: Reduce,
    bias: bool,
) -> Tensor:
    """Add the layer, with a weight and a bias for each template. It is zero on any other subgraph."""
    first = templates[0]
    y = builder.tensor(
        "y", (BATCH, create_index_set_dim(first.family.axis(first.out_order)), create_channel_dim(channels))
    )
    terms = []
    for maps in templates:
        table = maps.table(maps.in_order)
        dense = builder.tensor("occurrences", (BATCH, *table.dims[1:], x.dims[-1]))
        rows = Rows(table, dict(enumerate(dense.indices[1:-1], start=1)))
        builder.define(dense, rows.total(x[BATCH_INDEX, rows[0], dense.indices[-1]]))

        local = copy.copy(builder)  # it adds to the same program
        local.group = maps.group
        mixed = lower_linear(local, dense, maps.basis_on_all, channels, reduce, bias)

        rows = Rows(maps.table(maps.out_order), {0: y.indices[1]})
        vertex_indices = (rows[column] for column in range(1, maps.out_order + 2))
        terms.append(rows.total(mixed[(BATCH_INDEX, *vertex_indices, y.indices[-1])]))
    return builder.define(y, add(*terms))
