"""Parsing of group and graph declarations."""

import json
import math
import sys

import networkx as nx
import numpy as np
import pytest

import commutant
from commutant_compiler.errors import SpecError
from commutant_compiler.spec import factors, groups
from commutant_compiler.spec.document import read_document
from commutant_compiler.spec.groups import parse_group
from commutant_compiler.types.groups import Finite
from commutant_compiler.types.orders import compute_order
from tests.integration.groups.reference import parse_factor

PATH = [[0, 1], [1, 2], [2, 3]]
SQUARE = [*PATH, [3, 0]]


@pytest.mark.parametrize("product", ["S_n x S_x", "S_n × S_x", " S_n×S_x "])
def test_product_notation_is_parsed(product):
    assert parse_group(product, None)[0] == parse_group({"n": "symmetric", "x": "symmetric"}, None)[0]


@pytest.mark.parametrize(
    ("graph", "size", "order"),
    [
        ("c60", 60, 120),
        ("heawood", 14, 336),
        ({"name": "torus", "size": [5, 6]}, 30, 120),
        ({"name": "grid", "size": [2, 3]}, 6, 4),
        ({"name": "cycle", "size": 5, "directed": True}, 5, 5),
        ({"edges": SQUARE, "nodes": 6}, 6, 16),
        ({"edges": SQUARE, "colors": ["C", "N", "C", "N"]}, 4, 4),
        ({"edges": SQUARE, "edge_colors": [1, 2, 1.0, 2]}, 4, 4),
        ({"edges": SQUARE, "edge_colors": [1, 2, 1, 2], "directed": True}, 4, 2),
        ({"edges": [*SQUARE, [1, 0]]}, 4, 8),
        ({"edges": [*SQUARE, [0, 0]]}, 4, 2),
        ({"edges": [["a", "b"], ["b", "c"]], "nodes": ["c", "a", "b"]}, 3, 2),
        ({"edges": np.array(PATH)}, 4, 2),
        ({"nodes": 3}, 3, 6),
        (nx.DiGraph(PATH), 4, 1),
        (nx.MultiGraph([*SQUARE, [0, 1]]), 4, 2),
        (nx.grid_2d_graph(3, 3), 9, 8),
    ],
)
def test_graph_declarations_are_parsed(graph, size, order):
    group, serialized = parse_group({"p": {"automorphisms": graph}}, None)
    assert (group["p"].size, compute_order(group["p"])) == (size, order)
    assert parse_group(json.loads(json.dumps(serialized)), None)[0] == group


def test_group_order_exceeding_int_max_str_digits():
    previous_limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(640)
    try:
        assert compute_order(
            parse_factor({"automorphisms": {"name": "star", "size": 321}})
        ) == math.factorial(320)
        assert sys.get_int_max_str_digits() == 640
    finally:
        sys.set_int_max_str_digits(previous_limit)


def test_networkx_node_and_edge_views_are_accepted_as_lists():
    graph = nx.path_graph("abc")
    graph.add_node("alone")
    factor, _ = read_document({"automorphisms": {"nodes": graph.nodes, "edges": graph.edges}})
    assert parse_factor(factor) == parse_factor({"automorphisms": graph})


