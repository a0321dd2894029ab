"""The generated kernels against the oracle."""

import dataclasses

import pytest
import torch

from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.codegen.triton import emit_module
from commutant_compiler.ir.autodiff import build_gradient_program, differentiate_program
from commutant_compiler.schedule.gpu import grids, tiles
from commutant_compiler.schedule.gpu.grids import compute_division_constants
from tests.reference import oracle
from tests.runtime.backends.triton.programs import (
    DEVICE,
    assert_agree,
    build_fusion_group,
    linear_step,
    move_to_device,
    random_operands,
)

backend = pytest.importorskip("commutant.backends.triton.codegen", reason="Triton is not installed")
launcher = pytest.importorskip("commutant.backends.triton.launcher")

EXTENTS = {"batch": 2, "n": 3, "r": 2, "m": 2}
SIZES = {"n": torch.tensor([2, 3]), "r": torch.tensor([2, 1]), "m": torch.tensor([[1, 2, 2], [2, 0, 1]])}


@pytest.fixture(autouse=True)
def poisoned_allocations(monkeypatch):
    """Fill `torch.empty` with NaN, to expose entries that a kernel never writes or reads uninitialized."""
    empty = torch.empty

    def allocate_poisoned(*arguments, **options):
        tensor = empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", allocate_poisoned)


def check_linear(in_axes, out_axes, channels, padded="", dtype=torch.float64, orders=2, extents=EXTENTS):
    """Outputs, then gradients, then gradients of gradients, against autograd through the definition."""
    step = linear_step(in_axes, out_axes, channels)
    program, sizes = step.program(frozenset(padded)), {axis: SIZES[axis] for axis in padded}
    leaves = [
        tensor.requires_grad_()
        for tensor in move_to_device(random_operands(program.inputs, extents, sizes, dtype))
    ]
    reference_leaves = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    results = run_operator(get_operator(program), leaves, extents, move_to_device(sizes), "triton")
    references = [oracle.linear(step.group, in_axes, out_axes, *reference_leaves, "mean", sizes, extents)]
    assert_agree(results, references, dtype)
    operands = program.outputs
    for order in range(1, orders):
        grad_outputs = random_operands(operands[:2], extents, sizes, dtype, seed=order)
        is_last, leaf_count = order + 1 == orders, 3 if order == 1 else 2
        results = torch.autograd.grad(
            results[:2], leaves[:leaf_count], move_to_device(grad_outputs), create_graph=not is_last
        )
        grad_outputs = [grad_output.double().nan_to_num() for grad_output in grad_outputs]
        references = torch.autograd.grad(
            references[:2], reference_leaves[:leaf_count], grad_outputs, create_graph=not is_last
        )
        assert_agree(results, references, dtype)
        assert {result.dtype for result in results} == {dtype}
        operands = program.inputs


def check_program(program, extents=EXTENTS, sizes=None, dtype=torch.float64):
    sizes = sizes or {}
    tensors = random_operands(program.inputs, extents, sizes, dtype)
    results = backend.build(program)(move_to_device(tensors), extents, move_to_device(sizes))
    assert_agree(results, oracle.evaluate(program, tensors, extents, sizes), dtype)


def check_derivatives(program, orders=2, **options):
    for _ in range(orders):
        check_program(program, **options)
        program = build_gradient_program(program, (True,) * len(program.inputs))


@pytest.mark.parametrize(
    ("in_axes", "out_axes", "padded"),
    [
        ("", "", ""),
        ("n", "n", "n"),
        ("nn", "", "n"),
        ("nn", "n", ""),
        ("n", "nn", "n"),
        ("nnn", "nnn", "n"),
        ("nnr", "nnr", "nr"),
        ("nr", "rn", "r"),
        ("nm", "nmm", "nm"),
        ("nmnm", "nm", "m"),
    ],
)
def test_signatures(in_axes, out_axes, padded):
    check_linear(in_axes, out_axes, (5, 6), padded)


def test_order_four():
    check_linear("nnnn", "nnnn", (1, 1), orders=1, extents={"batch": 1, "n": 2})


@pytest.mark.parametrize("channels", [(1, 3), (17, 33), (33, 1), (80, 16)])
def test_any_channel_count(channels):
    check_linear("nn", "nn", channels, "n", torch.float32)


@pytest.mark.parametrize("padded", ["", "n"])
def test_double_backward(padded):
    check_linear("nn", "nn", (5, 6), padded, orders=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype):
    check_linear("nn", "nn", (17, 8), "n", dtype)


