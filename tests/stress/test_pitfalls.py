"""Classes of bug that users of similar tools report, where no test of one feature covers them."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import link_prediction
import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant import backends
from commutant_compiler.spec.builtin import list_builtin_specs

HASH_SOURCES_SCRIPT = """
import hashlib, sys
from commutant_compiler.codegen import triton as triton_source
from commutant_compiler.codegen import torch as torch_source
from commutant_compiler.codegen import numba as numba_source
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.layer_groups import ProgramGroup
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.passes.partition import has_extern_call, partition_program

for name in sys.argv[1:]:
    graph = build_graph(name)
    texts = [repr(graph.parameters)]
    programs = dict.fromkeys(step.program() for step in graph.steps if isinstance(step, ProgramGroup))
    stages = (stage for program in programs for stage in partition_program(program))
    for stage in (stage for stage in stages if not has_extern_call(stage)):
        backward = differentiate_program(stage, (True,) * len(stage.inputs)).backward
        for emitter in (numba_source, torch_source, triton_source):
            texts += map(emitter.emit_module, (stage, backward))
    print(name, hashlib.sha256("".join(texts).encode()).hexdigest())
"""


@contextmanager
def use_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def create_set_layer(backend="numba"):
    torch.manual_seed(0)
    return commutant.Linear("S_n", 1, 1, 3, 5, backend=backend)


@pytest.mark.parametrize(
    "names",
    [["hierarchy", "gcn"], pytest.param(list(list_builtin_specs()), marks=pytest.mark.long)],
    ids=["two", "all"],
)
def test_bases_and_generated_source_depend_on_the_spec_alone(names):
    """Source that followed set iteration order would also miss the cache in every process."""
    command = [sys.executable, "-c", HASH_SOURCES_SCRIPT, *names]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    )
    assert first.splitlines() == second.splitlines() and len(first.splitlines()) == len(names)


def test_twenty_equal_layers_are_built_once_even_in_two_models(monkeypatch):
    built, build = [], backends.build_program
    monkeypatch.setattr(
        backends, "build_program", lambda *arguments: built.append(arguments) or build(*arguments)
    )
    for times in (20, 19):
        layers = [{"repeat": {"times": times, "layers": ["linear"]}}]
        spec = {"group": "S_n", "inputs": {"x": {"order": 3, "channels": 7}}, "layers": layers}
        commutant.compile(spec, "torch")(torch.ones(1, 2, 2, 2, 7))
    assert len(built) == 1


@pytest.mark.parametrize("group", ["S_n x S_r", {"n": {"cyclic": 2}, "r": {"dihedral": 3}}])
def test_a_product_layer_is_equivariant_to_each_factor_but_not_to_joint_permutations(group):
    torch.manual_seed(0)
    layer, x = commutant.Linear(group, ["n", "r"], ["n", "r"], 1, 1), torch.randn(1, 2, 3, 1)
    assert len(layer.weight) == 4
    for transform in (lambda x: x.flip(1), lambda x: x.roll(1, 2), lambda x: x.flip(2)):
        assert_close(layer(transform(x)), transform(layer(x)))

    def permute_across_axes(x):
        return x.flatten(1, 2).roll(1, 1).view_as(x)

    assert not torch.allclose(layer(permute_across_axes(x)), permute_across_axes(layer(x)), atol=1e-3)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_results_are_bitwise_reproducible_on_two_threads(backend):
    inputs = {"x": {"order": 1, "channels": 5}, "edges": {"order": 2, "sparse": True}}
    layer = create_set_layer(backend)
    messages = commutant.compile({"group": "S_n", "inputs": inputs, "layers": ["propagate"]}, backend)
    x, edge_index = torch.randn(1, 30_000, 3, requires_grad=True), torch.randint(500, (2, 100_000))

    def run_forward_backward():
        commutant.forget_graphs()
        y = messages(layer(x), edge_index)
        return [y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])]

    with use_thread_count(2):
        first = run_forward_backward()
        assert all(all(map(torch.equal, first, run_forward_backward())) for _ in range(3))


@torch.no_grad()
def test_cpu_kernels_take_a_batch_of_65536_and_offsets_past_2_to_the_31(tmp_path):
    layer, reference = create_set_layer(), create_set_layer("torch")
    x = torch.randn(2**16, 2, 3)
    assert_close(layer(x), reference(x))
    # The file is sparse, so it occupies only a few pages.
    storage = torch.from_file(str(tmp_path / "holes"), shared=True, size=2**31 + 64)
    for strides in [(2**31, 3, 1), (3, 2**31, 1)]:
        strided = storage.as_strided((2, 2, 3), strides).copy_(x[:2])
        assert_close(layer(strided), reference(x[:2]))
    (tmp_path / "holes").unlink()


def test_the_scripts_reject_a_seed_outside_pytorchs_range(capsys):
    with pytest.raises(SystemExit, match="2"):
        link_prediction.main(["train", "--seed", str(2**64)])
    assert "--seed: it must be from 0" in capsys.readouterr().err
    for script in Path(link_prediction.__file__).parent.glob("*.py"):
        types = re.findall(r'"--seed", type=(\w+)', script.read_text("utf-8"))
        assert set(types) <= {"random_seed"}, script
