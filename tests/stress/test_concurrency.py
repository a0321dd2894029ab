"""Threads, forks and interrupts during the calls that fill caches. Events force each interleaving."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant import cache
from commutant.backends import machine_code
from commutant.backends.numba import linker
from commutant.backends.segments import get_segments, sort_on_device
from commutant.execution.sparse import tables
from commutant_compiler.ir.nodes import Dim, DimKind, IndexTable

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and LD_PRELOAD")
TIMEOUT_SECONDS = 300
INPUTS = {"x": {"order": 1, "channels": 4}, "edges": {"order": 2, "sparse": True}}
PROPAGATE = {"group": "S_n", "inputs": INPUTS, "layers": [{"propagate": "sum", "from": "x"}]}


def create_graph(node_count, seed=0):
    """Return integer-valued features, edges, and the exact result of PROPAGATE."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(9, (node_count, 4), generator=generator).float()
    edge_index = torch.randint(node_count, (2, 10 * node_count), generator=generator)
    return x, edge_index, torch.zeros_like(x).index_add_(0, edge_index[1], x[edge_index[0]])


def is_propagation_correct(node_count=50, seed=0, backend="numba"):
    x, edge_index, expected = create_graph(node_count, seed)
    return torch.equal(commutant.compile(PROPAGATE, backend)(x, edge_index), expected)


def run_in_forked_child(predicate):
    """Return the child's exit code: 0 if `predicate()` is true, and None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not predicate()))
    child.start()
    child.join(TIMEOUT_SECONDS)
    exit_code = child.exitcode
    child.kill()
    return exit_code


def run_script(source, **environment):
    command, environment = [sys.executable, "-c", source], os.environ | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_threads_that_sort_one_table_concurrently_get_the_same_tensors():
    table = IndexTable("edges", (Dim(DimKind.STATIC, 3),) * 2)
    sizes, barrier = {"edges": torch.tensor([[0, 2, 1], [1, 1, 0]])}, threading.Barrier(2)

    def sort_after_barrier(*arguments):
        barrier.wait(TIMEOUT_SECONDS)
        return sort_on_device(*arguments)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda _: get_segments(table, (0,), (1,), {}, sizes, sort_after_barrier), "ab"
        )
    assert first is second


def test_a_kernel_references_its_tables_even_if_no_cache_does(monkeypatch):
    launch, freed, freed_at_launch = linker.load_driver().run.ctypes, [], []

    class TrackedTensor(torch.Tensor):
        def __del__(self):
            freed.append(True)

    def copy_segments(*arguments):
        return [part.as_subclass(TrackedTensor) for part in get_segments(*arguments)]

    def record_launch(*addresses):
        freed_at_launch.append(len(freed))
        launch(*addresses)

    monkeypatch.setattr(linker, "get_segments", copy_segments)
    monkeypatch.setattr(
        linker, "load_driver", lambda: SimpleNamespace(run=SimpleNamespace(ctypes=record_launch))
    )
    # No other test has this spec, so its kernels are linked now.
    spec = PROPAGATE | {"layers": [{"propagate": "sum", "from": "x", "name": "tracked"}]}
    x, edge_index, expected = create_graph(50)
    assert torch.equal(commutant.compile(spec, "numba")(x, edge_index), expected)
    assert (freed_at_launch, len(freed)) == ([0], 2)


def test_two_threads_call_one_model_on_each_new_graph():
    model, barrier = commutant.compile(PROPAGATE, "numba"), threading.Barrier(2)

    def call_model(graph):
        barrier.wait(TIMEOUT_SECONDS)
        return model(*graph[:2])

    with ThreadPoolExecutor(2) as pool:
        for seed in range(30):
            graph = create_graph(20_000, seed)
            assert all(torch.equal(result, graph[2]) for result in pool.map(call_model, [graph] * 2))


def test_a_call_is_correct_after_the_eviction_of_its_graph_constants(monkeypatch):
    """Other models that call the same graph from other threads evict them."""
    layers = [{"degree_norm": "target", "from": "edges", "name": "weights"}]
    layers.append({"propagate": {"weights": "weights"}, "from": "x"})
    model = commutant.compile(PROPAGATE | {"layers": layers}, "torch")
    x, edge_index, sums = create_graph(20, seed=1)
    monkeypatch.setattr(commutant.PreparedGraph, "_add_constants", lambda *_: None)
    assert_close(model(x, edge_index), sums / edge_index[1].bincount(minlength=20).clamp(min=1)[:, None])


@requires_linux
def test_a_fork_while_another_thread_builds_graph_tables(monkeypatch):
    building, forked, parent_id = threading.Event(), threading.Event(), os.getpid()
    add_edges = tables.add_edges

    def add_edges_after_fork(*arguments):
        if os.getpid() == parent_id:
            building.set()
            forked.wait(2 * TIMEOUT_SECONDS)
        add_edges(*arguments)

    monkeypatch.setattr(tables, "add_edges", add_edges_after_fork)
    with ThreadPoolExecutor(1) as pool:
        parent_result = pool.submit(is_propagation_correct, 31, backend="torch")
        assert building.wait(TIMEOUT_SECONDS)
        exit_code = run_in_forked_child(lambda: is_propagation_correct(32, backend="torch"))
        forked.set()
    assert (exit_code, parent_result.result()) == (0, True)


@requires_linux
def test_a_fork_while_another_thread_compiles_a_loop_at_its_first_call(monkeypatch):
    source = "from commutant.backends.machine_code import compile_function\n"
    loops = cache.load_module(f"{source}@compile_function\ndef negate(x):\n    return -x\n")
    compiling, load_overload = threading.Event(), machine_code._Entries.load_overload

    def load_overload_slowly(*arguments):
        if not compiling.is_set():
            compiling.set()
            threading.Event().wait(0.3)
        return load_overload(*arguments)

    monkeypatch.setattr(machine_code._Entries, "load_overload", load_overload_slowly)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loops.negate, 1)
        assert compiling.wait(TIMEOUT_SECONDS)
        assert run_in_forked_child(lambda: loops.negate(2) == -2) == 0


FIRST_USE = f"""
import os, signal, sys, torch

