import itertools
import json
import re

import networkx as nx
import pytest
import torch
from typer.testing import CliRunner

import commutant
from commutant.checking.completeness import check_completeness
from commutant.cli import app
from commutant.subgraphs import FindSubgraphs
from commutant_compiler.frontend.build import build_graph
from tests.integration.subgraphs.reference import (
    MOLECULE,
    build_edge_index,
    build_randomized_model,
    build_spec,
    split,
)
from tests.paths import ROOT

FAMILIES = {
    "atoms": "nodes",
    "bonds": "edges",
    "hexagons": {"cycles": 6},
    "rings": {"cycles": [3, 6]},
    "paths": {"paths": [2, 4]},
    "stars": {"stars": [4, 5]},
    "branched": {"template": [[0, 1], [1, 2], [2, 3], [3, 4], [4, 0], [0, 5]]},
}


def build_two_layer_spec(source, in_order, target, out_order, **options):
    return build_spec(
        FAMILIES,
        {"linear": {"family": source, "order": in_order}, "name": "start"},
        {"linear": {"family": target, "order": out_order, "channels": 1, **options}, "name": "y"},
        outputs=["start", "y"],
    )


def get_basis_sizes(graph):
    return [parameter.shape[0] for parameter in graph.nodes[-1].parameters[::2]]


def count_orbits(shared, source_only, target_only, in_order, out_order):
    """Return the mean number of index tuples fixed by the permutations that preserve both domains."""
    fixed_point_counts = [
        [sum(image == point for point, image in enumerate(p)) for p in itertools.permutations(range(count))]
        for count in (shared, source_only, target_only)
    ]
    counts = [
        (a + b) ** in_order * (a + c) ** out_order for a, b, c in itertools.product(*fixed_point_counts)
    ]
    return sum(counts) // len(counts)


def assert_ranks(graph, count):
    (result,) = (result for result in check_completeness([graph]) if result.detail.startswith("y,"))
    assert result.status == "passed"
    assert result.detail.endswith(f"rank {count:,}, Burnside's count {count:,}")


@pytest.mark.parametrize(
    ("orders", "count"), [((0, 1), 2), ((1, 1), 5), ((1, 2), 17), ((2, 2), 63), ((2, 3), 275), ((3, 3), 1277)]
)
def test_overlapping_domains_have_complete_basis(orders, count):
    graph = build_graph(build_two_layer_spec("rings", orders[0], "paths", orders[1]))
    assert get_basis_sizes(graph) == [count] == [count_orbits(sum(orders), *orders, *orders)]
    assert_ranks(graph, count)


@pytest.mark.parametrize(("orders", "count"), [((1, 1), 3), ((1, 2), 10), ((2, 2), 20), ((3, 2), 40)])
def test_edge_inside_hexagon_has_only_independent_maps(orders, count):
    assert count_orbits(2, 0, 4, *orders) == count
    edge_to_hexagon = build_graph(
        build_two_layer_spec("bonds", orders[0], "hexagons", orders[1], overlap="inside")
    )
    hexagon_to_edge = build_graph(
        build_two_layer_spec("hexagons", orders[1], "bonds", orders[0], overlap={"at_least": 2})
    )
    for graph in (edge_to_hexagon, hexagon_to_edge):
        assert get_basis_sizes(graph) == [count]
        assert_ranks(graph, count)


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        ("paths", "paths", {"overlap": "inside"}),
        ("stars", "paths", {"overlap": "inside"}),
        ("rings", "hexagons", {"overlap": "inside"}),
        ("atoms", "rings", {}),
        ("rings", "rings", {"basis": "partitions"}),
    ],
)
def test_basis_is_complete_for_every_nesting(source, target, options):
    results = list(check_completeness([build_graph(build_two_layer_spec(source, 2, target, 2, **options))]))
    assert [result.status for result in results] == ["passed", "passed"]


