import itertools
import pickle
import random
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import torch

import commutant
from commutant.subgraphs import FindSubgraphs, TooManySubgraphs, search
from tests.integration.subgraphs.reference import (
    MOLECULE,
    build_edge_index,
    build_randomized_model,
    build_spec,
)

PAW = [[3, 1], [1, 2], [2, 3], [0, 2]]
FAMILIES = {
    "bonds": "edges",
    "paths": {"paths": [1, 5]},
    "stars": {"stars": [3, 5]},
    "cliques": {"cliques": [3, 5]},
    "rings": {"cycles": [3, 9]},
    "squares": {"cycles": 4},
    "paws": {"template": PAW},
}
RING_MODEL = build_spec(
    {"bonds": "edges", "rings": {"cycles": [3, 6]}, "paws": {"template": PAW}},
    {"linear": {"family": "paws", "order": 1}},
    {"linear": {"basis": "automorphisms", "order": 2}},
    "tanh",
    {"linear": {"family": "bonds"}, "name": "b"},
    {"linear": {"family": "rings", "order": 2}, "from": "x"},
    "tanh",
    {"linear": {"basis": "spectral", "sizes": [4, 5]}},
    "tanh",
    {"linear": {"order": 1}},
    "instance_norm",
    {"linear": {"family": "bonds", "overlap": "inside"}},
    {"add": "b"},
    "tanh",
    {"pool": "sum"},
)


def build_graph_data(graph):
    generator = torch.Generator().manual_seed(len(graph))
    return SimpleNamespace(
        x=torch.randn(len(graph), 2, generator=generator).double(), edge_index=build_edge_index(graph)
    )


@pytest.mark.parametrize(("seed", "density"), [(0, 0.25), (1, 0.4), (2, 0.7)])
def test_each_induced_match_is_found_once_in_template_order(seed, density):
    graph = nx.gnp_random_graph(9, density, seed)
    model = commutant.compile(build_spec(FAMILIES, "relu"))
    graph_data = build_graph_data(graph)
    # One edge direction is sufficient. Self-loops and duplicate edges are ignored.
    directed_edges = graph_data.edge_index[:, : len(graph.edges)]
    graph_data.edge_index = torch.cat([directed_edges, directed_edges[:, :3], torch.tensor([[2], [2]])], 1)
    for name in FAMILIES:
        family, domains = model.graph.group[name].domains, FindSubgraphs(model).domains(graph_data, name)
        templates = {size: nx.Graph(family.build_template(size).edges) for size in family.sizes}
        expected = [
            vertices
            for size, template in templates.items()
            for vertices in itertools.combinations(graph, size)
            if size == 1 or nx.is_isomorphic(graph.subgraph(vertices), template)
        ]
        assert sorted(tuple(sorted(domain)) for domain in domains) == sorted(expected)
        for domain in domains:
            assert all(
                graph.has_edge(domain[tail], domain[head]) for tail, head in templates[len(domain)].edges
            )


def test_template_matches_node_and_edge_labels():
    carboxyl = {"template": [[0, 1], [0, 2]], "labels": [0, 1, 1], "edge_labels": [2, 1]}
    source = build_spec({"acids": carboxyl}, {"embedding": 2}, {"linear": {"family": "acids", "order": 1}})
    source["inputs"] = {
        "x": {"axes": ["n"], "categories": 2},
        "edges": {"axes": ["n", "n"], "sparse": True, "categories": 3},
    }
    # O-C(=O)-C(-O)-O: only the first carbon has both kinds of bond.
    graph = SimpleNamespace(
        x=torch.tensor([1, 0, 1, 0, 1, 1]),
        edge_index=torch.tensor([[0, 1, 1, 3, 3], [1, 2, 3, 4, 5]]),
        edge_attr=torch.tensor([1, 2, 1, 1, 1]),
    )
    model = commutant.compile(source)
    assert FindSubgraphs(model).domains(graph, "acids") == [[1, 2, 0]]
    assert len(model(graph)) == 3
    graph.edge_attr[3] = 2
    assert len(model(graph)) == 6
    graph.x[2] = 0
    assert len(model(graph)) == 3
    commutant.check(model, examples=5, backends=[])

    stored = FindSubgraphs(model)(graph)
    torch.testing.assert_close(model(stored), model(graph))
    pair = {name: getattr(stored, name).repeat(2) for name in ("x", "edge_attr", "subgraphs")}
    pair["edge_index"] = torch.cat([graph.edge_index, graph.edge_index + 6], 1)
    assert len(model(**pair, ptr=torch.tensor([0, 6, 12]))) == 6
    for argument, name in (("x", "x"), ("edge_attr", "edges")):
        edited = pair[argument].clone()
        edited[-1] = 0
        with pytest.raises(ValueError, match=f"made for other labels of '{name}'"):
            model(**pair | {argument: edited}, ptr=torch.tensor([0, 6, 12]))
    stored.x[2] = 1
    with pytest.raises(ValueError, match="made for other labels of 'x'"):
        FindSubgraphs(model).domains(stored, "acids")
    assert len(model(FindSubgraphs(model)(stored))) == 6


