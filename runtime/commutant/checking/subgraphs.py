"""Checking values and layers on families of subgraphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from commutant.checking.burnside import count_equivariant_maps
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.subgraphs.search import Sets, Subgraphs
from commutant.subgraphs.tables import FamilyTables
from commutant.subgraphs.transform import SubgraphFinder
from commutant_compiler.ir.nodes import BATCH, Program
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.ptensors import MessageLowering, Messages, create_index_set_dim
from commutant_compiler.types.families import Family, Pairs, Tuples
from commutant_compiler.types.groups import Group, Symmetric
from commutant_compiler.types.index_sets import get_node_axis
from commutant_compiler.types.tensors import TensorType

# How many vertices two domains share, and how many more the source has, and the target.
Shape = tuple[int, int, int]
REGIONS = Group(tuple((region, Symmetric()) for region in ("overlap", "source", "target")))


def is_on_subgraphs(group: Group, value: TensorType) -> bool:
    return any(isinstance(group[axis], Tuples) for axis in value.axes)


def get_folded_type(group: Group, value: TensorType) -> TensorType:
    return TensorType((get_node_axis(group),), value.channels)


def fold_onto_nodes(
    group: Group, axis: str, rows: torch.Tensor, arguments: Mapping[str, Any]
) -> torch.Tensor:
    """A value on subgraphs as one on the nodes, where the result is independent of the search order.

    Each row goes to the nodes of its domain, and with another weight to the node at each of its indices.
    """
    tuples = group[axis]
    assert isinstance(tuples, Tuples) and isinstance(tuples.domains, Family)
    subgraphs = SubgraphFinder(group).search(SimpleNamespace(**arguments), arguments["sizes"])
    sets = subgraphs.get_domains(tuples.domains)
    domains = np.split(sets.members, sets.starts[1:])[:-1]
    tuples_by_row = [
        (domain, vertex_tuple)
        for domain in domains
        for vertex_tuple in itertools.product(domain, repeat=tuples.order)
    ]
    fold = np.zeros((subgraphs.nodes, len(tuples_by_row)))
    for row, (domain, vertex_tuple) in enumerate(tuples_by_row):
        fold[domain, row] = 1
        for index, vertex in enumerate(vertex_tuple):
            fold[vertex, row] += 3 ** (index + 1)
    return torch.from_numpy(fold).to(rows) @ rows


def list_probe_shapes(messages: Messages) -> list[Shape]:
    """Pairs that are large enough to distinguish all the maps that the layer should have."""
    orders, pairs = (messages.in_order, messages.out_order), messages.pairs
    indices = max(sum(orders), 1)
    if not pairs:
        return [(indices, 0, 0)]
    if not pairs.nested:
        return [(indices, *orders)]
    shapes = []
    for inner, outer, direction in (
        (messages.source, messages.target, 1),
        (messages.target, messages.source, -1),
    ):
        min_size, max_size = max(inner.least, pairs.least), min(inner.greatest, outer.greatest)
        if inner.kind == outer.kind == "cycles":
            min_size = max(min_size, outer.least)
        for size in range(min_size, min(max(indices, min_size), max_size) + 1):
            max_extra = 0 if inner.kind == outer.kind == "cycles" else outer.greatest - size
            source_only, target_only = (0, min(max_extra, orders[::direction][1]))[::direction]
            shapes.append((min(size, indices), source_only, target_only))
    shapes = list(dict.fromkeys(shapes))
    return [s for s in shapes if not any(o != s and min(np.subtract(o, s)) >= 0 for o in shapes)]


def count_orbits(messages: Messages, shape: Shape) -> int:
    """The orbits on (source indices, target indices) of the permutations that preserve both domains."""
    lengths = dict(zip(REGIONS.axes, shape, strict=True))
    return sum(
        count_equivariant_maps(REGIONS, read, written, lengths)
        for read in itertools.product(("overlap", "source"), repeat=messages.in_order)
        for written in itertools.product(("overlap", "target"), repeat=messages.out_order)
        if all(lengths[region] for region in read + written)
    )


def build_probe_program(
    messages: Messages, shapes: list[Shape], probes: int
) -> tuple[Program, Extents, AuxiliaryInputs]:
    """The layer's maps on one separate pair of each shape, with at least `probes` weights for each."""
    sources, targets, nodes = [], [], 0
    for shared, source_only, target_only in shapes:
        sources.append(np.arange(nodes, nodes + source_only + shared))
        nodes += source_only + shared + target_only
        targets.append(np.arange(nodes - shared - target_only, nodes)[::-1])
    source = Family("sources", nodes, "paths", 1)
    target = replace(source, name="targets") if messages.pairs else source
    subgraphs = Subgraphs(nodes, {}, {}, {})
    for family, sets in ((target, targets), (source, sources)):
        subgraphs.domains[family.name] = Sets(np.array([len(each) for each in sets]), np.concatenate(sets))

    pairs = messages.pairs and Pairs.of(source, target, 1, False)
    probed = replace(messages, source=source, target=target, pairs=pairs, aggregate="sum", bias=False)
    builder, channels = Builder(Group(())), math.isqrt(probes) + 1
    x = builder.input(
        "x", (BATCH, create_index_set_dim(source.axis(messages.in_order)), create_channel_dim(channels))
    )
    lowering = MessageLowering(builder, probed)
    program = builder.finish(lowering.lower(x, channels))
    extents, tables = {"batch": 1}, AuxiliaryInputs()
    FamilyTables(Group(tuple(lowering.axes.items())), subgraphs).add_to(extents, tables, torch.device("cpu"))
    return program, extents, tables
