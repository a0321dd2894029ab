import io
import json
import math

import pytest
import torch

NODES = """id,age,city,joined,member,label,split
ann,31,Oslo,2020-01-09 06:14:22 UTC,true,spam,train
bo,,Rome,2020-01-09T07:14:22+01:00,false,ham,val
007,2.5,OSLO,2019-12-31,TRUE,,test
7,NA,,,,spam,Test
"""
EDGES = "source,target\nann,bo\nbo,ann\n007,7\n7,7\n"


@pytest.fixture
def tables(import_example):
    return import_example("graph_tables")


@pytest.fixture
def read_graph(tables, tmp_path):
    def read_graph(nodes=NODES, edges=EDGES, **layout):
        (tmp_path / "nodes.csv").write_bytes(nodes.encode())
        (tmp_path / "edges.csv").write_bytes(edges.encode())
        return tables.read_graph(tmp_path / "nodes.csv", tmp_path / "edges.csv", tables.Layout(**layout))

    return read_graph


def format_as_spreadsheet_export(text):
    header, *rows = text.replace(",", ";").splitlines()
    return "\ufeffExported on Monday\r\n\r\n" + "\r\n;;\r\n".join([header.upper(), *rows]) + "\r\n"


@pytest.mark.parametrize(
    "format_text", [str, format_as_spreadsheet_export, lambda text: text.replace(",", "\t")]
)
def test_a_graph_is_read_in_every_text_format(read_graph, format_text):
    graph = read_graph(format_text(NODES), format_text(EDGES))
    assert graph.ids == ["ann", "bo", "007", "7"]
    assert graph.kinds == ["ordered", "categorical", "ordered", "categorical"]
    nan = math.nan
    values = [[31, 0, 1578550462, 1], [nan, 1, 1578550462, 0], [2.5, 0, 1577750400, 1], [nan] * 4]
    expected = torch.tensor(values, dtype=torch.float64)
    torch.testing.assert_close(graph.values(), expected, equal_nan=True, rtol=0, atol=0)
    assert graph.features()[:, [0, 1, 3]].tolist() == [[1, 1, 1], [0, 0, 0], [-1, 1, 1], [0, 0, 0]]
    assert graph.edges.tolist() == [[0, 1, 2, 3], [1, 0, 3, 3]]
    assert graph.undirected_edges().tolist() == [[0, 1, 2, 3], [1, 0, 3, 2]]
    assert (graph.classes, graph.labels.tolist()) == (("ham", "spam"), [1, 0, -1, 1])
    assert {role: part.tolist() for role, part in graph.split(0).items()} == {
        "train": [0],
        "val": [1],
        "test": [3],
    }
    assert "ordered: age (2 missing), joined (1 missing)" in graph.describe().lower()


@pytest.mark.parametrize(
    "cells",
    [
        [2**62, 2**62 + 1, 2**62 + 2],
        [-(2**63), 2**63 - 2, 2**63 - 1],
        ["1e39", "1e40", "1e400"],
        ["-inf", 0, "Infinity"],
        [f"2024-05-01 10:00:00.00000000{digit}" for digit in range(3)],
    ],
)
def test_close_values_do_not_tie(read_graph, cells):
    rows = [f"{node},{cell}" for node, cell in enumerate([*cells, cells[-1]])]
    values = read_graph("\n".join(["id,x", *rows]), "source,target").values()[:, 0]
    assert values[0] < values[1] < values[2] == values[3]


def test_another_file_gets_the_features_of_the_first(read_graph, tables):
    offset, no_edges = 2**62, "source,target"
    rows = [f"{node},{offset + node},0.1,{'Oslo' if node < 3 else 'Rome'},{node % 3}" for node in range(6)]
    first = read_graph("\n".join(["id,time,same,city,zip", *rows]), no_edges, categorical=["zip"])
    encodings, expected = json.loads(json.dumps(first.encodings())), first.features()[3:5]
    assert not expected[:, 1].any()
    part = f"id,zip,City,time,same\n3,0,ROME,{offset + 3},0.1\n4,1,Rome,{offset + 4},0.1"
    assert torch.equal(read_graph(part, no_edges).features(encodings), expected)
    with pytest.raises(tables.DataError, match="'zip' as categories, but here it is read as numbers"):
        read_graph(part, no_edges, ordered=["zip"]).features(encodings)


