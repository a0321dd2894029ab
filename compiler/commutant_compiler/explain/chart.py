"""A model's layers as the rows of a flow chart, folded as its spec is.

A repeat shows its first iteration, and a block its first use. Layers that are compiled together share a row.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from commutant_compiler.explain.families import describe_family_maps
from commutant_compiler.explain.formatting import format_count
from commutant_compiler.frontend.model import ModelGraph, Node, Position, Value
from commutant_compiler.types.tensors import TensorType

Nesting = tuple[Position, ...]


@dataclass
class ChartRow:
    label: str
    type: TensorType  # of its result
    is_input: bool = False
    frames: Nesting = ()  # the repeats and blocks around it
    notes: list[str] = field(default_factory=list)
    sources: set[int] = field(default_factory=set)  # the earlier rows that it reads


def build_chart(graph: ModelGraph) -> list[ChartRow]:
    rows = [ChartRow(name, value_type, is_input=True) for name, value_type in graph.inputs.items()]
    row_of = {Value(number, row.type): number for number, row in enumerate(rows)}
    steps = {node: step for step in graph.steps for node in step.nodes}
    first_uses: dict[str, Nesting] = {}
    entries: dict[object, int] = {}
    drawn: dict[object, Node] = {}
    previous = None
    for node in graph.nodes:
        entry = _find_displayed_entry(node.nesting, first_uses)
        key = entry or node  # a layer that the compiler added has no entry
        if key not in entries:
            folded = entry[-1].block if entry else None
            fused = node in steps and previous in steps[node].nodes and not rows[-1].is_input
            if fused and not folded and rows[-1].frames == entry[:-1]:
                rows[-1].label += f", {node.kind}"
            else:
                rows.append(ChartRow(folded or node.kind, node.type, frames=entry[:-1]))
            rows[-1].notes += ["the block above"] if folded else _build_notes(graph, node)
            entries[key], previous = len(rows) - 1, None if folded else node
        number = row_of[node.output] = entries[key]
        if drawn.setdefault(node.nesting or node, node) is node:
            rows[number].type = node.type
            rows[number].sources |= {row_of[value] for value in node.inputs} - {number}
    for name, value in graph.results.items():
        rows[row_of[value]].notes.append("output" if len(graph.results) == 1 else f"output {name}")
    return rows


def _find_displayed_entry(nesting: Nesting, first_uses: dict[str, Nesting]) -> Nesting:
    """Return `nesting`, or its prefix that ends at a block which has been displayed before."""
    for depth, position in enumerate(nesting, start=1):
        use = nesting[:depth]
        if position.block is not None and first_uses.setdefault(position.block, use) != use:
            return use
    return nesting


def _build_notes(graph: ModelGraph, node: Node) -> list[str]:
    if on_families := describe_family_maps(graph.group, node):
        return [format_count(len(on_families.weights), "map")]
    if node.basis:
        return [format_count(node.basis.size, "map")]
    equation = getattr(node.layer, "equation", None)
    return [equation] if equation else []
