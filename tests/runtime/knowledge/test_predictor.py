import functools
import json

import pytest
import torch

import commutant
from commutant.execution.sparse import stages
from commutant.knowledge import KnowledgeError, KnowledgeGraph, LinkPredictor, Triple, answer, read_triples
from commutant.knowledge.training import compute_adversarial_loss, remove_triples, sample_negatives

GRAPH = KnowledgeGraph.of([Triple(f"e{i % 7}", f"r{i % 3}", f"e{i * i % 5}") for i in range(16)])
SPECS = pytest.mark.parametrize("spec", ["ultra", "isdea", "nbfnet"])


@SPECS
def test_the_specs_pass_their_check(spec):
    torch.manual_seed(0)
    report = commutant.check(commutant.compile(spec), examples=8, backends=["torch"])
    assert {"equivariance", "gradients"} <= {r.name for r in report.results if r.status == "passed"}


@SPECS
def test_staged_scores_are_the_logits(spec, monkeypatch):
    monkeypatch.setattr(stages, "CPU_ENTRIES", 1)
    torch.manual_seed(0)
    predictor = LinkPredictor.untrained(spec, GRAPH, "torch")
    queries = torch.tensor([3, 0, 6, 3, 1, 2, 5]), torch.tensor([4, 1, 0, 1, 5, 1, 2])
    expected = predictor.logits(GRAPH, *queries)
    torch.testing.assert_close(predictor.scores(GRAPH, *queries), expected, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_keeps_the_names_of_its_relations(tmp_path):
    predictor = LinkPredictor.untrained("nbfnet", GRAPH, "torch")
    predictor.save(tmp_path / "model.pth")
    loaded = LinkPredictor.load(tmp_path / "model.pth", "torch")
    assert loaded.relations == ("r0", "r1", "r2")
    query = torch.tensor([0]), torch.tensor([1])
    assert torch.equal(loaded.scores(GRAPH, *query), predictor.scores(GRAPH, *query))
    with pytest.raises(KnowledgeError, match="no weights for the relation 'new'"):
        loaded.scores(KnowledgeGraph.of([Triple("a", "new", "b")], (), loaded.relations), *query)


def test_incompatible_models_and_files_are_rejected(tmp_path):
    with pytest.raises(KnowledgeError, match="not a link predictor"):
        LinkPredictor.untrained("gcn", GRAPH)
    for content, message in [
        ({"model": {}}, "lacks"),
        ({"x": torch.ones(1)}, "it has x"),
        (GRAPH, "more than"),
    ]:
        torch.save(content, tmp_path / "other.pth")
        with pytest.raises(commutant.CheckpointError, match=message):
            LinkPredictor.load(tmp_path / "other.pth")


def test_removing_a_triple_removes_its_duplicates():
    graph = KnowledgeGraph.of([Triple(*triple) for triple in ("arb", "asb", "arb", "bra")])
    assert remove_triples(graph, graph.facts[:1]).facts.tolist() == [[0, 1, 1], [1, 0, 0]]


def test_negatives_are_never_known_answers():
    torch.manual_seed(0)
    negatives = sample_negatives(torch.tensor([[True, False, False], [True, True, True]]), 50)
    assert [set(row) for row in negatives.tolist()] == [{1, 2}, {0, 1, 2}]


def test_the_weights_of_negatives_have_no_gradient():
    negatives = torch.tensor([[0.0, 2.0]], requires_grad=True)
    compute_adversarial_loss(torch.zeros(1), negatives).backward()
    torch.testing.assert_close(negatives.grad, negatives.softmax(1) * negatives.sigmoid() / 2)


def test_logits_match_the_reference_implementation(shared):
    reference = json.loads((shared / "reference/ultra_logits.json").read_text())
    predictor = LinkPredictor.load(shared / "reference" / reference["checkpoint"], "torch")
    graph = KnowledgeGraph.of(read_triples(shared / reference["graph"]))
    for query in reference["queries"]:
        anchor = graph.entities.number(query["head"] or query["tail"])
        relation = graph.relations.number(query["relation"]) + (not query["head"]) * len(graph.relations)
        actual = predictor.scores(graph, torch.tensor([anchor]), torch.tensor([relation]))[0]
        expected = torch.tensor([query["logits"][name] for name in graph.entities])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "threshold"), [("ultra_3g", 0.8), ("ultraquery", 0)])
def test_both_checkpoints_answer_a_conjunction(shared, name, threshold):
    predictor = LinkPredictor.load(shared / f"reference/{name}.pth", "torch")
    assert predictor.threshold == threshold
    triples = read_triples(shared / "data/grail/fb237_v1_ind/train.txt")
    graph, genre = KnowledgeGraph.of(triples), "/film/film/genre"
    films = {}
    for head, relation, tail in triples:
        if relation == genre:
            films.setdefault(tail, set()).add(head)
    first, second = max(
        ((a, b) for a in films for b in films if a < b), key=lambda p: len(films[p[0]] & films[p[1]])
    )
    query = f"inverse {genre}({first}) and inverse {genre}({second})"
    members = answer(query, graph, functools.partial(predictor.project, graph))
    assert graph.entities[int(members.argmax())] in films[first] & films[second]