def test_kinds_and_notation_can_be_given(read_graph):
    nodes = "user_id;zip;day;size;note\n1;100;02/01/2024;1,5;a\n2;20;01/02/2024;2;a\n"
    options = {"categorical": ["ZIP"], "ignore": ["note"], "decimal_comma": True, "date_format": "%d/%m/%Y"}
    graph = read_graph(nodes, "w,b,a\n9,1.0,2\n", edge_columns=["a", "b"], **options)
    assert graph.kinds == ["categorical", "ordered", "ordered"]
    assert graph.values().diff(dim=0).tolist() == [[-1, 30 * 86400, 0.5]]
    assert graph.edges.tolist() == [[1], [0]]


@pytest.mark.parametrize("edges", ["ann bo\n", "# a b\nann,bo,3\n", "node_id\tnode_id\nann\tbo\n"])
def test_an_edge_list_needs_no_header(read_graph, edges):
    assert read_graph(edges=edges).edges.tolist() == [[0], [1]]


def test_a_random_split_has_every_class_in_training(read_graph):
    graph = read_graph(
        "id,label\n" + "".join(f"{node},{min(node, 1)}\n" for node in range(11)), "source,target"
    )
    parts = graph.split(0)
    assert sorted(torch.cat(list(parts.values())).tolist()) == list(range(11))
    assert graph.labels[parts["train"]].bincount().tolist() == [1, 6]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nodes": NODES + "bo,1"}, "nodes.csv, line 6: the node 'bo' is on line 3 already"),
        ({"nodes": NODES + "cy,3O"}, "line 6: '3O' in 'age' is not a number.*--categorical 'age'"),
        ({"nodes": NODES + "cy,3,,01/02/2024"}, "line 6: '01/02/2024'.*--date-format"),
        ({"nodes": 'id,x\na,"1,5"\nb,"2,5"'}, "line 2: '1,5'.*--decimal-comma"),
        ({"nodes": 'id,x\na,"1,250.5"\nb,2'}, "line 2: '1,250.5'.*thousands"),
        ({"nodes": "id,x\na,$15\nb,$25"}, "line 2: '.15'"),
        ({"nodes": "id;x\na;1,0,1\nb;1,0,1\nc;1,0"}, "line 4: 'x' lists 2 numbers"),
        ({"nodes": NODES + "cy,,,,,,later"}, "line 6: 'later' is not train"),
        ({"nodes": NODES + "Total,33.5"}, "line 6: 'Total' looks like a row of totals"),
        ({"nodes": f"```csv\n{NODES}```\n"}, "line 7: '```' .* looks like a footer"),
        ({"nodes": NODES + "\nExported on 2024-01-31"}, "line 7: 'Exported on .* looks like a footer"),
        ({"nodes": "who,x\na,1"}, "--id-column"),
        ({"edges": EDGES + "ann,cy"}, "edges.csv, line 6: .*nodes.csv has no node 'cy'"),
        ({"edges": "cy,di\nann,bo"}, "--edge-columns"),
        ({"ordered": ["city"]}, "line 2: 'Oslo'"),
        ({"ordered": ["agee"]}, "has no column 'agee'"),
    ],
)
def test_errors_report_file_and_line(read_graph, tables, files, message):
    with pytest.raises(tables.DataError, match=message):
        read_graph(**files)


def test_lists_of_features_and_a_file_of_splits(tables, shared):
    directory = shared / "data" / "wisconsin"
    layout = tables.Layout(splits=directory / "splits.tsv", split_column="split0")
    graph = tables.read_graph(
        directory / "out1_node_feature_label.txt.gz", directory / "out1_graph_edges.txt", layout
    )
    assert (graph.features().shape, graph.edges.shape) == ((251, 1703), (2, 515))
    assert [len(part) for part in graph.splits.values()] == [120, 80, 51]


def test_predictions_are_text_in_a_spreadsheet(read_graph, import_example):
    graph, stream = read_graph("id,label\n=1+1,@SUM(A1)\n-7,+x\n", "source,target"), io.StringIO()
    scores = torch.tensor([[-2.0, -1.0], [1.0, 0.0]])
    import_example("node_commands").write_predictions(graph, [0, 1], scores, graph.classes, "score", stream)
    assert stream.getvalue() == "id,predicted,score\n'=1+1,'@SUM(A1),-1.0000\n-7,'+x,1.0000\n"


def test_known_ids_make_the_first_row_an_edge(read_graph):
    assert read_graph(edges="ann,bo\n007,7\n").edges.tolist() == [[0, 2], [1, 3]]
