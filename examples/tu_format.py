"""Graph data sets in the TU format (https://chrsmrrs.github.io/datasets/docs/format/), as padded batches."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from commutant_compiler.delimited import DataError, is_integer, parse_rows, read_text

# A batch holds n * n entries for each graph, so larger graphs need a sparse model.
MAX_NODES = 1000


@dataclass(frozen=True)
class Graphs:
    """Each graph is a tensor [n, n, channels] of zeros and ones.

    Channel 0 is the adjacency matrix. One channel follows for each edge label, and then one for each node
    label, on the diagonal. Each column of a label file has its own channels.
    """

    ones: list[Tensor]  # for each graph, the (row, column, channel) of each 1
    sizes: Tensor
    labels: Tensor  # numbered from 0
    channels: int

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """These graphs padded to the largest of them, their sizes and their labels."""
        sizes = self.sizes[list(indices)]
        n = int(sizes.max())
        x = torch.zeros(len(indices), n, n, self.channels)
        for padded, index in zip(x, indices, strict=True):
            padded[self.ones[index].unbind(1)] = 1
        return x, sizes, self.labels[list(indices)]


def read_graphs(directory: Path) -> Graphs:
    """Read NAME_A, NAME_graph_indicator, NAME_graph_labels and, if present, the node and edge labels."""
    if not directory.is_dir():
        raise DataError(f"{directory} is not a directory")
    labels = _read_integers(directory, "graph_labels")[:, 0]
    graph_of = _read_integers(directory, "graph_indicator", maximum=len(labels))[:, 0] - 1
    edges = _read_integers(directory, "A", column_count=2, maximum=len(graph_of)) - 1
    for first, second in edges[graph_of[edges[:, 0]] != graph_of[edges[:, 1]]] + 1:
        raise DataError(f"{directory}: the edge {first}, {second} joins nodes of two graphs")
    sizes = np.bincount(graph_of, minlength=len(labels))
    if sizes.max() > MAX_NODES:
        raise DataError(
            f"{directory}: graph {sizes.argmax() + 1} has {sizes.max()} nodes; the limit is {MAX_NODES}"
        )

    ones, channels = [np.column_stack([edges, np.zeros(len(edges), dtype=int)])], 1
    diagonal = np.arange(len(graph_of))[:, None].repeat(2, axis=1)
    for part, coordinates in (("edge_labels", edges), ("node_labels", diagonal)):
        if _find_files(directory, part):
            for column in _read_integers(directory, part, column_count=None, row_count=len(coordinates)).T:
                kinds, indices = np.unique(column, return_inverse=True)
                ones.append(np.column_stack([coordinates, channels + indices]))
                channels += len(kinds)
    distinct = np.unique(np.concatenate(ones), axis=0)
    classes = np.unique(labels, return_inverse=True)[1]
    return Graphs(
        _split_by_graph(distinct, graph_of, sizes), torch.tensor(sizes), torch.tensor(classes), channels
    )


def _split_by_graph(ones: np.ndarray, graph_of: np.ndarray, sizes: np.ndarray) -> list[Tensor]:
    """Split the entries by graph, and number the nodes of each graph from 0."""
    position = np.argsort(np.argsort(graph_of, kind="stable")) - (sizes.cumsum() - sizes)[graph_of]
    owners = graph_of[ones[:, 0]]
    local = np.column_stack([position[ones[:, :2]], ones[:, 2]])[np.argsort(owners, kind="stable")]
    return list(torch.tensor(local).split(np.bincount(owners, minlength=len(sizes)).tolist()))


def _find_files(directory: Path, part: str) -> list[Path]:
    pattern = re.compile(rf"[^.].*_{part}\.txt(\.gz)?", re.IGNORECASE)
    return sorted(path for path in directory.iterdir() if pattern.fullmatch(path.name))


def _read_integers(
    directory: Path,
    part: str,
    column_count: int | None = 1,
    row_count: int | None = None,
    maximum: int | None = None,
) -> np.ndarray:
    """Read integers, from 1 to `maximum` if given. If `column_count` is None, the first row sets it."""
    paths = _find_files(directory, part)
    if len(paths) != 1:
        found = ", ".join(path.name for path in paths) or "none"
        raise DataError(
            f"{directory}: expected one file NAME_{part}.txt or NAME_{part}.txt.gz, found {found}"
        )
    (path,) = paths
    table = []
    for line_number, row in parse_rows(
        path, re.sub(r"[ \t]*#(?!N/A|[A-Z/0]+[!?]).*", "", read_text(path))
    ).items():
        fields = " ".join(row).split()
        column_count = column_count or len(fields)
        values = [int(float(field)) for field in fields if is_integer(field) and abs(float(field)) < 2**53]
        if not len(values) == len(fields) == column_count:
            expected = "one integer" if column_count == 1 else f"{column_count} integers"
        elif maximum is not None and not 1 <= min(values) <= max(values) <= maximum:
            expected = f"numbers from 1 to {maximum}"
        else:
            table.append(values)
            continue
        raise DataError(f"{path}, line {line_number}: expected {expected}, found {', '.join(fields)[:60]!r}")
    if not table:
        raise DataError(f"{path} is empty")
    if row_count is not None and len(table) != row_count:
        raise DataError(f"{path} has {len(table)} labels, but {row_count} are needed")
    return np.array(table, dtype=np.int64)
