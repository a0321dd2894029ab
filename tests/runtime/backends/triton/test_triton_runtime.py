"""Launch plans, autotuning, and behavior that requires a GPU."""

import math
import os
import subprocess
import sys

import pytest
import torch

import commutant
from commutant.backends.triton.tuning import get_tuned_config, select_fastest_config
from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.codegen.triton.calls import GeneratedKernels
from commutant_compiler.codegen.triton.interface import H100_MULTIPROCESSORS, KernelConfig
from commutant_compiler.codegen.triton.kernel import format_module
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.schedule.gpu.settings import Numerics
from commutant_compiler.schedule.gpu.tiles import TILINGS
from tests.runtime.backends.triton.programs import (
    DEVICE,
    assert_agree,
    linear_step,
    move_to_device,
    random_operands,
)

backend = pytest.importorskip("commutant.backends.triton.codegen", reason="Triton is not installed")
launcher = pytest.importorskip("commutant.backends.triton.launcher")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no GPU")

DIRECT, FOURIER = KernelConfig(False, ("large", "small", "large")), KernelConfig(True, ("large", "medium"))


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("COMMUTANT_CACHE", str(tmp_path))


def plan_calls(program, **extents):
    kernels = GeneratedKernels(program)
    numerics = kernels.numerics("float32", "ieee", extents)
    config = kernels.by_shape(numerics, extents, H100_MULTIPROCESSORS)
    return kernels.calls(numerics, config, extents, H100_MULTIPROCESSORS)


def build_training_programs(*arguments, padded="", **options):
    program = linear_step(*arguments, **options).program(frozenset(padded))
    split = differentiate_program(program, (True,) * len(program.inputs))
    return split.forward, split.backward


@pytest.mark.parametrize("after", [[], ["relu"]])
@pytest.mark.parametrize("padded", ["", "n"])
def test_each_pass_of_a_2_to_2_layer_takes_four_launches(after, padded):
    for program in build_training_programs("nn", "nn", (32, 32), after=after, padded=padded):
        assert len(plan_calls(program, batch=8, n=64).calls) <= 4


@pytest.mark.parametrize(
    ("in_axes", "out_axes", "batch", "n"),
    [
        ("nn", "nn", 1, 512),
        ("nn", "nn", 128, 20),
        ("nn", "nn", 1, 128),
        ("nn", "", 1, 512),
        ("n", "n", 1, 65536),
    ],
)
def test_every_full_pass_fills_the_multiprocessors(in_axes, out_axes, batch, n):
    extents = {"batch": batch, "n": n}
    for program in build_training_programs(in_axes, out_axes, (32, 32)):
        for call in plan_calls(program, **extents).calls:
            subkernels = [tiles.job for tiles in call.kernel.tiles]
            ranges = [
                (*subkernel.rows, *lane) for subkernel in subkernels for lane in ((), *subkernel.summed_lanes)
            ]
            if any(sum(index.dim.name == "n" for index in indices) == len(in_axes) for indices in ranges):
                assert call.programs >= H100_MULTIPROCESSORS, call.kernel.name


def test_a_stream_of_sizes_needs_few_kernels():
    for program in build_training_programs("nn", "nn", (32, 32)):
        kernels, sources = GeneratedKernels(program), set()
        for extents in ({"batch": batch, "n": n} for batch in (1, 7, 300) for n in range(1, 400, 3)):
            config = kernels.by_shape(Numerics(), extents, H100_MULTIPROCESSORS)
            sources |= {kernel.text for kernel in kernels.printed(Numerics(), config)}
        assert len(sources) <= 4 * (len(TILINGS) - 1)


@pytest.mark.parametrize(("batch", "n", "channels"), [(65536, 16, 256), (1, 8192, 64), (3, 40000, 1)])
def test_huge_shapes_fit_the_grid_and_their_integer_types(batch, n, channels):
    assert batch * n * n * channels > 2**31
    for program in build_training_programs("nn", "nn", (channels, channels)):
        for call in plan_calls(program, batch=batch, n=n).calls:
            assert 0 < call.programs < 2**31
            for parameter, value in zip(call.kernel.integers, call.integers, strict=True):
                assert 0 <= value <= torch.iinfo(getattr(torch, parameter.dtype)).max
            text = format_module([call.kernel])
            assert ("tl.program_id(0).to(tl.int64)" in text) == (batch * n * n >= 2**30)
            accesses = [line for line in text.splitlines() if "tl.load(x " in line or "tl.store(y " in line]
            assert all("tl.int64" in line for line in accesses)