def test_records_stored_by_release_0_1_0_are_read():
    inputs = {
        "x": {"axes": ["n"], "categories": 2},
        "edges": {"axes": ["n", "n"], "sparse": True, "categories": 3},
    }
    carboxyl = {"template": [[0, 1], [0, 2]], "labels": [0, 1, 1], "edge_labels": [2, 1]}
    source = build_spec({"acids": carboxyl}, {"embedding": 2}, {"linear": {"family": "acids", "order": 1}})
    model = commutant.compile(source | {"inputs": inputs})
    graph = {
        "x": torch.tensor([1, 0, 1, 0, 1, 1]),
        "edge_index": torch.tensor([[0, 1, 1, 3, 3], [1, 2, 3, 4, 5]]),
        "edge_attr": torch.tensor([1, 2, 1, 1, 1]),
    }
    record = torch.tensor(
        [360296379, 20, 6, 5, 1, 109144779, 1, 3, 3, 3, 3, 1, 2, 0, 0, 0, 0, 1, 2, 0], dtype=torch.int32
    )
    transform = FindSubgraphs(model)
    assert repr(transform) == "FindSubgraphs(acids, n; 1579afbb)"  # PyG compares it with a stored dataset's
    current = transform(SimpleNamespace(**graph)).subgraphs
    assert torch.equal(current[2 : len(record)], record[2:])
    torch.testing.assert_close(model(**graph, subgraphs=record), model(**graph))

    # The second graph's labels have changed since its record, which has no label checksums, was stored.
    batch = {
        "x": graph["x"].repeat(2),
        "edge_index": torch.cat([graph["edge_index"], graph["edge_index"] + 6], 1),
        "edge_attr": torch.tensor([1, 2, 1, 1, 1, 1, 2, 1, 2, 1]),
        "ptr": torch.tensor([0, 6, 12]),
    }
    output = model(**batch, subgraphs=torch.cat([current, record]))
    assert len(output) == 9
    torch.testing.assert_close(output, model(**batch))


def test_results_are_independent_of_search_order(monkeypatch):
    model, graph = build_randomized_model(RING_MODEL), build_graph_data(MOLECULE)
    expected, original_search, rng = model(graph), search.Subgraphs._search, random.Random(0)

    def search_shuffled(self, family):
        sets, domains = original_search(self, family), []
        for domain in np.split(sets.members, sets.starts[1:-1]):
            template = nx.Graph(family.build_template(len(domain)).edges)
            images = rng.choice(list(nx.vf2pp_all_isomorphisms(template, template)))
            domains.append(domain[[images[node] for node in range(len(domain))]])
        rng.shuffle(domains)
        return search.Sets(np.array(list(map(len, domains))), np.concatenate(domains))

    monkeypatch.setattr(search.Subgraphs, "_search", search_shuffled)
    for _ in range(3):
        commutant.forget_graphs()
        torch.testing.assert_close(model(graph), expected)


def test_pyg_batches_from_workers_match_per_graph_results():
    pyg = pytest.importorskip("torch_geometric")
    model = build_randomized_model(RING_MODEL)
    disconnected = nx.disjoint_union(nx.cycle_graph(5), MOLECULE)
    graphs = [MOLECULE, nx.path_graph(4), nx.empty_graph(1), disconnected, nx.empty_graph(0)]
    expected = torch.cat([model(build_graph_data(graph)) for graph in graphs])

    class Graphs(pyg.data.Dataset):
        def len(self):
            return len(graphs)

        def get(self, index):
            return pyg.data.Data(**vars(build_graph_data(graphs[index])))

    transformed = Graphs(transform=pickle.loads(pickle.dumps(FindSubgraphs(model))))
    assert transformed[0].subgraphs.dtype == torch.int32
    (batch,) = pyg.loader.DataLoader(transformed, len(graphs), num_workers=1, multiprocessing_context="fork")
    torch.testing.assert_close(model(batch), expected)
    (unprepared,) = pyg.loader.DataLoader(Graphs(), len(graphs))
    torch.testing.assert_close(model(unprepared), expected)


