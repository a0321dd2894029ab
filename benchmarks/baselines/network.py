"""A whole model from one baseline's layers: a sequence of `linear`, `relu` and `mlp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.baselines.weights import Baseline, Padding, Weights
from commutant import Linear, Model
from commutant_compiler.frontend.model import Node

VariantFactory = Callable[[Weights], dict[str, Baseline]]


def get_weights(model: Model, node: Node) -> Weights:
    assert node.basis is not None
    return Weights(node.basis.partitions, *_get_parameters(model, node))


def create_variants(model: Model, factory: VariantFactory, padded: bool) -> dict[str, Baseline]:
    """Each variant is `function(x, sizes, *parameters)`, with one variant for all layers that have it."""
    choices = [_create_node_variants(model, node, factory) for node in model.graph.nodes]
    if len(choices) == 1 and not padded:
        return choices[0]
    variants = {}
    for name in max(choices, key=len):
        layers = [choice.get(name) or choice["default"] for choice in choices]
        steps = [(layer.function, len(layer.parameters)) for layer in layers]
        parameters = tuple(parameter for layer in layers for parameter in layer.parameters)
        variants[name] = Baseline(partial(_apply_sequence, steps), parameters)
    return variants


def _get_parameters(model: Model, node: Node) -> tuple[Tensor, ...]:
    if isinstance(model, Linear):
        return tuple(model.parameters())
    return tuple(model.get_parameter(parameter.name) for parameter in node.parameters)


def _create_node_variants(model: Model, node: Node, factory: VariantFactory) -> dict[str, Baseline]:
    if node.kind == "linear":
        return factory(get_weights(model, node))
    return {
        "default": Baseline({"relu": _apply_relu, "mlp": _apply_mlp}[node.kind], _get_parameters(model, node))
    }


def _apply_sequence(
    steps: Sequence[tuple[Callable[..., Tensor], int]], x: Tensor, sizes: Tensor | None, *parameters: Tensor
) -> Tensor:
    padding = None
    if sizes is not None:
        # Each layer zeroes its output's padding, so only the model's input needs it done here.
        padding = Padding.from_sizes(x, sizes)
        x = torch.where(padding.mask, x, 0)
    for function, count in steps:
        x, parameters = function(x, padding, *parameters[:count]), parameters[count:]
    return x


def _apply_relu(x: Tensor, padding: Padding | None) -> Tensor:
    return x.relu_()


def _apply_mlp(
    x: Tensor, padding: Padding | None, weight: Tensor, bias: Tensor, *remaining: Tensor
) -> Tensor:
    x = torch.addmm(bias, x, weight)
    return _apply_mlp(x.relu_(), padding, *remaining) if remaining else x
