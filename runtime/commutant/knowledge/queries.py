"""Logical queries over fuzzy sets of entities, as in UltraQuery.

    query      = part {"or" part}
    part       = term {"and" term}
    term       = "not" term | "(" query ")" | entity | ["inverse"] relation "(" query ")"

A name is a bare word, or any text in quotation marks, where a backslash escapes the next character.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from commutant.knowledge.graphs import KnowledgeGraph
from commutant.knowledge.triples import KnowledgeError

KEYWORDS = ("and", "or", "not", "inverse")
MAX_DEPTH = 100
TOKEN = re.compile(
    r"""(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|[()]|[^\s()"'][^\s()]*|(?P<unclosed>["'])""",
    re.DOTALL,
)


@dataclass(frozen=True)
class Entity:
    name: str


@dataclass(frozen=True)
class Follow:
    """The tails of the relation from these heads or, if `inverse`, the heads from these tails."""

    relation: str
    source: Query
    inverse: bool = False


@dataclass(frozen=True)
class Not:
    query: Query


@dataclass(frozen=True)
class And:
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Or:
    queries: tuple[Query, ...]


Query = Entity | Follow | Not | And | Or
# From a fuzzy set [entities] and a directed relation to the fuzzy set that the relation leads to.
Projection = Callable[[torch.Tensor, int], torch.Tensor]


def answer(query: Query | str, graph: KnowledgeGraph, project: Projection) -> torch.Tensor:
    """Each entity's membership of the answer set, from 0 to 1."""

    def evaluate_query(part: Query) -> torch.Tensor:
        match part:
            case Entity(name):
                return (torch.arange(len(graph.entities)) == graph.entities.number(name)).float()
            case Follow(relation, source, inverse):
                directed = graph.relations.number(relation) + inverse * len(graph.relations)
                return project(evaluate_query(source), directed)
            case Not(inner):
                return 1 - evaluate_query(inner)
            case And(parts):
                return functools.reduce(torch.mul, map(evaluate_query, parts))
            case Or(parts):
                return functools.reduce(lambda p, q: p + q - p * q, map(evaluate_query, parts))
        raise TypeError(f"{part!r} is not a query")

    return evaluate_query(parse_query(query) if isinstance(query, str) else query)


def parse_query(text: str) -> Query:
    parser = _Parser(text)
    query = parser.parse_disjunction(0)
    parser.expect("end", "'and', 'or' or the end (put a name that has spaces in quotation marks)")
    return query


@dataclass(frozen=True)
class _Token:
    kind: str  # a keyword, a bracket, "name" or "end"
    text: str
    position: int


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        tokens = [*map(self._create_token, TOKEN.finditer(text)), _Token("end", "", len(text))]
        self._remaining = tokens[::-1]

    def _create_token(self, found: re.Match[str]) -> _Token:
        word = found.group()
        if found["unclosed"]:
            raise self._create_error(found.start(), "this quotation mark is never closed")
        if found["quoted"]:
            return _Token("name", re.sub(r"\\(.)", r"\1", word[1:-1], flags=re.DOTALL), found.start())
        return _Token(word.lower() if word.lower() in (*KEYWORDS, "(", ")") else "name", word, found.start())

    def _create_error(self, position: int, cause: str) -> KnowledgeError:
        return KnowledgeError(f"bad query: {cause}\n  {self._text}\n  {' ' * position}^")

    def _accept(self, kind: str) -> bool:
        found = self._remaining[-1].kind == kind
        if found:
            self._remaining.pop()
        return found

    def expect(self, kind: str, expected: str) -> str:
        token = self._remaining[-1]
        if not self._accept(kind):
            found = "the end" if token.kind == "end" else repr(token.text)
            raise self._create_error(token.position, f"expected {expected}, but found {found}")
        return token.text

    def parse_disjunction(self, depth: int) -> Query:
        parts = [self._parse_conjunction(depth)]
        while self._accept("or"):
            parts.append(self._parse_conjunction(depth))
        return Or(tuple(parts)) if len(parts) > 1 else parts[0]

    def _parse_conjunction(self, depth: int) -> Query:
        terms = [self._parse_term(depth)]
        while self._accept("and"):
            terms.append(self._parse_term(depth))
        return And(tuple(terms)) if len(terms) > 1 else terms[0]

    def _parse_term(self, depth: int) -> Query:
        if depth > MAX_DEPTH:
            raise self._create_error(
                self._remaining[-1].position, f"it is nested past the limit of {MAX_DEPTH} levels"
            )
        if self._accept("not"):
            return Not(self._parse_term(depth + 1))
        if self._remaining[-1].kind == "(":
            return self._parse_parenthesized(depth)
        inverse = self._accept("inverse")
        name = self.expect("name", "a relation" if inverse else "a name, 'not' or '('")
        if inverse or self._remaining[-1].kind == "(":
            return Follow(name, self._parse_parenthesized(depth), inverse)
        return Entity(name)

    def _parse_parenthesized(self, depth: int) -> Query:
        self.expect("(", "'('")
        query = self.parse_disjunction(depth + 1)
        self.expect(")", "'and', 'or' or ')' (put a name that has spaces in quotation marks)")
        return query
