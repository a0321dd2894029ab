"""Pool, mix and broadcast, written by hand in PyTorch for each signature.

Small pools come from larger ones, each level is one matrix product, and small broadcasts are folded into
larger ones before they reach the output. The full-size products can be arranged in several ways. Which is
fastest depends on the shape and the device, so each is a variant and the benchmark selects among them.
On the CPU each variant has a counterpart that mixes by 1x1 convolutions, which use oneDNN instead of BLAS.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from benchmarks.baselines.weights import Baseline, Padding, Weights

Products = Callable[[Tensor, Tensor], Tensor]
Orders = Sequence[tuple[int, ...]]


def create_variants(weights: Weights) -> dict[str, Baseline]:
    variants = _SIGNATURES[weights.basis.in_axes, weights.basis.out_axes](weights)
    for name, baseline in list(variants.items()):
        *large, global_weight, bias = baseline.parameters
        if large and global_weight.is_cpu and name != "permuted before":
            filters = [matrix.mT[..., None, None] for matrix in large]
            variants[f"{name}, convolution"] = Baseline(baseline.function, (*filters, global_weight, bias))
    return variants


def mix(x: Tensor, weight: Tensor) -> Tensor:
    """Mix the last axis by a matrix [in, out] or by filters [out, in, 1, 1]."""
    if weight.dim() == 2:
        return x @ weight
    image = x.reshape(x.shape[0], -1, *x.shape[-2:]).permute(0, 3, 1, 2)
    return torch.conv2d(image, weight).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _mix_concatenated(before: Orders, after: Orders, x: Tensor, weight: Tensor) -> Tensor:
    """One product: permuted copies of the input go in side by side; the results are permuted and added."""
    if len(before) > 1:
        x = torch.cat([x.permute(order) for order in before], dim=-1)
    if len(after) == 1:
        return mix(x, weight)
    parts = mix(x, weight).chunk(len(after), dim=-1)
    y = parts[0] + parts[1].permute(after[1])
    for part, order in zip(parts[2:], after[2:], strict=True):
        y += part.permute(order)
    return y


def _permute_then_mix(orders: Orders, x: Tensor, weight: Tensor) -> Tensor:
    """A product for each permuted copy of the input, accumulated by the product itself."""
    first, *others = weight
    y = x.flatten(0, -2) @ first
    for order, matrix in zip(orders[1:], others, strict=True):
        y = torch.addmm(y, x.permute(order).flatten(0, -2), matrix)
    return y.view(*x.shape[:-1], -1)


def _mix_then_permute(orders: Orders, x: Tensor, weight: Tensor) -> Tensor:
    """A product for each permutation, permuted as it is added."""
    first, *others = weight
    y = mix(x, first)
    for order, matrix in zip(orders[1:], others, strict=True):
        y += mix(x, matrix).permute(order)
    return y


def _create_products(weights: Weights, permutations: str, factors: tuple[str, str] | None = None) -> dict:
    """Each arrangement of the full-size terms, with its weight. `factors` multiply to all permutations."""
    identity = permutations.split()[0]

    def get_input_orders(subscripts: str) -> Orders:
        return [
            (0, *(1 + subscript.index(letter) for letter in identity), -1) for subscript in subscripts.split()
        ]

    def get_output_orders(subscripts: str) -> Orders:
        return [
            (0, *(1 + identity.index(letter) for letter in subscript), -1) for subscript in subscripts.split()
        ]

    splits = {"joined inputs": (permutations, identity), "joined outputs": (identity, permutations)}
    if factors:
        splits["joined both"] = factors
    joined = {
        name: (
            partial(_mix_concatenated, get_input_orders(pools), get_output_orders(broadcasts)),
            weights.build_matrix(pools, broadcasts),
        )
        for name, (pools, broadcasts) in splits.items()
    }
    before = torch.stack([weights.get_element(subscript, identity) for subscript in permutations.split()])
    after = torch.stack([weights.get_element(identity, subscript) for subscript in permutations.split()])
    return joined | {
        "permuted before": (partial(_permute_then_mix, get_input_orders(permutations)), before),
        "permuted after": (partial(_mix_then_permute, get_output_orders(permutations)), after),
    }


def _create_baselines(layer: Callable[..., Tensor], products: dict, *small: Tensor) -> dict[str, Baseline]:
    return {
        name: Baseline(partial(layer, function), (full, *small))
        for name, (function, full) in products.items()
    }


def _view_diagonal(x: Tensor, first: int, second: int) -> Tensor:
    """The diagonal replaces axis `first`."""
    return x.diagonal(dim1=first, dim2=second).movedim(-1, first)


def _embed_diagonal(values: Tensor, first: int, second: int) -> Tensor:
    """The adjoint of `_view_diagonal` as a select, which torch.compile fuses with its neighbours."""
    n, expanded = values.shape[first], values.unsqueeze(second)
    shape = [n if axis in (first, second) else 1 for axis in range(expanded.dim())]
    return torch.where(torch.eye(n, dtype=torch.bool, device=values.device).view(shape), expanded, 0)


class _FusingDiagonal(torch.autograd.Function):
    """torch.compile's own gradient of a diagonal fills a full-size tensor with zeros first."""

    @staticmethod
    def forward(context: Any, x: Tensor, first: int, second: int) -> Tensor:
        context.axes = (first, second)
        return _view_diagonal(x, first, second).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _embed_diagonal(gradient, *context.axes), None, None


