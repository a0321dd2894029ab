"""Filtered ranking.

A query is an anchor entity and a directed relation: `r` asks for tails, and `r + relations` for heads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from commutant.knowledge.graphs import KnowledgeGraph

# From anchors [queries] and directed relations [queries] to scores [queries, entities].
Scorer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
MAX_SCORES_PER_BATCH = 1 << 18


def add_inverse_queries(triples: torch.Tensor, relations: int) -> torch.Tensor:
    """Rows (anchor, directed relation, answer): the triples, then their inverses."""
    heads, types, tails = triples.unbind(1)
    return torch.cat([triples, torch.stack([tails, types + relations, heads], 1)])


class Answers:
    """The known answers to every query."""

    def __init__(self, graph: KnowledgeGraph, known: torch.Tensor) -> None:
        self._entities = len(graph.entities)
        anchors, relations, answers = add_inverse_queries(known, len(graph.relations)).unbind(1)
        self._keys, order = (relations * self._entities + anchors).sort()
        self._answers = answers[order]

    def mask(self, anchors: torch.Tensor, relations: torch.Tensor) -> torch.Tensor:
        """[queries, entities]: whether the entity is a known answer."""
        keys = relations * self._entities + anchors
        starts = torch.searchsorted(self._keys, keys)
        counts = torch.searchsorted(self._keys, keys, right=True) - starts
        query_indices = torch.repeat_interleave(counts)
        positions = torch.arange(len(query_indices)) + (starts - counts.cumsum(0) + counts)[query_indices]
        mask = torch.zeros(len(keys), self._entities, dtype=torch.bool)
        mask[query_indices, self._answers[positions]] = True
        return mask


@dataclass(frozen=True, eq=False)
class Ranking:
    ranks: torch.Tensor  # [2, triples]: of each tail, then of each head; 1 is best

    @property
    def mrr(self) -> float:
        return float(self.ranks.double().reciprocal().mean())

    def hits(self, k: int) -> float:
        return float((self.ranks <= k).double().mean())

    def __str__(self) -> str:
        return f"MRR {self.mrr:.4f} Hits@10 {self.hits(10):.4f}"


@torch.no_grad()
def rank(
    scorer: Scorer,
    graph: KnowledgeGraph,
    triples: torch.Tensor,
    known: torch.Tensor | None = None,
    advance: Callable[[int], object] = lambda ranked: None,
) -> Ranking:
    """Rank each triple's tail, and its head, among all entities.

    Other true answers are filtered: those in the graph, in `triples` and in `known`. Ties and NaN count
    against the target. `advance` is called with each increment of the 2 * len(triples) computed ranks.
    """
    entities, relations = len(graph.entities), len(graph.relations)
    answers = Answers(graph, torch.cat([graph.facts, triples, *(() if known is None else (known,))]))
    anchors, directed, targets = add_inverse_queries(triples, relations).unbind(1)
    # Each query is scored once, in a batch with the others of its relation.
    keys, order = ((directed % relations * 2 + directed // relations) * entities + anchors).sort()
    _, query_indices, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    first_indices = order[counts.cumsum(0) - counts]

    ranks = torch.empty_like(targets)
    size, ranked_count = max(MAX_SCORES_PER_BATCH // max(entities, 1), 16), 0
    for start in range(0, len(first_indices), size):
        batch = first_indices[start : start + size]
        scores = scorer(anchors[batch], directed[batch]).cpu()
        candidates = ~answers.mask(anchors[batch], directed[batch])
        count = int(counts[start : start + size].sum())
        for positions in torch.arange(ranked_count, ranked_count + count).split(size):
            rows, selected = query_indices[positions] - start, order[positions]
            is_lower = scores[rows] < scores[rows, targets[selected], None]
            ranks[selected] = 1 + (candidates[rows] & ~is_lower).sum(1)
        ranked_count += count
        advance(count)
    return Ranking(ranks.view(2, -1))


def degree_scorer(graph: KnowledgeGraph, by_relation: bool = False) -> Scorer:
    """A baseline that ignores the anchor: an entity's degree.

    With `by_relation`, how often it answers the directed relation comes first, and degree breaks ties.
    """
    entities = len(graph.entities)
    _, directed, answers = add_inverse_queries(graph.facts, len(graph.relations)).unbind(1)
    degrees = answers.bincount(minlength=entities)

    def scores(anchors: torch.Tensor, relations: torch.Tensor) -> torch.Tensor:
        if not by_relation:
            return degrees.expand(len(anchors), -1)
        distinct, rows = relations.unique(return_inverse=True)
        counts = torch.stack([answers[directed == k].bincount(minlength=entities) for k in distinct])
        return (counts * (len(answers) + 1) + degrees)[rows]

    return scores
