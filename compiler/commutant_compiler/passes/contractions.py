"""Ordering products of three or more tensors as a sequence of pairwise contractions."""

from __future__ import annotations

from dataclasses import replace

from commutant_compiler.ir.algebra import (
    canonicalize_indices,
    get_factors,
    map_children,
    mul,
    reduce_sum,
    scatter,
)
from commutant_compiler.ir.fused_reductions import is_fused_reduction, sum_channels_first
from commutant_compiler.ir.nodes import Expr, Index, Load, Program, Statement, Sum, Tensor
from commutant_compiler.ir.ordering import find_contraction_path, sort_indices


def order_contractions(program: Program) -> Program:
    statements: list[Statement] = []

    def store_partial(expr: Expr, indices: tuple[Index, ...], name: str) -> Load:
        tensor = Tensor(f"{name}_partial{len(statements)}", tuple(index.dim for index in indices))
        statements.append(Statement(tensor, scatter(tensor[indices], indices, expr)))
        return tensor[indices]

    def order_sums(expr: Expr, name: str) -> Expr:
        expr = map_children(expr, lambda child: order_sums(child, name))
        if not isinstance(expr, Sum):
            return expr
        if is_fused_reduction(expr):  # its lowering chose the order, and no part of it may be stored
            return sum_channels_first(expr)
        factors = list(get_factors(expr.body))
        if len(factors) < 3 or any(factor.free >= expr.body.free for factor in factors):
            return expr
        summed = expr.indices
        for positions in find_contraction_path([factor.free for factor in factors], expr.free)[:-1]:
            pair = mul(*(factors.pop(position) for position in sorted(positions, reverse=True)))
            needed = expr.free.union(*(factor.free for factor in factors))
            reduced = tuple(index for index in summed if index in pair.free - needed)
            summed = tuple(index for index in summed if index not in reduced)
            partial = reduce_sum(reduced, pair)
            factors.append(store_partial(partial, sort_indices(partial.free), name) if reduced else pair)
        return reduce_sum(summed, mul(*factors))

    for statement in program.statements:
        value = order_sums(statement.value, statement.tensor.name)
        changed = value != statement.value
        statements.append(
            replace(statement, value=canonicalize_indices(value, statement.tensor.indices))
            if changed
            else statement
        )
    return replace(program, statements=tuple(statements))
