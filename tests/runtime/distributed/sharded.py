"""Helpers that compare a sharded model with the unsharded model. They run on every rank."""

import copy
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import commutant
from tests.builtin_specs import create_example_arguments, create_seeded_model, list_outputs


@cache
def get_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard_arguments(sharded, arguments):
    """Return `arguments` sharded for `sharded`, as new leaf tensors."""
    shards = dict(arguments)
    for name, value_type in sharded.module.graph.inputs.items():
        x = arguments[name].detach()
        if sharded.axis in value_type.axes:
            dim = 1 + value_type.axes.index(sharded.axis)
            local_shard = x[(slice(None),) * dim + (sharded.share(x.shape[dim]),)]
            x = sharded.from_share(local_shard, x.shape[dim], name)
        shards[name] = x.requires_grad_(arguments[name].requires_grad)
    return shards


def gather_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def create_model_and_arguments(spec, backend="torch", ties=False, dtype=torch.float64, **options):
    """Return a model with nonzero weights, and arguments whose padding is NaN."""
    model = create_seeded_model(spec, backend).to(dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    arguments = create_example_arguments(model, dtype=dtype, **options)
    for name, value_type in model.graph.inputs.items():
        if not value_type.categories:
            x = arguments[name].round() if ties else arguments[name]
            if "sizes" in arguments:
                lengths = dict(zip(("batch", *value_type.axes), x.shape, strict=False))
                valid_mask = commutant.execution.binding.padding.ValidMask(
                    model.graph.group, value_type.axes
                )(lengths, arguments["sizes"])
                x = x if valid_mask is None else x.where(valid_mask[..., None], torch.nan)
            arguments[name] = x.requires_grad_()
    return model, arguments


def compute_results(model, arguments, second_order=False):
    """Return the outputs, the gradients of a random loss, and the running statistics."""
    inputs = {name: x for name, x in arguments.items() if name != "sizes" and x.requires_grad}
    leaves = inputs | {name.removeprefix("module."): weight for name, weight in model.named_parameters()}
    results = [gather_tensor(y) for y in list_outputs(model(**arguments))]
    generator = torch.Generator().manual_seed(0)
    loss = sum((y + torch.randn(y.shape, generator=generator).to(y)).square().sum() for y in results)
    if second_order:
        first_gradients = torch.autograd.grad(loss, list(leaves.values()), create_graph=True)
        loss = sum(gather_tensor(gradient).square().sum() for gradient in first_gradients)
    loss.backward()
    gradients = {name: gather_tensor(leaf.grad) for name, leaf in leaves.items()}
    return {"outputs": results, "gradients": gradients, "statistics": list(model.buffers())}


def assert_matches_unsharded(
    spec, axis=None, backend="torch", training=True, second_order=False, tolerance=1e-9, **options
):
    reference, arguments = create_model_and_arguments(spec, **options)
    model = copy.deepcopy(reference.train(training))
    model.backend = backend
    sharded = commutant.Sharded(model, get_mesh(), axis)
    actual = compute_results(sharded, shard_arguments(sharded, arguments), second_order)
    torch.testing.assert_close(
        actual, compute_results(reference, arguments, second_order), rtol=tolerance, atol=tolerance
    )
