"""Selecting the pictures of a model."""

from __future__ import annotations

from commutant_compiler.basis.finite import OrbitBasis
from commutant_compiler.basis.ordered import OrderedBasis
from commutant_compiler.explain.chart import build_chart
from commutant_compiler.explain.explanation import Explanation
from commutant_compiler.explain.finite import FiniteGroupSummary
from commutant_compiler.explain.plots.diagrams import draw_partition_diagrams
from commutant_compiler.explain.plots.layers import draw_layers
from commutant_compiler.explain.plots.orbits import draw_orbits
from commutant_compiler.explain.plots.picture import Picture
from commutant_compiler.explain.plots.sharing import draw_weight_sharing
from commutant_compiler.types.groups import Finite


def draw_pictures(explanation: Explanation) -> list[Picture]:
    pictures = [draw_layers(explanation.title, build_chart(explanation.graph))]
    pictures += [draw_orbits(details) for details in explanation.finite_groups]
    for axis, factor in explanation.graph.group.factors:
        for name, candidate in factor.candidates if isinstance(factor, Finite) else ():
            pictures.append(draw_orbits(FiniteGroupSummary(axis, candidate), name))
    for basis in dict.fromkeys(node.basis for node in explanation.graph.nodes if node.basis):
        if isinstance(basis.partitions, OrderedBasis):  # neither picture shows comparisons
            continue
        if basis.partitions.size > 1:
            pictures.append(draw_partition_diagrams(basis.partitions))
        # Other bases combine orbits, so their weights are not entries of the matrix.
        if basis.size > 1 and all(isinstance(part, OrbitBasis) for part in basis.finite):
            pictures.append(draw_weight_sharing(basis))
    return pictures
