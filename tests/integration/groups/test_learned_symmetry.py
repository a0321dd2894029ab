"""Nested bases, their penalty and their report."""

import numpy as np
import pytest
import torch

import commutant
from commutant_compiler.types.groups import Finite
from examples import learned_symmetry
from tests.integration.groups.reference import build_orbit_matrices

CANDIDATES = {"shift": [1, 2, 3, 0], "reverse": [3, 2, 1, 0], "swap": [1, 0, 2, 3]}
GROUP = {"p": {"candidates": {name: {"generators": [images]} for name, images in CANDIDATES.items()}}}


def build_layer_and_basis(source=1, target=1, **options):
    layer = commutant.Linear(GROUP, source, target, 2, 3, backend="torch", **options).double()
    return layer, layer.graph.nodes[0].basis.finite[0]


def compute_fixed_space(names, source, target):
    factor = Finite(4, tuple(tuple(CANDIDATES[name]) for name in names))
    matrices = build_orbit_matrices(factor, source, target, "mean")
    return matrices.reshape(len(matrices), -1)


@pytest.mark.parametrize(("source", "target"), [(1, 0), (1, 1), (2, 1)])
def test_each_block_completes_its_supersets_to_the_fixed_space(source, target):
    _, finite_basis = build_layer_and_basis(source, target)
    for block in finite_basis.blocks:
        superset_vectors = [
            other.vectors for other in finite_basis.blocks if set(other.kept) > set(block.kept)
        ]
        spanned, fixed = (
            np.vstack([*superset_vectors, block.vectors]),
            compute_fixed_space(block.kept, source, target),
        )
        assert (
            np.linalg.matrix_rank(spanned) == np.linalg.matrix_rank(np.vstack([spanned, fixed])) == len(fixed)
        )
        assert all(np.abs(vectors @ block.vectors.T).max() < 1e-12 for vectors in superset_vectors)
    all_maps = finite_basis.matrices("mean").reshape(finite_basis.size, -1)
    assert np.linalg.matrix_rank(all_maps) == 4 ** (source + target)
    np.testing.assert_allclose(
        all_maps[finite_basis.owners == 0], compute_fixed_space(CANDIDATES, source, target), atol=1e-12
    )


def test_basis_order_and_signs_are_stable():
    _, finite_basis = build_layer_and_basis(1, 0)
    assert [block.kept for block in finite_basis.blocks] == [
        ("shift", "reverse", "swap"),
        ("reverse",),
        ("swap",),
    ]
    expected = [[1, 1, 1, 1], [1, -1, -1, 1], [1, 1, -1, -1], [0, 0, 1, -1]]
    np.testing.assert_allclose(finite_basis.matrices("sum")[:, 0], expected, atol=1e-12)


def test_penalty_follows_the_published_recurrence():
    layer, _ = build_layer_and_basis(1, 0, bias=False)
    layer.weight.data.zero_()[0] = 5
    assert layer.penalty() == 0
    layer.weight.data[1, 0, 0], layer.weight.data[2:, 1, 1] = -1, 1.5
    assert layer.penalty().item() == pytest.approx(4 / 5 * (1 + 1 / 2 + 3 / 4))
    assert torch.autograd.grad(layer.penalty(), layer.weight)[0][1, 0, 0] < 0


def test_symmetry_report_matches_measured_equivariance():
    layer, finite_basis = build_layer_and_basis()
    layer.weight.data[["reverse" not in finite_basis.blocks[block].kept for block in finite_basis.owners]] = 0
    x = torch.randn(2, 4, 2, dtype=torch.float64)

    def measure_symmetries():
        return {name: torch.allclose(layer(x[:, g]), layer(x)[:, g]) for name, g in CANDIDATES.items()}

    assert layer.symmetries()["p"] == measure_symmetries() == {"shift": False, "reverse": True, "swap": False}
    torch.nn.init.normal_(layer.bias)
    assert layer.symmetries()["p"] == measure_symmetries() == dict.fromkeys(CANDIDATES, False)


def test_penalty_raises_without_candidates():
    with pytest.raises(ValueError, match="candidates"):
        commutant.Linear("S_n", 1, 1, 1, 1).penalty()


def test_too_many_tuples_are_rejected():
    with pytest.raises(commutant.SpecError, match="4,096 tuples"):
        build_layer_and_basis(3, 3)


def test_example_preserves_symmetries_of_the_data(auto_uses_kernels):
    _, shuffled_accuracy, broken_symmetries = learned_symmetry.run("sum")
    assert (shuffled_accuracy > 0.95, broken_symmetries) == (True, [])
    assert learned_symmetry.run("first half less second half", steps=800)[2] == ["swap_4_5"]
