"""Orbit and spectral bases, against enumerated groups and the published table."""

import itertools
import math
import tracemalloc

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import commutant
from commutant_compiler.basis.irreducibles import decompose_into_irreducibles
from commutant_compiler.basis.linear import build_linear_basis
from commutant_compiler.basis.spectrum import compute_laplacian, compute_spectrum
from commutant_compiler.ir.autodiff import build_gradient_program
from commutant_compiler.passes.tables import group_rows
from commutant_compiler.spec.groups import parse_group
from commutant_compiler.types.orders import compute_order
from tests.integration.groups.reference import (
    build_orbit_matrices,
    count_orbits,
    enumerate_elements,
    parse_factor,
)
from tests.reference import oracle

S12 = {"generators": [[1, 0, *range(2, 12)], [*range(1, 12), 0]]}
QUATERNIONS = {"generators": [[1, 2, 3, 0, 5, 6, 7, 4], [4, 7, 6, 5, 2, 1, 0, 3]]}
FROBENIUS_21 = {"generators": [[1, 2, 3, 4, 5, 6, 0], [0, 2, 4, 6, 1, 3, 5]]}


def build_finite_basis(declaration, source, target, kind="complete"):
    group = parse_group({"p": declaration}, None)[0]
    return build_linear_basis(group, ("p",) * source, ("p",) * target, kind).finite[0]


def build_branched_cycle(size):
    return nx.Graph([*nx.cycle_graph(size).edges, (0, size)])


def enumerate_automorphisms(graph):
    """Return all automorphisms of `graph` using the networkx matcher, which the compiler does not use."""
    return [[images[node] for node in sorted(graph)] for images in nx.vf2pp_all_isomorphisms(graph, graph)]


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (nx.cycle_graph(3), (6, 2, 2, 14)),
        (nx.cycle_graph(4), (8, 3, 3, 36)),
        (nx.cycle_graph(5), (10, 3, 3, 63)),
        (nx.cycle_graph(6), (12, 4, 4, 112)),
        (nx.star_graph(3), (6, 3, 5, 51)),
        (nx.star_graph(4), (24, 3, 5, 52)),
        (nx.path_graph(3), (2, 3, 5, 41)),
        (nx.complete_graph(5), (120, 2, 2, 15)),
        (build_branched_cycle(5), (2, 6, 20, 656)),
        (build_branched_cycle(6), (2, 7, 29, 1241)),
        (nx.petersen_graph(), (120, 3, 3, 107)),
    ],
)
def test_basis_sizes_match_published_table(graph, expected):
    declaration, group_elements = {"automorphisms": graph}, enumerate_automorphisms(graph)
    complete_sizes = [build_finite_basis(declaration, order, order).size for order in (1, 2)]
    assert (
        compute_order(parse_factor(declaration)),
        build_finite_basis(declaration, 1, 1, "spectral").size,
        *complete_sizes,
    ) == expected
    assert (len(group_elements), count_orbits(group_elements, 2), count_orbits(group_elements, 4)) == (
        expected[0],
        *complete_sizes,
    )


def test_graph8c_basis_sizes_match_burnside_count(shared):
    permutations = np.array(list(itertools.permutations(range(8))), dtype=np.int8)
    for line in (shared / "data/graph8c/graph8c.g6").read_bytes().split()[:1000]:
        graph = nx.from_graph6_bytes(line)
        adjacency, group_elements = nx.to_numpy_array(graph, dtype=bool), permutations
        degrees = adjacency.sum(axis=0)
        for node in range(8):
            group_elements = group_elements[degrees[group_elements[:, node]] == degrees[node]]
        for tail, head in graph.edges:
            group_elements = group_elements[adjacency[group_elements[:, tail], group_elements[:, head]]]
        for source, target in ((1, 0), (1, 1), (2, 1), (2, 2)):
            assert build_finite_basis({"automorphisms": graph}, source, target).size == count_orbits(
                group_elements.tolist(), source + target
            )


generator_lists = st.integers(1, 5).flatmap(
    lambda n: st.lists(st.permutations(range(n)), min_size=1, max_size=3)
)


@settings(max_examples=40)
@given(generator_lists, st.integers(0, 2), st.integers(1, 2), st.sampled_from(["mean", "sum"]))
def test_orbits_are_sorted_by_least_member_for_any_generators(generators, source, target, reduce):
    group_elements = enumerate_elements(len(generators[0]), generators)
    for declaration in (generators, group_elements[::-1]):
        finite_basis = build_finite_basis({"generators": declaration}, source, target)
        matrices = [finite_basis.matrix(element, reduce) for element in range(finite_basis.size)]
        np.testing.assert_allclose(
            matrices, build_orbit_matrices(finite_basis.factor, source, target, reduce)
        )
        assert compute_order(finite_basis.factor) == len(group_elements)


