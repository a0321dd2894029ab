"""`least_squares`, `hubs`, `differences`, products over edges, and softmax at a target entropy."""

import itertools
import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import torch

import commutant
from tests.runtime.execution.sparse.graphs import (
    BATCH,
    CHANNELS,
    EDGE_INDEX,
    EDGES,
    GRAPHS,
    NODES,
    assert_same_with_gradients,
    build,
    normal,
    on,
)

BACKENDS = ["torch", "numba", pytest.param("triton", marks=pytest.mark.long)]


def build_dense_model(*layers, group="S_n x S_f x S_c", backend="torch", **inputs):
    return commutant.compile({"group": group, "inputs": inputs, "layers": layers}, backend).double()


def solve_least_squares(x, y):
    return torch.from_numpy(np.linalg.lstsq(x.detach().numpy(), y.detach().numpy(), rcond=1e-9)[0])


@pytest.mark.parametrize(("rows", "features"), [(7, 3), (3, 7), (0, 2)])
def test_least_squares_has_least_norm_in_each_channel(rows, features):
    model = build_dense_model({"least_squares": "y"}, x=on("n", "f", channels=2), y=on("n", "c", channels=1))
    x, y = normal(1, rows, features, 2).detach(), normal(1, rows, 4, 1)
    x[:, :, 1], x[:, 1:2] = x[:, :, 0], x[:, :1]
    expected = torch.stack(
        [solve_least_squares(x[0, ..., channel], y[0, ..., 0]) for channel in range(2)], -1
    )
    torch.testing.assert_close(model(x, y)[0], expected)


def test_least_squares_ignores_padding_and_has_second_derivatives():
    model = build_dense_model({"least_squares": "y"}, x=on("n", "f", channels=1), y=on("n", channels=2))
    report = commutant.check(model, backends=["torch"], examples=6)
    assert {report[name].status for name in ("equivariance", "padding", "gradients")} == {"passed"}
    assert torch.autograd.gradgradcheck(model, (normal(1, 3, 2, 1), normal(1, 3, 2)))


def test_least_squares_isolates_nan_per_batch_element():
    model = build_dense_model({"least_squares": "y"}, x=on("n", "f", channels=1), y=on("n", channels=1))
    x = normal(2, 3, 2, 1).detach()
    x[0, 0, 0] = math.nan
    assert model(x, normal(2, 3, 1)).isnan().flatten().tolist() == [True, True, False, False]


def test_sparse_targets_are_one_hot_rows_of_the_labeled_nodes():
    labels = {"axes": ["n", "r"], "sparse": True}
    model = build({"least_squares": "labels"}, x=on("n", "m", channels=1), labels=labels)
    x, index = normal(NODES, 5, 1), torch.tensor([[6, 2, 0, 2], [0, 1, 1, 0]])
    expected = solve_least_squares(x[index[0], :, 0], torch.eye(3, dtype=x.dtype)[index[1]])
    torch.testing.assert_close(model(x, EDGE_INDEX, index, sizes={"r": 3})[..., 0], expected)
    with pytest.raises(ValueError, match="would mix"):
        model(x, EDGE_INDEX, index, batch=BATCH, sizes={"r": 3})


def compute_softmax_at_entropy(scores, bits):
    def compute_excess_entropy(log_scale):
        return scipy.stats.entropy(scipy.special.softmax(scores * math.exp(log_scale)), base=2) - bits

    return scipy.special.softmax(
        scores * math.exp(scipy.optimize.brentq(compute_excess_entropy, -25, 13, xtol=1e-13))
    )


@pytest.mark.parametrize(("bits", "scale"), [(1, 1), (0.3, 0.05), (1.9, 1e8)])
def test_softmax_finds_the_temperature_of_each_head(bits, scale):
    model = build_dense_model(
        {"softmax": {"over": "channels", "heads": 2, "entropy": bits}}, x=on("n", channels=8)
    )
    x = normal(1, 5, 8) * scale
    expected = np.stack([compute_softmax_at_entropy(row, bits) for row in x.detach().view(-1, 4).numpy()])
    for dtype in (torch.float64, torch.float32):
        actual = model(x.to(dtype)).view(-1, 4).double()
        torch.testing.assert_close(actual, torch.from_numpy(expected), atol=2e-4, rtol=0)


def test_the_temperature_has_derivatives_and_ties_stay_finite():
    model = build_dense_model({"softmax": {"over": "channels", "entropy": 1}}, x=on("n"))
    assert torch.autograd.gradcheck(model, normal(1, 3, 4))
    assert torch.autograd.gradgradcheck(model, normal(1, 2, 4))
    x = torch.tensor(
        [[[1, 1, 0, -1], [2, 2, 2, 0], [0, 0, 0, 0.0], [1, 1, -math.inf, 0]]], requires_grad=True
    )
    expected = torch.tensor([[[6, 6, 0, 0], [4, 4, 4, 0], [3, 3, 3, 3], [6, 6, 0, 0]]]) / 12
    torch.testing.assert_close(model(x), expected, atol=1e-5, rtol=0)
    assert torch.autograd.grad(model(x)[..., 0].sum(), x)[0].isfinite().all()


