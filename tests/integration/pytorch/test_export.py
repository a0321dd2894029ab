"""torch.export and ONNX, with dynamic sizes."""

import io
import subprocess
import sys

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import commutant
from tests.builtin_specs import DENSE, list_outputs
from tests.integration.pytorch.subjects import (
    assert_close_to_scale,
    create_arguments,
    create_model_pair,
    map_tensors,
    parametrize_specs,
    run_forward_backward,
)


def create_detached_arguments(model, size, batch):
    return map_tensors(torch.Tensor.detach, create_arguments(model, size, batch, seed=size))


def export_model(model, arguments=None, **options):
    arguments = arguments or create_detached_arguments(model, 5, 2)
    shapes = pytree.tree_map(lambda x: [Dim.AUTO] * x.dim() if torch.is_tensor(x) else Dim.AUTO, arguments)
    return torch.export.export(model, (), arguments, dynamic_shapes=shapes, **options)


@parametrize_specs("ppgn", "schur", "gcn", "nbfnet")
def test_a_saved_program_handles_all_sizes(spec, backend):
    model, reference = create_model_pair(spec, backend)
    stream = io.BytesIO()
    torch.export.save(export_model(model), stream)
    program = torch.export.load(stream)
    custom_operators = {
        node.target.name()
        for node in program.graph.nodes
        if getattr(node.target, "namespace", "") == "commutant"
    }
    assert custom_operators == (set() if spec in DENSE else {"commutant::graph_tables"})
    for size, batch in [(3, 4), (7, 3)]:
        arguments = create_detached_arguments(model, size, batch)
        expected = list_outputs(reference(**arguments))
        assert_close_to_scale(
            [list_outputs(program.module()(**arguments)), list_outputs(model(**arguments))], [expected] * 2
        )


def create_onnx_runner(model, arguments=None):
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    pytest.importorskip("onnxscript")
    program, options = (
        torch.onnx.export(export_model(model, arguments), verbose=False),
        runtime.SessionOptions(),
    )
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(program.model_proto.SerializeToString(), options)

    def run(arguments):
        sizes = {f"sizes_{axis}": table for axis, table in arguments.get("sizes", {}).items()}
        feed = {entry.name: (arguments | sizes)[entry.name].numpy() for entry in session.get_inputs()}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


@parametrize_specs("ign", specs=DENSE)
def test_onnx_runtime_agrees(spec, backend):
    model, reference = create_model_pair(spec, backend, torch.float32)
    run = create_onnx_runner(model)
    for size, batch in [(3, 4), (7, 3), (1, 1)]:
        arguments = create_detached_arguments(model, size, batch)
        assert_close_to_scale([run(arguments)], [list_outputs(reference(**arguments))], 1e-4)


@pytest.mark.parametrize("spec", ["learned_symmetry", "gcn"])
def test_a_strict_export_trains(spec):
    model, reference = create_model_pair(spec, "numba")
    module, arguments = export_model(model, strict=True).module(), create_arguments(model, 7, 3)
    assert_close_to_scale(run_forward_backward(module, arguments), run_forward_backward(reference, arguments))


@pytest.mark.long
def test_onnx_keeps_ties_and_missing_values():
    model, reference = create_model_pair("ordered_sets", "auto", torch.float32)
    arguments = create_detached_arguments(model, 9, 2)
    arguments["key"] = (arguments["key"] % 3).float().index_fill(1, torch.tensor([1, 4]), torch.nan)
    assert_close_to_scale(
        [create_onnx_runner(model, arguments)(arguments)], [list_outputs(reference(**arguments))], 1e-4
    )


def test_an_export_as_the_first_call_can_be_saved_and_leaves_no_fake_tensor():
    layer, x = commutant.Linear({"n": {"cyclic": 7}}, 1, 1, 3, 11), torch.randn(2, 7, 3)
    stream = io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), stream)
    assert_close_to_scale([torch.export.load(stream).module()(x)], [layer(x)], 1e-6)


def test_a_sparse_program_runs_in_another_process(tmp_path):
    model, reference = create_model_pair("gcn", "auto")
    torch.export.save(export_model(model), tmp_path / "model.pt2")
    arguments = create_detached_arguments(model, 7, 3)
    torch.save((arguments, reference(**arguments)), tmp_path / "case.pt")
    script = (
        "import torch, commutant.ops\n"
        "arguments, expected = torch.load('case.pt')\n"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(**arguments), expected)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.long
def test_onnx_names_the_operator_of_a_sparse_model():
    pytest.importorskip("onnxscript")
    with pytest.raises(torch.onnx.OnnxExporterError, match="graph_tables"):
        torch.onnx.export(export_model(create_model_pair("gcn", "auto")[0]), verbose=False)
