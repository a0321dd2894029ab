"""A graph whose nodes have attributes and labels."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from column_features import Encoding, create_encoding, encode_features
from csv_table import DataError, format_names
from table_columns import CATEGORICAL, ORDERED, Column
from torch import Tensor

from commutant_compiler.delimited import normalize_name

UNLABELLED = -1


@dataclass(frozen=True)
class Graph:
    path: Path  # of the nodes
    ids: list[str]
    columns: list[Column]
    edges: Tensor  # [2, edges], as the file lists them
    labels: Tensor  # [nodes]: an index into `classes`, or UNLABELLED
    classes: tuple[str, ...]
    splits: dict[str, Tensor]  # the labelled nodes of "train", "val" and "test"; empty if the files give none
    notes: tuple[str, ...] = ()

    @property
    def kinds(self) -> list[str]:
        return [column.kind for column in self.columns]

    def values(self) -> Tensor:
        """[nodes, columns] in float64, NaN where missing. Two values compare exactly as their cells do."""
        stacked = np.array([column.values for column in self.columns]).reshape(-1, len(self.ids))
        return torch.from_numpy(stacked.T.copy())

    def encodings(self) -> list[Encoding]:
        return list(map(create_encoding, self.columns))

    def features(self, encodings: list[Encoding] | None = None) -> Tensor:
        """[nodes, features] in float32, for a model that reads raw numbers. A trained model needs the
        `encodings` of the graph that it was trained on."""
        columns = self.columns if encodings is None else self._match_columns(encodings)
        parts = [np.empty((len(self.ids), 0)), *map(encode_features, columns, encodings or self.encodings())]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def _match_columns(self, encodings: list[Encoding]) -> list[Column]:
        """Matched by name, and those of one name in their order."""
        actual, expected = (
            [normalize_name(column.name) for column in self.columns],
            [each["column"] for each in encodings],
        )
        if mismatched := (Counter(actual) - Counter(expected)) | (Counter(expected) - Counter(actual)):
            raise DataError(
                f"the model was trained on other columns than {self.path} has: "
                f"they differ in {format_names(sorted(mismatched), 5)}"
            )
        indices = np.argsort(actual, kind="stable")[np.argsort(np.argsort(expected, kind="stable"))]
        return [self.columns[index] for index in indices]

    def undirected_edges(self) -> Tensor:
        """Each edge once in each direction, without loops."""
        source, target = self.edges[:, self.edges[0] != self.edges[1]]
        nodes = len(self.ids)
        pairs = torch.cat([source * nodes + target, target * nodes + source]).unique()
        return torch.stack([pairs // nodes, pairs % nodes])

    def split(self, seed: int) -> dict[str, Tensor]:
        """The files' splits, or else 60%, 20% and 20% of each class at random."""
        if not self.classes:
            raise DataError(f"{self.path} has no labels; name their column with --label-column")
        if self.splits:
            return self.splits
        order = torch.randperm(len(self.ids), generator=torch.Generator().manual_seed(seed))
        members = [order[self.labels[order] == label] for label in range(len(self.classes))]
        parts = [nodes.tensor_split([round(len(nodes) * end) for end in (0.6, 0.8)]) for nodes in members]
        return dict(zip(("train", "val", "test"), map(torch.cat, zip(*parts, strict=True)), strict=True))

    def describe(self) -> str:
        lines = [f"{self.path}: {len(self.ids):,} nodes, {self.edges.shape[1]:,} edges"]
        if isolated := len(self.ids) - len(self.edges.unique()):
            lines.append(f"nodes without an edge: {isolated:,}")
        for kind in (ORDERED, CATEGORICAL):
            if names := [_describe_column(column) for column in self.columns if column.kind == kind]:
                lines.append(f"{kind}: {format_names(names, 30 if len(names) <= 30 else 4)}")
        if self.classes:
            counts = self.labels[self.labels != UNLABELLED].bincount().tolist()
            sizes = [f"{name} ({count:,})" for name, count in zip(self.classes, counts, strict=True)]
            lines.append(f"classes: {format_names(sizes)}")
            if unlabelled := len(self.ids) - sum(counts):
                lines.append(f"nodes without a label: {unlabelled:,}")
        if self.splits:
            lines.append(
                "splits: " + format_names([f"{name} {len(part):,}" for name, part in self.splits.items()])
            )
        return "\n  ".join([*lines, *self.notes])


def _describe_column(column: Column) -> str:
    missing = int(np.isnan(column.values).sum())
    note = "as ranks" if column.origin is None else "less its least value" * bool(column.origin)
    details = [note, f"{len(column.categories):,} values" * bool(column.categories)]
    summary = ", ".join(filter(None, [*details, f"{missing:,} missing" * bool(missing)]))
    return f"{column.name} ({summary})" if summary else column.name