def test_sum_pools_do_not_overflow_float16():
    program = linear_step("nn", "nn", (8, 8), reduce="sum", bias=False).program()
    x, weight = torch.full((1, 12, 12, 8), 1000.0).half(), torch.full((15, 8, 8), 2.0**-12).half()
    (y,) = backend.build(program)(move_to_device([x, weight]), {"batch": 1, "n": 12}, {})
    (expected,) = run_operator(
        get_operator(program), [x.double(), weight.double()], {"batch": 1, "n": 12}, {}, "torch"
    )
    assert x.double().sum((1, 2)).min() > torch.finfo(torch.float16).max
    assert_agree([y], [expected], torch.float16)


@pytest.mark.parametrize(
    "activation", ["relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "softplus"]
)
def test_fused_activations(activation):
    program = linear_step("n", "n", (5, 2), after=[activation]).program(frozenset("n"))
    check_derivatives(program, sizes={"n": SIZES["n"]})


@pytest.mark.parametrize("activation", ["tanh", "softplus", "sigmoid", "relu"])
def test_functions_keep_their_relative_accuracy(activation):
    program = build_fusion_group([activation], "n", 1).program()
    magnitudes = torch.tensor([0, 1e-20, 1e-7, 1e-3, 0.3, 0.6, 5, 30, 1e4, torch.inf, torch.nan])
    x = torch.cat([magnitudes, -magnitudes]).reshape(1, -1, 1)
    (y,) = backend.build(program)(move_to_device([x]), {"batch": 1, "n": x.shape[1]}, {})
    expected = getattr(torch.nn.functional, activation)(x.double()).float()
    torch.testing.assert_close(y.cpu(), expected, rtol=5e-6, atol=0, equal_nan=True)


def test_a_residual_is_fused():
    layers = [{"linear": {"axes": ["n", "n"], "channels": 5}}, "relu", {"add": {"with": "x"}}]
    program = build_fusion_group(layers, "nn", 5).program(frozenset("n"))
    assert len(backend.build(program).kernels.pipeline(tiles.Numerics()).launches) <= 4
    check_derivatives(program, sizes={"n": SIZES["n"]})


@pytest.mark.parametrize("norm", ["layer_norm", "instance_norm", "batch_norm"])
@pytest.mark.parametrize(("axes", "padded"), [("nn", "n"), ("nm", "nm")])
def test_normalization(norm, axes, padded):
    program = build_fusion_group([norm], axes, 5).program(frozenset(padded), training=True)
    check_derivatives(program, sizes={axis: SIZES[axis] for axis in padded})


@pytest.mark.parametrize(
    ("factor", "in_axes", "out_axes", "options"),
    [
        ({"cyclic": 5}, "p", "p", {}),
        ({"dihedral": 4}, "pp", "p", {}),
        ({"cyclic": 3}, "np", "np", {}),
        ({"trivial": 2}, "np", "p", {}),
        ({"automorphisms": {"edges": [[i, i + 1] for i in range(8)]}}, "p", "p", {"basis": "spectral"}),
    ],
)
def test_finite_groups(factor, in_axes, out_axes, options):
    group = {"p": factor} | ({"n": "symmetric"} if "n" in in_axes + out_axes else {})
    program = linear_step(in_axes, out_axes, (5, 2), group=group, **options).program(frozenset("n"))
    check_derivatives(program, sizes={"n": SIZES["n"]})


@pytest.mark.parametrize(("batch", "n"), [(0, 3), (2, 0), (1, 1)])
def test_empty_and_single_extents(batch, n):
    for out_axes in ("nn", ""):
        check_linear("nn", out_axes, (5, 6), extents={"batch": batch, "n": n})


def test_fully_padded_tiles_are_zero():
    program = linear_step("nn", "nn", (5, 2)).program(frozenset("n"))
    check_program(program, {"batch": 3, "n": 9}, {"n": torch.tensor([0, 2, 0])})


def test_inputs_of_any_strides():
    program = linear_step("nn", "nn", (5, 6)).program(frozenset("n"))
    sizes = {"n": SIZES["n"]}
    x, weight, bias = move_to_device(random_operands(program.inputs, EXTENTS, sizes))
    run = backend.build(program)
    transposed = x.transpose(1, 3).contiguous().transpose(1, 3)
    shifted = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)
    strided_sizes = {"n": torch.tensor([2, 0, 3, 0], device=DEVICE)[::2]}
    (result,) = run([transposed, shifted, bias[:1].expand_as(bias)], EXTENTS, strided_sizes)
    assert torch.equal(result, run([x, weight, bias[:1].repeat(2, 1)], EXTENTS, move_to_device(sizes))[0])