def test_stale_records_are_rejected():
    model = build_randomized_model(RING_MODEL)
    graph = FindSubgraphs(model)(build_graph_data(MOLECULE))
    with pytest.raises(ValueError, match="other numbers of nodes or edges"):
        model(graph, edge_index=graph.edge_index[:, 1:])
    with pytest.raises(ValueError, match="other edges"):
        model(graph, edge_index=9 - graph.edge_index)
    with pytest.raises(ValueError, match="not made for this model"):
        model(graph, subgraphs=graph.subgraphs[:-1])
    with pytest.raises(ValueError, match="not made for this model"):
        model(FindSubgraphs(build_spec(FAMILIES, "relu"))(graph))
    with pytest.raises(ValueError, match=r"edge_index\[0\] has an index outside"):
        FindSubgraphs(model)(SimpleNamespace(x=graph.x, edge_index=graph.edge_index - 1))


def test_explicit_domains_support_values_and_batching():
    source = build_spec(
        {"groups": {"domains": "members"}},
        {"linear": {"family": "groups", "order": 2}},
        "tanh",
        {"linear": {"order": 0, "overlap": "inside"}},
        {"add": "y", "name": "each"},
        {"pool": "sum", "name": "all"},
        outputs=["each", "all"],
    )
    source["group"] = "S_n x S_m"
    source["inputs"] |= {"members": {"axes": ["n", "m"], "sparse": True}, "y": {"axes": ["m"], "channels": 2}}
    model, graph = build_randomized_model(source), build_graph_data(MOLECULE)
    graph.members_index = torch.tensor([[4, 0, 9, 0, 4, 1, 4], [0, 0, 0, 1, 1, 2, 0]])
    graph.y = torch.randn(3, 2).double()
    transform = FindSubgraphs(model)
    assert transform.domains(graph, "groups") == [[0, 4, 9], [0, 4], [1]]
    offsets = {"edge_index": 10, "members_index": torch.tensor([[10], [3]])}
    batch_inputs = {
        name: torch.cat([value, value + offsets.get(name, 0)], int(name in offsets))
        for name, value in vars(transform(graph)).items()
    }
    batched = model(**batch_inputs, ptr=torch.tensor([0, 10, 20]))
    torch.testing.assert_close(batched, {name: torch.cat([y, y]) for name, y in model(graph).items()})
    del batch_inputs["subgraphs"]
    batch_inputs["members_index"][1, -1] = 0
    with pytest.raises(ValueError, match="spans two graphs"):
        model(**batch_inputs, ptr=torch.tensor([0, 10, 20]))
    commutant.check(model, examples=5, backends=[])


def test_search_exceeding_limits_is_rejected(monkeypatch):
    monkeypatch.setattr(search, "MAX_STEPS", 10**6)
    dense = build_graph_data(nx.gnp_random_graph(100, 0.3, 0))
    for family in ({"cycles": [3, 64]}, {"paths": 12}):
        with pytest.raises(TooManySubgraphs, match="'many' passes the limit of 1,000,000 steps"):
            FindSubgraphs(build_spec({"many": family}, "relu"))(dense)
    edge_overlap_spec = build_spec({"bonds": "edges"}, {"linear": {"family": "bonds"}}, "linear")
    with pytest.raises(TooManySubgraphs, match="overlaps of 'bonds' and 'bonds'"):
        FindSubgraphs(edge_overlap_spec)(build_graph_data(nx.star_graph(2000)))


@pytest.mark.parametrize(
    ("families", "layer", "message"),
    [
        ({"r": "rings"}, {}, "unknown family 'rings'"),
        ({"edges": "edges"}, {}, "cannot be that"),
        ({"r": {"cycles": 2}}, {}, "at least 3 nodes"),
        ({"r": {"cycles": [6, 5]}}, {}, "from 6 down to 5"),
        ({"r": {"cycles": 5, "paths": 2}}, {}, "Give one of"),
        ({"r": {"template": [[0, 1], [2, 3]]}}, {}, "does not connect"),
        ({"r": {"template": [[0, 1]], "labels": [0, 1]}}, {}, "with `categories`"),
        ({"rings": {"cycles": 5}}, {"family": "ring"}, "'rings'"),
        ({"r": {"cycles": 5}}, {"family": "r", "order": 4}, "limit of 3"),
        ({"r": {"cycles": 5}}, {"family": "r", "overlap": {"at_least": 2}}, "cannot share 2"),
        ({"r": {"cycles": 5}}, {"family": "r", "overlap": "all"}, "'inside'"),
        ({"r": {"cycles": 5}}, {"family": "r", "basis": "spectral"}, "stays within each subgraph"),
        ({"r": {"cycles": 5}}, {"overlap": "inside"}, "Add `family`"),
    ],
)
def test_invalid_spec_error_names_cause(families, layer, message):
    with pytest.raises(commutant.SpecError, match=message):
        commutant.compile(build_spec(families, {"linear": layer}))
