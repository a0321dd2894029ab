"""Splitting an expression with `Bounded` conditions into slices that have none."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from commutant_compiler.ir.algebra import Renaming, shift_subscript
from commutant_compiler.ir.nodes import Bounded, Expr, Index, Where


@dataclass(frozen=True)
class Slice:
    """`index` ranges over the slice, and `renaming` expresses the sliced index by it."""

    index: Index
    renaming: Renaming


def find_bounds(expr: Expr) -> list[Bounded]:
    conditions = (c for node in expr.walk() if isinstance(node, Where) for c in node.conditions)
    return [condition for condition in conditions if isinstance(condition, Bounded)]


def split_range(index: Index, bounds: Iterable[Bounded]) -> Iterator[Slice]:
    """Consecutive slices that cover the range of `index`. On each, all the `bounds` on it are constant."""
    cuts = {cut for bound in bounds if bound.index == index for cut in (bound.start, bound.stop)}
    for start, stop in itertools.pairwise(sorted({0, *cuts, index.dim.extent({})})):
        local = replace(index, dim=replace(index.dim, size=stop - start))
        yield Slice(local, {index: shift_subscript(local, start, index.dim)})
