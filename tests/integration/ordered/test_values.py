"""Values and gradients of layers along ordered axes against the definitions of their maps."""

import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant import backends
from tests.integration.ordered.reference import (
    KINDS,
    assert_matches_reference,
    build_layer,
    call_layer,
    generate_tied_keys,
)


def test_the_four_maps_are_self_ties_smaller_and_larger():
    layer = commutant.Linear("S_n", 1, 1, 1, 4, reduce="sum", key="ordered", bias=False)
    layer.weight.data = torch.eye(4).unsqueeze(1)
    x, key = torch.tensor([[1.0, 10, 100, 1000, 10000]]), torch.tensor([[5, 2, 5, math.nan, 9]])
    expected = [
        [1, 101, 10, 10000],
        [10, 10, 0, 10101],
        [100, 101, 10, 10000],
        [1000, 0, 0, 0],
        [10000, 10000, 111, 0],
    ]
    assert layer(x.unsqueeze(-1), key).tolist() == [expected]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("source", "target", "padded", "options"),
    [
        ("n", "n", True, {}),
        ("n", "n", False, {"reduce": "sum"}),
        ("n", "n", True, {"mean_over": "matches"}),
        ("", "nn", True, {}),
        ("nn", "", True, {}),
        ("n", "nn", False, {}),
        ("nn", "n", True, {"reduce": "sum"}),
        ("nn", "nn", True, {}),
        ("nn", "n", True, {"mean_over": "matches"}),
        ("rn", "nr", True, {}),
        ("nnr", "rn", False, {}),
    ],
)
def test_reference_backend_matches_brute_force(kind, source, target, padded, options):
    lengths = {"n": 5, "r": 3} if "r" in source else {"n": 5}
    group = {"r": "symmetric"} if "r" in source else {}
    assert_matches_reference(build_layer(kind, source, target, group=group, **options), lengths, padded)


@pytest.mark.parametrize("kind", ["ordered", "position"])
def test_two_ordered_axes(kind):
    assert_matches_reference(
        build_layer(kind, "nt", "tn", group={"t": "ordered"}), {"n": 4, "t": 3}, padded=True
    )


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("source", "target"), [("n", "nnn"), ("nnn", "n"), ("nn", "nnn"), ("nnn", "nnn")])
def test_third_order(kind, source, target):
    assert_matches_reference(build_layer(kind, source, target, (1, 1)), {"n": 3}, batch=1)


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize(
    ("kind", "source", "target", "options"),
    [
        ("ordered", "n", "n", {}),
        pytest.param("position", "n", "n", {"reduce": "sum"}, marks=pytest.mark.long),
        pytest.param("categorical", "n", "n", {"mean_over": "matches"}, marks=pytest.mark.long),
        pytest.param("ordered", "rn", "nr", {}, marks=pytest.mark.long),
        *(pytest.param(kind, "nn", "nn", {}, marks=pytest.mark.long) for kind in KINDS),
    ],
)
def test_kernels_match_brute_force(backend, kind, source, target, options):
    pytest.importorskip(backend)
    if backend not in backends.list_available_backends("cpu"):
        pytest.skip("the reference runs on the CPU, where Triton needs its interpreter")
    lengths = {"n": 5, "r": 3} if "r" in source else {"n": 5}
    group = {"r": "symmetric"} if "r" in source else {}
    assert_matches_reference(
        build_layer(kind, source, target, group=group, backend=backend, **options), lengths, padded=True
    )


@pytest.mark.parametrize("kind", KINDS)
def test_empty_sets_and_missing_keys(kind):
    layer = build_layer(kind, "nn", "nn")
    assert_matches_reference(layer, {"n": 1}, padded=True)
    assert_matches_reference(layer, {"n": 2}, missing_fraction=1.0)
    for shape in ((2, 0, 0), (0, 3, 3)):
        x = torch.zeros(*shape, 2, dtype=torch.float64, requires_grad=True)
        y = call_layer(layer, x, torch.zeros(shape[:2]))
        y.sum().backward()
        assert y.shape == (*shape, 3)


def test_large_integer_keys_have_no_false_ties():
    spec = {
        "group": "S_n",
        "inputs": {
            "x": {"order": 1, "channels": 2},
            "table": {"order": 1, "channels": 2, "values": "ordered"},
        },
        "layers": [{"linear": {"key": "table", "column": 1}}],
    }
    model, x, small_keys = (
        commutant.compile(spec, "torch"),
        torch.randn(2, 9, 2),
        generate_tied_keys(2, 9).long(),
    )
    y = model(x, torch.stack([small_keys * 0, small_keys + 2**62], -1))
    assert_close(y, model(x, torch.stack([-small_keys, small_keys], -1)))
    assert not y.allclose(model(x, torch.stack([small_keys, small_keys * 0], -1)))


def test_mean_with_match_count_exceeding_float16_range():
    layer = commutant.Linear(
        "S_n", 1, 1, 1, 1, key="categorical", mean_over="matches", backend="torch"
    ).half()
    layer.weight.data = torch.tensor([0, 1, 0]).view(3, 1, 1).half()
    key = torch.arange(80_000).unsqueeze(0) < 70_000
    x = (1 + key.half()).unsqueeze(-1)
    assert_close(layer(x, key), x)


@pytest.mark.long
def test_keyed_linear_is_saved_and_exported(tmp_path):
    layer = commutant.Linear("S_n", 2, 1, 2, 3, key="ordered", backend="torch")
    commutant.save(layer, tmp_path / "layer.safetensors")
    loaded = pickle.loads(pickle.dumps(commutant.load(tmp_path / "layer.safetensors")))
    assert isinstance(loaded, commutant.Linear)
    x, key, n = torch.randn(2, 6, 6, 2), generate_tied_keys(2, 6, 0.2), torch.export.Dim("n")
    exported = torch.export.export(loaded, (x, key), dynamic_shapes=({1: n, 2: n}, {1: n})).module()
    assert_close(exported(x[:, :4, :4], key[:, :4]), layer(x[:, :4, :4], key[:, :4]))


def test_second_derivatives():
    layer, keys = build_layer("ordered", "n", "n", (1, 1)), generate_tied_keys(1, 4, 0.2)
    x = torch.randn(1, 4, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: call_layer(layer, x, keys) ** 2, [x], check_fwd_over_rev=True
    )