def _extract_diagonal(x: Tensor, first: int = 1, second: int = 2) -> Tensor:
    if is_compiling():
        return _FusingDiagonal.apply(x, first, second)
    return _view_diagonal(x, first, second).contiguous()


def _compute_mean(x: Tensor, axis: int) -> Tensor:
    # The gradient of `mean` divides the large tensor; that of `sum` is a view.
    return x.sum(axis) / x.shape[axis]


def _add_diagonal(y: Tensor, values: Tensor, first: int = 1, second: int = 2) -> Tensor:
    if is_compiling():
        return y + _embed_diagonal(values, first, second)
    _view_diagonal(y, first, second).add_(values)
    return y


def _apply_one_to_one(x: Tensor, padding: None, full: Tensor, global_weight: Tensor, bias: Tensor) -> Tensor:
    return mix(x, full).add_(torch.addmm(bias, _compute_mean(x, 1), global_weight)[:, None])


def _pool_matrix(x: Tensor, padding: Padding | None) -> tuple[Tensor, Tensor]:
    """The pools "ax xa aa" and "xy xx". The input's padding is zero."""
    counts = padding.counts if padding else x.shape[1]
    node_counts = padding.counts[..., None] if padding else counts
    rows, columns, diagonal = x.sum(2) / node_counts, x.sum(1) / node_counts, _extract_diagonal(x)
    scalars = torch.cat([rows.sum(1), diagonal.sum(1)], dim=-1) / counts
    return torch.cat([rows, columns, diagonal], dim=-1), scalars


def _apply_two_to_two(
    products: Products,
    x: Tensor,
    padding: Padding | None,
    full: Tensor,
    nodes: Tensor,
    global_weight: Tensor,
    bias: Tensor,
) -> Tensor:
    vectors, scalars = _pool_matrix(x, padding)
    rows, columns, diagonal = mix(vectors, nodes).chunk(3, dim=-1)
    everywhere, trace = torch.addmm(bias, scalars, global_weight)[:, None].chunk(2, dim=-1)
    y = products(x, full)
    y += (rows + everywhere)[:, :, None]
    y += columns[:, None]
    y = _add_diagonal(y, diagonal + trace)
    return torch.where(padding.mask, y, 0) if padding else y


def _apply_two_to_one(x: Tensor, padding: None, nodes: Tensor, global_weight: Tensor, bias: Tensor) -> Tensor:
    vectors, scalars = _pool_matrix(x, padding)
    return mix(vectors, nodes).add_(torch.addmm(bias, scalars, global_weight)[:, None])


def _apply_two_to_zero(x: Tensor, padding: Padding | None, global_weight: Tensor, bias: Tensor) -> Tensor:
    counts = padding.counts if padding else x.shape[1]
    scalars = torch.cat([x.sum(2).sum(1) / counts, _extract_diagonal(x).sum(1)], dim=-1) / counts
    return torch.addmm(bias, scalars, global_weight)


def _apply_three_to_three(
    products: Products,
    x: Tensor,
    padding: None,
    full: Tensor,
    pairs: Tensor,
    nodes: Tensor,
    global_weight: Tensor,
    bias: Tensor,
) -> Tensor:
    abx, axb, xab = _compute_mean(x, 3), _compute_mean(x, 2), _compute_mean(x, 1)
    aab, aba, abb = (_extract_diagonal(x, *axes) for axes in ((1, 2), (1, 3), (2, 3)))
    matrices = torch.cat([abx, axb, xab, aab, aba, abb], dim=-1)
    rows, columns = _compute_mean(matrices, 2).chunk(6, dim=-1), _compute_mean(matrices, 1).chunk(6, dim=-1)
    axy, aaa = rows[0], _extract_diagonal(aab)
    vectors = torch.cat([axy, columns[0], columns[1], *rows[3:], *columns[3:], aaa], dim=-1)
    scalars = _compute_mean(torch.cat([axy, *rows[3:], aaa], dim=-1), 1)

    pqr, ppq, pqp, pqq, ppp = torch.addmm(bias, scalars, global_weight)[:, None].chunk(5, dim=-1)
    apq, paq, pqa, aap, apa, app, ppa, pap, paa, aaa = mix(vectors, nodes).chunk(10, dim=-1)
    both_orders = torch.cat([matrices, matrices.transpose(1, 2)], dim=-1)
    abp, apb, pab, aab, aba, abb = mix(both_orders, pairs).chunk(6, dim=-1)
    y = products(x, full)
    y += (abp + (apq + pqr)[:, :, None] + paq[:, None])[:, :, :, None]
    y += (apb + pqa[:, None])[:, :, None]
    y += pab[:, None]
    y = _add_diagonal(y, _add_diagonal(aab + (aap + ppq)[:, :, None] + ppa[:, None], aaa + ppp), 1, 2)
    y = _add_diagonal(y, aba + (apa + pqp)[:, :, None] + pap[:, None], 1, 3)
    return _add_diagonal(y, abb + (app + pqq)[:, :, None] + paa[:, None], 2, 3)


