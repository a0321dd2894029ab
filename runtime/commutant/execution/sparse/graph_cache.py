"""The most recently used graphs, for calls that pass tensors instead of a `PreparedGraph`.

A graph is recognized by comparing its content with a private copy. Version counters would miss an edit
through NumPy or `.data`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable

import torch

from commutant.execution.binding.padding import Extents
from commutant.execution.sparse.prepared import PreparedGraph
from commutant.execution.sparse.tables import Indices, TableBuilder
from commutant.execution.torch_compat import disable_tracing_modes

MAX_CACHED_GRAPHS = 16
# Above this total of table entries, only MIN_CACHED_GRAPHS stay, such as a training and a test graph.
MAX_CACHED_ENTRIES = 2**24
MIN_CACHED_GRAPHS = 2

# (key, copy of the indices, graph, entry count), the most recently used first.
_cache: list[tuple[Hashable, Indices, PreparedGraph, int]] = []
_lock = threading.Lock()


def _reset_lock() -> None:
    """The thread that holds the lock during a fork does not exist in the child."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


def get_graph(builder: TableBuilder, indices: Indices, extents: Extents) -> PreparedGraph:
    """`indices` are int64 tensors of the right shapes; `extents` has the axes that they index."""
    key = (*extents.items(), builder.key, next(iter(indices.values())).device, *indices)
    with _lock:
        for position, (cached_key, copies, graph, _) in enumerate(_cache):
            if cached_key == key and all(torch.equal(copy, indices[name]) for name, copy in copies.items()):
                _cache.insert(0, _cache.pop(position))
                return graph
        with disable_tracing_modes():
            extents, tables, copies = builder.build(indices, extents)
        graph = PreparedGraph(extents, tables)
        # Sorted forms and constants, which are added later, are proportional to this.
        entry_count = sum(extents.values()) + sum(map(torch.numel, tables.values()))
        _cache[:] = [(key, copies, graph, entry_count), *_cache[: MAX_CACHED_GRAPHS - 1]]
        while len(_cache) > MIN_CACHED_GRAPHS and sum([entry[3] for entry in _cache]) > MAX_CACHED_ENTRIES:
            _cache.pop()
        return graph


def forget_graphs() -> None:
    """Free the tables that are cached for the most recent graphs."""
    with _lock:
        _cache.clear()
