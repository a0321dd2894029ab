"""The basis of a bilinear layer: the linear maps from the outer product of two tensors, or the cheap ones."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from commutant_compiler.basis.linear import LinearBasis, build_linear_basis
from commutant_compiler.basis.ordered import find_ordered_axes
from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Axes, Group, cache_per_group

MAX_TERMS = 5_000


@dataclass(frozen=True)
class BilinearBasis(LinearBasis):
    """The first `left_order` of its `in_axes` are the first operand's. `dropped` ones exceed `max_cost`."""

    left_order: int = 0
    dropped: int = 0

    @property
    def complete_size(self) -> int:
        return (self.partitions.size + self.dropped) * math.prod(part.size for part in self.finite)

    def find_product_axes(self, blocks: tuple[int, ...], kept: tuple[int, ...]) -> Axes:
        """The dynamic axes that a term's product loops over, once each operand has pooled its own."""
        split = len(self.group.select_dynamic_axes(self.in_axes[: self.left_order]))
        looped = set(blocks[:split]).intersection(blocks[split:]).union(set(kept) & set(blocks))
        return tuple(self.partitions.in_axes[blocks.index(block)] for block in sorted(looped))


@cache_per_group
def build_bilinear_basis(
    group: Group, left: Axes, right: Axes, out: Axes, max_cost: int | None
) -> BilinearBasis:
    """`max_cost` limits the number of indices that a product loops over. The terms keep their order."""
    if ordered := find_ordered_axes(group, left + right + out, ()):
        raise SpecError(
            f"'bilinear' has no basis along the ordered axis {ordered[0][0]!r}",
            "Write the products that you need with `contract`, and follow it with `linear`.",
        )
    complete = build_linear_basis(group, left + right, out)
    basis = BilinearBasis(group, complete.in_axes, out, complete.partitions, complete.finite, len(left))
    levels = []
    for level in complete.partitions.levels:
        pools = tuple(
            pool
            for pool in level.pools
            if max_cost is None or len(basis.find_product_axes(pool.blocks, pool.kept)) <= max_cost
        )
        levels += [replace(level, pools=pools)] if pools else []
    partitions = replace(complete.partitions, levels=tuple(levels))
    if partitions.size > MAX_TERMS:
        raise SpecError(
            f"the bilinear basis has {partitions.size:,} partitions, past the limit of {MAX_TERMS:,}",
            "Lower 'max_cost' or an order, or write the terms that you need with `contract`.",
        )
    return replace(basis, partitions=partitions, dropped=complete.partitions.size - partitions.size)