def test_softmax_by_heads_may_include_an_axis():
    x = normal(1, 3, 4)
    expected = x.view(3, 2, 2).transpose(0, 1).flatten(1).softmax(1).view(2, 3, 2).transpose(0, 1)
    model = build_dense_model({"softmax": {"over": ["n", "channels"], "heads": 2}}, x=on("n"))
    assert_same_with_gradients(model(x), expected.reshape(1, 3, 4), x)


def test_differences_and_subtract():
    x, y = normal(2, 5, 3), normal(2, 1)
    model = build_dense_model("differences", {"subtract": "y"}, x=on("n", channels=3), y=on(channels=1))
    pairs = [x[..., a] - x[..., b] for a, b in itertools.permutations(range(3), 2)]
    assert_same_with_gradients(model(x, y), torch.stack(pairs, -1) - y[:, None], x, y)


def compute_segment_products(factors, segment_ids, count):
    return torch.stack([factors[segment_ids == segment_id].prod(0) for segment_id in range(count)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_product_of_messages_is_correct_for_zeros_and_empty_segments(backend):
    x = normal(NODES, CHANNELS).detach()
    x[0, 0] = x[1, 1] = x[2, 1] = x[4, 2] = 0
    expected = compute_segment_products(x.requires_grad_()[EDGE_INDEX[0]], EDGE_INDEX[1], NODES)
    assert_same_with_gradients(build({"propagate": "product"}, backend=backend)(x, EDGE_INDEX), expected, x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_zero_factor_makes_a_large_product_zero(backend):
    x = 1e9 * normal(NODES, CHANNELS).detach()
    x[0] = 0
    y = build({"propagate": "product"}, backend=backend)(x, EDGE_INDEX)
    assert y[EDGE_INDEX[1, EDGE_INDEX[0] == 0]].unique().tolist() == [0]


def test_products_of_weighted_messages_and_of_graphs():
    x, weights = normal(NODES, CHANNELS), normal(EDGES, 1)
    model = build({"propagate": {"aggregate": "product", "weights": "edges"}}, edge_channels=1)
    expected = compute_segment_products(x[EDGE_INDEX[0]] * weights, EDGE_INDEX[1], NODES)
    assert_same_with_gradients(model(x, EDGE_INDEX, weights), expected, x, weights)
    pooled = build({"pool": "product"})(x, EDGE_INDEX, batch=BATCH, num_graphs=GRAPHS)
    assert_same_with_gradients(pooled, compute_segment_products(x, BATCH, GRAPHS), x)


@pytest.mark.parametrize(
    ("count", "hubs"), [(1, [2]), (2, [0, 1, 2, 3]), (5, [0, 1, 2, 3, 4]), (9, range(7))]
)
def test_hubs_include_every_tie(count, hubs):
    marks = build({"hubs": count, "from": "edges"})(normal(NODES, CHANNELS), EDGE_INDEX)
    assert marks[..., 0].tolist() == torch.eye(NODES)[list(hubs)].tolist()


def test_too_many_ties_are_rejected():
    model = build({"hubs": {"count": 1, "limit": 24}, "from": "edges"})
    no_edges = EDGE_INDEX[:, :0]
    assert [len(model(normal(nodes, CHANNELS), no_edges)) for nodes in (0, 4)] == [0, 4]
    with pytest.raises(ValueError, match=r"ties at degree 0 make 5 of the 5 nodes hubs.*`limit`"):
        model(normal(5, CHANNELS), no_edges)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"least_squares": "x", "from": "y"}, r"over \[examples, features\]"),
        ({"least_squares": "y"}, r"lie over \[f\], but the examples are \[n\]"),
        ({"least_squares": "nested", "from": "nested"}, "own copy of 'm'"),
        ({"softmax": {"over": "n", "entropy": 1}}, "over the channels"),
        ({"softmax": {"over": "channels", "heads": 2, "entropy": 1}}, "less than 1 bits"),
        ({"softmax": {"over": "channels", "heads": 3}}, "3 heads"),
        ({"differences": {}, "from": "y"}, "2 to 64 channels"),
        ({"hubs": 2}, "needs a value on edges"),
    ],
)
def test_invalid_options_are_rejected(layer, message):
    group = {"n": "symmetric", "f": "symmetric", "m": {"within": "n"}}
    with pytest.raises(commutant.SpecError, match=message):
        build_dense_model(layer, group=group, x=on("n", "f"), y=on("f", channels=1), nested=on("n", "m"))
