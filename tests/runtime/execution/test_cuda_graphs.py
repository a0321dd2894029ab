"""Padded graphs give the results of unpadded ones, and a captured step trains as an eager one does."""

import copy

import pytest
import torch

import commutant
from tests.builtin_specs import DENSE, SPARSE, create_example_arguments, create_seeded_model, list_outputs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUICK = ("gine", "gcn")


def compute_outputs_and_gradients(model, graph):
    torch.manual_seed(0)
    results = list_outputs(model(graph))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = sum(y.sin().sum() for y in results)
    return [*results, *torch.autograd.grad(loss, parameters, materialize_grads=True), *model.buffers()]


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in SPARSE]
)
def test_padding_changes_no_output_gradient_or_statistic(name):
    model = create_seeded_model(name, "triton" if DEVICE == "cuda" else "numba").to(DEVICE, torch.float64)
    model.train(bool(list(model.buffers())))  # a dropout mask depends on the padded shape
    pad = model._plan.sparse.create_padder(weighted=False)
    for size in (9, 6):
        graph = model.prepare(**create_example_arguments(model, size, 3, dtype=torch.float64))
        actual = compute_outputs_and_gradients(copy.deepcopy(model), pad(graph).to(DEVICE))
        torch.testing.assert_close(
            actual, compute_outputs_and_gradients(copy.deepcopy(model), graph.to(DEVICE))
        )


def test_smaller_batches_keep_the_layout_of_the_largest():
    model = create_seeded_model("gine")
    pad = model._plan.sparse.create_padder(weighted=False)
    first, *others = (pad(model.prepare(**create_example_arguments(model, size, 3))) for size in (9, 5, 8, 9))
    assert all((graph._layout, graph._extents) == (first._layout, first._extents) for graph in others)
    assert pad(model.prepare(**create_example_arguments(model, 12, 3)))._layout != first._layout


def test_a_padded_graph_is_rejected_by_the_torch_backend():
    model = create_seeded_model("gin", "torch")
    graph = model._plan.sparse.create_padder(weighted=False)(model.prepare(**create_example_arguments(model)))
    with pytest.raises(ValueError, match="has padded"):
        model(graph)


@pytest.mark.parametrize("name", ["gine", "ign"])
def test_a_captured_step_trains_as_an_eager_one(name):
    def train(wrap_step):
        model = create_seeded_model(name, "triton" if DEVICE == "cuda" else "torch").to(DEVICE, torch.float64)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.5), []

        def step(*graph, **inputs):
            optimizer.zero_grad()
            loss = model(*graph, **inputs).sin().mean()
            loss.backward()
            optimizer.step()
            return loss

        run = wrap_step(step, model, optimizer)
        for seed, size in enumerate([9, 8, 7, 9, 14, 8, 9, 9, 9, 9]):
            optimizer.param_groups[0]["lr"] = 1e-3 if seed < 7 else 1e-4
            arguments = create_example_arguments(model, size, 3, seed=seed, padded=True, dtype=torch.float64)
            if name in SPARSE:
                losses.append(run(model.prepare(**arguments).to(DEVICE)))
            else:
                losses.append(
                    run(x=arguments["x"].to(DEVICE), sizes={"n": arguments["sizes"]["n"].to(DEVICE)})
                )
        return losses, model.state_dict(), [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(train(commutant.capture), train(lambda step, *_: step))


@needs_gpu
@pytest.mark.parametrize("name", ["ign", "fullerene", "gine", "gat", "ptensor"])
def test_a_warm_step_never_waits_for_the_gpu(name):
    model = create_seeded_model(name, "triton").cuda()
    arguments = create_example_arguments(model, padded=True)
    if name in DENSE:
        graph, inputs = (), torch.utils._pytree.tree_map(torch.Tensor.cuda, arguments)
    else:
        graph, inputs = (model.prepare(**arguments).to("cuda"),), {}
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            model(*graph, **inputs).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


@needs_gpu
@pytest.mark.parametrize("name", ["ign", "fullerene"])
def test_reduce_overhead_mode_gives_the_eager_gradients(name):
    model = create_seeded_model(name, "triton").cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        inputs = torch.utils._pytree.tree_map(
            torch.Tensor.cuda, create_example_arguments(model, seed=seed, padded=True)
        )
        actual, expected = (
            [x.clone() for x in torch.autograd.grad(f(**inputs).sin().sum(), list(model.parameters()))]
            for f in (compiled, model)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
