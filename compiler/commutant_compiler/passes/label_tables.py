"""Sums by label as loops over sorted segments, for a backend that cannot accumulate into a row."""

from __future__ import annotations

from dataclasses import replace

from commutant_compiler.ir.algebra import find_label_condition, map_children, remove_condition, where
from commutant_compiler.ir.kernels import Kernel
from commutant_compiler.ir.nodes import Expr, IndexEqual, IndexTable, InTable, Sum, list_indices

# A one-hot matrix product needs no sort, but its cost is proportional to the number of categories.
MAX_ONE_HOT_CATEGORIES = 512


def tabulate_labels(kernel: Kernel) -> Kernel:
    """Replace each condition on a label with many categories by a table of the label tensor's entries."""
    if not any(tensor.exact for tensor in kernel.reads):
        return kernel
    return replace(kernel, stores=tuple(replace(s, value=_tabulate(s.value)) for s in kernel.stores))


def _tabulate(expr: Expr) -> Expr:
    if not isinstance(expr, Sum) or not (labelled := find_label_condition(expr.body)):
        return map_children(expr, _tabulate)
    category, labels = labelled
    if category.dim.extent({}) <= MAX_ONE_HOT_CATEGORIES:
        return expr
    table = IndexTable(
        f"{labels.tensor.name}_rows", (*labels.tensor.dims, category.dim), labels=labels.tensor
    )
    rows = InTable(table, (*list_indices(labels.subscripts), category))
    return Sum(expr.indices, where([rows], remove_condition(expr.body, IndexEqual(category, labels))))
