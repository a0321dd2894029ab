import gzip

import pytest
import torch

# A path 1-2-4, a graph with no nodes, and an edge 3-5 and an isolated last node.
FILES = {
    "A": "1, 2\n2, 1\n2, 4\n4, 2\n3, 5\n5, 3\n",
    "edge_labels": "7\n7\n9\n9\n7\n7\n",
    "graph_indicator": "1\n1\n3\n1\n3\n3\n",
    "graph_labels": "1\n-1\n5\n",
    "node_labels": "0\n2\n2\n0\n0\n2\n",
}


@pytest.fixture
def read_graphs(import_example, tmp_path):
    def read_graphs(files, name="X_{}.txt", encode=str.encode):
        for part, text in files.items():
            (tmp_path / name.format(part)).write_bytes(encode(text))
        return import_example("tu_format").read_graphs(tmp_path)

    return read_graphs


def assert_matches_sample(graphs):
    expected = torch.zeros(3, 3, 3, 5)
    for graph, i, j, label in [(0, 0, 1, 0), (0, 1, 2, 1), (2, 0, 1, 0)]:
        expected[graph, i, j, [0, 1 + label]] = expected[graph, j, i, [0, 1 + label]] = 1
    for graph, labels in [(0, [0, 1, 0]), (2, [1, 0, 1])]:
        for node, label in enumerate(labels):
            expected[graph, node, node, 3 + label] = 1
    x, sizes, labels = graphs.batch([0, 1, 2])
    assert torch.equal(x, expected)
    assert (sizes.tolist(), labels.tolist(), graphs.classes) == ([3, 0, 3], [1, 0, 2], 3)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("X_{}.txt", str.encode),
        ("X_{}.txt.gz", lambda text: gzip.compress(text.encode())),
        ("my_set_{}.TXT", lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        (
            "X_{}.txt",
            lambda text: ("# saved\n" + text.replace(", ", "\t").replace("\n", ".0e+00\n")).encode(),
        ),
    ],
)
def test_file_name_and_encoding_variants_are_read(read_graphs, name, encode):
    assert_matches_sample(read_graphs(FILES, name, encode))


def test_duplicate_edges_count_once(read_graphs):
    assert_matches_sample(read_graphs(FILES | {part: 2 * FILES[part] for part in ("A", "edge_labels")}))


def test_labels_are_optional(read_graphs):
    graphs = read_graphs({part: FILES[part] for part in ("A", "graph_indicator", "graph_labels")})
    assert graphs.batch([0])[0].squeeze().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": "1, 2\n0, 1\n"}, "X_A.txt, line 2: expected numbers from 1 to 6"),
        ({"A": "source, target\n"}, "X_A.txt, line 1: expected 2 integers"),
        ({"A": "1, 3\n"}, "edge 1, 3 joins nodes of two graphs"),
        ({"node_labels": "0\n1\n"}, "has 2 labels, but 6 are needed"),
        ({"graph_labels": "0.5\n1\n1\n"}, "expected one integer"),
        ({"graph_labels": ""}, "is empty"),
        ({"graph_indicator": "1\n" * 1001}, "graph 1 has 1001 nodes"),
        ({"other_A": "1, 2\n"}, "found X_A.txt, X_other_A.txt"),
    ],
)
def test_invalid_files_raise_descriptive_errors(read_graphs, change, message):
    with pytest.raises(ValueError, match=message):
        read_graphs(FILES | change)


@pytest.mark.parametrize(
    ("name", "graphs", "nodes", "edges", "channels"),
    [
        ("MUTAG", 188, 3371, 7442, 12),
        ("PTC_MR", 344, 4915, 10108, 23),
        ("IMDB-BINARY", 1000, 19773, 193062, 1),
    ],
)
def test_published_datasets(import_example, shared, name, graphs, nodes, edges, channels):
    dataset = import_example("tu_format").read_graphs(shared / "data" / name)
    assert (len(dataset.labels), dataset.sizes.sum(), dataset.channels) == (graphs, nodes, channels)
    assert sum((ones[:, 2] == 0).sum() for ones in dataset.ones) == edges


def test_each_label_column_has_its_own_channels(read_graphs):
    graphs = read_graphs(FILES | {"node_labels": "0, 5\n2, 5\n2, 5\n0, 6\n0, 5\n2, 5\n"})
    node_channels = graphs.batch([0])[0][0].diagonal().T[:, 3:]
    assert node_channels.tolist() == [[1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1]]
    with pytest.raises(ValueError, match="line 2: expected 2 integers"):
        read_graphs(FILES | {"node_labels": "0, 5\n2\n"})
