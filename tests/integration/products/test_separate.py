"""`commutant separate`, on small graphs with known theoretical results, and on the published datasets."""

import json

import networkx as nx
import pytest
import torch
from typer.testing import CliRunner

import commutant
from commutant.cli import app
from commutant.separation import Classes, run_weisfeiler_leman
from commutant_compiler.spec.graph_files import read_graphs

HEXAGON, TRIANGLES = nx.cycle_graph(6), nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))
SHUFFLED = nx.cycle_graph([0, 3, 1, 5, 2, 4])
GRAPHS = [
    HEXAGON,
    TRIANGLES,
    nx.path_graph(6),
    nx.Graph(sorted(map(sorted, SHUFFLED.edges))),
    nx.path_graph(3),
]
GRAPH6_TEXT = "".join(nx.to_graph6_bytes(graph, header=False).decode() for graph in GRAPHS)


def run_cli(tmp_path, spec, text=GRAPH6_TEXT, *options):
    path = tmp_path / "graphs.g6"
    path.write_bytes(text.encode())
    return CliRunner().invoke(app, ["separate", spec, str(path), *options])


def run_separation(spec, graphs, **options):
    return commutant.separate(commutant.compile(spec, "torch"), graphs, **options)


@pytest.mark.parametrize(
    ("spec", "expected_class"),
    [("gin", (0, 1, 3)), ("ign", (0, 1, 3)), ("ppgn", (0, 3)), ("edge_transformer", (0, 3))],
)
def test_only_product_models_distinguish_triangles(spec, expected_class):
    result = run_separation(spec, GRAPHS)
    assert [members for members in result.model.members if len(members) > 1] == [expected_class]
    assert list(result.weisfeiler_leman.pairs()) == [(0, 1), (0, 3), (1, 3)]
    assert result.noise < result.threshold < 1e-8


@pytest.mark.parametrize("spec", ["triplet_gmpnn", "gcn"])
def test_node_and_pair_outputs_are_compared_up_to_permutation(spec):
    labels = run_separation(spec, GRAPHS, trials=1).model.labels
    assert labels[0] == labels[3] != labels[2]


def test_parameters_and_rng_state_are_unchanged():
    model = commutant.compile("ign", "torch")
    initial_parameters, rng_state = [p.clone() for p in model.parameters()], torch.get_rng_state()
    commutant.separate(model, [*GRAPHS, nx.empty_graph(0), nx.empty_graph(1)], trials=1)
    assert all(map(torch.equal, initial_parameters, model.parameters()))
    assert torch.equal(rng_state, torch.get_rng_state())


def test_any_iterable_is_accepted_and_non_graphs_are_rejected():
    spec = {"group": "S_n", "inputs": {"x": {"order": 2, "channels": 1}}, "layers": ["linear"]}
    model = commutant.compile(spec, "torch")
    assert commutant.separate(model, map(nx.path_graph, (3, 4, 3))).model.members == ((0, 2), (1,))
    with pytest.raises(TypeError, match="networkx graphs, but entry 0 is 0"):
        commutant.separate(model, nx.path_graph(3))


def test_non_invariant_model_is_rejected():
    spec = {"group": "S_n", "inputs": {"x": {"order": 2, "channels": 1}}, "layers": [{"module": "leak"}]}
    model = commutant.compile(spec, "torch", {"leak": lambda x: x.cumsum(1)})
    with pytest.raises(ValueError, match="more than rounding"):
        commutant.separate(model, GRAPHS)


def test_color_refinement_matches_networkx():
    graphs = nx.graph_atlas_g()[1:209]
    labeled = [nx.Graph(graph) for graph in graphs]
    for graph in labeled:
        nx.set_node_attributes(graph, "", "start")
    hashes = [nx.weisfeiler_lehman_graph_hash(graph, node_attr="start", iterations=7) for graph in labeled]
    assert run_weisfeiler_leman(graphs) == Classes.by(hashes)


def test_cli_accepts_bom_header_and_crlf(tmp_path):
    expected = run_cli(tmp_path, "gin", GRAPH6_TEXT, "--json").stdout
    assert json.loads(expected)["model"] == {"classes": 3, "confused_pairs": 3, "confused": [[0, 1, 3]]}
    text_with_bom = "\ufeff>>graph6<<" + GRAPH6_TEXT.replace("\n", " \r\n\r\n")
    assert run_cli(tmp_path, "gin", text_with_bom, "--json").stdout == expected
    assert "\n  0 1 3" in run_cli(tmp_path, "gin").stdout


@pytest.mark.parametrize(
    ("spec", "text", "message"),
    [
        ("gin", GRAPH6_TEXT + "Eh\n", "line 6"),
        ("gin", "0 1\n", "characters that graph6 does not use"),
        ("gin", "", "at least two graphs"),
        ("deepsets", GRAPH6_TEXT, "no input over [n, n]"),
        ("exchangeable", GRAPH6_TEXT, "whose group is S_n"),
    ],
    ids=range(5),
)
def test_invalid_input_is_rejected(tmp_path, spec, text, message):
    result = run_cli(tmp_path, spec, text)
    assert result.exit_code == 2
    assert message in result.stderr


def test_graph8c(shared):
    graphs = read_graphs(shared / "data/graph8c/graph8c.g6")
    gin = run_separation("gin", graphs, trials=1)
    assert gin.weisfeiler_leman.confused_pairs == gin.confused_by_both == 312
    assert run_separation("ppgn", graphs, trials=1).model.confused_pairs == 0


def test_csl_and_strongly_regular_graphs(shared):
    labels = (shared / "data/csl/labels.txt").read_text().split()
    assert run_separation("ppgn", read_graphs(shared / "data/csl/csl.g6"), trials=1).model == Classes.by(
        labels
    )
    for path in sorted((shared / "data/sr").glob("*.g6")):
        assert len(run_separation("ppgn", read_graphs(path), trials=1).model.members) == 1
