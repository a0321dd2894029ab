"""Training a link predictor on a graph's own triples."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from commutant.knowledge.graphs import KnowledgeGraph
from commutant.knowledge.predictor import LinkPredictor
from commutant.knowledge.ranking import Answers, add_inverse_queries


def sample_negatives(known: torch.Tensor, count: int) -> torch.Tensor:
    """[queries, count]: entities sampled uniformly, with replacement, from those outside `known`.

    A query that every entity answers gets any of them.
    """
    return torch.multinomial((~known | known.all(1, keepdim=True)).float(), count, replacement=True)


def compute_adversarial_loss(positives: torch.Tensor, negatives: torch.Tensor) -> torch.Tensor:
    """Binary cross-entropy of logits [queries] and [queries, count]; hard negatives weigh most."""
    weights = negatives.detach().softmax(1)
    return (functional.softplus(-positives) + (weights * functional.softplus(negatives)).sum(1)).mean() / 2


def remove_triples(graph: KnowledgeGraph, triples: torch.Tensor) -> KnowledgeGraph:
    """The graph without any copy of these triples."""
    same_head = torch.isin(graph.facts[:, 0], triples[:, 0])
    kept = ~same_head
    kept[same_head] = ~(graph.facts[same_head, None] == triples).all(2).any(1)
    return dataclasses.replace(graph, facts=graph.facts[kept])


def training_steps(
    predictor: LinkPredictor,
    graph: KnowledgeGraph,
    optimizer: torch.optim.Optimizer,
    batch_size: int = 8,
    negatives: int = 256,
    replica: torch.nn.Module | None = None,
    get_local_shard: Callable[[torch.Tensor], tuple[torch.Tensor, float]] = lambda rows: (rows, 1.0),
) -> Iterator[float]:
    """Run training steps indefinitely, and yield each one's loss.

    A step removes a batch of triples from the graph, and predicts the tails of half and the other heads.
    For data parallelism, `replica` wraps the model, and `get_local_shard` returns this rank's rows of a
    batch and the weight of their loss.
    """
    if not len(graph.facts):
        raise ValueError("the graph has no facts to train on")
    answers = Answers(graph, graph.facts)
    while True:
        for batch in graph.facts[torch.randperm(len(graph.facts))].split(batch_size):
            predictor.model.train()
            rows = torch.arange(len(batch))
            is_inverse = (rows + torch.randint(2, ())) % 2
            queries = add_inverse_queries(batch, len(graph.relations))[rows + len(batch) * is_inverse]
            anchors, relations, targets = queries.unbind(1)
            negative_entities = sample_negatives(answers.mask(anchors, relations), negatives)
            local_rows, weight = get_local_shard(rows)
            logits = predictor.logits(
                remove_triples(graph, batch), anchors[local_rows], relations[local_rows], replica
            )
            rows = rows[: len(local_rows)]
            loss = weight * compute_adversarial_loss(
                logits[rows, targets[local_rows]], logits[rows[:, None], negative_entities[local_rows]]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()