@pytest.mark.parametrize("kind", ["cyclic", "dihedral"])
@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_cyclic_and_dihedral_orbits_match_explicit_generators(kind, size):
    ring = parse_factor({kind: size})
    assert compute_order(ring) == len(enumerate_elements(size, ring.generators))
    for source, target in ((0, 1), (1, 1), (1, 2), (2, 2)):
        named_basis, generated_basis = (
            build_finite_basis(d, source, target) for d in ({kind: size}, {"generators": ring.generators})
        )
        assert named_basis.orbits.labels().tolist() == generated_basis.orbits.labels().tolist()
        assert named_basis.reads.tolist() == generated_basis.reads.tolist()


def test_large_groups_are_not_enumerated():
    assert (compute_order(parse_factor(S12)), build_finite_basis(S12, 2, 2).size) == (math.factorial(12), 15)
    star = {"automorphisms": {"name": "star", "size": 101}}
    assert (compute_order(parse_factor(star)), build_finite_basis(star, 1, 1).size) == (
        math.factorial(100),
        5,
    )


@pytest.mark.parametrize("kind", ["cyclic", "dihedral"])
def test_large_cyclic_or_dihedral_group_allocates_no_quadratic_array(kind):
    size = 4096
    x = torch.randn(2, size, 2, dtype=torch.float64)
    commutant.Linear({"t": {kind: 8}}, 1, 1, 2, 2, backend="torch")(x[:, :8].float())  # trigger lazy imports
    tracemalloc.start()
    layer = commutant.Linear({"t": {kind: size}}, 1, 1, 2, 2, reduce="sum", backend="torch").double()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        y = layer(x)
        y.sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in profile.function_events)) < size**2
    offsets = (torch.arange(size) - 7) % size
    weights = layer.weight[offsets if kind == "cyclic" else torch.minimum(offsets, size - offsets)]
    torch.testing.assert_close(y[:, 7], torch.einsum("bqc,qco->bo", x, weights))
    assert layer(x[:0]).shape == (0, size, 2)


@pytest.mark.parametrize(
    ("declaration", "source", "target"),
    [
        (QUATERNIONS, 1, 1),
        (FROBENIUS_21, 2, 1),
        (S12, 1, 2),
        ({"automorphisms": "c60"}, 1, 1),
        ({"cyclic": 8}, 1, 1),
    ],
)
def test_irreducible_decomposition_reconstructs_basis_matrices(declaration, source, target):
    finite_basis = build_finite_basis(declaration, source, target)
    decomposition = decompose_into_irreducibles(finite_basis)
    outputs, inputs, weight_indices = decomposition.rows.T
    for element in range(finite_basis.size):
        matrix = (
            decomposition.outputs[:, outputs]
            * decomposition.weights[element, weight_indices]
            @ decomposition.inputs[:, inputs].T
        )
        np.testing.assert_allclose(matrix, finite_basis.matrix(element, "sum"), atol=1e-11)


def test_group_rows_preserves_values_and_reduces_row_count():
    layer = commutant.Linear({"p": {"automorphisms": nx.star_graph(4)}}, 1, 1, 1, 2, bias=False)
    forward = layer.graph.steps[0].program(frozenset())
    for program in (forward, build_gradient_program(forward, (True, True))):
        grouped, extents = group_rows(program), {"batch": 2}
        assert max(table.row_count for table in grouped.tables if "groups" in table.name) < 25 * 0.75
        arrays = [torch.randn(operand.shape(extents)) for operand in program.inputs]
        for actual, expected in zip(
            *(oracle.evaluate(p, arrays, extents) for p in (grouped, program)), strict=True
        ):
            np.testing.assert_allclose(actual, expected)