def test_integer_node_labels_are_preserved():
    assert parse_factor({"automorphisms": nx.Graph([(2, 0), (0, 1)])}).generators == ((0, 2, 1),)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.txt", "0 1\n1 2\n2 3\n"),
        ("g.edges", "# counted from one\n1\t2\n\n3\t4\n2\t3"),
        ("g.CSV", '\ufeffSource;Target;Weight\r\n"0";"1";0.5\r\n;;\r\n1;2;0,5\r\n2;3;1\r\n'),
        ("g.csv", "source,target\na,b\nb,New York\nNew York,d\n"),
        ("g.edgelist", "0 1 {}\n1 2 {'weight': 3}\n2 3 {}\n"),
        ("numpy.txt", "0.000e+00 1.000e+00\n1.000e+00 2.000e+00\n2.000e+00 3.000e+00\n"),
        ("pandas.csv", ",source,target\n0,2,3\n1,0,1\n2,1,2\n"),
        ("gephi.csv", "Weight,Target,Source,Type\n5,1,0,Undirected\n6,2,1,Undirected\n7,3,2,Undirected\n"),
        ("atoms.csv", "first,second,length\n0,1,2\n1,2,2\n2,3,1\n"),
        ("indented.csv", ",0,1\n,1,2\n,2,3\n"),
        ("g.G6", "\ufeff>>graph6<<Ch\r\n\r\n"),
        ("g.graphml", "\n".join(nx.generate_graphml(nx.Graph([(2, 3), (1, 2), (0, 1)])))),
    ],
)
def test_files_are_read_and_inlined(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    _, serialized = parse_group({"p": {"automorphisms": {"file": name}}}, tmp_path)
    assert serialized == {"p": {"automorphisms": {"nodes": 4, "edges": PATH}}}


def test_graphml_preserves_colors_and_directions(tmp_path):
    graph = nx.cycle_graph(6, nx.DiGraph)
    nx.set_node_attributes(graph, {0: "red", 3: "red"}, "color")
    nx.write_graphml(graph, tmp_path / "g.graphml")
    assert compute_order(parse_group({"p": {"automorphisms": {"file": "g.graphml"}}}, tmp_path)[0]["p"]) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.g6", None, "no such file"),
        ("two.g6", b"Ch\nCh\n", "2 graphs"),
        ("short.g6", b"Gh\n", "bits"),
        ("huge.g6", b"~~~~~~~~\n", "bits"),
        ("broken.graphml", b"<graphml", "unclosed"),
        ("empty.txt", b"", "no edges"),
        ("odd.txt", b"0 1\n2\n", "line 2"),
        ("mixed.txt", b"0 1\n1 x\n", "line 2"),
        ("sheet.csv", b"0,1\n#N/A,2\n", "line 2"),
        ("pandas.csv", b",a,b\n0,0,1\n1,1,2\n", "numbers the rows"),
        ("gaps.txt", b"0 1\n1 5\n", "gaps"),
        ("matrix.txt", b"0 1 1 0\n1 0 0 1\n", "line 1"),
        ("binary.txt", b"\xff\xfe\x00", "decode"),
    ],
)
def test_invalid_file_error_includes_file_name(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SpecError, match=f"{name}.*{message}"):
        parse_group({"p": {"automorphisms": {"file": name}}}, tmp_path)


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (
            {"generators": [[1, 0, 2], [0, 0, 1]]},
            r"generator 2, \[0, 0, 1\], is not a permutation.*0 appears 2",
        ),
        ({"generators": [[1, 2, 3]]}, r"\[1, 2, 3\], is not a permutation.*0 is missing"),
        ({"generators": [[1, 0], [0, 2, 1]]}, "generator 2.*has 3 entries"),
        ({"generators": [[0.5, 1]]}, r"generator 1, \[0.5, 1\]"),
        ({"generators": []}, "generators"),
        ({"generators": [1, 2, 0]}, r"write \[\[1, 2, 0\]\]"),
        ({"automorphisms": {"edges": PATH, "nodes": 0}}, r"automorphisms\.nodes cannot be 0"),
        ({"automorphisms": {"edges": PATH, "nodes": [0, None]}}, r"automorphisms\.nodes\[1\] cannot be None"),
        ({"cyclic": 0}, "cyclic cannot be 0"),
        ({"cyclic": True}, "cyclic cannot be True"),
        ({"cyclic": 10**9}, "1048576"),
        ({"cyclic": 3, "dihedral": 3}, "not a valid group factor"),
        ("symetric", "not a valid group factor"),
        ({"within": "q"}, "which is not an axis"),
        ({"within": "p"}, "within itself"),
        ({"automorphisms": "peterson"}, "petersen"),
        ({"automorphisms": 3}, "is not a graph"),
        ({"automorphisms": {"name": "cycle"}}, "needs a size"),
        ({"automorphisms": {"name": "torus", "size": [1000, 1000]}}, "limit of 4,096"),
        ({"automorphisms": {"name": "complete", "size": 4000}}, "edges, past the limit"),
        ({"automorphisms": {"edges": [[0, 10**12]]}}, "limit of 4,096"),
        ({"automorphisms": {"edges": []}}, "no nodes"),
        ({"automorphisms": {"edges": [[0, -1]]}}, "node -1"),
        ({"automorphisms": {"edges": [[0, 1], ["1", 2]]}}, "numbers and names"),
        ({"automorphisms": {"edges": PATH, "nodes": 3}}, "node 3"),
        ({"automorphisms": {"edges": PATH, "colors": [1]}}, "1 entries for 4 nodes"),
        ({"automorphisms": {"edges": PATH, "colours": [1]}}, "colours is not a known key"),
        ({"automorphisms": {"file": "g.g6"}}, "cannot be read from here"),
        ({"candidates": {"a": {"cyclic": 3}, "b": {"cyclic": 4}}}, "'b' acts on 4 points"),
    ],
)
def test_invalid_factor_is_rejected(factor, message):
    with pytest.raises(SpecError, match=f"(?s)axis 'p'.*{message}"):
        parse_factor(factor)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("S_12", "S_<axis name>"),
        ("S_n x S_n", "twice"),
        ("S_batch", "cannot name an axis"),
        ({"a b": "symmetric"}, "cannot name an axis"),
        ({}, "the group is"),
        ({"n": {"cyclic": 3}, "m": {"within": "n"}}, "fixed size"),
    ],
)
def test_invalid_group_is_rejected(group, message):
    with pytest.raises(SpecError, match=message):
        parse_group(group, None)


def test_one_registration_adds_a_group(monkeypatch):
    mirror = factors.sized.create_sized_kind(
        "mirror", "Reversal.", lambda n: Finite(n, (tuple(range(n))[::-1],), "mirror")
    )
    monkeypatch.setattr(groups, "FACTORS", [*factors.FACTORS, mirror])
    layer = commutant.Linear({"t": {"mirror": 4}}, 1, 1, 2, 2)
    assert layer.weight.shape[0] == 8
    assert "mirror" in commutant.json_schema()["$defs"]["FactorSpec"]["properties"]
