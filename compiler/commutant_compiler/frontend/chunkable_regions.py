"""Consecutive layer groups that are independent per edge, and so can run in chunks of edges.

Only values derived from rank statistics are considered: their column pairs dominate memory.
"""

from __future__ import annotations

from collections import Counter

from commutant_compiler.frontend.layer_groups import LayerGroup, ProgramGroup
from commutant_compiler.frontend.model import ModelGraph, Value
from commutant_compiler.types.index_sets import get_edge_sets


def _find_row_axis(graph: ModelGraph, step: LayerGroup) -> str | None:
    """Return the edge axis if each output row depends only on the same row of the inputs, else None."""
    axes = step.output.type.axes
    if not isinstance(step, ProgramGroup) or not axes or axes[0] not in get_edge_sets(graph.group):
        return None
    has_other_position = any(axes[0] in value.type.axes[1:] for value in (*step.inputs, step.output))
    lacks_axis = any(value.type.axes[:1] != axes[:1] for value in step.inputs)
    if (
        has_other_position
        or lacks_axis
        or step.statistics
        or step.program().auxiliary_input_names
        or axes[0] in step.pooled_axes
    ):
        return None
    return axes[0]


def find_chunkable_regions(graph: ModelGraph) -> list[tuple[LayerGroup, ...]]:
    """Return the regions. Only the last result of a region is read outside it."""
    counted: set[Value] = set()
    for step in graph.steps:
        if any(value.type.values or value in counted for value in step.inputs):
            counted.add(step.output)
    uses = Counter([*graph.results.values(), *(value for step in graph.steps for value in step.inputs)])
    regions: list[list[LayerGroup]] = []
    axis, internal_uses = None, Counter[Value]()
    for step in reversed(graph.steps):
        row_axis = _find_row_axis(graph, step) if step.output in counted else None
        if row_axis and (row_axis != axis or internal_uses[step.output] < uses[step.output]):
            regions.append([])
            internal_uses.clear()
        if axis := row_axis:
            regions[-1].append(step)
            internal_uses.update(step.inputs)
    return [tuple(reversed(region)) for region in regions if len(region) > 1]
