"""The maps of a `linear` layer on families of subgraphs, and the axes that those bring."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from commutant_compiler.basis.ptensors import MapFactor
from commutant_compiler.explain.finite import get_complete_basis_size
from commutant_compiler.explain.formulas import ALPHABETS, Formula, iter_bias_formulas, iter_weight_formulas
from commutant_compiler.frontend.model import Node
from commutant_compiler.layers.subgraph.linear import MessageLinear, TemplateLinear
from commutant_compiler.lowering.ptensors import Messages
from commutant_compiler.lowering.templates import TemplateMaps
from commutant_compiler.types.groups import Group


@dataclass(frozen=True)
class FamilyMaps:
    """There is a formula for each row of the weights, and of the biases."""

    summary: str
    weights: tuple[Formula, ...]
    biases: tuple[Formula, ...]
    complete_size: int | None


def describe_family_maps(group: Group, node: Node) -> FamilyMaps | None:
    layer, inputs = node.layer, tuple(value.type for value in node.inputs)
    if isinstance(layer, MessageLinear):
        return _describe_messages(layer.messages(group, inputs))
    if isinstance(layer, TemplateLinear):
        return _describe_templates(layer.build_templates(group, inputs), layer)
    return None


def _describe_messages(messages: Messages) -> FamilyMaps:
    basis, summary = messages.basis, "within each subgraph"
    if messages.pairs:
        sites = ", ".join(sorted(set(messages.sites)))
        summary = f"{messages.aggregate} over the sources in {messages.pairs.name}; mixed on the {sites}"
    weights = tuple(_build_formula(*factors, messages) for factors in basis)
    biases = tuple(
        replace(_build_formula(MapFactor(0, 0, ()), factor, messages), inputs=None, notes=())
        for factor in basis.bias
    )
    return FamilyMaps(summary, weights, biases if messages.bias else (), basis.size)


def _build_formula(pool: MapFactor, broadcast: MapFactor, messages: Messages) -> Formula:
    letters = iter(ALPHABETS[0])
    written = [next(letters) for _ in set(broadcast.blocks)]
    read = written[: pool.copied] + [next(letters) for _ in range(pool.copied, len(set(pool.blocks)))]
    ranges = {
        "the overlap": written[: broadcast.shared] + read[pool.copied : pool.shared],
        "the target": written[broadcast.shared :],
        "the source": read[pool.shared :],
    }
    notes = (f"{', '.join(indices)} in {where}" for where, indices in ranges.items() if indices)
    return Formula(
        tuple(written[block] for block in broadcast.blocks),
        tuple(read[block] for block in pool.blocks),
        messages.reduce,
        tuple(read[pool.copied :]),
        notes=tuple(notes) if messages.pairs else (),
    )


def _describe_templates(templates: tuple[TemplateMaps, ...], layer: TemplateLinear) -> FamilyMaps:
    def add_size_note(formulas: Iterator[Formula], size: int) -> list[Formula]:
        return [replace(formula, notes=(*formula.notes, f"on {size} nodes")) for formula in formulas]

    weights = [
        f
        for maps in templates
        for f in add_size_note(iter_weight_formulas(maps.basis, layer.get_linear_reduction()), maps.size)
    ]
    biases = [
        f
        for maps in templates
        for f in add_size_note(iter_bias_formulas(maps.basis, layer.get_linear_reduction()), maps.size)
    ]
    counts = ", ".join(f"{maps.basis.size:,} on {maps.size} nodes" for maps in templates)
    complete = [get_complete_basis_size(maps.basis) for maps in templates]
    return FamilyMaps(
        f"{layer.basis} basis within each subgraph: {counts}",
        tuple(weights),
        tuple(biases) if layer.bias else (),
        None if None in complete else sum(filter(None, complete)),
    )
