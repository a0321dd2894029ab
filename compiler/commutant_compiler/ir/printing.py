"""The IR as text."""

from __future__ import annotations

from commutant_compiler.ir.algebra import get_terms
from commutant_compiler.ir.nodes import (
    Add,
    Bernoulli,
    Bounded,
    Call,
    Condition,
    Const,
    Expr,
    ExternCall,
    Index,
    IndexEqual,
    Load,
    Mul,
    Reduce,
    Scan,
    Shifted,
    Size,
    Statement,
    Subscript,
    Where,
)


def format_subscripts(subscripts: tuple[Subscript, ...]) -> str:
    return ",".join(map(_format_subscript, subscripts))


def _format_subscript(subscript: Subscript) -> str:
    if isinstance(subscript, Load):
        return format_expr(subscript)
    if isinstance(subscript, Shifted):
        return f"{subscript.index.name}{subscript.offset:+}"
    return subscript.name if isinstance(subscript, Index) else str(subscript)


def _format_condition(condition: Condition) -> str:
    if isinstance(condition, IndexEqual):
        return f"{condition.left.name}={format_subscripts((condition.right,))}"
    if isinstance(condition, Bounded):
        return f"{condition.start}<={condition.index.name}<{condition.stop}"
    return f"{condition.table.name}({format_subscripts(condition.indices)})"


def format_expr(expr: Expr) -> str:
    match expr:
        case Const(value):
            return f"{value:g}"
        case Load(tensor, subscripts):
            return f"{tensor.name}[{format_subscripts(subscripts)}]"
        case Bernoulli(seed, _, subscripts, probability):
            return f"bernoulli({probability:g}, {seed.tensor.name})[{format_subscripts(subscripts)}]"
        case Size(index, inverse):
            return f"{'1/' if inverse else ''}|{index.dim.name}|"
        case Add(terms):
            return " + ".join(map(format_expr, terms))
        case Mul(factors):
            return " * ".join(
                f"({format_expr(f)})" if isinstance(f, Add) else format_expr(f) for f in factors
            )
        case Call(function, arguments):
            return f"{function}({', '.join(map(format_expr, arguments))})"
        case Where(conditions, body):
            return f"({format_expr(body)} if {' and '.join(map(_format_condition, conditions))})"
        case Reduce(indices, body):
            return f"{type(expr).__name__.lower()}({format_subscripts(indices)}: {format_expr(body)})"
        case ExternCall(operation, operands, options):
            return f"{operation}({', '.join([*(load.tensor.name for load in operands), *map(str, options)])})"
        case Scan(operand, position, relations, mean, key, column, adjoint):
            name = f"{'adjoint_' * adjoint}{'mean' if mean else 'sum'}_scan"
            order = f"{key.tensor.name}[{column}]" if key else "position"
            along = format_subscripts(operand.subscripts[position : position + 1])
            return f"{name}({along} by {order} {' '.join(relations)}: {format_expr(operand)})"
    raise TypeError(f"not an expression: {expr!r}")


def format_assignment(target: Load, operator: str, value: Expr) -> str:
    """One line for each term."""
    terms = "\n    + ".join(map(format_expr, get_terms(value))) or "0"
    return f"{format_expr(target)} {operator} {terms}"


def format_statement(statement: Statement) -> str:
    return format_assignment(statement.tensor[statement.tensor.indices], "=", statement.value)
