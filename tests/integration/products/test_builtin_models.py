"""The builtin models with products, their example and their benchmark."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import commutant
from examples import shortest_paths


@pytest.mark.parametrize("name", ["ppgn", "edge_transformer", "triplet_gmpnn", "set_transformer", "pelican"])
def test_builtin_model_passes_check(name):
    torch.manual_seed(0)
    assert commutant.check(commutant.compile(name, "torch"), examples=2, backends=["torch"]).passed


def test_triplet_gmpnn_matches_published_step():
    torch.manual_seed(0)
    model = commutant.compile("triplet_gmpnn", "torch").double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    weights = model.parameters()

    def apply_affine(x, bias=True):
        return x @ next(weights) + (next(weights) if bias else 0)

    x, e, g, s = (torch.randn(*shape, 32, dtype=torch.float64) for shape in ([4], [4, 4], [], [4]))
    z = torch.cat([x, s], -1)
    z_i, z_j, z_k, e_ij, e_ik, e_jk = (apply_affine(value, bias=False) for value in (z, z, z, e, e, e))
    triplets = (
        z_i[:, None, None] + z_j[:, None] + z_k + e_ij[..., None, :] + e_ik[:, None] + e_jk + apply_affine(g)
    )
    pairs = apply_affine(triplets.amax(0)).relu()
    messages = (
        apply_affine(z, bias=False)[:, None]
        + apply_affine(z, bias=False)
        + apply_affine(g)
        + apply_affine(e, bias=False)
    )
    aggregated = torch.cat([z, apply_affine(apply_affine(messages.relu()).relu()).amax(0)], -1)
    gate = apply_affine(apply_affine(aggregated).relu()).sigmoid()
    candidate = functional.layer_norm(apply_affine(aggregated).relu(), [32], next(weights), next(weights))
    expected = {"state": (gate * candidate + (1 - gate) * s)[None], "pairs": pairs[None]}
    assert_close(model(x[None], e[None], g[None], s[None]), expected)


def test_example_targets_converge_to_shortest_paths():
    import networkx as nx

    steps = shortest_paths.generate_steps(1, 7, torch.Generator().manual_seed(0))
    expected = nx.floyd_warshall_numpy(nx.from_numpy_array(steps.weights[0].numpy()))
    distances = steps.next_all_pairs
    for _ in range(2):
        distances = shortest_paths.min_plus(distances, distances)
    assert_close(distances[0], torch.from_numpy(expected).float())


def test_example_runs(capsys, monkeypatch):
    monkeypatch.setattr(commutant.backends, "get_native_backend", lambda device: "torch")
    monkeypatch.setattr(shortest_paths, "TEST_GRAPHS", 2)
    shortest_paths.main(["--iterations", "3"])
    assert capsys.readouterr().out.count("%") == 12
