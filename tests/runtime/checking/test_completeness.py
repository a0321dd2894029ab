"""Reference dimension counts for the completeness check, and the report when a count exceeds a limit."""

import itertools

import pytest
from sympy import bell
from sympy.combinatorics import Permutation, PermutationGroup

from commutant.checking import burnside
from commutant.checking import completeness as module
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.types.groups import Finite, Group, Symmetric, Within
from tests.runtime.checking.specs import create_linear_spec

SETS = Group((("n", Symmetric()), ("m", Within("n")), ("k", Within("m")), ("r", Symmetric())))
RING = {"p": {"automorphisms": {"edges": [[0, 1], [1, 2], [2, 3], [3, 4], [4, 0]]}}}


def count_maps(group, source, target, **lengths):
    return burnside.count_equivariant_maps(group, tuple(source), tuple(target), lengths)


def get_completeness_result(spec):
    (result,) = module.check_completeness([build_graph(spec)])
    return result


def test_symmetric_counts():
    assert [count_maps(SETS, "n" * order, "", n=order) for order in range(9)] == [*map(bell, range(9))]
    assert [count_maps(SETS, "nnn", "nnn", n=n) for n in range(1, 7)] == [1, 32, 122, 187, 202, 203]
    assert count_maps(SETS, "nnr", "nnr", n=4, r=2) == 30


def test_wreath_counts():
    signatures = [("nm", "nm"), ("nm", "nmnm"), ("nmnm", "nmnm"), ("nmk", "nmk")]
    assert [count_maps(SETS, *pair, n=4, m=4, k=2) for pair in signatures] == [3, 12, 60, 4]


@pytest.mark.parametrize(
    "factor",
    [
        Finite.cyclic(6),
        Finite.dihedral(6),
        Finite.trivial(3),
        Finite(6, ((0, 2, 3, 1, 4, 5), (0, 2, 1, 3, 5, 4))),
        Finite(5, ((1, 2, 0, 3, 4), (1, 2, 3, 4, 0))),
    ],
)
def test_stabilizer_counts_match_the_mean_over_enumerated_elements(factor):
    elements = PermutationGroup([*map(Permutation, factor.generators), Permutation(factor.size - 1)]).elements
    fixed_point_counts = [factor.size - len(element.support()) for element in elements]
    for order in range(6):
        assert count_maps(Group((("p", factor),)), "p" * order, "") * len(fixed_point_counts) == sum(
            f**order for f in fixed_point_counts
        )


def test_finite_wreath_count_matches_enumeration():
    group = Group((("p", Finite.cyclic(3)), ("m", Within("p"))))
    swaps = itertools.product((False, True), repeat=3)
    # Only the elements that act trivially on the outer axis have fixed points.
    fixed_point_counts = [2 * swapped.count(False) for swapped in swaps]
    assert count_maps(group, "pmpm", "pm", m=2) * 3 * 8 == sum(f**3 for f in fixed_point_counts)


def test_large_groups_are_counted_without_enumeration():
    s_12 = Finite(12, ((*range(1, 12), 0), (1, 0, *range(2, 12))))
    assert count_maps(Group((("p", s_12),)), "pp", "pp") == 15
    assert count_maps(Group((("p", Finite.dihedral(4096)),)), "p", "p") == 2049


@pytest.mark.parametrize(("source", "target", "size"), [(3, 3, 203), (4, 0, 15), (1, 4, 52), (0, 0, 1)])
def test_the_rank_is_the_bell_number(source, target, size):
    result = get_completeness_result(create_linear_spec("S_n", "n" * source, "n" * target))
    assert result.status == "passed"
    assert f"maps: rank {size}, Burnside's count {size}" in result.detail


def test_a_spectral_basis_is_reported_as_deliberately_incomplete():
    result = get_completeness_result(create_linear_spec(RING, "pp", "pp", basis="spectral"))
    assert result.status == "passed"
    assert "rank 17, spectral count 17, Burnside's count 63 (deliberately incomplete)" in result.detail


def test_oversized_cases_are_reported_as_partial(monkeypatch):
    monkeypatch.setattr(module, "MAX_RANK", 10)
    result = get_completeness_result(create_linear_spec("S_n", "nn", "nn"))
    assert result.status == "partial"
    assert "15 elements (too large to measure their rank), Burnside's count 15" in result.detail

    monkeypatch.setattr(burnside, "MAX_ENTRIES", 10)
    result = get_completeness_result(create_linear_spec({"p": {"cyclic": 7}}, "p", "p"))
    assert result.status == "partial"
    assert "rank 7, the group is too large" in result.detail
