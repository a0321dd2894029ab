import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commutant.knowledge import KnowledgeError, KnowledgeGraph, Triple, answer, parse_query
from commutant.knowledge.queries import And, Entity, Follow, Not, Or


def test_not_binds_before_and_and_and_before_or():
    a, b, c = map(Entity, "abc")
    assert parse_query("a OR not r(b) and inverse /s/t.u((c))") == Or(
        (a, And((Not(Follow("r", b)), Follow("/s/t.u", c, inverse=True))))
    )


@given(st.text(), st.sampled_from("\"'"))
def test_any_name_can_be_quoted(name, quote):
    quoted = quote + name.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote
    assert parse_query(f"{quoted}({quoted})") == Follow(name, Entity(name))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a name"),
        ("r(New York)", "quotation marks.*found 'York'"),
        ("r(a", "found the end"),
        ('r("a)', "never closed"),
        ("inverse r", r"expected '\('"),
        ("(" * 5000, "past the limit"),
    ],
)
def test_syntax_errors_name_the_cause(text, message):
    with pytest.raises(KnowledgeError, match=message):
        parse_query(text)


def test_fuzzy_logic():
    graph = KnowledgeGraph.of([Triple("a", "r", "b"), Triple("b", "s", "c")])
    matrices = torch.rand(4, 3, 3, generator=torch.Generator().manual_seed(0)) / 3
    actual = answer("r(a) or s(r(b)) and not inverse s(c)", graph, lambda members, k: members @ matrices[k])
    p, q = matrices[0, 0], matrices[0, 1] @ matrices[1] * (1 - matrices[3, 2])
    torch.testing.assert_close(actual, p + q - p * q)
