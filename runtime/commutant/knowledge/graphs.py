"""A knowledge graph: its names, and its triples as indices."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from commutant.knowledge.triples import KnowledgeError, Triple
from commutant_compiler.spec.messages import format_names


class Names(Sequence[str]):
    """Distinct names, numbered in order of appearance."""

    def __init__(self, kind: str, names: Iterable[str]) -> None:
        self._kind, self._names = kind, list(dict.fromkeys(names))
        self._indices = {name: index for index, name in enumerate(self._names)}

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        return self._names[index]

    def __contains__(self, name: object) -> bool:
        return name in self._indices

    def number(self, name: str) -> int:
        if name not in self._indices:
            by_case = {known.casefold(): known for known in self._names}
            similar = [by_case[near] for near in difflib.get_close_matches(name.casefold(), by_case)]
            hint = f" Similar names: {format_names(similar)}." if similar else ""
            raise KnowledgeError(f"the graph has no {self._kind} {name!r}.{hint}")
        return self._indices[name]


@dataclass(frozen=True, eq=False)
class KnowledgeGraph:
    entities: Names
    relations: Names
    facts: torch.Tensor  # [triples, 3]: the indices of head, relation and tail

    @staticmethod
    def of(
        facts: Sequence[Triple], mentioned: Sequence[Triple] = (), first_relations: Sequence[str] = ()
    ) -> KnowledgeGraph:
        """Build the graph of `facts`. Names that occur only in the other arguments get no edges."""
        triples = list(itertools.chain(facts, mentioned))
        entities = Names("entity", (name for head, _, tail in triples for name in (head, tail)))
        relations = Names("relation", [*first_relations, *(relation for _, relation, _ in triples)])
        return KnowledgeGraph(entities, relations, _index_triples(entities, relations, facts))

    def covers(self, triple: Triple) -> bool:
        head, relation, tail = triple
        return head in self.entities and relation in self.relations and tail in self.entities

    def numbered(self, triples: Iterable[Triple]) -> torch.Tensor:
        return _index_triples(self.entities, self.relations, triples)


def _index_triples(entities: Names, relations: Names, triples: Iterable[Triple]) -> torch.Tensor:
    rows = [(entities.number(h), relations.number(r), entities.number(t)) for h, r, t in triples]
    return torch.tensor(rows, dtype=torch.int64).view(-1, 3)
