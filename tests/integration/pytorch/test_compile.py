"""torch.compile: one graph, for every size."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import commutant
from commutant.execution.launch_list import LaunchList
from commutant_compiler.frontend.build import build_graph
from tests.builtin_specs import SPECS
from tests.integration.pytorch.subjects import (
    assert_close_to_scale,
    compute_loss,
    create_arguments,
    create_model_pair,
    parametrize_specs,
    run_forward_backward,
)

BATCH_NORM_SPECS = [name for name in SPECS if not all(p.trainable for p in build_graph(name).parameters)]


@pytest.fixture(autouse=True)
def _forbid_recompilation():
    # With duck shapes, PyTorch takes sizes that happen to be equal in the first call to stay equal.
    with (
        torch.fx.experimental._config.patch(use_duck_shape=False),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        yield


def compile_fullgraph(model, **options):
    return torch.compile(model, **{"fullgraph": True, "dynamic": True, "backend": "aot_eager"} | options)


def assert_handles_all_sizes(model, reference, compiled, tolerance=1e-9):
    for size, batch in [(5, 2), (3, 4), (7, 3), (5, 2)]:
        arguments = create_arguments(model, size, batch)
        assert_close_to_scale(
            run_forward_backward(model, arguments, compiled),
            run_forward_backward(reference, arguments),
            tolerance,
        )


@parametrize_specs("schur", "ppgn", "ordered_sets", "nbfnet", "ptensor2", kernels=["gcn"])
def test_one_graph_handles_all_sizes(spec, backend):
    model, reference = create_model_pair(spec, backend)
    assert_handles_all_sizes(model, reference, compile_fullgraph(model))


@pytest.mark.parametrize(
    "spec", ["gcn", *(pytest.param(s, marks=pytest.mark.long) for s in ("ign", "ultra"))]
)
def test_the_torch_backend_is_traced_too(spec):
    model, reference = create_model_pair(spec, "torch")
    assert_handles_all_sizes(model, reference, compile_fullgraph(model))


@pytest.mark.long
@pytest.mark.parametrize(("spec", "backend"), [("gcn", "numba"), ("gin", "auto"), ("deepsets", "auto")])
def test_inductor(spec, backend):
    model, reference = create_model_pair(spec, backend)
    assert_handles_all_sizes(model, reference, compile_fullgraph(model, backend="inductor"))


@parametrize_specs("gin", specs=BATCH_NORM_SPECS)
def test_training_updates_the_running_statistics(spec, backend):
    model, reference = (item.train() for item in create_model_pair(spec, backend, dropout=0.0))
    assert_handles_all_sizes(model, reference, compile_fullgraph(model))
    assert_close_to_scale(model.buffers(), reference.buffers())


def test_auto_runs_kernels_at_every_size(auto_uses_kernels, monkeypatch):
    model, reference = create_model_pair("gcn", "auto")
    compiled, launched, run = compile_fullgraph(model), [], LaunchList.run
    monkeypatch.setattr(LaunchList, "run", lambda *call: launched.append(call[0].backend) or run(*call))
    for size in (5, 500):
        arguments = create_arguments(model, size)
        expected = run_forward_backward(reference, arguments)
        launched.clear()
        assert_close_to_scale(run_forward_backward(model, arguments, compiled), expected)
        assert set(launched) == {"numba"}


def test_a_cached_graph_is_not_sorted_again(monkeypatch):
    from commutant.backends.numba import linker

    commutant.forget_graphs()  # an earlier test may have cached an equal graph
    sorts, sort = [], linker.counting_sort
    monkeypatch.setattr(linker, "counting_sort", lambda *table: sorts.append(table) or sort(*table))
    model, _ = create_model_pair("gcn", "numba")
    compiled, arguments = compile_fullgraph(model), create_arguments(model)
    run_forward_backward(model, arguments, compiled)
    first = len(sorts)
    run_forward_backward(model, arguments, compiled)
    assert len(sorts) == first > 0


def test_edges_are_validated_and_in_place_edits_are_detected():
    model, reference = create_model_pair("gcn", "auto")
    compiled, arguments = compile_fullgraph(model), create_arguments(model)
    del arguments["num_graphs"]
    for edit in (lambda edges: edges, lambda edges: edges[0].copy_(edges[1]), torch.Tensor.zero_):
        edit(arguments["edge_index"])
        assert_close_to_scale([compiled(**arguments)], [reference(**arguments)])
    arguments["edge_index"][1, 0] = 10
    with pytest.raises(ValueError, match=r"edge_index\[1\] holds 10"):
        compiled(**arguments)


def test_a_pyg_batch():
    pyg = pytest.importorskip("torch_geometric")
    model, reference = create_model_pair("gin", "auto")
    compiled = compile_fullgraph(model)
    for size, count in [(5, 2), (4, 3)]:
        graphs = [create_arguments(model, size, 1, seed=seed) for seed in range(count)]
        batch = pyg.data.Batch.from_data_list(
            [pyg.data.Data(g["x"].detach(), g["edge_index"]) for g in graphs]
        )
        assert_close_to_scale([compiled(batch)], [reference(batch)])


@pytest.mark.parametrize("spec", ["learned_symmetry", "gin"])
def test_a_compiled_transform_is_not_silently_zero(spec):
    model, reference = create_model_pair(spec, "numba")
    arguments = create_arguments(model)

    def compute_jvp(model, x):
        return torch.func.jvp(lambda x: model(**arguments | {"x": x}), (x,), (x,))[1]

    x = arguments["x"].detach()
    assert_close_to_scale(
        [compile_fullgraph(compute_jvp, dynamic=False)(model, x)], [compute_jvp(reference, x)]
    )


@pytest.mark.parametrize("spec", ["learned_symmetry", pytest.param("gcn", marks=pytest.mark.long)])
class TestCombined:
    def test_the_default_options(self, spec):
        model, reference = create_model_pair(spec, "auto")
        with torch._dynamo.config.patch(error_on_recompile=False):
            assert_handles_all_sizes(model, reference, torch.compile(model, backend="aot_eager"))

    def test_checkpointing(self, spec):
        model, reference = create_model_pair(spec, "auto")
        compiled = compile_fullgraph(lambda **arguments: checkpoint(model, use_reentrant=False, **arguments))
        assert_handles_all_sizes(model, reference, compiled)

    def test_autocast(self, spec):
        model, reference = create_model_pair(spec, "auto", torch.float32)
        arguments, cast = create_arguments(model), torch.autocast("cpu", torch.bfloat16)
        assert_close_to_scale(
            run_forward_backward(model, arguments, cast(compile_fullgraph(model))),
            run_forward_backward(reference, arguments, cast(reference)),
            0.02,
        )

    def test_double_backward_is_rejected_and_is_not_silently_zero(self, spec):
        model, _ = create_model_pair(spec, "auto")
        arguments = create_arguments(model)
        with pytest.raises(RuntimeError, match=r"double backward|create_graph=False"):
            (gradient,) = torch.autograd.grad(
                compute_loss(compile_fullgraph(model)(**arguments)), arguments["x"], create_graph=True
            )
            gradient.square().sum().backward()
