"""Layers on finite axes against dense matrices built from the enumerated group, for each mixing strategy."""

import pytest
import torch

import commutant
from commutant.execution import compiled_model
from commutant_compiler.frontend import layer_groups
from commutant_compiler.lowering import linear as lowering
from commutant_compiler.lowering import mixing_strategies
from tests.integration.groups import reference

BRANCHED = {"automorphisms": {"edges": [[0, 1], [1, 2], [2, 3], [3, 0], [0, 4]]}}
CYCLE = {"automorphisms": {"name": "cycle", "size": 4}}
S4 = {"generators": [[1, 0, 2, 3], [1, 2, 3, 0]]}
CANDIDATES = {"candidates": {"shift": {"cyclic": 4}, "reverse": {"generators": [[3, 2, 1, 0]]}}}
STRATEGIES = {
    "orbits": mixing_strategies.create_orbit_strategy,
    "irreducibles": mixing_strategies.create_irreducible_strategy,
    "fourier": mixing_strategies.create_fourier_strategy,
}

# (group, input axes, output axes, basis, mixing strategy to force on the first finite axis)
CASES = {
    "two_axes": ({"p": {"cyclic": 2}, "q": {"dihedral": 3}}, "qp", "pq", "complete", "orbits"),
    "pooled_orbits": ({"p": S4}, "pp", "p", "complete", "orbits"),
    "irreducibles": ({"p": S4}, "pp", "p", "complete", "irreducibles"),
    "fourier": ({"n": "symmetric", "p": {"cyclic": 5}}, "np", "pn", "complete", "fourier"),
    "spectral": ({"p": CYCLE}, "pp", "pp", "spectral", None),
    # Only the outer axis is padded, so a kernel must skip inner sets, which have no entry in `sizes`.
    "wreath": ({"n": "symmetric", "m": {"within": "n"}, "p": {"cyclic": 3}}, "npm", "pnm", "complete", None),
}
TORCH_ONLY_CASES = {
    "product": ({"q": {"cyclic": 3}, "n": "symmetric", "p": BRANCHED}, "pnq", "qnnp", "complete", None),
    "order_increase": ({"p": BRANCHED}, "p", "pp", "complete", "irreducibles"),
    "complex": ({"p": {"cyclic": 5}}, "p", "pp", "complete", "irreducibles"),
    "even_dihedral": ({"p": {"dihedral": 6}}, "p", "p", "complete", "fourier"),
    "odd_dihedral": ({"p": {"dihedral": 5}, "q": {"cyclic": 4}}, "qp", "pq", "complete", "fourier"),
    "ring_pairs": ({"p": {"dihedral": 4}}, "pp", "pp", "complete", None),
    "invariant": ({"p": BRANCHED, "q": {"cyclic": 3}}, "ppq", "", "complete", None),
    "from_order_zero": ({"p": BRANCHED, "q": {"cyclic": 3}}, "", "qp", "complete", None),
    "exchanged": ({"p": {"cyclic": 3}, "q": {"cyclic": 2}}, "p", "q", "complete", None),
    "untied": ({"p": {"trivial": 3}, "q": {"dihedral": 4}}, "qp", "ppq", "complete", None),
    "one_point": ({"p": {"cyclic": 1}, "q": {"dihedral": 2}}, "pq", "qp", "complete", None),
    "set_pairs": ({"n": "symmetric", "p": {"dihedral": 4}}, "nnp", "npn", "complete", "irreducibles"),
    "spectral_set": ({"n": "symmetric", "p": BRANCHED, "q": {"cyclic": 2}}, "npq", "npq", "spectral", None),
    "nested": ({"n": "symmetric", "p": CANDIDATES}, "np", "np", "complete", None),
}


@pytest.fixture
def force_strategy(monkeypatch):
    def set_strategy(name):
        def select_strategies(parts, reduce, *channels):
            default_strategies = mixing_strategies.select_strategies(parts, reduce, *channels)
            return (
                (STRATEGIES[name](parts[0], reduce), *default_strategies[1:]) if name else default_strategies
            )

        monkeypatch.setattr(lowering, "select_strategies", select_strategies)

    # Programs are cached by their spec, which does not include the forced strategy.
    monkeypatch.setattr(compiled_model, "_PLANS", {})
    layer_groups._lower_layers.cache_clear()
    yield set_strategy
    layer_groups._lower_layers.cache_clear()


def assert_matches_reference(force_strategy, case, backend, reduce="mean"):
    group, source, target, basis, strategy = case
    force_strategy(strategy)
    torch.manual_seed(0)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    layer = commutant.Linear(
        group, list(source), list(target), 2, 3, reduce=reduce, basis=basis, backend=backend
    )
    layer.double()
    torch.nn.init.normal_(layer.bias)
    parsed_group = layer.graph.group
    x = torch.randn(2, *(getattr(parsed_group[axis], "size", 3) for axis in source), 2, dtype=torch.float64)
    sizes = {"n": torch.tensor([3, 2])} if "n" in group else None
    if sizes:
        x.movedim(1 + source.index("n"), 1)[1, 2] = torch.nan
    x.requires_grad_()

    expected_output = reference.linear(layer.graph.nodes[0].basis, x, layer.weight, layer.bias, reduce, sizes)
    grad_output = torch.randn_like(expected_output)
    expected = [
        expected_output,
        *torch.autograd.grad(expected_output, (x, layer.weight, layer.bias), grad_output),
    ]
    y = layer.to(device)(x.to(device), sizes=sizes)
    actual = [y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad_output.to(device))]
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10, check_device=False)


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("name", [*CASES, *TORCH_ONLY_CASES])
def test_reference_backend_matches_dense_matrices(force_strategy, name, reduce):
    assert_matches_reference(force_strategy, (CASES | TORCH_ONLY_CASES)[name], "torch", reduce)


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_dense_matrices(force_strategy, name, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    assert_matches_reference(force_strategy, CASES[name], backend)


@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
def test_per_orbit_basis_transform_matches_dense_matrices(force_strategy, monkeypatch, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(mixing_strategies, "GATHER_COST", 0)
    # Arrays are cached by group, and no other test uses this one.
    assert_matches_reference(
        force_strategy,
        ({"p": {"generators": [[1, 2, 0, 3]]}}, "pp", "p", "complete", "irreducibles"),
        backend,
    )


@pytest.mark.parametrize("name", ["pooled_orbits", "fourier"])
def test_second_derivatives(force_strategy, name):
    group, source, target, _, strategy = CASES[name]
    force_strategy(strategy)
    layer = commutant.Linear(group, list(source), list(target), 1, 1, bias=False, backend="numba").double()
    shape = (1, *(getattr(layer.graph.group[axis], "size", 2) for axis in source), 1)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def call_with_weight(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert torch.autograd.gradgradcheck(call_with_weight, (x, layer.weight), fast_mode=True)
