"""PyTorch calls on values with named dimensions.

`layout` always lists the indices in scope, in the order in which results should hold them.
"""

from __future__ import annotations

import math
import string
from collections.abc import Iterable, Sequence
from dataclasses import replace

from commutant_compiler.codegen.text import Source, join_with_commas
from commutant_compiler.codegen.torch.values import Layout, TensorCode, format_extent, sort_by_layout
from commutant_compiler.ir.nodes import Condition, Index, IndexEqual


class Operations:
    def __init__(self, source: Source) -> None:
        self.source = source

    def mask_padding(self, value: TensorCode, indices: Iterable[Index], layout: Layout) -> TensorCode:
        masks = [TensorCode(f"valid_{i.dim.name}", (*i.bounded_by, i)) for i in indices if i.dim.ragged]
        if not masks:
            return value
        mask = self.combine(" & ", masks, layout)
        return self.apply("torch.where({}, {}, 0)", [mask, self.tensor(value)], layout)

    def tensor(self, value: TensorCode) -> TensorCode:
        return TensorCode(value.expand(())) if value.number else value

    def apply(self, template: str, values: Sequence[TensorCode], layout: Layout) -> TensorCode:
        indices = collect_indices(values, layout)
        code = template.format(*(value.align(indices) for value in values))
        return TensorCode(
            self.source.assign(code), indices, collect_sources(values), all(v.number for v in values)
        )

    def combine(self, operator: str, values: Sequence[TensorCode], layout: Layout) -> TensorCode:
        return (
            values[0] if len(values) == 1 else self.apply(operator.join(["{}"] * len(values)), values, layout)
        )

    def select_diagonal(
        self, conditions: Sequence[Condition], value: TensorCode, layout: Layout
    ) -> TensorCode:
        masks = []
        for equality in conditions:
            assert isinstance(equality, IndexEqual) and isinstance(equality.right, Index)
            steps = self.source.assign(
                f"torch.arange({format_extent(equality.left.dim)}, device=like.device)"
            )
            masks.append(
                self.combine(
                    " == ",
                    [TensorCode(steps, (equality.left,)), TensorCode(steps, (equality.right,))],
                    layout,
                )
            )
        mask = self.combine(" & ", masks, layout)
        return self.apply("torch.where({}, {}, 0)", [mask, self.tensor(value)], layout)

    def contract(self, factors: Sequence[TensorCode], summed: Layout, layout: Layout) -> TensorCode:
        if not summed:
            return self.combine(" * ", factors, layout)
        *others, right = sorted(
            factors, key=lambda value: any(i.dim.size is None for i in value.indices), reverse=True
        )
        if not others:
            dims = tuple(right.indices.index(index) for index in summed)
            kept = tuple(index for index in right.indices if index not in summed)
            return replace(right, code=self.source.assign(f"{right.code}.sum({dims})"), indices=kept)
        left = self.combine(" * ", others, layout)
        widest = max(len(left.indices), len(right.indices))
        if len(collect_indices(factors, layout)) == widest and any(
            index.dim.size is None for index in summed
        ):
            # The product is no larger than an operand, and `einsum` may add its terms sequentially.
            return self.contract([self.combine(" * ", [left, right], layout)], summed, layout)
        rows = tuple(index for index in left.indices if index not in summed)
        columns = sort_by_layout(set(right.indices) - set(summed), layout)
        inner = left.indices[len(rows) :]
        fixed = all(index.dim.size for index in right.indices)
        if fixed and columns and set(left.indices) & set(right.indices) == set(inner) == set(summed):
            code, indices = _format_matmul(left, right, inner, columns), (*rows, *columns)
        else:
            indices = sort_by_layout((*rows, *columns), layout)
            terms = [
                "".join(string.ascii_letters[layout.index(i)] for i in o)
                for o in (left.indices, right.indices, indices)
            ]
            code = f'contract_in_blocks("{terms[0]},{terms[1]}->{terms[2]}", {left.code}, {right.code})'
        return TensorCode(self.source.assign(code), indices, collect_sources(factors))

    def largest(
        self, value: TensorCode, over: Layout, layout: Layout, counts: TensorCode | None = None
    ) -> TensorCode:
        """`amax` divides the gradient among ties. Padding is excluded, and an empty range gives zero."""
        kept = sort_by_layout(
            {*value.indices, *(i for index in over for i in index.bounded_by)} - set(over), layout
        )
        value = TensorCode(value.expand((*kept, *over)), (*kept, *over), value.sources)
        valid_mask = self.mask_padding(TensorCode("like.new_ones([])"), over, layout)
        candidates = self.apply("torch.where({} > 0, {}, -torch.inf)", [valid_mask, value], (*kept, *over))
        flat = self.source.assign(f"{candidates.code}.flatten({len(kept)})")
        maximum = self.source.assign(f"{flat}.amax(-1) if {flat}.shape[-1] else {flat}.sum(-1)")
        if counts:
            weights = self.mask_padding(self.tensor(counts), over, layout).expand((*kept, *over))
            maximum = self._divide_gradient_by_counts(f"{weights}.flatten({len(kept)})", flat, maximum)
        result = TensorCode(maximum, kept, value.sources)
        if not valid_mask.indices:
            return result
        valid_count = self.contract(
            [valid_mask], sort_by_layout(set(valid_mask.indices) & set(over), layout), layout
        )
        if not counts:
            # The padding ties with a maximum of -inf. This factor keeps the value and restores the gradient.
            padded_count = " * ".join(
                format_extent(index.dim) for index in over if index in valid_mask.indices
            )
            scale = f"torch.where({{0}} == -torch.inf, {padded_count} / {{1}}.clamp(min=1), 1)"
            result = self.apply(f"{{0}} * {scale}", [result, valid_count], layout)
        return self.apply("torch.where({} > 0, {}, 0)", [valid_count, result], layout)

    def _divide_gradient_by_counts(self, counts: str, candidates: str, maximum: str) -> str:
        """`maximum`, with its gradient divided among the tied candidates in proportion to their counts."""
        assign = self.source.assign
        tied = assign(f"torch.where({candidates} < {maximum}.unsqueeze(-1), 0, {counts})")
        finite_maximum = assign(f"{maximum}.detach().nan_to_num(0, 0, 0)")
        excess = assign(f"torch.where({tied} > 0, {candidates} - {finite_maximum}.unsqueeze(-1), 0)")
        tie_count = assign(f"torch.where({maximum}.isnan(), torch.nan, {tied}.sum(-1).clamp(min=1))")
        return assign(f"{finite_maximum} + ({tied} * {excess}).sum(-1) / {tie_count}")


def collect_sources(values: Iterable[TensorCode]) -> frozenset[str]:
    return frozenset().union(*(value.sources for value in values))


def collect_indices(values: Iterable[TensorCode], layout: Layout) -> Layout:
    return sort_by_layout((index for value in values for index in value.indices), layout)


def _format_matmul(left: TensorCode, right: TensorCode, inner: Layout, columns: Layout) -> str:
    depth, width = (math.prod(index.dim.extent({}) for index in indices) for indices in (inner, columns))
    matrix = right.align((*inner, *columns)) + (
        f".reshape({depth}, {width})" if len(right.indices) > 2 else ""
    )
    product = f"multiply_rows({left.code}{f'.flatten(-{len(inner)})' if len(inner) > 1 else ''}, {matrix})"
    return (
        product
        if len(columns) == 1
        else f"({product}).unflatten(-1, [{join_with_commas(format_extent(i.dim) for i in columns)}])"
    )
