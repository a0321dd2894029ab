"""Transposing weights ahead of a pass, so that its vectors run along their last dimension."""

from __future__ import annotations

from dataclasses import replace

from commutant_compiler.ir.algebra import map_children
from commutant_compiler.ir.kernels import Kernel, Store
from commutant_compiler.ir.nodes import Expr, Index, Load, Subscript, Tensor


def pack_weights(kernels: list[Kernel]) -> list[Kernel]:
    copies: dict[Tensor, Store] = {}

    def pack_loads(expr: Expr, column: Subscript) -> Expr:
        if not isinstance(expr, Load):
            return map_children(expr, lambda child: pack_loads(child, column))
        tensor = expr.tensor
        if (
            not isinstance(column, Index)
            or expr.subscripts[-2:-1] != (column,)
            or not all(d.size for d in tensor.dims)
        ):
            return expr
        copy = Tensor(f"{tensor.name}_transposed", _swap_last_two(tensor.dims))
        copies.setdefault(copy, Store(copy[copy.indices], tensor[_swap_last_two(copy.indices)]))
        return copy[_swap_last_two(expr.subscripts)]

    result = []
    for kernel in kernels:
        copy_count = len(copies)
        if kernel.domain:
            stores = (
                replace(s, value=pack_loads(s.value, (0, *s.target.subscripts)[-1])) for s in kernel.stores
            )
            kernel = replace(kernel, stores=tuple(stores))
        result += [*(Kernel((), (store,)) for store in list(copies.values())[copy_count:]), kernel]
    return result


def _swap_last_two(items: tuple) -> tuple:
    return (*items[:-2], items[-1], items[-2])
