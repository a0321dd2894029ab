"""The external calls: the gradient rule and cost of each. An adjoint is an external call too."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from commutant_compiler.ir.nodes import ExternCall, Load, Program

# From (the call, the position of an operand, the result's cotangent) to that operand's cotangent, if any.
AdjointRule = Callable[[ExternCall, int, Load], ExternCall | None]


@dataclass(frozen=True)
class ExternOperation:
    """Its result's shape and dtype are those of its statement's tensor.

    Unless it has an `adjoint` or `is_piecewise_constant`, PyTorch differentiates the library's code.
    """

    adjoint: AdjointRule | None = None
    is_piecewise_constant: bool = False  # it counts or compares, so its result has no gradient
    # The operations for each element of its first operand, or None if they are unknown.
    count_flops: Callable[[ExternCall], int] | None = None


def _get_view_adjoint(call: ExternCall, position: int, cotangent: Load) -> ExternCall:
    leading_count = call.options[0]
    sizes = (dim.extent({}) for dim in call.operands[0].tensor.dims[leading_count:])
    return ExternCall("regroup", (cotangent,), (leading_count, *sizes))


def _split_subscripts(call: ExternCall) -> list[tuple[int, ...]]:
    """The subscripts of an einsum's two operands, and of its result."""
    first, second = (len(load.subscripts) for load in call.operands)
    return [call.options[:first], call.options[first : first + second], call.options[first + second :]]


def _get_einsum_adjoint(call: ExternCall, position: int, cotangent: Load) -> ExternCall:
    terms = _split_subscripts(call)
    options = (*terms[2], *terms[1 - position], *terms[position])
    return ExternCall("einsum", (cotangent, call.operands[1 - position]), options)


def _create_transform(adjoint: str) -> ExternOperation:
    """A real FFT along the dimension in its first option, at the customary 2.5 N log2 N operations."""
    return ExternOperation(
        lambda call, position, cotangent: replace(call, operation=adjoint, operands=(cotangent,)),
        count_flops=lambda call: math.ceil(
            2.5 * math.log2(call.operands[0].tensor.dims[call.options[0]].extent({}))
        ),
    )


def _get_check_adjoint(call: ExternCall, position: int, cotangent: Load) -> ExternCall | None:
    """A check returns its first operand."""
    return None if position else ExternCall("regroup", (cotangent,), (len(cotangent.subscripts),))


_RANKS = ExternOperation(is_piecewise_constant=True)
_MASK = ExternOperation(is_piecewise_constant=True, count_flops=lambda call: 0)
EXTERN_OPERATIONS = {
    "regroup": ExternOperation(_get_view_adjoint, count_flops=lambda call: 0),
    "einsum": ExternOperation(_get_einsum_adjoint),
    "check_degrees": ExternOperation(_get_check_adjoint, count_flops=lambda call: 0),
    "hartley": _create_transform("hartley"),
    "fourier": _create_transform("fourier_adjoint"),
    "fourier_adjoint": _create_transform("fourier"),
    "even_fourier": _create_transform("even_fourier_adjoint"),
    "even_fourier_adjoint": _create_transform("even_fourier"),
    **dict.fromkeys(("pseudo_inverse", "with_entropy"), ExternOperation()),
    **dict.fromkeys(("sort", "sort_ends", "shares", "pairs"), _RANKS),
    **dict.fromkeys(("smaller", "tied", "present", "ones"), _MASK),
}


def has_adjoint_rule(call: ExternCall) -> bool:
    if call.operation != "einsum":
        return EXTERN_OPERATIONS[call.operation].adjoint is not None
    # An adjoint einsum can neither write a diagonal nor broadcast.
    *operands, result = _split_subscripts(call)
    return all(
        len(set(subscripts)) == len(subscripts) and set(subscripts) <= {*other, *result}
        for subscripts, other in (operands, operands[::-1])
    )


def is_view(program: Program) -> bool:
    """Whether the program's only output is its only input under another shape."""
    values = [statement.value for statement in program.statements]
    is_reshape = len(values) == 1 and isinstance(values[0], ExternCall) and values[0].operation == "regroup"
    return is_reshape and sum(len(operand.parts) for operand in program.inputs) == 1
