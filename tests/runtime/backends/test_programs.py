"""The PyTorch and Numba backends against the oracle, on forward programs and on derived ones."""

import pytest
import torch

from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.ir.autodiff import build_gradient_program
from commutant_compiler.ir.verify import verify_program
from tests.reference import oracle
from tests.runtime.backends.triton.programs import (
    assert_agree,
    build_fusion_group,
    linear_step,
    random_operands,
)

BACKENDS = pytest.mark.parametrize("backend", ["torch", "numba"])
EXTENTS = {"batch": 2, "n": 3, "r": 2, "m": 2}
SIZES = {"n": torch.tensor([2, 3]), "r": torch.tensor([2, 0]), "m": torch.tensor([[1, 2, 0], [2, 0, 2]])}


def create_operands(program, padded, extents=EXTENTS, dtype=torch.float64):
    sizes = {axis: SIZES[axis] for axis in padded}
    return random_operands(program.inputs, extents, sizes, dtype), sizes


def compute_output_and_gradients(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(leaves)
    grad_output = torch.randn(y.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return [y, *torch.autograd.grad(y, leaves, grad_output.to(y.dtype))]


@BACKENDS
@pytest.mark.parametrize(
    ("in_axes", "out_axes", "channels", "padded", "reduce"),
    [
        ("nn", "nn", (1, 3), "", "mean"),
        ("nn", "nn", (17, 33), "n", "mean"),
        ("nnn", "nnn", (16, 16), "n", "sum"),
        ("nnn", "n", (70, 2), "", "mean"),
        ("n", "nn", (2, 70), "n", "mean"),
        ("nnr", "rn", (2, 3), "nr", "mean"),
        ("nmnm", "nm", (2, 1), "m", "mean"),
    ],
)
def test_linear_layers_and_their_gradients_match_the_oracle(
    backend, in_axes, out_axes, channels, padded, reduce
):
    step = linear_step(in_axes, out_axes, channels, reduce=reduce)
    program = verify_program(step.program(frozenset(padded)))
    tensors, sizes = create_operands(program, padded)
    results = compute_output_and_gradients(
        lambda ts: run_operator(get_operator(program), ts, EXTENTS, sizes, backend)[0], tensors
    )
    references = compute_output_and_gradients(
        lambda ts: oracle.linear(step.group, in_axes, out_axes, *ts, reduce, sizes, EXTENTS), tensors
    )
    assert_agree(results, references)


@BACKENDS
@pytest.mark.parametrize(
    "layers",
    [
        [{"linear": {}}, "gelu", {"add": {"with": "x"}}],
        ["layer_norm", "softplus"],
        ["batch_norm", "tanh"],
        ["instance_norm", {"multiply": {"with": "x"}}],
    ],
    ids=str,
)
def test_derived_programs_match_the_interpreter(backend, layers):
    forward = build_fusion_group(layers, "nn", 2).program(frozenset("n"), training=True)
    for program in (forward, verify_program(build_gradient_program(forward, (True,) * len(forward.inputs)))):
        tensors, sizes = create_operands(program, "n")
        results = run_operator(get_operator(program), tensors, EXTENTS, sizes, backend)
        assert_agree(results, oracle.evaluate(program, tensors, EXTENTS, sizes))


@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)])
def test_second_derivatives_with_some_inputs_frozen(frozen):
    program = linear_step("n", "n", (2, 2), after=["sigmoid"]).program()
    tensors = [
        tensor.requires_grad_(index not in frozen)
        for index, tensor in enumerate(create_operands(program, "")[0])
    ]
    assert torch.autograd.gradgradcheck(
        lambda *ts: run_operator(get_operator(program), ts, EXTENTS, {}, "numba"), tensors
    )


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(("batch", "n"), [(1, 70), (24, 21), (5, 1), (3, 0), (0, 4)])
def test_every_work_partition_gives_the_same_result(threads, batch, n):
    program = linear_step("nn", "nn", (17, 33)).program(frozenset("n"))
    extents, sizes = {"batch": batch, "n": n}, {"n": (n - torch.arange(batch)).clamp(min=0)}
    tensors = random_operands(program.inputs, extents, sizes)

    def run_backend(backend):
        return compute_output_and_gradients(
            lambda ts: run_operator(get_operator(program), ts, extents, sizes, backend)[0], tensors
        )

    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        first, second = run_backend("numba"), run_backend("numba")
    finally:
        torch.set_num_threads(previous_thread_count)
    assert_agree(first, run_backend("torch"))
    assert all(map(torch.equal, first, second))


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lower_precisions_pool_without_overflow(backend, dtype):
    program = linear_step("n", "n", (3, 5)).program()
    extents = {"batch": 2, "n": 500}
    x, *weights = create_operands(program, "", extents, dtype)[0]
    tensors = [x + 300, *weights]
    results, references = (
        compute_output_and_gradients(
            lambda ts, name=name: run_operator(get_operator(program), ts, extents, {}, name)[0], inputs
        )
        for name, inputs in [(backend, tensors), ("torch", [tensor.double() for tensor in tensors])]
    )
    assert {result.dtype for result in results} == {dtype}
    assert_agree(results, references, dtype)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "gelu", "elu", "softplus", "relu"])
def test_float32_functions_are_accurate_over_their_whole_range(name):
    magnitudes = torch.logspace(-20, 3, 3000)
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([0, 1e30, -1e30, torch.nan])]).view(1, -1, 4)
    (y,) = run_operator(
        get_operator(build_fusion_group([name], "n", 4).program()),
        [x],
        {"batch": 1, "n": x.shape[1]},
        {},
        "numba",
    )
    reference = getattr(torch.nn.functional, name)(x.double())
    atol = 1e-37 if name in ("sigmoid", "tanh", "softplus") else 5e-7
    torch.testing.assert_close(y.double(), reference, rtol=1e-6, atol=atol, equal_nan=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2),
        lambda x: x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1),
        lambda x: x[:1, :1, :, :1].expand_as(x),
        lambda x: x.repeat(1, 2, 2, 2)[:, 1::2, ::2, 1:18],
    ],
)
def test_inputs_may_have_any_strides(view):
    program = linear_step("nn", "nn", (17, 33)).program(frozenset("n"))
    x, *weights = random_operands(program.inputs, EXTENTS, {"n": torch.tensor([3, 3])})
    results = (
        run_operator(get_operator(program), [view(x), *weights], EXTENTS, SIZES, backend)
        for backend in ("numba", "torch")
    )
    assert_agree(*results)
