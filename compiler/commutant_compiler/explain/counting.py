"""Counting the arithmetic and the memory of IR programs, as polynomials in the dynamic sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from commutant_compiler.ir.algebra import split_predicates
from commutant_compiler.ir.extern import EXTERN_OPERATIONS
from commutant_compiler.ir.nodes import (
    Add,
    Call,
    Condition,
    Dim,
    Expr,
    ExternCall,
    Index,
    IndexEqual,
    InTable,
    Mul,
    Program,
    Reduce,
    Scan,
    Subscript,
    Tensor,
    Where,
)

# From a monomial, as the sorted names of its sizes, to its coefficient. These add far faster than sympy's.
Polynomial = Counter[tuple[str, ...]]
Conditions = tuple[Condition, ...]


def sum_polynomials(polynomials: Iterable[Polynomial]) -> Polynomial:
    return sum(polynomials, Polynomial())


def count_elements(dims: Iterable[Dim], times: int = 1) -> Polynomial:
    dims = tuple(dims)
    monomial = tuple(sorted(dim.name for dim in dims if dim.size is None))
    return Polynomial({monomial: times * math.prod(dim.size for dim in dims if dim.size is not None)})


def count_stored_elements(tensors: Iterable[Tensor]) -> Polynomial:
    """Return the total element count of `tensors`."""
    return sum_polynomials(count_elements(tensor.dims) for tensor in tensors)


def count_flops(program: Program) -> Polynomial:
    """Count one FLOP per addition, product and elementary function, per value of its free indices."""
    return sum_polynomials(_count_expression_flops(statement.value, ()) for statement in program.statements)


def is_counted(program: Program) -> bool:
    """Whether every `ExternCall` in `program` has a FLOP count."""
    return all(
        EXTERN_OPERATIONS[node.operation].count_flops
        for node in program.nodes()
        if isinstance(node, ExternCall)
    )


def _count_expression_flops(expr: Expr, conditions: Conditions) -> Polynomial:
    if isinstance(expr, Where):
        return _count_expression_flops(expr.body, (*conditions, *expr.conditions))
    return _count_node_flops(expr, conditions) + sum_polynomials(
        _count_expression_flops(child, conditions) for child in expr.children
    )


def _count_node_flops(expr: Expr, conditions: Conditions) -> Polynomial:
    match expr:
        case ExternCall(operation, (operand, *_)) if count_flops := EXTERN_OPERATIONS[operation].count_flops:
            return count_elements(operand.tensor.dims, times=count_flops(expr))
        case Scan(operand, _, relations, mean, adjoint=adjoint):
            # Per element: an addition and a division for each relation.
            return count_elements(
                operand.tensor.dims, times=2 + mean if adjoint else (1 + mean) * len(relations)
            )
        case Call():
            return _count_points(expr.free, conditions)
        case Mul(factors):
            scalars = sum(not factor.free for factor in factors)  # folded into one beforehand
            return _count_points(expr.free, conditions, times=len(factors) - max(scalars, 1))
        case Reduce(indices, body):
            return _count_points(body.free.union(indices), (*conditions, *split_predicates(body)[0]))
        case Add(terms):
            # A guarded term is added only where it holds. The first term of each element is only stored.
            guards = Counter(split_predicates(term)[0] for term in terms)
            guards.subtract([()] if () in guards else list(guards))
            return sum_polynomials(
                _count_points(expr.free, (*conditions, *guard), count) for guard, count in guards.items()
            )
    return Polynomial()


def _count_points(indices: frozenset[Index], conditions: Conditions, times: int = 1) -> Polynomial:
    """Count the assignments of `indices` that satisfy `conditions`, multiplied by `times`."""
    equal_to: dict[Subscript, Subscript] = {}

    def root(subscript: Subscript) -> Subscript:
        return root(equal_to[subscript]) if subscript in equal_to else subscript

    for same in (condition for condition in conditions if isinstance(condition, IndexEqual)):
        left, right = sorted((root(same.left), root(same.right)), key=lambda side: isinstance(side, int))
        if left != right:
            equal_to[left] = right
    loops = {index for index in map(root, indices) if isinstance(index, Index)}
    for related in (condition for condition in conditions if isinstance(condition, InTable)):
        columns = loops.intersection(map(root, related.indices))
        table = related.table
        if table.data:
            times *= min(table.row_count, math.prod(index.dim.extent({}) for index in columns))
            loops -= columns
        elif table.length:
            loops = loops - columns | {Index(table.name, table.length)} if len(columns) > 1 else loops
        elif len(columns) > 1:
            # A table that is a run-time input has a row for each value of its first column.
            loops = loops - columns | {related.indices[0]}
    return count_elements((index.dim for index in loops), times)
