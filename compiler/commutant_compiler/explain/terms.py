"""The terms of a bilinear layer as formulas, each with its cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from commutant_compiler.basis.bilinear import BilinearBasis
from commutant_compiler.explain.formulas import Formula, iter_weight_formulas


def iter_term_formulas(basis: BilinearBasis, reduce: str) -> Iterator[Formula]:
    """Yield one formula per row of the layer's weight, in order."""
    costs = (cost for cost in _iter_partition_costs(basis) for _ in range(math.prod(basis.shape[1:])))
    for formula, cost in zip(iter_weight_formulas(basis, reduce), costs, strict=True):
        yield replace(formula, left_order=basis.left_order, notes=(*formula.notes, f"cost {cost}"))


def _iter_partition_costs(basis: BilinearBasis) -> Iterator[str]:
    """Yield each partition's multiplication count per channel, such as n^3."""
    for partition in basis.partitions:
        powers = Counter(basis.find_product_axes(partition.inputs, partition.outputs))
        yield " ".join(axis if power == 1 else f"{axis}^{power}" for axis, power in powers.items()) or "1"
