"""`ranks` and `frequencies` against brute force, on every backend."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

import commutant
from tests.integration.values import reference
from tests.integration.values.reference import build_table_spec, generate_table

KINDS = ["ordered", "categorical", "ordered", "ordered", "categorical"]
CATEGORICAL = [kind == "categorical" for kind in KINDS]
LAYERS = {"ranks": reference.ranks, "frequencies": reference.frequencies}
parametrize_cpu_backends = pytest.mark.parametrize("backend", ["torch", "numba"])
parametrize_layers = pytest.mark.parametrize("layer", LAYERS)


@parametrize_layers
def test_mixed_tables(layer, backend):
    model = commutant.compile(build_table_spec("mixed", layer), backend)
    for seed, row_count in enumerate([0, 1, 2, 7, 63, 64, 65, 128, 200]):
        x = torch.stack([generate_table(row_count, 5, seed), generate_table(row_count, 5, seed + 100)])
        expected = torch.stack([LAYERS[layer](table, CATEGORICAL) for table in x])
        torch.testing.assert_close(model(x, KINDS), expected)


@parametrize_layers
def test_backends_agree_on_long_columns_for_any_thread_count(layer, monkeypatch):
    x = torch.cat([generate_table(70_000, 2, 1), torch.randn(70_000, 1, generator=torch.manual_seed(0))], 1)[
        None
    ]
    reference_model, numba_model = (
        commutant.compile(build_table_spec("mixed", layer), name) for name in ("torch", "numba")
    )
    expected = reference_model(x, KINDS[:3])
    for thread_count in (1, 3):
        monkeypatch.setattr(
            "commutant.backends.numba.ranks.get_thread_count", lambda count=thread_count: count
        )
        monkeypatch.setattr("commutant.backends.numba.ranks.MIN_ENTRIES_PER_THREAD", 1)
        assert torch.equal(numba_model(x, KINDS[:3]), expected)


@parametrize_cpu_backends
@pytest.mark.parametrize("values", ["ordered", "categorical"])
def test_columns_along_axes_and_channels(values, backend):
    layers = [{"ranks": {}, "name": "a"}, {"frequencies": {}, "from": "x", "name": "b"}]
    layers.append({"frequencies": "marginal", "from": "x", "name": "c"})
    model = commutant.compile(
        build_table_spec(values, *layers, channels=3) | {"outputs": list("abc")}, backend
    )
    x, kinds = generate_table(20, 6), [values == "categorical"] * 6
    y = model(x.view(1, 20, 2, 3))
    ranks, pairs = reference.ranks(x, kinds), reference.frequencies(x, kinds)
    torch.testing.assert_close(
        y["a"], (ranks if values == "ordered" else ranks[..., 1]).reshape(1, 20, 2, -1)
    )
    torch.testing.assert_close(y["b"], pairs.view(1, 20, 2, 3, 2, 3, 2).transpose(3, 4).flatten(4))
    torch.testing.assert_close(y["c"], ranks[..., :2].sum(-1).view(1, 20, 2, 3))


@parametrize_cpu_backends
@parametrize_layers
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_padding_is_excluded_from_counts(layer, backend, dtype):
    x = torch.stack([generate_table(12, 5, seed) for seed in range(4)])
    x = x if dtype.is_floating_point else x.nan_to_num().long() + (2**63 - 999)
    sizes = {"n": [12, 5, 0, 9], "f": [3, 5, 2, 0]}
    y = commutant.compile(build_table_spec("mixed", layer), backend)(x, KINDS, sizes=sizes)
    for table, result, row_count, column_count in zip(x, y, *sizes.values(), strict=True):
        expected, unpadded = (
            torch.zeros_like(result),
            LAYERS[layer](table[:row_count, :column_count], CATEGORICAL[:column_count]),
        )
        expected[tuple(map(slice, unpadded.shape))] = unpadded
        torch.testing.assert_close(result, expected)


@parametrize_layers
@pytest.mark.parametrize("over", [None, "edges"])
def test_each_graph_of_batch_is_counted_separately(layer, over, backend):
    model = commutant.compile(build_table_spec("mixed", {layer: {"over": over}}, sparse=True), backend)
    generator = torch.manual_seed(0)
    graphs = [
        Data(
            generate_table(nodes, 5, nodes),
            torch.randint(nodes or 1, (2, edges), generator=generator),
            kinds=KINDS,
        )
        for nodes, edges in [(9, 70), (0, 0), (3, 0), (70, 25), (0, 0)]
    ]
    tables = [g.x[g.edge_index.T].flatten(1) if over else g.x for g in graphs]
    expected = torch.cat([LAYERS[layer](table, CATEGORICAL * (2 if over else 1)) for table in tables])
    batch = Batch.from_data_list(graphs)
    torch.testing.assert_close(model(batch).view(expected.shape), expected)

    # The nodes and edges of a graph need not be contiguous in the batch.
    nodes, edges = (
        torch.randperm(count, generator=generator) for count in (batch.num_nodes, batch.num_edges)
    )
    edge_index = nodes.argsort()[batch.edge_index[:, edges]]
    y = model(batch.x[nodes], edge_index, KINDS, batch=batch.batch[nodes])
    torch.testing.assert_close(y.view(expected.shape), expected[edges if over else nodes])


def test_values_on_edges_and_queries():
    inputs = {"edges": {"axes": ["n", "n"], "sparse": True, "values": "ordered"}}
    model = commutant.compile({"group": "S_n", "inputs": inputs, "layers": ["ranks"]})
    times, edge_index = (
        torch.tensor([[3, 1, 3, 2], [0, 0, 5, 4]]) + 2**60,
        torch.zeros(2, 4, dtype=torch.long),
    )
    expected = torch.stack([reference.ranks(row[:, None], [False])[:, 0] for row in times]).float()
    torch.testing.assert_close(model(edge_index, times[0], num_nodes=1), expected[0])
    torch.testing.assert_close(model(edge_index, times[..., None], num_nodes=1), expected)


def _generate_adjacent_floats(value, count):
    return value + np.spacing(value) * np.arange(count)


EDGE_CASE_COLUMNS = {
    "nanoseconds": np.array([0, *(1_700_000_000_000_000_000 + np.arange(40) // 2), -(2**63), 2**63 - 1]),
    "unsigned": np.array([0, 1, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1, 2**64 - 2], np.uint64),
    "last bits": np.array(
        [
            *_generate_adjacent_floats(1.0, 40),
            *_generate_adjacent_floats(-3.0, 9),
            1.0,
            1e300,
            -np.inf,
            np.inf,
            np.nan,
        ]
    ),
    "zeros": np.array([0.0, -0.0, 5e-324, -5e-324, 0.0, -np.nan, np.nan, np.inf, np.inf]),
    "single": np.array([0.0, -0.0, 1e-45, 1, 1 + 2**-23, -3e38, np.inf, np.nan], np.float32),
    "half": np.array([0.0, -0.0, 6e-8, 1, 1.001, -np.inf, np.nan], np.float16),
    "bytes": np.array([0, 255, 128, 127, 255], np.uint8),
    "words": np.array([0, 2**32 - 1, 2**31, 5, 5], np.uint32),
    "flags": np.array([True, False, True]),
}


@parametrize_cpu_backends
@pytest.mark.parametrize("name", EDGE_CASE_COLUMNS)
def test_ties_are_exact(name, backend):
    x = torch.from_numpy(np.random.default_rng(0).permutation(EDGE_CASE_COLUMNS[name]))[:, None]
    y = commutant.compile(build_table_spec("ordered", "ranks"), backend)(x[None])
    torch.testing.assert_close(y[0], reference.ranks(x, [False]).to(y.dtype))


@parametrize_cpu_backends
@pytest.mark.parametrize("name", ["nanoseconds", "last bits"])
@pytest.mark.parametrize("mode", ["float", "double", "bfloat16", "half", "autocast"])
def test_model_dtype_does_not_round_table_values(mode, name, backend):
    captured_inputs = []
    spec = build_table_spec("ordered", "ranks", {"module": "keep"})
    probe = torch.nn.Linear(3, 3)
    probe.register_forward_pre_hook(lambda _, inputs: captured_inputs.extend(inputs))
    model = commutant.compile(spec, backend, {"keep": probe})
    model = model if mode == "autocast" else getattr(model, mode)()
    x = torch.from_numpy(EDGE_CASE_COLUMNS[name])[:, None]
    with torch.autocast("cpu", enabled=mode == "autocast"):
        model(x[None], sizes={"n": [len(x) - 1]})
    torch.testing.assert_close(
        captured_inputs[0][:, 0], reference.ranks(x[:-1], [False]).to(probe.weight.dtype)
    )


def test_counts_exceeding_float16_range():
    y = commutant.compile(build_table_spec("ordered", "ranks"), "torch")(
        torch.zeros(1, 70_000, 1, dtype=torch.half)
    )
    assert y.dtype == torch.half and y[0, 0, 0].tolist() == [0, 1, 0]


def test_table_is_not_mutated_and_has_no_gradient():
    x = torch.tensor([[[-1.5], [2.0], [-0.0]]], dtype=torch.float64, requires_grad=True)
    y = commutant.compile(build_table_spec("ordered", "ranks"), "numba")(x)
    assert not y.requires_grad and x.flatten().tolist() == [-1.5, 2.0, 0.0]