def test_a_batch_of_65536():
    program, extents = linear_step("", "", (1, 1)).program(), {"batch": 65536}
    x, weight, bias = tensors = random_operands(program.inputs, extents, {})
    assert_agree(backend.build(program)(move_to_device(tensors), extents, {}), [x @ weight[0] + bias])


def test_workspace_is_small_relative_to_a_large_input():
    for program in build_training_programs("nn", "nn", (64, 64)):
        assert plan_calls(program, batch=1, n=1024).workspace < 1024 * 1024 * 64 / 10


def test_tuning_ignores_marginal_speedups():
    times = {
        DIRECT: 100,
        FOURIER: 80,
        KernelConfig(True, ("wide", "medium")): 60,
        KernelConfig(True, ("wide", "large")): 59,
    }
    assert select_fastest_config(
        [DIRECT, FOURIER], lambda config: times.get(config, math.inf)
    ) == KernelConfig(True, ("wide", "medium"))
    assert select_fastest_config([DIRECT, FOURIER], lambda config: 99 if config != DIRECT else 100) == DIRECT


@pytest.mark.parametrize(
    "corrupt_content", [b"", b'{"fourier": tr', b"[]", b'{"fourier": true, "tilings": ["a", "b"]}']
)
def test_tuned_config_is_cached_and_a_corrupt_entry_is_measured_again(tmp_path, corrupt_content):
    def measure_seconds(config):
        return 1 if config == FOURIER else 2

    assert get_tuned_config("key", [DIRECT, FOURIER], None) is None
    assert get_tuned_config("key", [DIRECT, FOURIER], measure_seconds) == FOURIER
    assert get_tuned_config("key", [DIRECT, FOURIER], None) == FOURIER
    (entry,) = tmp_path.glob("tuning_*")
    entry.write_bytes(corrupt_content)
    assert get_tuned_config("key", [DIRECT, FOURIER], None) is None
    assert get_tuned_config("key", [DIRECT, FOURIER], measure_seconds) == FOURIER


class FakeTimer:
    """Runs each candidate and reports half the previous candidate's time."""

    def __init__(self):
        self.call_count = 0

    def __call__(self, call):
        call()
        self.call_count += 1
        return 0.5**self.call_count


@pytest.fixture
def tunable_program(monkeypatch):
    """Return a 2->2 program, and a function that runs `runner` at size `n` and checks the result."""
    monkeypatch.setattr(backend, "MIN_TUNED_ELEMENTS", 0)
    program = linear_step("nn", "nn", (16, 16)).program()

    def run(runner, n):
        extents = {"batch": 1, "n": n}
        tensors = random_operands(program.inputs, extents, {})
        assert_agree(
            runner(move_to_device(tensors), extents, {}),
            run_operator(get_operator(program), tensors, extents, {}, "torch"),
        )

    return program, run


def test_tuning_happens_once_for_nearby_sizes_and_for_later_processes(tunable_program):
    (program, run), timer = tunable_program, FakeTimer()
    runner = backend.JitLauncher(program, timer)
    run(runner, 4)
    assert timer.call_count == 2
    run(runner, 5)
    run(backend.JitLauncher(program, timer), 3)
    assert timer.call_count == 2


def test_deterministic_mode_ignores_timers_and_cached_configs(tunable_program, monkeypatch):
    program, run = tunable_program
    runner = backend.JitLauncher(program, FakeTimer())
    run(runner, 4)
    configs, plan = [], runner.create_plan
    monkeypatch.setattr(
        runner, "create_plan", lambda *arguments: configs.append(arguments[-1]) or plan(*arguments)
    )
    torch.use_deterministic_algorithms(True)
    try:
        run(runner, 4)
    finally:
        torch.use_deterministic_algorithms(False)
    assert configs == [None]


