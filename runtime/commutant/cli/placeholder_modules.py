"""The command line cannot be given a user's modules, so it substitutes placeholder modules."""

from __future__ import annotations

import torch
import typer
from torch import nn

from commutant.nn.model import Model
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.layers.dense.module import Module


class PlaceholderModule(nn.ModuleDict):
    """A dense layer and tanh on the channels, for each width at which the spec uses the module."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self[str(x.shape[-1])](x).tanh()


def create_model_with_placeholders(graph: ModelGraph) -> Model:
    modules: dict[str, PlaceholderModule] = {}
    for node in graph.nodes:
        if isinstance(node.layer, Module):
            width = node.inputs[0].type.channels
            modules.setdefault(node.layer.use, PlaceholderModule())[str(width)] = nn.Linear(
                width, node.type.channels
            )
    for name in modules:
        typer.echo(
            f"note: a dense layer and tanh stand in for the module {name!r}. "
            "To use your own, call commutant.compile(spec, modules=...) from Python.",
            err=True,
        )
    return Model(graph, modules=modules)
