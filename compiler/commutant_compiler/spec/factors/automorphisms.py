"""The symmetries of a graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from commutant_compiler.spec.factors.kind import FactorKind
from commutant_compiler.spec.graphs import GraphName, GraphSpec, parse_graph, serialize_graph
from commutant_compiler.types.graphs import find_automorphisms
from commutant_compiler.types.groups import Finite


def _parse_automorphisms(value: object, directory: Path | None) -> tuple[Finite, Any]:
    graph = parse_graph(value, directory)
    return find_automorphisms(graph), serialize_graph(graph)


AUTOMORPHISMS = FactorKind(
    "automorphisms", GraphName | GraphSpec, "The symmetries of this graph.", _parse_automorphisms
)