def test_mean_divides_by_input_count_of_basis_element():
    x = torch.tensor([1.0, 2.0, 4.0, 9.0]).view(1, 4, 1)
    for reduce, expected in (("mean", 5.0), ("sum", 15.0)):
        layer = commutant.Linear({"p": {"automorphisms": nx.star_graph(3)}}, 1, 1, 1, 1, reduce=reduce)
        layer.weight.data = torch.eye(5)[1].view(5, 1, 1)  # maps the leaves to the center
        assert layer(x).flatten().tolist() == pytest.approx([expected, 0, 0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("declaration", "order", "basis"),
    [
        ({"automorphisms": "c60"}, 1, "complete"),
        ({"automorphisms": nx.star_graph(20)}, 1, "complete"),
        ({"cyclic": 64}, 1, "complete"),
        (S12, 2, "complete"),
        ({"automorphisms": nx.cycle_graph(6)}, 2, "spectral"),
    ],
)
def test_variance_is_stable_over_ten_layers(declaration, order, basis):
    torch.manual_seed(0)
    shape = (8, *(parse_factor(declaration).size,) * order, 48)
    x = torch.stack([torch.randn(shape), torch.randn(8, *(1,) * order, 48).expand(shape)]).flatten(0, 1)
    with torch.no_grad():
        for _ in range(10):
            x = commutant.Linear({"p": declaration}, order, order, 48, 48, basis=basis, backend="torch")(x)
    assert all(0.25 < half.square().mean() < 4 for half in x.chunk(2))


@pytest.mark.parametrize(("size", "count"), [(5, 17), (6, 30)])
def test_second_order_spectral_maps_are_independent_and_equivariant(size, count):
    finite_basis = build_finite_basis({"automorphisms": nx.cycle_graph(size)}, 2, 2, "spectral")
    maps = np.stack([finite_basis.matrix(element, "mean").ravel() for element in range(finite_basis.size)])
    assert finite_basis.size == np.linalg.matrix_rank(maps) == count
    np.testing.assert_allclose(
        maps, maps[:, finite_basis.orbits.first[finite_basis.orbits.labels()]], atol=1e-12
    )


def test_spectral_layer_commutes_with_node_relabeling():
    graph, images = nx.Graph([*nx.cycle_graph(4).edges, (0, 4), (2, 5)]), [3, 0, 5, 1, 2, 4]
    first, second = (
        commutant.Linear({"p": {"automorphisms": g}}, 2, 2, 2, 2, basis="spectral", bias=False).double()
        for g in (graph, nx.relabel_nodes(graph, dict(enumerate(images))))
    )
    second.load_state_dict(first.state_dict())
    x = torch.randn(2, 6, 6, 2, dtype=torch.float64)
    torch.testing.assert_close(second(x)[:, images][:, :, images], first(x[:, images][:, :, images]))


@pytest.mark.parametrize("size", [10, 40])
def test_close_eigenvalues_are_split_exactly_or_merged(size):
    """Stars at both ends of a long path give eigenvalues that are indistinguishable in float64."""
    graph = nx.path_graph(size)
    graph.add_edges_from(
        (end, size + 6 * side + leaf) for side, end in enumerate((0, size - 1)) for leaf in range(6)
    )
    factor = parse_factor({"automorphisms": graph})
    spectrum = compute_spectrum(factor.graph)
    assert spectrum.exact == (size == 10)
    assert spectrum.multiplicities[-2:] == ((1, 1) if spectrum.exact else (1, 2))
    projectors = [spectrum.projector(space) for space in range(len(spectrum.eigenvalues))]
    np.testing.assert_allclose(
        np.tensordot(spectrum.eigenvalues, projectors, 1), compute_laplacian(factor.graph), atol=1e-6
    )
    for projector, images in itertools.product(projectors, factor.generators):
        np.testing.assert_allclose(projector[np.ix_(images, images)], projector, atol=1e-12)


def test_spectrum_ignores_colors_and_directions():
    colored_digraph = {"name": "cycle", "size": 6, "directed": True, "colors": [0, 1, 0, 1, 0, 1]}
    assert build_finite_basis({"automorphisms": colored_digraph}, 1, 1, "spectral").spectrum.eigenvalues == (
        0,
        1,
        3,
        4,
    )


@pytest.mark.parametrize(
    ("group", "source", "target", "kind", "message"),
    [
        ("S_p", 1, 1, "spectral", "needs a graph"),
        ({"p": {"cyclic": 6}}, 1, 1, "spectral", "needs a graph"),
        ({"p": {"automorphisms": "petersen"}}, 2, 1, "spectral", "from 2 to 1"),
        ({"p": {"cyclic": 4096}}, 2, 2, "complete", "tuples of 4 indices"),
        ({"p": {"cyclic": 4096}}, 3, 0, "complete", "entries"),
        ({"p": {"trivial": 3000}}, 1, 1, "complete", "9,000,000 elements"),
    ],
)
def test_unsupported_basis_is_rejected(group, source, target, kind, message):
    with pytest.raises(commutant.SpecError, match=message):
        commutant.Linear(group, source, target, 1, 1, basis=kind)


@pytest.mark.parametrize("name", ["schur", "fullerene", "dss", "hierarchy", "learned_symmetry"])
def test_builtin_specs_round_trip_through_checkpoint(name, tmp_path):
    model = commutant.compile(name, backend="torch")
    commutant.save(model, tmp_path / "model.safetensors")
    loaded = commutant.load(tmp_path / "model.safetensors")
    loaded.backend = "torch"
    (value,) = model.graph.inputs.values()
    x = torch.randn(2, *(getattr(model.graph.group[axis], "size", 3) for axis in value.axes), value.channels)
    torch.testing.assert_close(loaded(x), model(x))
