"""Differentiation of call graphs, against PyTorch's differentiation of the torch backend."""

import itertools

import pytest
import torch

from commutant_compiler.frontend.build import build_graph
from tests.builtin_specs import SPECS, create_example_arguments, create_seeded_model, list_outputs
from tests.runtime.execution.models import (
    BRANCHED,
    LINEAR,
    assert_same_step,
    compute_loss,
    create_input,
    create_models,
)

X = {"x": {"order": 1, "channels": 4}}
HEADS = {"contract": {"equation": "i,i->i", "with": "x", "heads": 2}}  # its result is a view
GRAPHS = {
    "fan-out": BRANCHED,
    "one value as two operands": {
        "inputs": X,
        "layers": [
            LINEAR | {"name": "h"},
            {"contract": "i,j->ij", "from": ["h", "h"]},
            {"add": {"with": "h", "onto": 0}},
        ],
    },
    "weight shared across groups": {
        "inputs": X,
        "layers": [{"repeat": {"times": 3, "share": True, "layers": [LINEAR, "tanh"]}}],
    },
    "weight shared within a group": {
        "inputs": X,
        "layers": [LINEAR, {"repeat": {"times": 3, "share": True, "layers": ["scale", "bias", "tanh"]}}],
    },
    "output that a later layer reads": BRANCHED | {"outputs": ["trunk", "left", "right"]},
    "output that is a view": {"inputs": X, "layers": [LINEAR, HEADS]},
    "view that is an output and an operand": {
        "inputs": X,
        "layers": [LINEAR, HEADS | {"name": "view"}, LINEAR | {"name": "y"}],
        "outputs": ["view", "y"],
    },
    "one value as two outputs": {
        "inputs": X,
        "layers": [LINEAR | {"name": "y"}, {"dropout": 0.0, "name": "same"}],
        "outputs": ["y", "same"],
    },
    "output that needs no weight": {
        "inputs": X,
        "layers": [{"tanh": {}, "name": "fixed"}, LINEAR | {"from": "x", "name": "y"}],
        "outputs": ["fixed", "y"],
    },
}


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("name", GRAPHS)
def test_derivatives_match_the_torch_backend(interpret_kernels, name, order):
    assert_same_step(create_models(GRAPHS[name]), [create_input(2, 3, 4)], order=order)


@pytest.mark.parametrize("name", GRAPHS)
def test_any_one_tensor_may_be_frozen_or_be_the_only_trainable_one(interpret_kernels, name):
    models, x = create_models(GRAPHS[name]), create_input(2, 3, 4)
    leaves = list(zip(*[(x, *model.parameters()) for model in models], strict=True))
    for selected, is_trainable in itertools.product(range(len(leaves)), [False, True]):
        for position, tensors in enumerate(leaves):
            for tensor in tensors:
                tensor.requires_grad_((position == selected) == is_trainable)
        assert_same_step(models, [x])
        actual, expected = ([y.requires_grad for y in list_outputs(model(x))] for model in models)
        assert actual == expected


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", [name for name, spec in GRAPHS.items() if "outputs" in spec])
def test_the_loss_may_use_any_one_output(interpret_kernels, name, order):
    models = create_models(GRAPHS[name])
    for output in GRAPHS[name]["outputs"]:
        assert_same_step(models, [create_input(2, 3, 4)], lambda ys, key=output: compute_loss(ys[key]), order)


@pytest.mark.parametrize("name", ["output that a later layer reads", "view that is an output and an operand"])
def test_an_output_gets_the_gradient_from_later_layers(interpret_kernels, name):
    x, gradients = create_input(2, 3, 4), []
    for model in create_models(GRAPHS[name]):
        hidden, *later = list_outputs(model(x))
        gradients.append(torch.autograd.grad(compute_loss(later[-1]), hidden))
    torch.testing.assert_close(*gradients)


def test_the_weights_of_an_unused_head_get_no_gradient():
    model, _ = create_models(BRANCHED)
    model(create_input(2, 3, 4))["left"].sum().backward()
    unused = [name for name, parameter in model.named_parameters() if parameter.grad is None]
    assert unused == ["linear_branch.weight", "linear_branch.bias"]


@pytest.mark.parametrize("name", ["fan-out", "output that is a view", "one value as two outputs"])
def test_an_output_may_be_edited_in_place(interpret_kernels, name):
    def compute_edited_loss(result):
        list_outputs(result)[0].mul_(3).add_(1)
        return compute_loss(result)

    assert_same_step(create_models(GRAPHS[name]), [create_input(2, 3, 4)], compute_edited_loss)


@pytest.mark.parametrize("name", ["output that a later layer reads", "view that is an output and an operand"])
def test_editing_an_output_that_the_backward_pass_reads_raises(interpret_kernels, name):
    result = create_models(GRAPHS[name])[0](create_input(2, 3, 4))
    list_outputs(result)[0].mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compute_loss(result).backward()


def test_a_retained_graph_runs_backward_again_and_a_freed_one_raises():
    model, x = create_models(BRANCHED)[0], create_input(2, 3, 4)
    loss, leaves = compute_loss(model(x)), [x, *model.parameters()]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, leaves)


LAYOUTS = {
    "contiguous": lambda: create_input(2, 3, 4),
    "transposed axes": lambda: create_input(3, 2, 4).transpose(0, 1),
    "transposed channels": lambda: create_input(2, 4, 3).transpose(1, 2),
    "sliced": lambda: create_input(2, 7, 9)[:, 1::2, 1::2],
    "broadcast batch": lambda: create_input(1, 3, 4).expand(2, 3, 4),
    "broadcast channels": lambda: create_input(2, 3, 1).expand(2, 3, 4),
    "empty axis": lambda: create_input(2, 0, 4),
    "empty batch": lambda: create_input(0, 3, 4),
    "empty and strided": lambda: create_input(0, 4, 3).transpose(1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["fan-out", "output that is a view"])
def test_kernels_read_inputs_and_cotangents_of_any_layout(name, layout):
    models, x = create_models(GRAPHS[name]), LAYOUTS[layout]()
    results = [list_outputs(model(x)) for model in models]
    cotangents = [LAYOUTS[layout]().detach() for _ in results[0]]
    gradients = [
        torch.autograd.grad(ys, [x, *model.parameters()], cotangents)
        for ys, model in zip(results, models, strict=True)
    ]
    torch.testing.assert_close(*zip(results, gradients, strict=True))


def count_autograd_nodes(tensors):
    nodes, pending = set(), [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and not hasattr(node, "variable"):
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return len(nodes)


@pytest.mark.parametrize("name", [s for s in SPECS if all(n.kind != "module" for n in build_graph(s).nodes)])
def test_a_model_without_a_user_module_is_one_autograd_node(interpret_kernels, name):
    model = create_seeded_model(name, "numba")
    outputs = list_outputs(model(**create_example_arguments(model, padded=True)))
    # holognn's head reads the output `sets`, which therefore ends a node.
    assert count_autograd_nodes(outputs) == (2 if name == "holognn" else 1)
