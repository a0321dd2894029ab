"""A model as an ordinary module: copies, dtypes, devices, strides and autocast."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.builtin_specs import create_seeded_model, list_outputs
from tests.integration.pytorch.subjects import (
    assert_close_to_scale,
    create_arguments,
    create_model_pair,
    map_tensors,
    parametrize_specs,
    run_forward_backward,
)

KERNEL_SPECS = ["gcn", "learned_symmetry"]


def compute_linear_loss(result):
    return sum(y.flatten().float() @ torch.arange(y.numel()).cos() for y in list_outputs(result))


def save_and_load(model):
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=False)


@parametrize_specs(kernels=KERNEL_SPECS)
def test_a_copy_made_after_a_call_has_its_own_weights(spec, backend):
    model, reference = create_model_pair(spec, backend)
    arguments = create_arguments(model)
    expected = run_forward_backward(reference, arguments)
    assert_close_to_scale(run_forward_backward(model, arguments), expected)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), save_and_load(model)]
    model.reset_parameters()
    for other in copies:
        assert other.backend == backend and not other.training
        assert_close_to_scale(run_forward_backward(other, arguments), expected)


@parametrize_specs()
def test_a_model_changes_its_dtype_after_a_call(spec, backend):
    model, reference = create_model_pair(spec, backend, torch.float32)
    float32_outputs = list_outputs(model(**create_arguments(model)))
    arguments = create_arguments(model.to(torch.float64))
    actual = run_forward_backward(model, arguments)
    assert_close_to_scale(actual, run_forward_backward(reference.double(), arguments))
    assert_close_to_scale([[y.double() for y in float32_outputs]], actual[:1], 1e-3)
    for dtype in (torch.bfloat16, torch.float16):
        if spec == "graphany":
            with pytest.raises(TypeError, match="coefficients' cannot run in"):
                run_forward_backward(model.to(dtype), create_arguments(model))
            continue
        results, gradients = run_forward_backward(model.to(dtype), create_arguments(model))
        assert {x.dtype for x in (*results, *gradients)} == {dtype}


@parametrize_specs(kernels=KERNEL_SPECS)
def test_results_are_independent_of_strides(spec, backend):
    def make_noncontiguous(x):
        """Every second entry of a larger tensor, whose dimensions are stored in reverse."""
        reverse = list(reversed(range(x.dim())))
        interleaved = torch.stack([torch.full_like(x, -7), x.detach()]).permute(
            *[1 + index for index in reverse], 0
        )
        return interleaved.contiguous()[..., 1].permute(reverse).requires_grad_(x.requires_grad)

    def make_zero_stride(x):
        return x.detach()[..., :1].expand_as(x).requires_grad_() if x.requires_grad else x

    model, reference = create_model_pair(spec, backend)
    for strided in (make_noncontiguous, make_zero_stride):
        arguments = map_tensors(strided, create_arguments(model))
        assert_close_to_scale(
            run_forward_backward(model, arguments),
            run_forward_backward(reference, map_tensors(torch.Tensor.contiguous, arguments)),
        )


@parametrize_specs()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_rounds_the_result_and_keeps_the_weight_dtype(spec, backend, dtype):
    model, reference = create_model_pair(spec, backend, torch.float32)
    # On five nodes, the edges of `stage` differ so little that its norms mostly magnify rounding.
    arguments = create_arguments(model, 30, f=2) if spec == "stage" else create_arguments(model)
    results, gradients = run_forward_backward(
        model, arguments, torch.autocast("cpu", dtype)(model), compute_linear_loss
    )
    expected = run_forward_backward(reference, arguments, loss_function=compute_linear_loss)
    if spec == "graphany":
        assert_close_to_scale((results, gradients), expected, 1e-4)
        return
    assert {y.dtype for y in results} == {dtype} and {g.dtype for g in gradients} == {torch.float32}
    assert_close_to_scale([[y.float() for y in results]], expected[:1], 16 * torch.finfo(dtype).eps)
    # Rounding can flip a relu or a maximum, so only the direction of the gradient is compared.
    actual_part, expected_part = (torch.cat([g.flatten() for g in item]) for item in (gradients, expected[1]))
    assert torch.cosine_similarity(actual_part, expected_part, 0) > (0.95 if dtype == torch.float16 else 0.75)


@parametrize_specs()
@pytest.mark.parametrize(
    "training", [pytest.param(False, marks=pytest.mark.long), True], ids=["eval", "train"]
)
def test_the_meta_device_gives_shapes(spec, backend, training):
    reference = create_seeded_model(spec, "torch").train(training)
    with torch.device("meta"):
        model = create_seeded_model(spec, backend).train(training)
    arguments = create_arguments(reference)
    actual = run_forward_backward(model, map_tensors(lambda x: x.to("meta"), arguments))
    for actual_part, expected_part in zip(actual, run_forward_backward(reference, arguments), strict=True):
        assert [(x.shape, x.dtype, x.is_meta) for x in actual_part] == [
            (x.shape, x.dtype, True) for x in expected_part
        ]


@parametrize_specs()
def test_a_model_built_on_meta_is_reset_or_loaded(spec, backend):
    reference = create_seeded_model(spec, "torch", seed=1).eval()
    arguments = create_arguments(reference)
    with torch.device("meta"):
        reset, loaded, assigned = (create_seeded_model(spec, backend).eval() for _ in range(3))
    torch.manual_seed(1)
    reset.to_empty(device="cpu").reset_parameters()
    loaded.to_empty(device="cpu").load_state_dict(reference.state_dict())
    assigned.load_state_dict(reference.state_dict(), assign=True)
    expected = list_outputs(reference(**arguments))
    for model in (reset, loaded, assigned):
        assert_close_to_scale([list_outputs(model(**arguments))], [expected], 1e-5)


@parametrize_specs("ign", "fullerene", "gcn", "ptensor2", kernels=KERNEL_SPECS)
def test_a_dispatch_mode_sees_the_same_result(spec, backend):
    model, reference = create_model_pair(spec, backend)
    arguments = create_arguments(model)
    with FlopCounterMode(display=False):
        actual = run_forward_backward(model, arguments)
    assert_close_to_scale(actual, run_forward_backward(reference, arguments))


def test_on_meta_an_output_of_unknown_size_is_rejected():
    inputs = {"x": {"axes": ["n"], "channels": 1}, "edges": {"axes": ["n", "n"], "sparse": True}}
    model = create_seeded_model(
        {"group": "S_n", "inputs": inputs, "layers": [{"self_loops": {}, "from": "edges"}]}
    )
    with pytest.raises(ValueError, match="whose size depends on their values"):
        model(torch.empty(3, 1, device="meta"), torch.empty(2, 4, dtype=torch.int64, device="meta"))