@pytest.mark.parametrize(
    ("family", "order", "basis", "counts"),
    [
        ("rings", 1, "automorphisms", [2, 3, 3, 4]),
        ("rings", 2, "automorphisms", [14, 36, 63, 112]),
        ("rings", 1, "spectral", [2, 3, 3, 4]),
        ("stars", 2, "automorphisms", [51, 52]),
        ("branched", 1, "automorphisms", [20]),
        ("branched", 1, "spectral", [6]),
        ("rings", 2, "partitions", [15]),
    ],
)
def test_bases_within_a_subgraph(family, order, basis, counts):
    graph = build_graph(build_two_layer_spec(family, order, family, order, basis=basis))
    assert get_basis_sizes(graph) == counts
    assert {result.status for result in check_completeness([graph])} == {"passed"}


def test_spectral_layer_applies_projectors_of_each_ring():
    assert get_basis_sizes(
        build_graph(build_two_layer_spec("rings", 2, "rings", 2, basis="spectral", sizes=[5, 6]))
    ) == [17, 30]
    model = build_randomized_model(
        build_two_layer_spec("rings", 1, "rings", 1, basis="spectral", sizes=[4, 5])
    )
    graph = type("Graph", (), {"x": torch.randn(10, 2).double(), "edge_index": build_edge_index(MOLECULE)})
    values, rings = model(graph), FindSubgraphs(model).domains(graph, "rings")
    assert sorted(map(len, rings)) == [3, 4, 5, 5]
    for ring, x, y in zip(rings, split(values["start"], rings, 1), split(values["y"], rings, 1), strict=True):
        if len(ring) == 3:
            assert not y.any()
            continue
        laplacian = torch.tensor(nx.laplacian_matrix(MOLECULE.subgraph(ring), ring).toarray()).double()
        eigenvalues, vectors = torch.linalg.eigh(laplacian)
        spaces = eigenvalues.round(decimals=6).unique(return_inverse=True)[1]
        size_parameters = getattr(model.linear_y, f"size{len(ring)}")
        terms = (
            torch.outer(v, v) @ x @ size_parameters.weight[space]
            for v, space in zip(vectors.T, spaces, strict=True)
        )
        torch.testing.assert_close(y, sum(terms) + size_parameters.bias)


def test_check_accepts_subgraph_outputs_and_detects_non_equivariance(auto_uses_kernels):
    source = build_spec({"bonds": "edges"}, {"linear": {"family": "bonds", "order": 2}})
    model = commutant.compile(source)
    report = commutant.check(model, examples=8, backends=[])
    assert report["equivariance"].status == "passed"

    def scale_by_position(x, edge_index):
        y = model.double()(x, edge_index)
        return y * (1 + torch.arange(len(y))[:, None] % 4)

    with pytest.raises(commutant.CheckFailed, match="equivariance"):
        commutant.check(
            scale_by_position, source, examples=8, lengths={"n": 3, "edges": 2}, skip=["gradients"]
        )


def test_key_with_family_is_rejected():
    source = build_spec(FAMILIES, {"linear": {"family": "n", "key": "time"}})
    source["inputs"] = source["inputs"] | {"time": {"axes": ["n"], "values": "ordered"}}
    with pytest.raises(commutant.SpecError, match="'key' compares indices only on dense tensors"):
        build_graph(source)


def test_explain_lists_the_maps():
    layers = json.loads(CliRunner().invoke(app, ["explain", "schurnet", "--json"]).stdout)["layers"]
    linear = {layer["name"]: layer for layer in layers if layer["kind"] == "linear"}
    assert linear["repeat_0.0.spectral"]["basis_size"] == 3 + 4
    assert [formula.split("; ")[1] for formula in linear["repeat_0.0.sides"]["basis"]] == [
        "i in the target",
        "i in the overlap",
    ]


def test_documented_specs_compile(tmp_path):
    page = (ROOT / "docs" / "graphs.md").read_text(encoding="utf-8")
    page = page[page.index("## Subgraph families") :]
    outputs = []
    for text in re.findall("```yaml\n(.*?)```", page, re.DOTALL):
        (tmp_path / "spec.yaml").write_text(text, encoding="utf-8")
        outputs.append(build_graph(tmp_path / "spec.yaml").outputs["output"].axes)
    assert outputs == [("graphs",), ("n",)]
