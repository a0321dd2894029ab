"""The axes that an explanation shows. The tables of subgraphs are left out, and counted in tuples."""

from __future__ import annotations

from collections import Counter

import sympy

from commutant_compiler.explain.costs import get_size_symbol
from commutant_compiler.types.families import Link, TupleLayout, Tuples
from commutant_compiler.types.groups import Factor, Group


def select_displayed_axes(group: Group) -> dict[str, Factor]:
    displayed = {axis: factor for axis, factor in group.factors if not isinstance(factor, Link | TupleLayout)}
    for table in _get_tables(group).values():
        for tuples in _count_rows(table):
            displayed.setdefault(_get_axis_name(tuples), tuples)
    return displayed


def compute_table_lengths(group: Group) -> dict[str, sympy.Expr]:
    """Return each subgraph table's row count in terms of the displayed axes."""
    return {
        axis: sympy.Add(
            *(times * get_size_symbol(_get_axis_name(tuples)) for tuples, times in _count_rows(table).items())
        )
        for axis, table in _get_tables(group).items()
    }


def _get_tables(group: Group) -> dict[str, Link | TupleLayout]:
    return {axis: factor for axis, factor in group.factors if isinstance(factor, Link | TupleLayout)}


def _count_rows(table: Link | TupleLayout) -> Counter[Tuples]:
    """Return the number of rows of `table` per element of each tuple axis."""
    if isinstance(table, TupleLayout):
        return Counter({Tuples(domains=table.occurrences, order=0): table.occurrences.greatest**table.order})
    return Counter(Tuples(domains=table.over, order=len({*first, *second})) for first, second in table.slots)


def _get_axis_name(tuples: Tuples) -> str:
    return tuples.domains.axis(tuples.order)
