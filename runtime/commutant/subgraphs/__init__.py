"""Finding the subgraphs that a spec's `families` declare, and the tables of the maps between them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from commutant.jit.execution_plans import build_execution_plan
from commutant.subgraphs.search import TooManySubgraphs
from commutant.subgraphs.transform import SubgraphTransform
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.spec.document import Source

if TYPE_CHECKING:
    from commutant.nn.model import Model

__all__ = ["FindSubgraphs", "TooManySubgraphs"]


class FindSubgraphs(SubgraphTransform):
    """The transform of a model, or of a spec."""

    def __init__(self, model: Model | Source) -> None:
        super().__init__(
            build_execution_plan(model.graph if isinstance(model, torch.nn.Module) else build_graph(model))
        )