def test_autotuning_is_skipped_during_graph_capture_or_when_disabled(tunable_program, monkeypatch):
    (program, run), timer = tunable_program, FakeTimer()
    with monkeypatch.context() as patch:
        patch.setenv("COMMUTANT_AUTOTUNE", "0")
        run(backend.JitLauncher(program, timer), 4)
    runner = backend.JitLauncher(program, timer)
    with monkeypatch.context() as patch:
        for module in (backend, launcher):
            patch.setattr(module, "is_capturing", lambda device: True)
        run(runner, 4)
    assert timer.call_count == 0
    run(runner, 4)
    assert timer.call_count > 0


def test_invalid_dtypes_and_devices_are_rejected():
    program, extents = linear_step("n", "n", (2, 2)).program(), {"batch": 1, "n": 2}
    run, tensors = backend.build(program), move_to_device(random_operands(program.inputs, extents, {}))
    with pytest.raises(TypeError, match=r"not in torch\.complex64"):
        run([tensor.to(torch.complex64) for tensor in tensors], extents, {})
    with pytest.raises(RuntimeError, match="one device"):
        run([*tensors[:2], tensors[2].to("meta")], extents, {})


@pytest.mark.parametrize("padded", ["", "n"])
def test_sizes_of_one_bucket_share_a_launch_plan(padded):
    program = linear_step("nn", "nn", (2, 3)).program(frozenset(padded))
    runner = backend.JitLauncher(program)
    for n in (17, 18):
        extents, sizes = {"batch": 2, "n": n}, {"n": torch.tensor([n, 5])} if padded else {}
        tensors = random_operands(program.inputs, extents, sizes)
        expected = run_operator(get_operator(program), tensors, extents, sizes, "torch")
        assert_agree(runner(move_to_device(tensors), extents, move_to_device(sizes)), expected)
    assert len(runner._plans) == 1


def test_a_weight_of_the_wrong_shape_never_reaches_a_kernel():
    layer = commutant.Linear("S_n", 1, 1, 3, 5, backend="triton")
    layer.weight = torch.nn.Parameter(torch.ones(1, 3, 5))
    with pytest.raises(ValueError, match=r"should have .*\(2, 3, 5\).*, not .*\(1, 3, 5\)"):
        layer.to(DEVICE)(torch.ones(2, 4, 3, device=DEVICE))


def test_cpu_tensors_without_the_interpreter_get_a_clear_error():
    script = "import commutant, torch; layer = commutant.Linear('S_n', 1, 1, 2, 2); layer.backend = 'triton'"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", f"{script}; layer(torch.ones(1, 2, 2))"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "needs tensors on a GPU" in process.stderr.splitlines()[-1]


@needs_gpu
def test_a_training_step_replays_in_a_cuda_graph():
    program, extents = linear_step("nn", "nn", (32, 32)).program(frozenset("n")), {"batch": 2, "n": 40}
    sizes = move_to_device({"n": torch.tensor([40, 17])})
    leaves = [
        t.requires_grad_()
        for t in move_to_device(random_operands(program.inputs, extents, {}, torch.float32))
    ]

    def run_step():
        (y,) = run_operator(get_operator(program), leaves, extents, sizes, "triton")
        return y.detach(), *torch.autograd.grad(y.square().sum(), leaves)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = run_step()
    leaves[0].detach().normal_()
    sizes["n"].copy_(torch.tensor([3, 39]))
    graph.replay()
    assert all(map(torch.equal, captured, run_step()))


@needs_gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("this needs 12 GiB of free GPU memory")
    program, extents = linear_step("n", "n", (64, 64)).program(), {"batch": 65536, "n": 520}
    x = torch.randn(65536, 520, 64, dtype=torch.float16, device=DEVICE)
    weights = move_to_device(random_operands(program.inputs[1:], extents, {}, torch.float16))
    (y,) = backend.build(program)([x, *weights], extents, {})
    expected = run_operator(get_operator(program), [x[-2:], *weights], {**extents, "batch": 2}, {}, "torch")
    assert_agree([y[-2:]], expected, torch.float16)