def is_correct():
    import commutant.cache
    x, edge_index = torch.ones(5000, 4), torch.arange(5000).repeat(2, 20)
    y = commutant.compile({PROPAGATE}, "numba")(x, edge_index)
    loop = "from commutant.backends.machine_code import compile_function\\n@compile_function\\n"
    loops = commutant.cache.load_module(loop + f"def get_id():\\n    return {{os.getpid()}}\\n")
    return bool((y.numpy() == 20).all()) and loops.get_id() == os.getpid()

def get_kernel_thread_count():
    from commutant.backends.numba.threads import get_thread_count
    return get_thread_count()

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
if not os.fork():
    signal.alarm({TIMEOUT_SECONDS})
    os._exit(get_kernel_thread_count())
print(os.waitstatus_to_exitcode(os.wait()[1]))

# Ctrl-C arrives while the backend is imported, and again while Numba fills its registries for a loop.
pending = {{"llvmlite.binding.targets", "numba.np.polynomial.polynomial_functions"}}

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name in pending:
            pending.remove(name)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder())
for _ in range(3):
    try:
        print(is_correct())
    except KeyboardInterrupt:
        print("interrupted")
print(get_kernel_thread_count())
"""


@pytest.fixture(scope="module")
def first_use_output():
    assert is_propagation_correct()  # fills the kernel cache
    return run_script(FIRST_USE)


@requires_linux
def test_a_child_that_is_first_to_import_the_backend_avoids_its_parents_openmp_pool(first_use_output):
    child_thread_count, *_, parent_thread_count = first_use_output
    assert (child_thread_count, parent_thread_count) == ("1", "2")


@requires_linux
def test_a_call_works_after_ctrl_c_during_the_first_build(first_use_output):
    assert first_use_output[1:-1] == ["interrupted", "interrupted", "True"]


@requires_linux
def test_a_custom_sigint_handler_runs_once_after_a_module_is_loaded(monkeypatch):
    events = []
    monkeypatch.setattr(signal, "events", events, raising=False)
    previous = signal.signal(signal.SIGINT, lambda *_: events.append("handled"))
    try:
        cache.load_module("import signal\nsignal.raise_signal(signal.SIGINT)\nsignal.events.append('loaded')")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert events == ["loaded", "handled"]


@requires_linux
def test_kernels_use_a_preloaded_openmp_runtime(tmp_path):
    """A copy of libgomp with another soname is a second runtime with the same interface, as libiomp5 is."""
    mapped_paths = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    libgomp = next((Path(path) for path in mapped_paths if "libgomp" in path), None)
    if libgomp is None:
        pytest.skip("PyTorch does not use libgomp")
    preloaded = tmp_path / "libiomp5.so"
    preloaded.write_bytes(libgomp.read_bytes().replace(b"libgomp", b"libiomp"))
    source = f"""
import ctypes
from commutant.backends.numba.threads import OPENMP_FUNCTIONS, get_openmp_entry_points
runtime = ctypes.CDLL({str(preloaded)!r})
expected = tuple(ctypes.cast(runtime[name], ctypes.c_void_p).value for name in OPENMP_FUNCTIONS)
print(get_openmp_entry_points() == expected)
"""
    assert run_script(source, LD_PRELOAD=str(preloaded)) == ["True"]
