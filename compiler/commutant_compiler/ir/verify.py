"""The invariants of a well-formed program."""

from __future__ import annotations

from commutant_compiler.ir.functions import FUNCTIONS
from commutant_compiler.ir.nodes import (
    Bernoulli,
    Bounded,
    Call,
    Expr,
    ExternCall,
    Index,
    IndexEqual,
    InTable,
    Load,
    Max,
    Program,
    Reduce,
    Scan,
    Shifted,
    Subscript,
    Tensor,
    Where,
    create_indices,
)
from commutant_compiler.ir.printing import format_expr, format_statement


class InvalidProgramError(Exception):
    """An internal compiler error. It never indicates an invalid spec."""


def verify_program(program: Program) -> Program:
    defined_tensors = {part.name: part for operand in program.inputs for part in operand.parts}
    defined_tensors |= {tensor.name: tensor for tensor in (*program.constants, *program.exact_inputs)}
    for statement in program.statements:
        try:
            _require(
                statement.tensor.name not in defined_tensors, f"{statement.tensor.name} is already defined"
            )
            _verify_expr(statement.value, set(statement.tensor.indices), defined_tensors)
        except InvalidProgramError as error:
            raise InvalidProgramError(f"{error} in\n{format_statement(statement)}") from None
        defined_tensors[statement.tensor.name] = statement.tensor
    defined = {statement.tensor for statement in program.statements}
    for operand in program.outputs:
        _require(defined.issuperset(operand.parts), f"no statement defines the output {operand.name}")
    return program


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidProgramError(message)


def _is_valid_subscript(subscript: Subscript, index: Index) -> bool:
    if isinstance(subscript, Index | Shifted):
        return subscript.dim == index.dim
    if isinstance(subscript, Load):
        return subscript.tensor.exact and index.dim.size is not None
    return index.dim.size is not None and 0 <= subscript < index.dim.size


def _verify_expr(expr: Expr, scope: set[Index], defined_tensors: dict[str, Tensor]) -> None:
    _require(expr.free <= scope, f"{sorted(index.name for index in expr.free - scope)} are not bound")
    match expr:
        case Load(tensor, subscripts):
            _require(
                defined_tensors.get(tensor.name) == tensor, f"{tensor.name} is read before it is defined"
            )
            is_valid = len(subscripts) == len(tensor.dims) and all(
                map(_is_valid_subscript, subscripts, tensor.indices)
            )
            _require(is_valid, f"{format_expr(expr)} does not match the tensor's dimensions")
        case Bernoulli(seed, dims, subscripts):
            _require(seed.tensor.exact and not seed.subscripts, f"{seed.tensor.name} is not an exact scalar")
            is_valid = len(subscripts) == len(dims) and all(
                map(_is_valid_subscript, subscripts, create_indices(dims))
            )
            _require(is_valid, f"{format_expr(expr)} does not match its dimensions")
        case Call(function):
            _require(function in FUNCTIONS, f"unknown function {function!r}")
        case Where(conditions):
            for condition in conditions:
                if isinstance(condition, IndexEqual):
                    _require(
                        _is_valid_subscript(condition.right, condition.left),
                        f"{condition.left.name} is compared with a subscript of another dimension",
                    )
                elif isinstance(condition, Bounded):
                    in_range = 0 <= condition.start < condition.stop <= (condition.index.dim.size or 0)
                    _require(in_range, f"the bounds of {condition.index.name} exceed its dimension")
                else:
                    _require(isinstance(condition, InTable), "unknown condition")
                    _require(
                        tuple(i.dim for i in condition.indices) == condition.table.dims,
                        f"the indices do not match the dimensions of table {condition.table.name}",
                    )
        case Reduce(indices):
            names = [index.name for index in (*scope, *indices)]
            _require(len(set(names)) == len(names), "a reduction shadows an index")
            scope = scope | set(indices)
        case ExternCall() | Scan():
            scope = {index for load in expr.children for index in load.free}
    for child in (*expr.exact_loads, *expr.children):
        _require(
            not isinstance(child, Max | ExternCall | Scan),
            "a Max, Scan or ExternCall must be the entire value of its statement",
        )
        _verify_expr(child, scope, defined_tensors)