@pytest.mark.parametrize(
    ("tiling", "fourier", "wide_indices", "n"),
    [
        ("small", False, True, 5),
        ("medium", True, False, 6),
        ("large", False, False, 7),
        ("wide", True, True, 5),
    ],
)
def test_every_variant_with_split_sums(monkeypatch, tiling, fourier, wide_indices, n):
    for module in (tiles, grids):
        monkeypatch.setattr(module, "MIN_SPLIT_LENGTH", 16)
    extents, sizes = {"batch": 3, "n": n}, {"n": torch.tensor([n - 1, 1, n])}
    layer = linear_step("nn", "nn", (16, 17), after=["relu"]).program(frozenset("n"))
    for program in (layer, build_gradient_program(layer, (True,) * 3)):
        runner = backend.JitLauncher(program)
        assert runner.kernels.has_fourier
        numerics = dataclasses.replace(runner.get_numerics(torch.float64, extents), wide_indices=wide_indices)
        config = runner.kernels.uniform(numerics, tiling, fourier)
        tensors = random_operands(program.inputs, extents, sizes)
        with launcher.select_device(DEVICE, []):
            results = runner.create_plan(numerics, extents, DEVICE, config).run(
                move_to_device(tensors), extents, move_to_device(sizes)
            )
        assert_agree(results, run_operator(get_operator(program), tensors, extents, sizes, "torch"))
    shape = runner.kernels.calls(numerics, config, extents, 132).shape
    assert max(count for name, count in shape.extents.items() if name not in extents) > 1


def test_a_long_pool_is_split():
    program, extents = linear_step("n", "", (3, 2)).program(frozenset("n")), {"batch": 2, "n": 700}
    runner = backend.build(program)
    numerics = runner.get_numerics(torch.float64, extents)
    calls = runner.kernels.calls(numerics, runner.kernels.by_shape(numerics, extents, 132), extents, 132)
    assert [grid.splits(extents, 132) for grid in calls.calls[0].kernel.grids] == [2]
    check_program(program, extents, {"n": torch.tensor([700, 300])})


def test_float32_matmul_uses_ieee_precision_unless_tf32_is_enabled():
    program = linear_step("", "", (16, 16), bias=False).program()
    runner, extents = backend.build(program), {"batch": 16}
    x = torch.full((16, 16), 1 + 2.0**-12)
    assert torch.equal(runner(move_to_device([x, torch.eye(16)[None]]), extents, {})[0].cpu(), x)
    # The interpreter ignores precision, so inspect the generated GPU source.
    assert runner.get_numerics(torch.float32, extents).precision == "ieee"
    assert "input_precision='ieee'" in emit_module(program)
    torch.set_float32_matmul_precision("high")
    try:
        assert runner.get_numerics(torch.float32, extents).precision == (
            "ieee" if torch.version.hip else "tf32"
        )
    finally:
        torch.set_float32_matmul_precision("highest")


def test_division_by_multiplication_is_exact():
    for divisor in (*range(1, 300), 4095, 4097, 65535, 2**30 - 1):
        multiplier, shift = compute_division_constants(divisor)
        max_multiple = (2**31 - 1) // divisor * divisor
        for dividend in (0, divisor - 1, divisor, max_multiple - 1, max_multiple, 2**31 - 1):
            assert dividend * multiplier < 2**63
            assert dividend * multiplier >> shift == dividend // divisor


def test_axis_names_cannot_inject_code():
    program = linear_step("nn", "nn", (5, 6)).program(frozenset("n"))
    injected_name = 'tl\nraise SystemExit  # "é\\'

    def rename_axis(node):
        if isinstance(node, tuple):
            return tuple(map(rename_axis, node))
        if not dataclasses.is_dataclass(node):
            return injected_name if node == "n" else node
        return type(node)(*(rename_axis(getattr(node, field.name)) for field in dataclasses.fields(node)))

    check_program(rename_axis(program), {"batch": 2, injected_name: 3}, {injected_name: SIZES["n"]})


def test_saved_tensors_are_float32_for_half_types():
    split = differentiate_program(linear_step("nn", "nn", (5, 6)).program(), (True,) * 3)
    tensors = move_to_device(random_operands(split.forward.inputs, EXTENTS, {}, torch.float16))
    y, *saved = backend.build(split.forward)(tensors, EXTENTS, {})
    assert (y.dtype, {tensor.dtype for tensor in saved}) == (torch.float16, {torch.float32})
