"""A model that answers queries about a knowledge graph."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

import torch

from commutant import checkpoints
from commutant.execution.sparse.stages import call_in_stages
from commutant.knowledge.graphs import KnowledgeGraph
from commutant.knowledge.triples import KnowledgeError
from commutant.knowledge.ultra import import_ultra
from commutant.nn.model import Model, compile
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.spec.document import Source
from commutant_compiler.types.groups import Finite
from commutant_compiler.types.index_sets import get_edge_inputs
from commutant_compiler.types.tensors import TensorType

# A model that was trained on single anchors is inaccurate on a fuzzy set with many low memberships.
SINGLE_ANCHOR_THRESHOLD = 0.8
ZIP_SIGNATURE = b"PK\x03\x04"


@dataclass(frozen=True, eq=False)
class LinkPredictor:
    """A model with the inputs and output of `ultra`, `isdea` or `nbfnet`.

    `relations` are the names that it has weights for, if any. In a logical query, memberships up to
    `threshold` count as zero before a relation is followed.
    """

    model: Model
    relations: tuple[str, ...] = ()
    threshold: float = SINGLE_ANCHOR_THRESHOLD

    def __post_init__(self) -> None:
        factor = self.model.graph.group[_find_relation_axis(self.model.graph)]
        expected = factor.size if isinstance(factor, Finite) else 0
        if len(set(self.relations)) != expected:
            raise KnowledgeError(
                f"the model has weights for {expected} relations, but {len(self.relations)} names are given"
            )

    @staticmethod
    def untrained(spec: Source, graph: KnowledgeGraph, backend: str = "auto") -> LinkPredictor:
        """A new model. If the spec's relations are `trivial`, they become those of this graph."""
        built = build_graph(spec)
        axis, data = _find_relation_axis(built), built.spec
        factor = built.group[axis]
        if not isinstance(factor, Finite):
            return LinkPredictor(Model(built, backend))
        if factor.kind == "trivial":
            data["group"][axis] = {"trivial": len(graph.relations)}
        return LinkPredictor(compile(data, backend), tuple(graph.relations))

    @staticmethod
    def load(path: str | os.PathLike[str], backend: str = "auto") -> LinkPredictor:
        """Read what `save` wrote, or a checkpoint of ULTRA's authors."""
        with open(path, "rb") as file:
            is_torch_file = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
        if is_torch_file:
            model, on_queries = import_ultra(path, backend)
            return LinkPredictor(model, threshold=0.0 if on_queries else SINGLE_ANCHOR_THRESHOLD)
        model, notes = checkpoints.load(path, backend), checkpoints.read_notes(path)
        try:
            relations = tuple(map(str, json.loads(notes.get("relations", "[]"))))
            threshold = float(notes.get("threshold", SINGLE_ANCHOR_THRESHOLD))
        except (ValueError, TypeError):
            raise checkpoints.CheckpointError(f"{path} is damaged: its notes cannot be read") from None
        return LinkPredictor(model, relations, threshold)

    def save(self, path: str | os.PathLike[str]) -> None:
        notes = {"relations": json.dumps(self.relations), "threshold": str(self.threshold)}
        checkpoints.save(self.model, path, notes)

    def logits(
        self,
        graph: KnowledgeGraph,
        anchors: torch.Tensor,
        relations: torch.Tensor,
        replica: torch.nn.Module | None = None,
    ) -> torch.Tensor:
        """[queries, entities], with gradients. The inverse of `r` is `r + len(graph.relations)`.

        A `replica` that wraps the model, as DDP does, is called instead.
        """
        return (replica or self.model)(**self._create_link_inputs(graph, anchors, relations))[..., 0]

    def scores(self, graph: KnowledgeGraph, anchors: torch.Tensor, relations: torch.Tensor) -> torch.Tensor:
        """The same logits in evaluation mode, for many queries and without gradients."""
        return self._evaluate(self._create_link_inputs(graph, anchors, relations))

    def project(self, graph: KnowledgeGraph, members: torch.Tensor, relation: int) -> torch.Tensor:
        """The fuzzy set that a directed relation leads to from this one."""
        memberships, relations = members.where(members > self.threshold, 0)[None], torch.tensor([relation])
        return (
            self._evaluate(self._create_inputs(graph, memberships, relations, relations))[0]
            .sigmoid()
            .to(members.device)
        )

    def _evaluate(self, inputs: dict[str, Any]) -> torch.Tensor:
        if self.model.training:
            self.model.eval()
        return call_in_stages(self.model, "context" if "context" in inputs else "relation", **inputs)[..., 0]

    def _create_link_inputs(
        self, graph: KnowledgeGraph, anchors: torch.Tensor, relations: torch.Tensor
    ) -> dict[str, Any]:
        memberships = _encode_one_hot(anchors, len(graph.entities))
        return self._create_inputs(graph, memberships, relations, relations % len(graph.relations))

    def _create_inputs(
        self,
        graph: KnowledgeGraph,
        memberships: torch.Tensor,
        relations: torch.Tensor,
        contexts: torch.Tensor,
    ) -> dict[str, Any]:
        if self.relations and tuple(graph.relations) != self.relations:
            unknown = [name for name in graph.relations if name not in self.relations]
            raise KnowledgeError(
                f"the model has no weights for the relation {unknown[0]!r}; `ultra` and `isdea` need none"
                if unknown
                else "number the relations as the model does, with first_relations=predictor.relations"
            )
        weight, count = next(self.model.parameters()), len(graph.relations)
        facts = graph.facts.to(weight.device).T
        inputs = {
            "edge_index": facts[::2],
            "edge_type": facts[1],
            "anchor": memberships[..., None].to(weight),
        }
        for name, directed in (("relation", relations), ("context", contexts)):
            if name in self.model.graph.inputs:
                inputs[name] = (
                    _encode_one_hot(directed, 2 * count).view(-1, 2, count).mT.to(weight).contiguous()
                )
        return inputs


def _encode_one_hot(indices: torch.Tensor, size: int) -> torch.Tensor:
    return torch.zeros(len(indices), size, device=indices.device).scatter_(1, indices[:, None], 1.0)


def _find_relation_axis(graph: ModelGraph) -> str:
    """Return the relation axis. Raise KnowledgeError if the model is not a link predictor."""
    for name, edges in get_edge_inputs(graph.group).items():
        entities, relations = TensorType(edges.ends[:1], 1), TensorType(edges.ends[2:], 2)
        expected = {name: TensorType((name,), 1), "anchor": entities, "relation": relations}
        if (
            relations.axes
            and not edges.valued
            and graph.inputs in (expected, expected | {"context": relations})
            and list(graph.outputs.values()) == [entities]
        ):
            return relations.axes[0]
    raise KnowledgeError(
        "the model is not a link predictor. It needs a sparse input over [n, n, r] with no channels, "
        "'anchor' over [n] with 1 channel, 'relation' over [r] with 2, and one output over [n] with 1"
    )
