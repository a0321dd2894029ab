"""Keeps long float32 sums accurate, in values and in gradients.

`torch.sum` is blocked, but `index_add` and narrow matrix products add their terms sequentially.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from commutant.execution.torch_compat import are_functorch_transforms_active, count_dispatch_modes


def gather_rows(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, whose gradient is an `index_add`."""
    if not torch.is_grad_enabled():
        return x.index_select(dim, index)
    return x.to(get_sum_dtype(x, index)).index_select(dim, index).to(x.dtype)


def get_sum_dtype(x: Tensor, index: Tensor) -> torch.dtype:
    """The dtype for an `index_add` of `x`: float64, unless `index` repeats no value over 32 times."""
    if x.dtype != torch.float32 or x.device.type == "mps":
        return x.dtype
    if torch.compiler.is_compiling() or count_dispatch_modes():
        return torch.float64
    if are_functorch_transforms_active():  # vmap may map over `index`
        return torch.float64
    is_short = index.numel() <= 32 or (index.is_cpu and torch.bincount(index).max().item() <= 32)
    return x.dtype if is_short else torch.float64


def multiply_rows(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`, whose gradient with respect to `matrix` sums over the rows of `x`."""
    if torch.compiler.is_compiling() or not matrix.requires_grad or x.numel() <= 4096 * x.shape[-1]:
        return x @ matrix
    return contract_in_blocks("rd,dc->rc", x.flatten(0, -2), matrix).unflatten(0, x.shape[:-1])


def contract_in_blocks(equation: str, *operands: Tensor) -> Tensor:
    """`einsum`. If the result or a gradient has over 4,096 terms, one index is split into blocks."""
    if torch.compiler.is_compiling() or operands[0].dtype != torch.float32:
        return torch.einsum(equation, *operands)
    *inputs, output = equation.replace("->", ",").split(",")
    lengths = dict(zip("".join(inputs), [length for x in operands for length in x.shape], strict=True))

    def count_terms(letters: Sequence[str]) -> int:
        return lengths[letters[0]] * count_terms(letters[1:]) if letters else 1

    pairs = zip(inputs, operands, strict=True)
    differentiated = [labels for labels, x in pairs if x.requires_grad and torch.is_grad_enabled()]
    smallest = min([output, *differentiated], key=count_terms)
    summed = [letter for letter in lengths if letter not in smallest]
    if count_terms(summed) <= 4096 or not count_terms(smallest):
        return torch.einsum(equation, *operands)
    split_index = max(summed, key=lambda letter: lengths[letter])
    # Blocks have about 256 terms, or more if their partial sums would exceed the largest tensor.
    block_count = min(
        count_terms(summed) // 256, max(map(count_terms, [*inputs, output])) // count_terms(smallest)
    )
    longest = -(-lengths[split_index] // block_count)
    divisors = (length for length in range(longest, longest // 2, -1) if lengths[split_index] % length == 0)
    block_length = next(divisors, longest)  # a divisor needs no padded copy
    block_count = -(-lengths[split_index] // block_length)
    blocked = []
    for labels, x in zip(inputs, operands, strict=True):
        if split_index not in labels:
            blocked.append(x.expand(block_count, *x.shape))
            continue
        dim, padding = labels.index(split_index), block_count * block_length - lengths[split_index]
        x = torch.nn.functional.pad(x, [0, 0] * (x.dim() - 1 - dim) + [0, padding]) if padding else x
        blocked.append(x.unflatten(dim, (block_count, block_length)).movedim(dim, 0))
    result = torch.einsum(f"Z{inputs[0]},Z{inputs[1]}->Z{output}", *blocked)
    if split_index not in output:
        return result.sum(0)
    dim = output.index(split_index)
    return result.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, lengths[split_index])
