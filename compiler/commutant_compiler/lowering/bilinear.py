"""A bilinear layer: a linear layer on the operands' outer product, which is pooled but never materialized."""

from __future__ import annotations

from commutant_compiler.basis.bilinear import BilinearBasis
from commutant_compiler.basis.partitions import Pattern
from commutant_compiler.ir.algebra import add, mul, reduce_mean, reduce_sum, scatter
from commutant_compiler.ir.fused_reductions import is_fused_reduction
from commutant_compiler.ir.nodes import BATCH, BATCH_INDEX, Expr, Index, Load, Tensor
from commutant_compiler.ir.ordering import sort_indices
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.linear import Mixing, Reduce, Stack, create_block_indices, create_stack
from commutant_compiler.lowering.named import create_view, store_value


def expand_channel_pairs(builder: Builder, left: Tensor, right: Tensor) -> list[Tensor]:
    """Both operands with a channel for each pair of their channels, the left one's varying slowest."""
    pair = (Index("left", left.dims[-1]), Index("right", right.dims[-1]))
    joined = (create_channel_dim(pair[0].dim.extent({}) * pair[1].dim.extent({})),)
    repeated = []
    for x, channel_index in zip((left, right), pair, strict=True):
        broadcast = store_value(
            builder, "repeated", x[(*x.indices[:-1], channel_index)], (*x.indices[:-1], *pair)
        )
        repeated.append(create_view(builder, broadcast.tensor, x.dims[:-1], joined))
    return repeated


def lower_bilinear(
    builder: Builder, operands: list[Tensor], basis: BilinearBasis, channels: int, reduce: Reduce, bias: bool
) -> Tensor:
    """Add the layer to a program, with the inputs weight [basis, in, out] and bias [bias basis, out]."""
    products = _Products(builder, operands, basis, reduce)
    mixing = Mixing(builder, basis, products.outer.dims[-1], channels, reduce)
    levels = basis.partitions.levels
    weights = mixing.weights("weight", levels)
    for level_index, level in enumerate(levels):
        stack = create_stack(builder, "products", products.outer, level, level.pools)
        stack_indices = tuple(index for index in stack.tensor.indices if index != stack.slot)
        terms = [
            scatter(stack.load_slot(slot), stack_indices, products.pool(p, stack))
            for slot, p in enumerate(level.pools)
        ]
        builder.define(stack.tensor, add(*terms))
        mixing.add(level_index, level, stack, weights[level_index])
    if bias:
        mixing.add_bias()
    return mixing.result()


class _Products:
    def __init__(
        self, builder: Builder, operands: list[Tensor], basis: BilinearBasis, reduce: Reduce
    ) -> None:
        self._builder, self._operands = builder, operands
        self._reduce = reduce_mean if reduce == "mean" else reduce_sum
        width = max((x.dims[-1] for x in operands), key=lambda dim: dim.extent({}))
        self.outer = Tensor("outer", (BATCH, *builder.axis_dims(basis.in_axes), width))  # never materialized
        self._pools: dict[tuple[object, Expr], Tensor] = {}

    def pool(self, pattern: Pattern, stack: Stack) -> Expr:
        """One pool of the outer product, at the stack's indices."""
        index_of = create_block_indices(self.outer, pattern, stack)
        axes = iter(index_of[block] for block in pattern.blocks)
        points = {axis: iter(indices) for axis, indices in stack.points.items()}
        channel = stack.tensor.indices[-1]
        left, right = (
            x[
                (
                    BATCH_INDEX,
                    *(next(points[dim.name] if dim.size else axes) for dim in x.dims[1:-1]),
                    channel if x.dims[-1] == channel.dim else 0,
                )
            ]
            for x in self._operands
        )
        pooled = [index for index in index_of.values() if index not in stack.kept]
        shared = [index for index in pooled if index in left.free & right.free]
        factors = (
            self._pool_operand(x, [i for i in pooled if i in x.free and i not in shared])
            for x in (left, right)
        )
        value = self._reduce(shared, mul(*factors))
        # In a separate statement, a matrix product can be lowered to a matmul call.
        return (
            store_value(self._builder, "product", value)
            if any(map(is_fused_reduction, value.walk()))
            else value
        )

    def _pool_operand(self, x: Load, over: list[Index]) -> Load:
        """An operand pooled over the indices that only it has. Many terms share the result."""
        if not over:
            return x
        value = self._reduce(over, x)
        indices = sort_indices(value.free)
        template = Tensor("pool", tuple(index.dim for index in indices))
        key = template, scatter(template[indices], indices, value)
        if key not in self._pools:
            self._pools[key] = store_value(self._builder, "pool", value).tensor
        return self._pools[key][indices]
