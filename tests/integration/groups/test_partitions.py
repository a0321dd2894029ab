"""The partition basis: its size by Burnside's lemma, and its order, which is the checkpoint format."""

import itertools

import numpy as np
import pytest

from commutant_compiler.basis.linear import build_linear_basis
from commutant_compiler.errors import SpecError
from commutant_compiler.spec.groups import parse_group
from tests.integration.groups.reference import count_orbits

SYMMETRIC = parse_group("S_n x S_r", None)[0]
NESTED = parse_group({"n": "symmetric", "m": {"within": "n"}, "k": {"within": "m"}}, None)[0]


def count_symmetric_orbits(size, order):
    return count_orbits(list(itertools.permutations(range(size))), order)


def compute_wreath_distribution(inner_distribution, size):
    """The distribution of fixed points in a wreath product: each fixed outer point adds an inner sample."""
    distribution = np.zeros(size * (len(inner_distribution) - 1) + 1, dtype=object)
    for images in itertools.permutations(range(size)):
        counts = np.ones(1, dtype=object)
        for point, image in enumerate(images):
            counts = (
                np.convolve(counts, inner_distribution)
                if point == image
                else counts * inner_distribution.sum()
            )
        distribution[: len(counts)] += counts
    return distribution


def count_wreath_orbits(depth, order):
    distribution = np.array([0, 1], dtype=object)
    for _ in range(depth):
        distribution = compute_wreath_distribution(distribution, order)
    return sum(count * points**order for points, count in enumerate(distribution)) // distribution.sum()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(range(4), repeat=2)))
def test_symmetric_basis_sizes_match_burnside_count(source, target):
    basis = build_linear_basis(SYMMETRIC, ("n",) * source, ("n",) * target)
    assert basis.size == count_symmetric_orbits(6, source + target) == len(set(basis.partitions))
    assert basis.bias_size == count_symmetric_orbits(6, target)


@pytest.mark.parametrize(("order", "size"), [(2, 1), (2, 2), (2, 3), (2, 4), (3, 2), (3, 3), (3, 4)])
def test_elements_span_all_maps_at_small_sizes(order, size):
    tuples = np.indices((size,) * 2 * order).reshape(2 * order, -1)
    rows = []
    for partition in build_linear_basis(SYMMETRIC, ("n",) * order, ("n",) * order).partitions:
        labels = partition.outputs + partition.inputs
        rows.append((tuples == tuples[[labels.index(label) for label in labels]]).all(axis=0))
    assert np.linalg.matrix_rank(np.array(rows, dtype=float)) == count_symmetric_orbits(size, 2 * order)


def test_sizes_multiply_over_a_product():
    axes = ("n", "n", "r")
    assert (
        build_linear_basis(SYMMETRIC, axes, axes).size
        == count_symmetric_orbits(4, 4) * count_symmetric_orbits(2, 2)
        == 30
    )


@pytest.mark.parametrize(
    ("leaf", "source", "target"), [("nm", 1, 1), ("nm", 1, 2), ("nm", 2, 2), ("nmk", 1, 1), ("nmk", 1, 2)]
)
def test_wreath_basis_sizes_match_burnside_count(leaf, source, target):
    basis = build_linear_basis(NESTED, tuple(leaf) * source, tuple(leaf) * target)
    assert basis.size == count_wreath_orbits(len(leaf), source + target)


def format_partitions(group, source, target):
    return " ".join(
        f"{''.join('ijklmn'[label] for label in p.outputs)}<{''.join('ijklmn'[label] for label in p.inputs)}"
        for p in build_linear_basis(group, tuple(source), tuple(target)).partitions
    )


def test_basis_order_is_stable():
    assert (
        format_partitions(SYMMETRIC, "nn", "nn")
        == "ij<ij ij<ji ii<ii ij<ii ij<jj ii<ij ij<ik ij<jk ii<ji ij<ki ij<kj ii<jj ij<kk ii<jk ij<kl"
    )
    assert format_partitions(SYMMETRIC, "nr", "rn") == "ij<ji ij<jk ij<ki ij<kl"
    assert format_partitions(NESTED, "nm", "nmm") == "ijj<ij ijk<ij ijk<ik ijj<ik ijk<il ijj<kl ijk<lm"


@pytest.mark.parametrize(
    ("source", "target", "message"), [("n" * 7, "", "order 7"), ("n" * 5, "n" * 5, "115,975")]
)
def test_basis_exceeding_limits_is_rejected(source, target, message):
    with pytest.raises(SpecError, match=message):
        build_linear_basis(SYMMETRIC, tuple(source), tuple(target))
