"""Searching each graph once, ahead of training."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from commutant.execution.execution_plan import ExecutionPlan
from commutant.subgraphs.arrays import Ints, as_array, get_loops, get_maximum
from commutant.subgraphs.records import get_record_format
from commutant.subgraphs.search import Subgraphs
from commutant.subgraphs.tables import flatten_labels, get_label_argument
from commutant_compiler.spec.messages import suggest_name
from commutant_compiler.types.families import get_tuple_family, has_families
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import SUBGRAPHS, get_argument_name


class SubgraphFinder:
    """Reads what the search needs from an object with a graph's attributes."""

    def __init__(self, group: Group) -> None:
        record_format = self.format = get_record_format(group)
        self._indices = {name: get_argument_name(group, name, "index") for name in record_format.lists}
        self._labels = {name: get_label_argument(group, name) for name in record_format.labels}

    def search(self, data: Any, sizes: Mapping[str, int]) -> Subgraphs:
        record_format = self.format
        edges = {name: _read_edge_list(data, argument) for name, argument in self._indices.items()}
        extents = {**sizes, **{name: pairs.shape[1] for name, pairs in edges.items()}}
        for name, end in record_format.lists.items():
            if end not in extents:
                # This could miss only empty domains at the end, and the model checks the count.
                extents[end] = get_maximum(edges[name][1], -1) + 1
            for row, axis in enumerate((record_format.nodes, end)):
                if not get_loops().all_below(edges[name][row], extents[axis]):
                    raise ValueError(
                        f"{self._indices[name]}[{row}] has an index outside axis {axis!r}, "
                        f"which has size {extents[axis]}"
                    )
        labels = {
            name: flatten_labels(_read_tensor(data, argument), argument, extents[record_format.labels[name]])
            for name, argument in self._labels.items()
        }
        return Subgraphs(extents[record_format.nodes], edges, labels, extents)


class SubgraphTransform:
    """A transform, for PyG or any object with a graph's attributes, that adds the attribute `subgraphs`.

    That is one int32 tensor with the subgraphs and overlaps that the model needs. A batch concatenates them.
    """

    def __init__(self, execution_plan: ExecutionPlan) -> None:
        if not has_families(execution_plan.group):
            raise ValueError("the spec has no `families`, so there are no subgraphs to find")
        self._group, self._finder = execution_plan.group, SubgraphFinder(execution_plan.group)
        self._format = record_format = self._finder.format
        sized = (record_format.nodes, *record_format.lists.values())
        # The inputs whose length gives the number of nodes or of domains.
        self._sized = {
            name: t.axes[0] for name, t in execution_plan.inputs.items() if t.axes and t.axes[0] in sized
        }

    def __call__(self, data: Any) -> Any:
        record = torch.as_tensor(self._format.write(self._search(data)))
        edges = getattr(data, "edge_index", record)
        data = copy.copy(data)
        setattr(data, SUBGRAPHS, record.to(edges.device))
        return data

    def domains(self, data: Any, family: str) -> list[list[int]]:
        """The vertices of each subgraph, in the order of the rows of the model's values on this family."""
        tuple_families = {axis: get_tuple_family(self._group, axis) for axis in self._group.axes}
        known = {
            axis: t[0]
            for axis, t in tuple_families.items()
            if t and not t[1] and t[0] in self._format.families
        }
        if family not in known:
            suggestion = suggest_name(family, known, "The families are")
            raise ValueError(f"no family is named {family!r}. {suggestion}")
        subgraphs = self._search(data)
        if (records := getattr(data, SUBGRAPHS, None)) is not None:
            self._format.read(as_array(records), subgraphs)
        sets = subgraphs.get_domains(known[family])
        members = sets.members.tolist()
        return [members[start:stop] for start, stop in itertools.pairwise(sets.starts.tolist())]

    def _search(self, data: Any) -> Subgraphs:
        values = ((axis, getattr(data, name, None)) for name, axis in self._sized.items())
        sizes = {axis: value.shape[0] for axis, value in values if value is not None}
        if self._format.nodes not in sizes:
            # A PyG graph that does not store its number of nodes guesses it from the edges.
            if "num_nodes" not in (data if hasattr(type(data), "__contains__") else dir(data)):
                raise ValueError("no attribute of the graph gives its number of nodes; set num_nodes")
            sizes[self._format.nodes] = int(data.num_nodes)
        return self._finder.search(data, sizes)

    def __repr__(self) -> str:
        # PyG compares this text to tell whether a stored data set is stale.
        names = ", ".join(family.name for family in self._format.families)
        return f"FindSubgraphs({names}; {self._format.signature:08x})"


def _read_tensor(data: Any, name: str) -> torch.Tensor:
    tensor = getattr(data, name, None)
    if not isinstance(tensor, torch.Tensor) or (tensor.is_floating_point() and tensor.numel()):
        raise TypeError(f"the graph needs the attribute {name!r}, as a tensor of integers")
    return tensor


def _read_edge_list(data: Any, name: str) -> Ints:
    tensor = _read_tensor(data, name)
    if tensor.dim() != 2 or len(tensor) != 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs [2, edges]")
    return as_array(tensor)
