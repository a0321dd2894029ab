"""PyTorch source for each external call."""

from __future__ import annotations

import string
from collections.abc import Callable

from commutant_compiler.ir.nodes import ExternCall, Tensor


def _emit_view(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """The options are the number of dimensions to keep, then the sizes that the others become."""
    leading_count, *sizes = operation.options
    return f"{operands[0]}.reshape(*{operands[0]}.shape[:{leading_count}], *{sizes})"


def _emit_einsum(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """The options number the indices of each operand in turn, and then those of the result."""
    letters = (string.ascii_letters[number] for number in operation.options)
    tensors = (*(load.tensor for load in operation.operands), result)
    *terms, output = ("".join(next(letters) for _ in tensor.dims) for tensor in tensors)
    return f'torch.einsum("{",".join(terms)}->{output}", {", ".join(operands)})'


def _format_fft(
    operation: ExternCall, operand: str, transform: str = "fft", length: int | None = None
) -> str:
    """A transform along the dimension that the options name. PyTorch has none in half precision."""
    wide = f"{operand}.to(torch.promote_types({operand}.dtype, torch.float32))"
    return f"torch.fft.{transform}({wide}, {length}, {operation.options[0]})"


def _emit_hartley(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """The Fourier transform's real part minus its imaginary part. `torch.fft` rejects an empty tensor."""
    (x,) = operands
    parts = f"torch.view_as_real({_format_fft(operation, x)}).unbind(-1)"
    return f"torch.sub(*{parts}).to({x}.dtype).contiguous() if {x}.numel() else {x}.clone()"


def _emit_fourier(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """The Fourier transform's real parts, then its imaginary parts."""
    (x,) = operands
    parts = f"torch.view_as_real({_format_fft(operation, x)}).unbind(-1)"
    return f"torch.cat({parts}, {operation.options[0]}).to({x}.dtype).contiguous()"


def _emit_even_fourier(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """The Fourier transform, which is real, of the even sequence whose first half is given."""
    (x,) = operands
    length = result.dims[operation.options[0]].size
    return f"{_format_fft(operation, x, 'hfft', length)}.to({x}.dtype).contiguous()"


def _emit_fourier_adjoint(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """The real part of the transform of the conjugate, whose real and imaginary parts are given."""
    (x,), dim = operands, operation.options[0]
    real, imaginary = (f"{_format_fft(operation, f'{x}.chunk(2, {dim})[{half}]')}" for half in range(2))
    return f"({real}.real + {imaginary}.imag).to({x}.dtype).contiguous()"


def _emit_even_fourier_adjoint(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """The cosine sums of the first half. An entry that represents two of the even sequence counts twice."""
    (x,), dim = operands, operation.options[0]
    length, trailing = operation.operands[0].tensor.dims[dim].size, len(result.dims) - dim - 1
    counts = f"(2 * torch.arange({result.dims[dim].size}, device={x}.device) % {length} > 0) + 1"
    sums = f"{_format_fft(operation, x, 'rfft')}.real * ({counts}).view(-1, *[1] * {trailing})"
    return f"({sums}).to({x}.dtype).contiguous()"


def _emit_library_call(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    """A call of the library function of the same name. The options are one number, as a fraction."""
    numerator, denominator = operation.options
    return f"{operation.operation}({operands[0]}, {numerator / denominator!r})"


def _emit_check(operation: ExternCall, result: Tensor, operands: list[str]) -> str:
    return f"{operation.operation}({', '.join(operands)})"


# From (the operation, its result, its operands' source text) to an expression that may use `torch`.
EXTERN_EMITTERS: dict[str, Callable[[ExternCall, Tensor, list[str]], str]] = {
    "regroup": _emit_view,
    "einsum": _emit_einsum,
    "hartley": _emit_hartley,
    "fourier": _emit_fourier,
    "fourier_adjoint": _emit_fourier_adjoint,
    "even_fourier": _emit_even_fourier,
    "even_fourier_adjoint": _emit_even_fourier_adjoint,
    "pseudo_inverse": _emit_library_call,
    "with_entropy": _emit_library_call,
    "check_degrees": _emit_check,
}
