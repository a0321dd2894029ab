"""Products of tensors [batch, n, n, channels] in eager PyTorch.

The published layers materialize the n^3 tensor. Processing it row by row keeps the data in cache.
"""

from __future__ import annotations

import torch
from torch import Tensor

HEADS = 4


def _apply_mlp(x: Tensor, first: Tensor, first_bias: Tensor, second: Tensor, second_bias: Tensor) -> Tensor:
    return torch.addmm(second_bias, torch.addmm(first_bias, x, first).relu_(), second)


def ppgn_channels_last(x: Tensor, *weights: Tensor) -> Tensor:
    rows = x.flatten(0, 2)
    left, right = (
        _apply_mlp(rows, *weights[offset : offset + 4]).view_as(x).movedim(3, 1) for offset in (0, 4)
    )
    product = (left.contiguous() @ right.contiguous()).movedim(1, 3).flatten(0, 2)
    (product_weight, input_weight), bias = weights[8].chunk(2), weights[9]
    return torch.addmm(bias, rows, input_weight).addmm(product, product_weight).view_as(x)


def ppgn_channels_first(x: Tensor, *weights: Tensor) -> Tensor:
    """Each perceptron's last matrix product transposes for free, so no tensor is copied."""
    batch, size, _, channels = x.shape
    rows = x.flatten(0, 2)

    def compute_operand(first: Tensor, first_bias: Tensor, second: Tensor, second_bias: Tensor) -> Tensor:
        hidden = torch.addmm(first_bias, rows, first).relu_()
        return torch.addmm(second_bias[:, None], second.T, hidden.T).view(channels * batch, size, size)

    product = torch.bmm(compute_operand(*weights[:4]), compute_operand(*weights[4:8])).view(channels, -1)
    (product_weight, input_weight), bias = weights[8].chunk(2), weights[9]
    return torch.addmm(bias, rows, input_weight).addmm(product.T, product_weight).view_as(x)


def max_plus(left: Tensor, right: Tensor) -> Tensor:
    """`amax` shares the gradient among ties, as equivariance needs. `max` would give it to one of them."""
    return (left[:, :, :, None] + right[:, None]).amax(2)


def max_plus_by_rows(left: Tensor, right: Tensor) -> Tensor:
    return torch.stack([(row[:, :, None] + right).amax(1) for row in left.unbind(1)], 1)


def triangular_attention(query: Tensor, key: Tensor, left: Tensor, right: Tensor) -> Tensor:
    query, key, left, right = (x.unflatten(-1, (HEADS, -1)) for x in (query, key, left, right))
    scores = torch.einsum("bikhd,bkjhd->bikjh", query * query.shape[-1] ** -0.5, key)
    return (scores.softmax(2)[..., None] * left[:, :, :, None] * right[:, None]).sum(2).flatten(-2)


def triangular_attention_by_rows(query: Tensor, key: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """With j last, so that every elementwise pass runs along it."""
    query, key, left, right = (x.unflatten(-1, (HEADS, -1)) for x in (query, key, left, right))
    query, key = query.permute(0, 3, 2, 1, 4), key.permute(0, 3, 1, 4, 2)
    weights = ((query * query.shape[-1] ** -0.5) @ key).softmax(2)  # [batch, head, k, i, j]
    left, right = left.permute(1, 0, 3, 2, 4), right.permute(0, 3, 1, 4, 2).contiguous()
    rows = [
        (weight[:, :, :, None] * value[..., None] * right).sum(2)
        for weight, value in zip(weights.unbind(3), left.unbind(0), strict=True)
    ]
    return torch.stack(rows, 1).permute(0, 1, 4, 2, 3).flatten(-2)
