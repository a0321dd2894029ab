"""Backend dispatch, and how kernels interact with PyTorch's transforms, threads and processes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import commutant
from commutant import backends
from tests.builtin_specs import create_example_arguments, create_seeded_model

SCRIPT = """
import sys, torch, commutant
torch.manual_seed(0)
layer = commutant.Linear("S_n", 1, 0, 2, 2, backend=sys.argv[1])
print(layer(torch.ones(1, 3, 2)).tolist(), "numba" in sys.modules, "torch._dynamo" in sys.modules)
"""


def run_script(backend, cache):
    environment = {**os.environ, "COMMUTANT_CACHE": str(cache), "PATH": ""}
    return subprocess.check_output([sys.executable, "-c", SCRIPT, backend], env=environment, text=True)


@pytest.fixture
def layers():
    torch.manual_seed(0)
    numba_layer = commutant.Linear("S_n", 1, 1, 3, 5, backend="numba")
    torch_layer = commutant.Linear("S_n", 1, 1, 3, 5, backend="torch")
    torch_layer.load_state_dict(numba_layer.state_dict())
    return numba_layer, torch_layer


def test_auto_is_bitwise_equal_to_the_kernel_backend_for_65_calls(auto_uses_kernels, layers):
    layer, x = layers[0], torch.randn(2, 40, 3, requires_grad=True)

    def run_step():
        y = layer(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    layer.backend = "auto"
    results = [run_step() for _ in range(65)]
    layer.backend = "numba"
    torch.testing.assert_close(results, [run_step()] * 65, rtol=0, atol=0)


@pytest.mark.parametrize("spec", ["gcn", "deepsets"])
def test_auto_builds_nothing_after_the_first_training_step(auto_uses_kernels, monkeypatch, spec):
    from numba.core import event

    model = create_seeded_model(spec)

    def run_step(size, batch):
        model(**create_example_arguments(model, size, batch)).square().sum().backward()

    run_step(5, 2)
    monkeypatch.setattr(backends, "build_program", lambda name, _: pytest.fail(f"a {name} program was built"))
    with event.install_recorder("numba:compile") as compilations:
        for size, batch in [(1, 1), (2, 7), (40, 3), (700, 2), (3000, 1), *[(5, 2)] * 65]:
            run_step(size, batch)
    assert not compilations.buffer


def test_the_environment_variable_selects_the_backend_of_auto(monkeypatch):
    monkeypatch.setenv("COMMUTANT_BACKEND", "fortran")
    with pytest.raises(ValueError, match="COMMUTANT_BACKEND='fortran' is not a backend"):
        commutant.Linear("S_n", 1, 1, 3, 5)(torch.ones(1, 2, 3))


def test_a_call_on_the_torch_backend_loads_no_compiler(tmp_path):
    assert run_script("torch", tmp_path).split()[-2:] == ["False", "False"]


def test_a_weight_of_the_wrong_shape_never_reaches_a_kernel(layers):
    layers[0].weight = torch.nn.Parameter(torch.ones(1, 3, 5))
    with pytest.raises(ValueError, match=r"weight should be .* \(2, 3, 5\), not .* \(1, 3, 5\)"):
        layers[0](torch.ones(2, 4, 3))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
        lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
        lambda f, x: torch.func.vmap(f)(torch.stack([x, 2 * x])),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
        lambda f, x: torch.func.vmap(lambda b: torch.func.functional_call(f, {"bias": b}, x))(
            torch.ones(2, 1, 5)
        ),
    ],
)
def test_transforms_match_the_torch_backend_and_are_nonzero(layers, transform):
    x = torch.randn(2, 4, 3)
    result, reference = (transform(layer, x) for layer in layers)
    assert result.abs().max() > 0
    torch.testing.assert_close(result, reference)


@pytest.mark.parametrize(
    "loss",
    [
        lambda f, x: f(x).sgn().sum() + f(x).square().sum(),
        lambda f, x: (torch.complex(x, f(x)).conj() * (1 + 2j)).real.sum(),
        lambda f, x: f(torch.complex(x, x).conj().imag).square().sum(),
    ],
    ids=["zeros with no memory", "negated cotangent", "negated input"],
)
def test_lazy_tensors_are_materialized_for_kernels(loss):
    layer, x = commutant.Linear("S_n", 1, 1, 1, 1), torch.randn(2, 4, 1, requires_grad=True)
    gradients = []
    for layer.backend in ("numba", "torch"):
        gradients.append(torch.autograd.grad(loss(layer, x), [x, *layer.parameters()]))
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_make_fx_records_the_operator_and_not_only_its_allocation(layers):
    example, x = torch.randn(2, 2, 4, 3)
    torch.testing.assert_close(make_fx(layers[0])(example)(x), layers[1](x))


@pytest.mark.parametrize("layer_index", [0, 1], ids=["numba", "torch"])
def test_compiling_keeps_the_weight_gradient_for_changing_sizes(layers, layer_index):
    torch.compiler.reset()
    compiled = torch.compile(layers[layer_index], backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (4, 7):
        x, sizes = torch.randn(2, n, 3), {"n": torch.tensor([2, n])}
        (result,) = torch.autograd.grad(compiled(x, sizes=sizes).square().sum(), layers[layer_index].weight)
        (reference,) = torch.autograd.grad(layers[1](x, sizes=sizes).square().sum(), layers[1].weight)
        torch.testing.assert_close(result, reference)


@pytest.mark.parametrize("threads", [1, 2])
def test_batch_reduction_completes_before_any_chunk_reads_it(threads):
    spec = {"group": "S_n", "inputs": {"x": {"order": 1, "channels": 4}}, "layers": ["batch_norm"]}
    model, previous_thread_count = commutant.compile(spec, "numba").double(), torch.get_num_threads()
    x, grad_output = torch.randn(2, 64, 1000, 4, dtype=torch.float64)
    x.requires_grad_()
    torch.set_num_threads(threads)
    try:
        y = model(x)
        (gradient,) = torch.autograd.grad(y, x, grad_output)
    finally:
        torch.set_num_threads(previous_thread_count)
    expected = torch.nn.functional.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x)
    torch.testing.assert_close((y, gradient), (expected, *torch.autograd.grad(expected, x, grad_output)))


@pytest.mark.parametrize("axes", [["n", "m"], ["n", "n", "m"]])
def test_kernels_sum_over_the_sizes_of_an_inner_axis(axes):
    spec = {
        "group": {"n": "symmetric", "m": {"within": "n"}},
        "inputs": {"x": {"axes": axes, "channels": 2}},
        "layers": [{"instance_norm": {"affine": False}}],
    }
    x, grad_output = torch.randn(2, 2, *[3] * len(axes), 2, dtype=torch.float64)
    x.requires_grad_()
    sizes = {"n": [3, 2], "m": [[1, 3, 0], [2, 3, 1]]}
    outputs = [commutant.compile(spec, backend)(x, sizes=sizes) for backend in ("numba", "torch")]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y, x, grad_output)) for y in outputs])


@torch.no_grad()
def test_threads_may_share_a_layer(layers):
    inputs = [torch.randn(4, 3000 + n, 3) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(layers[0], inputs)), list(map(layers[1], inputs)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")
@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_kernels_run_in_a_forked_child_after_the_parent_used_threads(layers):
    x, previous_thread_count = torch.randn(8, 20_000, 3), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = layers[0](x).numpy()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(int(abs(layers[0](x).numpy() - expected).max() > 1e-4)), daemon=True
        )
        child.start()
        child.join(60)
    finally:
        torch.set_num_threads(previous_thread_count)
    assert child.exitcode == 0