def _apply_relational(
    products: Products,
    x: Tensor,
    padding: None,
    full: Tensor,
    pairs: Tensor,
    node_relations: Tensor,
    nodes: Tensor,
    relations: Tensor,
    global_weight: Tensor,
    bias: Tensor,
) -> Tensor:
    """[n, n, r] to [n, n, r]: a 2->2 layer for each relation, plus one on their mean."""
    rows, columns, diagonal = _compute_mean(x, 2), _compute_mean(x, 1), _extract_diagonal(x)
    vectors = torch.cat([rows, columns, diagonal], dim=-1)
    scalars = _compute_mean(torch.cat([rows, diagonal], dim=-1), 1)
    matrix = _compute_mean(x, 3)

    mixed_scalars = (
        mix(scalars, relations) + torch.addmm(bias, _compute_mean(scalars, 1), global_weight)[:, None]
    )
    mixed_vectors = mix(vectors, node_relations) + mix(_compute_mean(vectors, 2), nodes)[:, :, None]
    everywhere, trace = mixed_scalars[:, None].chunk(2, dim=-1)
    rows, columns, diagonal = mixed_vectors.chunk(3, dim=-1)
    y = products(x, full)
    y += mix(torch.cat([matrix, matrix.transpose(1, 2)], dim=-1), pairs)[:, :, :, None]
    y += (rows + everywhere)[:, :, None]
    y += columns[:, None]
    return _add_diagonal(y, diagonal + trace)


def _create_one_to_one_variants(weights: Weights) -> dict[str, Baseline]:
    parameters = (weights.build_matrix("a", "a"), weights.build_matrix("x", "p"), weights.build_bias("p"))
    return {"default": Baseline(_apply_one_to_one, parameters)}


def _create_two_to_two_variants(weights: Weights) -> dict[str, Baseline]:
    return _create_baselines(
        _apply_two_to_two,
        _create_products(weights, "ab ba"),
        weights.build_matrix("ax xa aa", "ap pa aa"),
        weights.build_matrix("xy xx", "pq pp"),
        weights.build_bias("pq pp"),
    )


def _create_two_to_one_variants(weights: Weights) -> dict[str, Baseline]:
    parameters = (
        weights.build_matrix("ax xa aa", "a"),
        weights.build_matrix("xy xx", "p"),
        weights.build_bias("p"),
    )
    return {"default": Baseline(_apply_two_to_one, parameters)}


def _create_two_to_zero_variants(weights: Weights) -> dict[str, Baseline]:
    return {
        "default": Baseline(_apply_two_to_zero, (weights.build_matrix("xy xx", ""), weights.build_bias("")))
    }


def _create_three_to_three_variants(weights: Weights) -> dict[str, Baseline]:
    return _create_baselines(
        _apply_three_to_three,
        _create_products(weights, "abc acb bac bca cab cba", factors=("abc bca cab", "abc bac")),
        weights.build_matrix("abx axb xab aab aba abb bax bxa xba bba bab baa", "abp apb pab aab aba abb"),
        weights.build_matrix(
            "axy xay xya aax axa axx xxa xax xaa aaa", "apq paq pqa aap apa app ppa pap paa aaa"
        ),
        weights.build_matrix("xyz xxy xyx xyy xxx", "pqr ppq pqp pqq ppp"),
        weights.build_bias("pqr ppq pqp pqq ppp"),
    )


def _create_relational_variants(weights: Weights) -> dict[str, Baseline]:
    return _create_baselines(
        _apply_relational,
        _create_products(weights, "abc bac"),
        weights.build_matrix("abz baz", "abr"),
        weights.build_matrix("axc xac aac", "apc pac aac"),
        weights.build_matrix("axz xaz aaz", "apr par aar"),
        weights.build_matrix("xyc xxc", "pqc ppc"),
        weights.build_matrix("xyz xxz", "pqr ppr"),
        weights.build_bias("pqr ppr"),
    )


_SIGNATURES: dict[tuple[tuple[str, ...], tuple[str, ...]], Callable[[Weights], dict[str, Baseline]]] = {
    (("n",), ("n",)): _create_one_to_one_variants,
    (("n", "n"), ("n", "n")): _create_two_to_two_variants,
    (("n", "n"), ("n",)): _create_two_to_one_variants,
    (("n", "n"), ()): _create_two_to_zero_variants,
    (("n", "n", "n"), ("n", "n", "n")): _create_three_to_three_variants,
    (("n", "n", "r"), ("n", "n", "r")): _create_relational_variants,
}
