"""Unlabeled graphs as the inputs of any model of one permuted axis, and its outputs as invariants."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from commutant.nn.model import Model
from commutant_compiler.types.groups import Symmetric
from commutant_compiler.types.index_sets import (
    GRAPHS,
    get_argument_name,
    get_declared_group,
    get_edge_inputs,
    is_sparse,
)
from commutant_compiler.types.tensors import TensorType

BATCH_ROWS = 1 << 14


class GraphReader:
    """An input of pairs holds the adjacency matrix, then the identity, then zeros. Others hold ones.

    Labels are 1 on edges and 0 elsewhere.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._graph = model, model.graph
        factors = get_declared_group(self._graph.group).factors
        if len(factors) != 1 or not isinstance(factors[0][1], Symmetric):
            raise ValueError("telling graphs apart takes a spec whose group is S_n, with no other axis")
        self._nodes, self._sparse = factors[0][0], is_sparse(self._graph.group)
        self._order = max(len(value.axes) for value in self._graph.inputs.values())
        if self._order < 2 and not self._sparse:
            raise ValueError("the spec has no input over [n, n] to take a graph's edges")
        types = ((node, tuple(value.type for value in node.inputs)) for node in self._graph.nodes)
        self._is_unbatched = self._sparse and (
            any(value.axes not in ((GRAPHS,), (self._nodes,)) for value in self._graph.outputs.values())
            or any(node.layer.reduces_across_graphs(self._graph.group, inputs) for node, inputs in types)
        )

    @torch.no_grad()
    def compute_invariants(self, counts: Sequence[int], edges: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each output, [graphs, channels]: numbers that do not depend on the order of the nodes."""
        outputs = self._graph.outputs
        invariants = {name: np.zeros((len(counts), value.channels)) for name, value in outputs.items()}
        for batch in self._iter_batches(counts):
            run = self._run_sparse if self._sparse else self._run_dense
            results = run(counts[batch[0]], [torch.from_numpy(edges[graph]) for graph in batch])
            for name, result in (
                results.items() if isinstance(results, dict) else zip(outputs, [results], strict=True)
            ):
                values = result.reshape(len(batch), -1, result.shape[-1]).sort(1).values
                weights = torch.arange(values.shape[1], dtype=values.dtype).cos() + 2
                invariants[name][batch] = (weights @ values).numpy()
        return list(invariants.values())

    def _iter_batches(self, counts: Sequence[int]) -> Iterator[list[int]]:
        """Graphs of one size each."""
        by_size = defaultdict(list)
        for graph, count in enumerate(counts):
            by_size[count].append(graph)
        order = max(self._order, *(len(node.type.axes) for node in self._graph.nodes))
        for count, graphs in by_size.items():
            length = 1 if self._is_unbatched else max(BATCH_ROWS // max(count**order, 1), 1)
            yield from (graphs[start : start + length] for start in range(0, len(graphs), length))

    def _run_dense(self, count: int, edges: list[torch.Tensor]) -> torch.Tensor | dict[str, torch.Tensor]:
        adjacency = torch.zeros(len(edges), count, count, dtype=torch.float64)
        for matrix, (sources, targets) in zip(adjacency, edges, strict=True):
            matrix[sources, targets] = 1
        return self._model(*(_create_dense_input(value, adjacency) for value in self._graph.inputs.values()))

    def _run_sparse(self, count: int, edges: list[torch.Tensor]) -> torch.Tensor | dict[str, torch.Tensor]:
        group = self._graph.group
        index = torch.cat([edge_index + graph * count for graph, edge_index in enumerate(edges)], 1)
        lengths = {self._nodes: count * len(edges), GRAPHS: len(edges)}
        lengths |= dict.fromkeys(get_edge_inputs(group), index.shape[1])
        arguments = {}
        for name, value in self._graph.inputs.items():
            if not lengths.keys() >= set(value.axes):
                raise ValueError(f"an unlabelled graph gives no value for the input {name!r}, {value}")
            ones = _create_constant_input(value, [lengths[axis] for axis in value.axes])
            if name not in get_edge_inputs(group):
                arguments[name] = ones
                continue
            arguments[get_argument_name(group, name, "index")] = index
            if get_edge_inputs(group)[name].valued:
                arguments[get_argument_name(group, name, "attr")] = ones
        return self._model(
            **arguments, ptr=torch.arange(len(edges) + 1) * count, num_nodes=count * len(edges)
        )


def _create_constant_input(value: TensorType, shape: list[int]) -> torch.Tensor:
    if value.categories:
        return torch.zeros(shape, dtype=torch.int64)
    return torch.ones(*shape, value.channels, dtype=torch.float64)


def _create_dense_input(value: TensorType, adjacency: torch.Tensor) -> torch.Tensor:
    graphs, count, _ = adjacency.shape
    order = len(value.axes)
    if order < 2:
        return _create_constant_input(value, [graphs, *[count] * order])
    shape = (graphs, *[count] * order)
    matrices = [adjacency, torch.eye(count, dtype=adjacency.dtype).expand_as(adjacency)]
    first, second = (matrix[(..., *[None] * (order - 2))].expand(shape) for matrix in matrices)
    if value.categories:
        return first.long().clamp(max=value.categories - 1)
    return torch.nn.functional.pad(torch.stack([first, second], -1), (0, value.channels - 2))
