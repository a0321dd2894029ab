"""Mixing along the finite axes of a layer, with one `MixingStrategy` for each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np

from commutant_compiler.basis.linear import LinearBasis
from commutant_compiler.ir.algebra import add, mul, reduce_sum, where
from commutant_compiler.ir.nodes import (
    ConstantArray,
    Dim,
    DimKind,
    Expr,
    ExternCall,
    Index,
    IndexTable,
    InTable,
    Load,
    Subscript,
    Tensor,
    create_fresh_name,
)
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.mixing_strategies import BasisTransform, MixingStrategy, Shape

# The indices over each finite axis, in order.
Points = dict[str, tuple[Index, ...]]


def group_static_indices(indices: Iterable[Index]) -> Points:
    points: Points = defaultdict(tuple)
    for index in indices:
        if index.dim.kind == DimKind.STATIC:
            points[index.dim.name] += (index,)
    return points


def load_at_points(tensor: Tensor, points: Points, others: Iterable[Subscript]) -> Load:
    """The tensor at `points` along its finite axes, and at `others` along the rest."""
    along, rest = {axis: iter(indices) for axis, indices in points.items()}, iter(others)
    return tensor[tuple(next(along[dim.name] if dim.kind == DimKind.STATIC else rest) for dim in tensor.dims)]


def _get_other_indices(tensor: Tensor) -> tuple[Index, ...]:
    return tuple(index for index in tensor.indices if index.dim.kind != DimKind.STATIC)


def _create_dims(axis: str, shape: Shape) -> tuple[Dim, ...]:
    return tuple(Dim(DimKind.STATIC, size, axis) for size in shape)


def _create_indices(axis: str, shape: Shape, used_names: set[str]) -> tuple[Index, ...]:
    return tuple(
        Index(create_fresh_name(DimKind.STATIC, used_names), dim) for dim in _create_dims(axis, shape)
    )


class FiniteMixing:
    """With no finite axis, it adds nothing to a program."""

    def __init__(self, builder: Builder, basis: LinearBasis, strategies: tuple[MixingStrategy, ...]) -> None:
        self._builder = builder
        self._strategies = {
            part.axis: strategy for part, strategy in zip(basis.finite, strategies, strict=True)
        }
        self._constants: dict[tuple[ConstantArray, tuple[Dim, ...]], Tensor] = {}

    @property
    def weight_dims(self) -> tuple[Dim, ...]:
        """The finite dimensions of the layer's own weights."""
        shapes = {
            axis: m.weighting[0].old if m.weighting else m.weights for axis, m in self._strategies.items()
        }
        return tuple(dim for axis, shape in shapes.items() for dim in _create_dims(axis, shape))

    def transform_input(self, tensor: Tensor) -> Tensor:
        """An input in the coordinates in which it is mixed."""
        return self._apply_transforms(tensor, self._list_transforms("analysis"), "analysed")

    def transform_weight(self, weight: Tensor) -> Tensor:
        return self._apply_transforms(weight, self._list_transforms("weighting"), "filter")

    def transform_output(self, target: Tensor, mix: Callable[[Tensor], list[Expr]]) -> list[Expr]:
        """Terms of `target`. `mix` gives the terms of a tensor like it, in the coordinates of the mixing."""
        transforms = self._list_transforms("synthesis")
        if not transforms:
            return mix(target)
        points = {axis: _create_dims(axis, strategy.outputs) for axis, strategy in self._strategies.items()}
        mixed = self._create_tensor("modes", target, points)
        self._builder.define(mixed, add(*mix(mixed)))
        axis, last = transforms[-1]
        if last.operation:
            mixed = self._apply_transforms(mixed, transforms, "synthesised")
            return [load_at_points(mixed, group_static_indices(target.indices), _get_other_indices(target))]
        return [
            self._build_transform(
                self._apply_transforms(mixed, transforms[:-1], "synthesised"), axis, last, target
            )
        ]

    def contract(
        self, target: Tensor, summed: tuple[Index, ...], product: Callable[[Points, Points], Expr]
    ) -> Expr:
        """The sum of `product(input points, weight points)` over `summed`, and over the connected points."""
        used_names = {index.name for index in (*target.indices, *summed)}
        outputs, inputs, weights = group_static_indices(target.indices), {}, {}
        columns: tuple[Index, ...] = ()
        for axis, strategy in self._strategies.items():
            inputs[axis] = _create_indices(axis, strategy.inputs, used_names)
            weights[axis] = (
                _create_indices(axis, strategy.weights, used_names)
                if strategy.rows
                else outputs[axis] + inputs[axis]
            )
            columns += outputs[axis] + inputs[axis] + weights[axis] if strategy.rows else ()
        inner = dict.fromkeys(index for axis in inputs for index in inputs[axis] + weights[axis])
        conditions = [InTable(self._table, columns)] if columns else []
        points = (index for index in inner if index not in target.indices)
        return reduce_sum((*points, *summed), where(conditions, product(inputs, weights)))

    @cached_property
    def _table(self) -> IndexTable:
        tabled = {axis: strategy for axis, strategy in self._strategies.items() if strategy.rows}
        dims = [_create_dims(axis, (*m.outputs, *m.inputs, *m.weights)) for axis, m in tabled.items()]
        tables = [strategy.rows for strategy in tabled.values() if strategy.rows]
        data = ConstantArray(
            " with ".join(table.key for table in tables), partial(_compute_cartesian_product, tables)
        )
        count = math.prod(strategy.row_count for strategy in tabled.values())
        return IndexTable(self._builder.tensor("meets", ()).name, sum(dims, ()), data, count)

    def _list_transforms(self, side: str) -> list[tuple[str, BasisTransform]]:
        return [
            (axis, transform)
            for axis, strategy in self._strategies.items()
            for transform in getattr(strategy, side)
        ]

    def _create_tensor(self, name: str, template: Tensor, points: dict[str, tuple[Dim, ...]]) -> Tensor:
        """A tensor shaped like `template`, with `points` as its finite dimensions."""
        dims = [index.dim for index in _get_other_indices(template)]
        position = sum(dim.size is None for dim in dims)
        finite = (dim for axis in self._strategies for dim in points.get(axis, ()))
        return self._builder.tensor(name, (*dims[:position], *finite, *dims[position:]))

    def _apply_transforms(
        self, tensor: Tensor, transforms: list[tuple[str, BasisTransform]], name: str
    ) -> Tensor:
        for axis, transform in transforms:
            points = {
                a: tuple(i.dim for i in indices)
                for a, indices in group_static_indices(tensor.indices).items()
            }
            axis_items = points.get(axis, ())
            points[axis] = (
                axis_items[: transform.start]
                + _create_dims(axis, transform.new)
                + axis_items[transform.start + len(transform.old) :]
            )
            if transform.operation:
                (position,) = (
                    tensor.indices.index(index) for index in group_static_indices(tensor.indices)[axis]
                )
                dims = (*tensor.dims[:position], *points[axis], *tensor.dims[position + 1 :])
                result = self._builder.tensor(name, dims)
                value: Expr = ExternCall(transform.operation, (tensor[tensor.indices],), (position,))
            else:
                result = self._create_tensor(name, tensor, points)
                value = self._build_transform(tensor, axis, transform, result)
            tensor = self._builder.define(result, value)
        return tensor

    def _build_transform(self, source: Tensor, axis: str, transform: BasisTransform, target: Tensor) -> Expr:
        """The transform of `source`, in terms of the target's indices."""
        points = group_static_indices(target.indices)
        axis_items, end = points[axis], transform.start + len(transform.new)
        new = axis_items[transform.start : end]
        elementwise = transform.old == transform.new and not (transform.matrix or transform.moves)
        shared = len(new) if elementwise else transform.shared
        summed = _create_indices(axis, transform.old[shared:], {index.name for index in target.indices})
        old = (*new[:shared], *summed)
        value = load_at_points(
            source,
            points | {axis: axis_items[: transform.start] + old + axis_items[end:]},
            _get_other_indices(target),
        )
        if transform.moves:
            dims = _create_dims(axis, transform.old + transform.new)
            table = IndexTable(
                self._builder.tensor("moves", ()).name, dims, transform.moves, len(transform.moves.array)
            )
            return reduce_sum(summed, where([InTable(table, (*old, *new))], value))
        if transform.matrix:
            return reduce_sum(
                summed, mul(self._load_constant("change", transform.matrix, (*old, *new[shared:])), value)
            )
        scale = transform.diagonal
        return reduce_sum(
            summed,
            mul(
                self._load_constant("shares", scale, old) if isinstance(scale, ConstantArray) else scale,
                value,
            ),
        )

    def _load_constant(self, name: str, data: ConstantArray, indices: tuple[Index, ...]) -> Load:
        dims = tuple(index.dim for index in indices)
        if (data, dims) not in self._constants:
            self._constants[data, dims] = Tensor(self._builder.tensor(name, dims).name, dims, data)
        return self._constants[data, dims][indices]


def _compute_cartesian_product(tables: list[ConstantArray]) -> np.ndarray:
    arrays = [table.array for table in tables]
    choices = np.indices([len(array) for array in arrays], np.int32).reshape(len(arrays), -1)
    return np.hstack([array[chosen] for array, chosen in zip(arrays, choices, strict=True)], dtype=np.int64)
