"""Lowering matrix products over axes to the BLAS library, which uses a GPU's tensor cores."""

from __future__ import annotations

from dataclasses import replace

from commutant_compiler.ir.algebra import get_factors, map_children
from commutant_compiler.ir.fused_reductions import is_matrix_product
from commutant_compiler.ir.nodes import (
    DimKind,
    Expr,
    ExternCall,
    Index,
    Load,
    Program,
    Statement,
    Sum,
    Tensor,
)
from commutant_compiler.ir.ordering import sort_indices


def lower_narrow_matmuls(program: Program) -> Program:
    """CPU kernels vectorize along channels, so BLAS is also faster there if there is only one channel."""
    tensors = (tensor for s in program.statements for tensor in (s.tensor, *s.value.reads))
    narrow = all(dim.size == 1 for tensor in tensors for dim in tensor.dims if dim.kind == DimKind.CHANNEL)
    return lower_to_extern_matmul(program) if narrow else program


def lower_to_extern_matmul(program: Program) -> Program:
    """Each product of two stored tensors becomes an external `einsum`, whose options number its indices."""
    statements: list[Statement] = []

    def match_einsum(expr: Expr, result: tuple[Index, ...]) -> ExternCall | None:
        if not isinstance(expr, Sum) or not is_matrix_product(expr) or expr.free != set(result):
            return None
        loads = [factor for factor in get_factors(expr.body) if isinstance(factor, Load)]
        subscripts = [*(subscript for load in loads for subscript in load.subscripts), *result]
        if len(loads) < 2 or not all(isinstance(subscript, Index) for subscript in subscripts):
            return None
        numbers = tuple(map(list(dict.fromkeys(subscripts)).index, subscripts))
        return ExternCall("einsum", tuple(load.tensor[load.tensor.indices] for load in loads), numbers)

    def replace_products(expr: Expr, name: str) -> Expr:
        indices = sort_indices(expr.free)
        if not (call := match_einsum(expr, indices)):
            return map_children(expr, lambda child: replace_products(child, name))
        tensor = Tensor(f"{name}_product{len(statements)}", tuple(index.dim for index in indices))
        statements.append(Statement(tensor, call))
        return tensor[indices]

    for statement in program.statements:
        tensor, value = statement.tensor, statement.value
        if any(map(is_matrix_product, value.walk())):
            value = match_einsum(value, tensor.indices) or replace_products(value, tensor.name)
        statements.append(replace(statement, value=value))
    return replace(program, statements=tuple(statements))
