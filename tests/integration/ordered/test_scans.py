"""The scan statement on each backend: long sequences, threads, accuracy and higher-order derivatives."""

import math

import pytest
import torch
from torch.testing import assert_close

from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.ir.nodes import BATCH, Dim, DimKind, Operand, Program, Scan, Statement, Tensor
from commutant_compiler.ir.verify import verify_program
from commutant_compiler.lowering.pointwise import load_elementwise
from tests.integration.ordered.reference import COMPARISON_OPERATORS, generate_tied_keys

RELATIONS = ("=", "<", ">")
WIDTH = 3


@pytest.fixture
def three_threads():
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous_thread_count)


def run_scan(x, keys, backend, sizes=None):
    """Scan means over x [batch, r, n, q, channels], ordered by `keys`, or by position if `keys` is None."""
    axes = [Dim(DimKind.DYNAMIC, None, name, name == "n" and sizes is not None) for name in "rnq"]
    channels = Dim(DimKind.CHANNEL, x.shape[-1])
    source = Tensor("x", (BATCH, *axes, channels))
    result = Tensor("y", (BATCH, *axes, Dim(DimKind.STACK, 3), channels))
    rank_statistics = Tensor(
        "codes", (BATCH, axes[1], Dim(DimKind.CHANNEL, 1), Dim(DimKind.STACK, 4)), exact=True
    )
    value = Scan(
        load_elementwise(source),
        2,
        RELATIONS,
        True,
        None if keys is None else load_elementwise(rank_statistics),
    )
    program = verify_program(
        Program((Operand.of(source),), (Statement(result, value),), (Operand.of(result),))
    )
    tables = {"n": sizes} if keys is None else {"codes": compute_rank_statistics(keys)}
    extents = dict(zip(["batch", *"rnq"], x.shape, strict=False))
    return run_operator(
        get_operator(program), [x], extents, {k: v for k, v in tables.items() if v is not None}, backend
    )[0]


def compute_rank_statistics(keys):
    (values, order), valid_mask = keys.sort(stable=True), ~keys.isnan()
    values = values.nan_to_num(math.inf)
    less_count, less_equal_count = (torch.searchsorted(values, keys, right=right) for right in (False, True))
    counts = (less_count, less_equal_count - less_count, valid_mask.sum(1, keepdim=True) - less_equal_count)
    return torch.stack([order, *(count * valid_mask for count in counts)], -1).unsqueeze(2)


def compute_reference_scan(x, keys):
    matrices = torch.stack(
        [COMPARISON_OPERATORS[relation](keys[:, None], keys[..., None]) for relation in RELATIONS]
    )
    weights = matrices.to(x) / (~keys.isnan()).sum(1).clamp(min=1)[:, None, None]
    return torch.einsum("sbik,brkqc->briqsc", weights, x)


def assert_scan_matches_reference(backend, shape, keyed=True):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
    keys, sizes = generate_tied_keys(shape[0], shape[2], missing_fraction=0.1), None
    if not keyed:
        sizes, positions = shape[2] - 1 - 2 * torch.arange(shape[0]), torch.arange(shape[2]).double()
        keys = torch.where(positions < sizes[:, None], positions, math.nan)
    nan_masked = torch.where(keys.isnan()[:, None, :, None, None], math.nan, x)
    actual, expected = (
        run_scan(nan_masked, keys if keyed else None, backend, sizes),
        compute_reference_scan(x, keys),
    )
    assert_close(actual, expected)
    grad_output = torch.randn(actual.shape, generator=generator, dtype=torch.float64)
    assert_close(*(torch.autograd.grad(y, x, grad_output) for y in (actual, expected)))


@pytest.mark.parametrize("keyed", [True, False])
def test_multi_chunk_scan_between_other_axes(backend, keyed):
    assert_scan_matches_reference(backend, (2, 2, 70, 2, WIDTH), keyed)


@pytest.mark.long
@pytest.mark.parametrize("width", [1, 17, 67, 128])
def test_scan_with_other_channel_counts(backend, width):
    assert_scan_matches_reference(backend, (1, 1, 70, 1, width))


@pytest.mark.parametrize("keyed", [True, False])
def test_scan_of_one_sequence_is_split_across_threads(three_threads, monkeypatch, keyed):
    scanning = pytest.importorskip("commutant.backends.numba.scanning")
    monkeypatch.setattr(scanning, "ELEMENTS_PER_THREAD", 1)
    for length in (1, 2, 50):
        assert_scan_matches_reference("numba", (1, 1, length, 1, WIDTH), keyed)
    assert_scan_matches_reference("numba", (2, 1, 50, 2, WIDTH), keyed)


def test_third_order_derivatives(backend):
    keys = generate_tied_keys(1, 6, missing_fraction=0.2)
    x = torch.randn(1, 1, 6, 1, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def compute_third_derivative(function):
        value = function(x.requires_grad_())
        for _ in range(3):
            (value,) = torch.autograd.grad(value.sin().sum(), x, create_graph=True)
        return value

    assert_close(
        compute_third_derivative(lambda x: run_scan(x, keys, backend)),
        compute_third_derivative(lambda x: compute_reference_scan(x, keys)),
    )


def test_float32_scan_avoids_cancellation(backend):
    """In float32, the differences of these prefix sums would suffer catastrophic cancellation."""
    length = 1_000 if backend == "triton" else 1_000_000
    generator = torch.Generator().manual_seed(0)
    x = 1 + torch.rand(1, 1, length, 1, WIDTH, generator=generator)
    ties, smaller, _ = run_scan(x, None, backend).unbind(-2)
    assert_close(ties, x / length, rtol=3e-7, atol=0)
    assert_close(smaller, ((x.double().cumsum(2) - x) / length).float(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.parametrize("outlier", [1e17, math.inf, math.nan])
def test_an_outlier_affects_only_the_sums_that_include_it(backend, keyed, outlier):
    """The sequence spans several chunks. If `keyed`, so do the ties of the middle key."""
    length, outlier_row = 700, 1
    keys = torch.arange(length).double()[None]
    keys = keys.where((keys < 100) | (keys > 650), 300) if keyed else keys
    x = 1 + torch.rand(1, 1, length, 1, WIDTH, generator=torch.Generator().manual_seed(0)).double()
    includes_outlier = torch.stack(
        [COMPARISON_OPERATORS[r](keys[0, outlier_row], keys[0]) for r in RELATIONS], -1
    )
    x[:, :, outlier_row] = 0
    expected = (
        compute_reference_scan(x, keys) + torch.where(includes_outlier, outlier / length, 0)[:, None, :, None]
    )
    x[:, :, outlier_row] = outlier
    assert_close(run_scan(x, keys if keyed else None, backend), expected, equal_nan=True)
