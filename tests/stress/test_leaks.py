"""Memory does not grow while training on new batches and graphs, or while building and deleting models."""

import gc
import itertools
import linecache
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

import commutant
from commutant import cache
from commutant.jit.operators import _OPERATORS

GRAPH = {"x": {"order": 1, "channels": 4}, "edges": {"order": 2, "sparse": True}}
SPECS = {
    "dense": {
        "inputs": {"x": {"order": 2, "channels": 4}},
        "layers": [{"linear": {"order": 1}}, "relu", "batch_norm"],
    },
    "sparse": {
        "inputs": GRAPH,
        "layers": [
            {"self_loops": {}, "from": "edges"},
            {"degree_norm": "target", "name": "shares"},
            {"bias": {}, "from": "x"},
            {"propagate": {"weights": "shares"}},
            "pool",
        ],
    },
    "subgraphs": {
        "inputs": GRAPH,
        "families": {"rings": {"cycles": [3, 5]}},
        "layers": [{"linear": {"family": "rings", "order": 1}}, "pool"],
    },
}


def iter_training_steps(family, backend, max_size):
    torch.manual_seed(0)
    model = commutant.compile({"group": "S_n", **SPECS[family]}, backend)
    while True:
        batch, n = torch.randint(2, max_size + 1, (2,)).tolist()
        if family == "dense":
            y = model(torch.randn(batch, n, n, 4), sizes={"n": torch.randint(n + 1, (batch,))})
        else:
            y = model(torch.randn(n, 4), torch.randint(n, (2, n + batch)))
        y.square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 1e-4 * parameter.grad.sign()
        model.zero_grad()
        yield


def measure_memory_after(steps, step_count):
    """Return tensor count, allocated blocks and resident bytes. GC is disabled, so cycles count as leaks."""
    gc.collect()
    gc.disable()
    try:
        for _ in itertools.islice(steps, step_count):
            pass
        commutant.forget_graphs()
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
    finally:
        gc.enable()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096 if sys.platform == "linux" else 0
    return tensors, sys.getallocatedblocks(), resident


@pytest.mark.parametrize("family", SPECS)
@pytest.mark.parametrize(
    ("backend", "max_size", "warmup_count", "step_count"),
    [
        ("torch", 8, 100, 300),
        ("numba", 4, 300, 300),
        pytest.param("numba", 32, 2000, 10_000, marks=pytest.mark.long),
    ],
)
def test_training_does_not_leak_memory(family, backend, max_size, warmup_count, step_count):
    steps = iter_training_steps(family, backend, max_size)
    before, after = measure_memory_after(steps, warmup_count), measure_memory_after(steps, step_count)
    tensors, blocks, resident = (final - initial for initial, final in zip(before, after, strict=True))
    print(f"{step_count:,} steps added {tensors} tensors, {blocks} blocks and {resident:,} resident bytes")
    assert tensors <= 0
    assert blocks < 2000  # caches of bounded size are still filling
    assert resident < 2**23


def compile_cycle_model(node_count, backend, basis="complete"):
    group = {"node": {"automorphisms": {"name": "cycle", "size": node_count}}}
    spec = {
        "group": group,
        "inputs": {"x": {"order": 1, "channels": 2}},
        "layers": [{"linear": {"basis": basis}}],
    }
    return commutant.compile(spec, backend)


def train_and_delete_model(node_count, backend, basis="complete"):
    compile_cycle_model(node_count, backend, basis)(torch.ones(1, node_count, 2)).sum().backward()
    gc.collect()


@pytest.mark.parametrize("basis", ["complete", "spectral"])
def test_a_deleted_model_frees_its_tables_and_operators(basis):
    train_and_delete_model(199, "torch", basis)
    operator_keys = set(_OPERATORS)
    tracemalloc.start()
    try:
        train_and_delete_model(200, "torch", basis)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 200 * 200 * 4  # the smallest table on pairs of nodes
    assert set(_OPERATORS) <= operator_keys


def test_a_module_and_its_source_lines_are_unloaded_after_its_last_owner():
    owners = [torch.empty(0), torch.empty(0)]
    (module,) = {cache.load_module("is_owned = True", owner) for owner in owners}
    permanent = cache.load_module("is_owned = False")
    for expected in (True, False):
        owners.pop()
        cache.load_module(f"owner_count = {len(owners)}")
        assert (module.__name__ in sys.modules, module.__file__ in linecache.cache) == (expected, expected)
    assert sys.modules[permanent.__name__] is permanent


def test_a_compiled_graph_runs_backward_after_its_model_is_deleted():
    model, x = compile_cycle_model(5, "numba"), torch.ones(1, 5, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    loss = torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum()
    del model
    torch.compiler.reset()
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)
