"""Pooling before mixing along a table: rows that share one factor need only one product between them."""

from __future__ import annotations

from dataclasses import replace

from commutant_compiler.caching import cache_on_owner
from commutant_compiler.ir.algebra import (
    canonicalize_indices,
    get_factors,
    map_children,
    mul,
    reduce_sum,
    split_predicates,
    where,
)
from commutant_compiler.ir.nodes import (
    ConstantArray,
    Dim,
    DimKind,
    Expr,
    Index,
    IndexTable,
    InTable,
    Load,
    Program,
    Statement,
    Sum,
    create_fresh_name,
)

# Pools cost a pass of their own, so they must save this fraction of the products.
MIN_SAVED_FRACTION = 0.25


def group_rows(program: Program) -> Program:
    return replace(program, statements=tuple(map(_group_statement_rows, program.statements)))


def _group_statement_rows(statement: Statement) -> Statement:
    conditions = (condition for node in statement.value.walk() for condition in split_predicates(node)[0])
    if not any(isinstance(condition, InTable) and condition.table.data for condition in conditions):
        return statement
    return replace(
        statement, value=canonicalize_indices(_group_expr_rows(statement.value), statement.tensor.indices)
    )


def _group_expr_rows(expr: Expr) -> Expr:
    expr = map_children(expr, _group_expr_rows)
    if not isinstance(expr, Sum):
        return expr
    conditions, body = split_predicates(expr.body)
    related = next((c for c in conditions if isinstance(c, InTable) and c.table.data), None)
    factors = get_factors(body)
    if related is None or len(factors) != 2:
        return expr
    others = [condition for condition in conditions if condition != related]
    options = []
    for pooled, kept in (factors, factors[::-1]):
        private = pooled.free.difference(kept.free, expr.free, *(condition.free for condition in others))
        columns = tuple(column for column, index in enumerate(related.indices) if index in private)
        # Weights have no batch index. Pooling them for each row tile would cost more than it saves.
        if columns and isinstance(pooled, Load) and any(index.dim.size is None for index in pooled.free):
            options.append((*_split_table(related.table, columns), columns, pooled, kept))
    if not options:
        return expr
    groups, members, columns, pooled, kept = min(options, key=lambda option: option[0].row_count)
    if groups.row_count > (1 - MIN_SAVED_FRACTION) * related.table.row_count:
        return expr

    inner = tuple(related.indices[column] for column in columns)
    outer = tuple(index for index in related.indices if index not in inner)
    group = Index(
        create_fresh_name(DimKind.STATIC, {index.name for index in expr.body.free}), members.dims[0]
    )
    pool = reduce_sum(inner, where([InTable(members, (group, *inner))], pooled))
    product = reduce_sum(
        (i for i in expr.indices if i not in related.indices), where(others, mul(pool, kept))
    )
    summed = (index for index in outer if index in expr.indices)
    return reduce_sum((group, *summed), where([InTable(groups, (*outer, group))], product))


@cache_on_owner(lambda table: table.data)
def _split_table(table: IndexTable, pooled: tuple[int, ...]) -> tuple[IndexTable, IndexTable]:
    """The distinct rows of the other columns, numbered; and the pooled columns for each number."""
    import numpy as np

    assert table.data
    rows, kept = table.data.array, [column for column in range(len(table.dims)) if column not in pooled]
    keys = np.zeros(len(rows), np.int64)
    for column in kept:
        keys = keys * table.dims[column].extent({}) + rows[:, column]
    _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
    group, suffix = Dim(DimKind.STATIC, len(first)), "_".join(map(str, pooled))

    def derive_table(
        name: str, dims: tuple[Dim, ...], array: np.ndarray, key: str = table.data.key
    ) -> IndexTable:
        return IndexTable(
            f"{table.name}_{name}{suffix}",
            dims,
            ConstantArray(f"{name} {suffix} of {key}", lambda: array),
            len(array),
        )

    groups = np.c_[rows[first][:, kept], np.arange(len(first))]
    return (
        derive_table("groups", (*(table.dims[column] for column in kept), group), groups),
        derive_table(
            "members", (group, *(table.dims[column] for column in pooled)), np.c_[numbers, rows[:, pooled]]
        ),
    )
