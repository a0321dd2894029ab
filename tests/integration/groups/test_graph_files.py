"""Node identity in the files that define the graph of an `automorphisms` factor."""

import gzip

import pytest

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.graph_files import read_graph
from commutant_compiler.spec.groups import parse_group
from commutant_compiler.spec.yaml_file import read_yaml
from commutant_compiler.types.orders import compute_order

GRAPHML = (
    '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{}'
    '<graph edgedefault="undirected">{}</graph></graphml>'
)
MATRIX_BANNER = "%%MatrixMarket matrix coordinate pattern symmetric\n"


def parse_file_factor(directory, name, text):
    (directory / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return parse_group({"p": {"automorphisms": {"file": name}}}, directory)[0]["p"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Room #1,Hall\nHall,Room #2\n", ["Room #1", "Hall", "Room #2"]),
        ("source,target\nRoom # 1,Room # 2\n", ["Room # 1", "Room # 2"]),
        ('w,x\nx,"y;z"\n', ["w", "x", "y;z"]),
        ("source,target\nsource,a\na,target\n", ["source", "a", "target"]),
        ("a u\nu v\nv a\n", ["a", "u", "v"]),
        ("% title\na b # first\nb c 0.5 #second\n", ["a", "b", "c"]),
        ("0,1 # first\n1,2,0.5 % second\n", [0, 1, 2]),
        ("0\t1\n1 2\n2\t3\n", [0, 1, 2, 3]),
    ],
)
def test_edge_list_nodes(tmp_path, text, expected):
    (tmp_path / "graph.csv").write_text(text)
    assert list(read_graph(tmp_path / "graph.csv", False, True)) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.csv", "atom1,atom2\nH1,O\nO,H2\n", "line 1: cannot tell whether .* source, target"),
        ("g.txt", "node1 node2\nnode3 node4\n", "line 1: cannot tell whether"),
        ("g.txt", "u v\nv w\nw u\n", "line 1: cannot tell whether"),
        ("g.csv", "a,b\nsource,target\nb,c\n", "line 1: data precedes the header"),
        ("g.csv", "a,#1\n#1,b\n", "the node '#1' also starts a line"),
        ("g.csv", "a,b # first\na,c\n", "one node or several fields"),
        ("g.txt", "0 1 0,5\n1 2 0,5\n", "one node or several fields"),
        ("g.g6", "~\n", "line 1: '~' ends within the node count"),
        ("g.mtx", MATRIX_BANNER + "1000000000 1000000000 1\n2 1\n", "square adjacency matrix"),
        ("g.mtx", "3 3 3\n2 1\n3 1\n3 2\n", "Matrix Market"),
        ("g.graphml", GRAPHML.format("<graph/>", '<node id="a"/>'), "2 <graph> elements"),
        ("g.graphml", GRAPHML.format("", '<node id="a"><graph><node id="b"/></graph></node>'), "2 <graph>"),
        ("g.graphml", GRAPHML.format("", '<node id="a"/><node id="a"/>'), "unique id"),
        ("g.graphml", GRAPHML.format("", '<node id="a"/><edge source="a"/>'), "target=None"),
    ],
)
def test_ambiguous_or_invalid_file_is_rejected(tmp_path, name, text, message):
    with pytest.raises(SpecError, match=f"{name}.*{message}"):
        parse_file_factor(tmp_path, name, text)


@pytest.mark.parametrize("name", ["g.mtx", "g.txt", "g.mtx.gz"])
def test_matrix_market_triangle_and_isolated_node(tmp_path, name):
    factor = parse_file_factor(tmp_path, name, MATRIX_BANNER + "% comment\n4 4 3\n2 1\n3 1\n3 2")
    assert (factor.size, compute_order(factor)) == (4, 6)


def test_graphml_ids_are_strings(tmp_path):
    assert (
        parse_file_factor(tmp_path, "g.graphml", GRAPHML.format("", '<node id="1"/><node id="01"/>')).size
        == 2
    )


@pytest.mark.parametrize(
    ("attributes", "default", "value", "expected_order"),
    [
        ('for="all" attr.type="string"', "red", "red", 2),
        ('attr.type="string"', "red", "red", 2),
        ('for="node" attr.type="string"', "red", "blue", 1),
        ('for="node" attr.type="int"', "", "1", 1),
        ('for="node" attr.type="boolean"', "", "", 2),
    ],
)
def test_graphml_default_color(tmp_path, attributes, default, value, expected_order):
    key = f'<key id="c" attr.name="color" {attributes}><default>{default}</default></key>'
    nodes = f'<node id="a"/><node id="b"><data key="c">{value}</data></node>'
    assert (
        compute_order(parse_file_factor(tmp_path, "g.graphml", GRAPHML.format(key, nodes))) == expected_order
    )


def test_yaml_scalars_follow_the_core_schema(tmp_path):
    (tmp_path / "values.yaml").write_text(
        "[0_1, 1_0.5, 0b1, 2024-01-31, =, 010, 0o10, 0x10, -1, .5e1, ~, True]"
    )
    expected = ["0_1", "1_0.5", "0b1", "2024-01-31", "=", 10, 8, 16, -1, 5.0, None, True]
    assert read_yaml(tmp_path / "values.yaml")[0] == expected


def test_yaml_digit_groups_are_numbers_except_in_labels(tmp_path):
    (tmp_path / "values.yaml").write_text(
        "edges: {channels: 1_024, hidden: [2_048], eps: 0.000_1, 1_000: 1_0}\n"
        "p: {automorphisms: {nodes: 1_000, edges: [[1_100, 11_00]], colors: [1_100]}}"
    )
    assert read_yaml(tmp_path / "values.yaml")[0] == {
        "edges": {"channels": 1024, "hidden": [2048], "eps": 1e-4, "1_000": "1_0"},
        "p": {"automorphisms": {"nodes": 1000, "edges": [["1_100", "11_00"]], "colors": ["1_100"]}},
    }


def test_yaml_labels_with_underscores_are_names(tmp_path):
    path = tmp_path / "group.yaml"
    path.write_text("p: {automorphisms: {edges: [[0_0, 0_1], [0_1, 1_1], [1_1, 1_0], [1_0, 0_0]]}}")
    factor = parse_group(read_yaml(path)[0], tmp_path)[0]["p"]
    assert (factor.size, compute_order(factor)) == (4, 8)
