"""A built-in spec as a model under test, and a reference with the same weights on the torch backend."""

import copy
import functools

import pytest
import torch
from torch.utils import _pytree as pytree

from commutant_compiler.frontend.build import build_graph
from commutant_compiler.types.index_sets import get_declared_group
from tests.builtin_specs import SPECS, create_example_arguments, create_seeded_model, list_outputs

LONG_KERNEL_SPECS = ["ign", "ordered_sets"]


def parametrize_specs(*quick, specs=SPECS, kernels=()):
    """Run a test on every spec. If some are named as `quick`, the others are marked `long`.

    `auto` builds no kernels here, so the specs in `kernels` also run on Numba's, and more in the long mode.
    """
    long = [pytest.mark.long]
    cases = [pytest.param(n, "auto", marks=long if quick and n not in quick else [], id=n) for n in specs]
    for name in (*kernels, *(LONG_KERNEL_SPECS if kernels else ())):
        cases.append(pytest.param(name, "numba", marks=[] if name in kernels else long, id=f"{name}-numba"))
    return pytest.mark.parametrize(("spec", "backend"), cases)


def _override_options(data, options):
    if isinstance(data, dict):
        return {key: options.get(key, _override_options(value, options)) for key, value in data.items()}
    return [_override_options(entry, options) for entry in data] if isinstance(data, list) else data


@functools.cache
def _create_base_model(spec, **options):
    model = create_seeded_model(_override_options(build_graph(spec).spec, options), "torch").eval()
    with torch.no_grad():
        for parameter in model.parameters():  # a bias of zero would hide a missing bias term
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def create_model_pair(spec, backend, dtype=torch.float64, **options):
    """Return the model and its torch reference in eval mode. `options` override spec keys at any depth.

    A `repeat` has one iteration, since more iterations run the same code.
    """
    model, reference = (
        copy.deepcopy(_create_base_model(spec, **{"times": 1} | options)).to(dtype) for _ in range(2)
    )
    model.backend = backend
    return model, reference


def create_arguments(model, size=5, batch=2, **options):
    """The first axis is the longest, so that no two can be confused. Floating-point inputs need gradients."""
    options = dict.fromkeys(get_declared_group(model.graph.group).axes[1:], size // 2 + 1) | options
    dtype = next(model.parameters()).dtype
    arguments = create_example_arguments(model, size, batch, dtype=dtype, **{"padded": True} | options)
    return map_tensors(lambda x: x.requires_grad_(x.is_floating_point()), arguments)


def map_tensors(function, arguments):
    return pytree.tree_map_only(torch.Tensor, function, arguments)


def select_float_arguments(arguments):
    return {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}


def compute_loss(result):
    """Its first and second derivatives differ from entry to entry."""
    return sum(
        (y.flatten() + torch.arange(y.numel(), device=y.device)).sin().sum() for y in list_outputs(result)
    )


def run_forward_backward(model, arguments, call=None, loss_function=compute_loss):
    """The outputs, and the gradients of the inputs and of the weights."""
    result = (model if call is None else call)(**arguments)
    leaves = [*select_float_arguments(arguments).values(), *model.parameters()]
    return list_outputs(result), torch.autograd.grad(loss_function(result), leaves, materialize_grads=True)


def assert_close_to_scale(actual, expected, tolerance=1e-9):
    """Each part must be within `tolerance` of its largest entry, which must not be zero."""
    for actual_part, expected_part in zip(actual, expected, strict=True):
        actual_part, expected_part = pytree.tree_leaves(actual_part), pytree.tree_leaves(expected_part)
        scale = max(x.abs().max().item() for x in expected_part if x.numel())
        assert scale > 0
        torch.testing.assert_close(actual_part, expected_part, rtol=0, atol=tolerance * scale)
