"""One store for each slice of a concatenation, so that no kernel tests a `Bounded` condition."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from commutant_compiler.ir.kernels import Kernel, Store
from commutant_compiler.ir.slices import find_bounds, split_range


def slice_stores(kernel: Kernel) -> Kernel:
    return replace(kernel, stores=tuple(part for store in kernel.stores for part in _slice_store(store)))


def _slice_store(store: Store) -> Iterator[Store]:
    if not (bounds := find_bounds(store.value)):
        yield store
        return
    for part in split_range(bounds[0].index, bounds):
        yield from _slice_store(store.renamed(part.renaming))
