"""An explanation as sections of tables, which the text and LaTeX forms print."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import sympy

from commutant_compiler.basis.ordered import OrderedBasis
from commutant_compiler.explain.axes import select_displayed_axes
from commutant_compiler.explain.communication import Communication
from commutant_compiler.explain.comparisons import describe_rank_channels
from commutant_compiler.explain.costs import Cost
from commutant_compiler.explain.explanation import Explanation, LayerSummary
from commutant_compiler.explain.finite import FiniteGroupSummary, get_complete_basis_size, is_spectral
from commutant_compiler.explain.formatting import describe_factor, format_count, format_large_number
from commutant_compiler.explain.formulas import Formula
from commutant_compiler.types.orders import compute_order

# A list longer than MAX_LIST_LENGTH is truncated to TRUNCATED_LENGTH entries.
MAX_LIST_LENGTH, TRUNCATED_LENGTH = 32, 16
MAX_HEADING_NAMES = 3
NOTES = (
    "Row k of a layer's weight is the channel matrix of map k; the layer adds up all maps and the bias. "
    "A map with a repeated output index is zero off that diagonal.",
    "A multiply-add is 2 FLOPs. The counts are of the IR, before a backend's rewrites, and backward gives "
    "the gradient of every input and parameter. Memory is in numbers, 4 bytes each in float32.",
)
COMMUNICATION_NOTE = "These count numbers. A collective's row has the whole tensors that pass through it."
ORBIT_NOTE = "(i,j) ~ (0,2) says that some element of the group takes the points (0,2) to (i,j)."
NOT_COMPUTED = "not computed"

type Cell = str | int | sympy.Expr | Formula


@dataclass(frozen=True)
class ReportTable:
    rows: list[tuple[Cell, ...]]
    header: tuple[str, ...] = ()

    @property
    def numeric(self) -> list[bool]:
        """Whether each column contains counts, and so is right-aligned."""
        return [any(isinstance(cell, int) for cell in column) for column in zip(*self.rows, strict=True)]


@dataclass(frozen=True)
class Section:
    heading: str
    parts: list[ReportTable | str]


def build_outline(explanation: Explanation, everything: bool) -> list[Section]:
    listed: dict[object, str] = {}
    layers = [
        Section(_format_heading(f), list(_describe_layer(f, listed, everything)))
        for f in explanation.distinct_layers
    ]
    sizes = ", ".join(f"{name}={size}" for name, size in explanation.sizes.items())
    totals = ReportTable(
        [("parameters", f"{explanation.parameter_count:,}"), *_build_cost_rows(explanation.cost)]
    )
    return [
        Section(explanation.title, [_build_interface_table(explanation), _build_summary_table(explanation)]),
        *(
            Section(f"Group of axis {f.axis}", list(_describe_finite_group(f, everything)))
            for f in explanation.finite_groups
        ),
        *layers,
        *map(_describe_sharding, explanation.communication),
        Section(f"Whole model{f' at {sizes}' if sizes else ''}", [totals, *NOTES]),
    ]


def _build_interface_table(explanation: Explanation) -> ReportTable:
    graph = explanation.graph
    rows: list[tuple[Cell, ...]] = []
    rows += [
        ("axis", axis, describe_factor(factor)) for axis, factor in select_displayed_axes(graph.group).items()
    ]
    rows += [("input", name, str(value_type)) for name, value_type in graph.inputs.items()]
    rows += [("output", name, str(value_type)) for name, value_type in graph.outputs.items()]
    return ReportTable(rows)


def _build_summary_table(explanation: Explanation) -> ReportTable:
    remarks = explanation.collect_remarks()
    rows: list[tuple[Cell, ...]] = []
    for node, details in explanation.layers.items():
        counts: tuple[Cell, ...] = (details.basis_size or "", details.parameter_count or "")
        rows.append((node.name, node.kind, str(node.type), *counts, remarks.get(node, "")))
    return ReportTable(rows, ("layer", "kind", "result", "maps", "parameters", ""))


def _describe_finite_group(details: FiniteGroupSummary, everything: bool) -> Iterator[ReportTable | str]:
    rows: list[tuple[Cell, ...]] = [
        ("order", format_large_number(compute_order(details.factor))),
        ("orbits of points", f"{len(details.orbits):,}"),
    ]
    if details.edge_orbits:
        rows.append(("orbits of edges", f"{max(details.edge_orbits) + 1:,}"))
    if details.spectrum:
        merged = (
            "" if details.spectrum.exact else ", found numerically: any very close eigenvalues are merged"
        )
        rows.append(("eigenspaces", f"{len(details.spectrum.eigenvalues):,}{merged}"))
    yield ReportTable(rows)

    counts: list[tuple[Cell, ...]] = [
        (f"{count.order} -> {count.order}", count.complete or NOT_COMPUTED, *filter(None, [count.spectral]))
        for count in details.counts
    ]
    yield ReportTable(counts, ("maps", "complete", "spectral")[: len(counts[0])])
    members = ((_format_points(orbit, everything),) for orbit in details.orbits)
    yield from _enumerate_rows(("orbit", "points"), members, len(details.orbits), everything)
    if details.spectrum:
        values, multiplicities = details.spectrum.eigenvalues, details.spectrum.multiplicities
        spaces = zip((f"{value:.6g}" for value in values), multiplicities, strict=True)
        yield from _enumerate_rows(
            ("projector P", "Laplacian eigenvalue", "multiplicity"), spaces, len(values), everything
        )
    yield ORBIT_NOTE


def _format_points(orbit: list[int], everything: bool) -> str:
    display_count = _count_displayed(len(orbit), everything)
    return ", ".join(map(str, orbit[:display_count])) + (
        f", ... ({len(orbit):,} in all)" if display_count < len(orbit) else ""
    )


def _format_heading(details: LayerSummary) -> str:
    names = [node.name for node in details.nodes]
    if len(names) > MAX_HEADING_NAMES:
        return f"{names[0]} and {len(names) - 1:,} more like it"
    return ", ".join(names)


def _describe_layer(
    details: LayerSummary, listed: dict[object, str], everything: bool
) -> Iterator[ReportTable | str]:
    """`listed` maps each basis that is already printed to the name of its layer."""
    node = details.node
    sources = " and ".join(str(value.type) for value in node.inputs)
    rows: list[tuple[Cell, ...]] = [(node.kind, f"{sources} -> {node.type}")]
    if details.parameter_shapes:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in details.parameter_shapes.items())
        rows.append(("parameters", f"{details.parameter_count:,}: {shapes}"))
    if node.basis and is_spectral(node.basis):
        complete = get_complete_basis_size(node.basis)
        rows.append(
            (
                "spectral basis",
                f"{node.basis.size:,} of the {f'{complete:,} ' if complete else ''}equivariant maps",
            )
        )
    for reduction in details.reductions[1:]:
        rows.append((f"weight_{reduction}", f"the maps that pool, in the same order, with {reduction}"))
    if node.basis and isinstance(node.basis.partitions, OrderedBasis):
        rows += _iter_ordering_rows(node.basis.partitions, details)
    if details.on_families:
        rows.append(("maps", details.on_families.summary))
    yield ReportTable([*rows, *describe_rank_channels(node).items(), *_build_cost_rows(details.cost)])
    if not details.basis_size:
        return
    key = (node.basis or details.on_families, details.reduce, details.bias_size)
    if key in listed:
        yield f"{format_count(details.basis_size, 'map')}, as for {listed[key]}."
        return
    listed[key] = node.name
    yield from _enumerate_rows(
        ("map", ""), zip(details.get_weight_formulas()), details.basis_size, everything
    )
    if details.bias_size:
        yield from _enumerate_rows(
            ("bias", ""), zip(details.get_bias_formulas()), details.bias_size, everything
        )


def _iter_ordering_rows(basis: OrderedBasis, details: LayerSummary) -> Iterator[tuple[Cell, ...]]:
    for axis, ordering in basis.orderings:
        by_key = f"by its {ordering} key, whose one sort is shared by all layers and not counted here"
        yield f"order of {axis}", "by position" if ordering == "position" else by_key
    if details.reduce == "mean":
        matches = getattr(details.node.layer, "mean_over", None) == "matches"
        yield "mean", f"divides by the number of {'terms' if matches else 'all indices, less missing keys'}"


def _describe_sharding(details: Communication) -> Section:
    heading = f"Sharded along {details.axis}, over {details.processes} processes"
    if details.obstacle:
        return Section(heading, [f"Not possible: {details.obstacle}."])
    rows: list[tuple[Cell, ...]] = []
    for name, volumes in (("forward", details.forward), ("backward", details.backward)):
        rows += [(f"{kind.replace('_', '-')}, {name}", size) for kind, size in volumes.items()]
        rows.append((f"sent by each process, {name}", details.sent(volumes)))
    return Section(heading, [ReportTable(rows), COMMUNICATION_NOTE])


def _build_cost_rows(cost: Cost) -> list[tuple[Cell, ...]]:
    return [
        ("FLOPs, forward", cost.forward_flops),
        ("FLOPs, backward", cost.backward_flops),
        ("memory, forward", cost.forward_memory),
        ("memory, kept for backward", cost.saved_memory),
    ]


def _count_displayed(count: int, everything: bool) -> int:
    return count if everything or count <= MAX_LIST_LENGTH else TRUNCATED_LENGTH


def _enumerate_rows(
    header: tuple[str, ...], rows: Iterable[tuple[Cell, ...]], count: int, everything: bool
) -> Iterator[ReportTable | str]:
    display_count = _count_displayed(count, everything)
    yield ReportTable(
        [(number, *row) for number, row in enumerate(itertools.islice(rows, display_count))], header
    )
    if display_count < count:
        yield f"... and {count - display_count:,} more; --all lists them."
