import pytest
import torch

from commutant.knowledge import KnowledgeGraph, Triple, degree_scorer, rank, ranking


def create_random_triples(count, seed):
    indices = torch.randint(60, (count, 3), generator=torch.Generator().manual_seed(seed)).tolist()
    return [Triple(f"e{h % 12}", f"r{r % 3}", f"e{t % 12}") for h, r, t in indices]


@pytest.mark.parametrize("max_scores", [1, 1 << 18])
def test_ranks_match_a_count_for_each_triple(monkeypatch, max_scores):
    monkeypatch.setattr(ranking, "MAX_SCORES_PER_BATCH", max_scores)
    graph_triples, test_triples, filter_triples = (
        create_random_triples(40, 0),
        create_random_triples(90, 1),
        create_random_triples(20, 2),
    )
    graph = KnowledgeGraph.of(graph_triples, test_triples + filter_triples)
    scores = torch.randint(4, (12, 6, 12), generator=torch.Generator().manual_seed(3)).float()  # with ties
    queries, progress_counts = [], []

    def scorer(anchors, relations):
        queries.extend(zip(anchors.tolist(), relations.tolist(), strict=True))
        return scores[anchors, relations]

    result = rank(
        scorer, graph, graph.numbered(test_triples), graph.numbered(filter_triples), progress_counts.append
    )
    known_triples = set(map(tuple, graph.numbered(graph_triples + test_triples + filter_triples).tolist()))
    rows = graph.numbered(test_triples).tolist()
    tails = [
        1 + sum((h, r, e) not in known_triples and scores[h, r, e] >= scores[h, r, t] for e in range(12))
        for h, r, t in rows
    ]
    heads = [
        1
        + sum(
            (e, r, t) not in known_triples and scores[t, r + 3, e] >= scores[t, r + 3, h] for e in range(12)
        )
        for h, r, t in rows
    ]
    assert result.ranks.tolist() == [tails, heads]
    assert len(queries) == len(set(queries))
    assert sum(progress_counts) == 180


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_constant_scores_get_the_worst_rank(value):
    graph = KnowledgeGraph.of([Triple("a", "r", "b"), Triple("c", "r", "d")])
    result = rank(lambda anchors, _: torch.full((len(anchors), 4), value), graph, graph.facts)
    assert str(result) == "MRR 0.2500 Hits@10 1.0000"


def test_degree_baselines():
    graph = KnowledgeGraph.of([Triple("a", "r", "b"), Triple("a", "s", "c"), Triple("a", "s", "b")])
    anchors, relations = torch.tensor([0, 0]), torch.tensor([0, 2])
    assert degree_scorer(graph)(anchors, relations).tolist() == [[3, 2, 1]] * 2
    by_relation = degree_scorer(graph, by_relation=True)(anchors, relations)
    assert by_relation.argsort(descending=True).tolist() == [[1, 0, 2], [0, 1, 2]]
