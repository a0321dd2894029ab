"""Finite groups, against reference counts from Burnside's lemma and direct enumeration."""

import json
import math

import networkx as nx
import pytest

from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.explain.json_form import to_json
from commutant_compiler.explain.plots.gallery import draw_pictures
from commutant_compiler.explain.plots.picture import save_pictures
from commutant_compiler.explain.text_form import to_text
from commutant_compiler.frontend.build import build_graph


def create_graph_factor(graph):
    return {"automorphisms": {"edges": [list(edge) for edge in graph.edges]}}


def create_branched_cycle(size):
    return nx.compose(nx.cycle_graph(size), nx.Graph([(0, size)]))


def explain_spec(factor, *layers, order=1):
    spec = {"group": {"v": factor}, "inputs": {"x": {"order": order, "channels": 1}}, "layers": list(layers)}
    return explain_graph(build_graph(spec), "spec")


@pytest.mark.parametrize(
    ("graph", "automorphisms", "eigenspaces", "first_order", "second_order"),
    [
        (nx.cycle_graph(3), 6, 2, 2, 14),
        (nx.cycle_graph(4), 8, 3, 3, 36),
        (nx.cycle_graph(5), 10, 3, 3, 63),
        (nx.cycle_graph(6), 12, 4, 4, 112),
        (nx.star_graph(3), 6, 3, 5, 51),
        (nx.star_graph(4), 24, 3, 5, 52),
        (nx.path_graph(3), 2, 3, 5, 41),
        (nx.complete_graph(5), 120, 2, 2, 15),
        (create_branched_cycle(5), 2, 6, 20, 656),
        (create_branched_cycle(6), 2, 7, 29, 1241),
        (nx.petersen_graph(), 120, 3, 3, 107),
    ],
)
def test_graph_group_orders_and_basis_sizes(graph, automorphisms, eigenspaces, first_order, second_order):
    data = json.loads(
        to_json(explain_spec(create_graph_factor(graph), "linear", {"linear": {"basis": "spectral"}}))
    )
    group, (complete, spectral) = data["finite_groups"]["v"], data["layers"]
    assert group["order"] == automorphisms
    assert (
        len(group["eigenvalues"]) == group["counts"][0]["spectral"] == spectral["basis_size"] == eigenspaces
    )
    assert [count["complete"] for count in group["counts"]] == [first_order, second_order]
    assert complete["basis_size"] == spectral["complete_size"] == first_order
    spaces = zip(group["eigenvalues"], group["multiplicities"], strict=True)
    repeated = [value for value, multiplicity in spaces for _ in range(multiplicity)]
    assert repeated == pytest.approx(nx.laplacian_spectrum(graph), abs=1e-9)


def test_the_text_shows_orbits_and_the_spectral_basis_size():
    text = to_text(
        explain_spec(create_graph_factor(create_branched_cycle(6)), {"linear": {"basis": "spectral"}})
    )
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"order 2", "orbits of points 5", "orbits of edges 4", "1 1, 5", "1 -> 1 29 7"} <= set(lines)
    assert "spectral basis 7 of the 29 equivariant maps" in lines


def test_a_large_group_reports_its_order_and_omits_slow_counts():
    rotation, swap = [*range(1, 200), 0], [1, 0, *range(2, 200)]
    explanation = explain_spec({"generators": [rotation, swap]}, "relu")
    assert f"e+{math.floor(math.log10(math.factorial(200)))}" in to_text(explanation)
    counts = json.loads(to_json(explanation))["finite_groups"]["v"]["counts"]
    assert [count["complete"] for count in counts] == [2, None]


@pytest.mark.parametrize(
    ("factor", "caption"),
    [
        (create_graph_factor(create_branched_cycle(6)), "5 orbits of nodes, 4 of edges"),
        (
            {"automorphisms": {"edges": [[0, 1], [1, 0], [2, 2]], "directed": True}},
            "2 orbits of nodes, 2 of edges",
        ),
        ({"automorphisms": {"edges": [], "nodes": 2}}, "1 orbit of nodes"),
        ({"generators": [[1, 0, 2]]}, "2 orbits of points"),
        ({"candidates": {"$\\turn$": {"cyclic": 3}}}, "turn$': a group of order 3"),
        ({"trivial": 1}, "1 orbit of points"),
        ({"cyclic": 1000}, "in the first 256 rows and 256 columns"),
    ],
)
def test_orbits_are_drawn(tmp_path, factor, caption):
    save_pictures(draw_pictures(explain_spec(factor, "linear")), tmp_path / "sheet.svg")
    assert caption in (tmp_path / "sheet.svg").read_text()
