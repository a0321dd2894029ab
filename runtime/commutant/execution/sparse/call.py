"""Reading the arguments of a sparse model, in PyG's conventions."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from commutant.execution.binding.arguments import Argument, is_floating_or_complex
from commutant.execution.binding.ordinal_inputs import OrdinalInputReader
from commutant.execution.binding.padding import Extents
from commutant.execution.execution_plan import ExecutionPlan
from commutant.execution.sparse.prepared import PreparedGraph
from commutant.execution.torch_compat import is_tracing_or_in_dispatch_mode
from commutant.subgraphs.tables import list_search_arguments
from commutant_compiler.spec.messages import format_names, suggest_name
from commutant_compiler.types.families import has_families
from commutant_compiler.types.index_sets import (
    GRAPHS,
    SUBGRAPHS,
    get_argument_name,
    get_declared_group,
    get_edge_inputs,
    get_node_axis,
)

Arguments = dict[str, Any]
_NO_WEIGHTS = (
    "Edge weights need a sparse input with `weighted: true` and a layer that reads its values; with "
    "`channels: 1` they are passed as 'edge_attr'. To ignore a Data's weights, pass edge_weight=None."
)
# Remedies for PyG's arguments that have another name here.
_REMEDIES = {"batch_size": "The number of graphs is passed as 'num_graphs'."}


class SparseCall(NamedTuple):
    values: dict[int, torch.Tensor]  # [batch, *axes, channels] by input; none for edges without features
    extents: Extents
    indices: dict[str, torch.Tensor]  # the graph's index tensors, as int64
    batched: bool  # whether any input has a query dimension
    weighted: bool  # whether `values` has the edge weights of the `weighted` inputs
    first_index: torch.Tensor  # has the graph's device
    graph: PreparedGraph | None = None  # replaces `indices`
    validated: tuple[int, ...] = ()  # the inputs that are fields of `graph`


class CallReader:
    def __init__(self, execution_plan: ExecutionPlan) -> None:
        group, self._tables = execution_plan.group, OrdinalInputReader(execution_plan)
        self._node_axis, self._sizable_axes = (
            get_node_axis(group),
            group.select_dynamic_axes(get_declared_group(group).axes),
        )
        self._edges: dict[str, tuple[str, str | None]] = {}  # the names of each edge list and its relations
        self._values: dict[str, tuple[int, Argument, Argument]] = {}  # without and with queries
        self.required: list[str] = []
        self._weights: dict[str, tuple[int, str]] = {}  # optional arguments: the input's value ID and axis
        used = {
            *execution_plan.results.values(),
            *(value_id for step in execution_plan.steps for value_id in step.inputs),
        }
        for value_id, (name, value_type) in enumerate(execution_plan.inputs.items()):
            if edges := get_edge_inputs(group).get(name):
                index, relation, values = (
                    get_argument_name(group, name, p) for p in ("index", "type", "attr")
                )
                self._edges[name] = (index, relation if edges.ends[2:] else None)
                self.required += filter(None, self._edges[name])
                if edges.weighted and value_id in used:
                    axis, name = name, get_argument_name(group, name, "weight")
                    self._weights[name] = (value_id, axis)
                elif edges.valued:
                    name = values
                else:
                    continue
            self._values[name] = (
                value_id,
                Argument(name, value_type, group, False),
                Argument(name, value_type, group),
            )
            if name not in self._weights:
                self.required.append(name)
        # Labels come last, since the sizes known by then distinguish a column of labels from a batch of them.
        self._values = dict(sorted(self._values.items(), key=lambda item: item[1][1].labels))

        ends = [edges.ends for edges in get_edge_inputs(group).values()]
        self._endpoint_axes = tuple(
            dict.fromkeys(group.select_dynamic_axes(tuple(axis for axes in ends for axis in axes)))
        )
        self.counts = {"num_nodes": self._node_axis, "num_graphs": GRAPHS}
        if relations := group.select_dynamic_axes(tuple(axis for axes in ends for axis in axes[2:])):
            self.counts["num_relations"] = relations[0]
        self._search_names = list_search_arguments(group) if has_families(group) else []
        self._argument_names = (
            *self.required,
            *self._weights,
            "batch",
            "ptr",
            *self.counts,
            *self._search_names[:1],
        )
        # For each weight argument that the model lacks, the one-channel inputs that can carry the weights.
        self._unsupported_weights = {
            weight: [
                name
                for name, (_, single, _) in self._values.items()
                if single.axes == (axis,) and single.dims[1:] == (1,)
            ]
            for axis in self._edges
            if (weight := get_argument_name(group, axis, "weight")) not in self._argument_names
        }
        self._has_graph_values = any(GRAPHS in step.type.axes for step in execution_plan.steps)
        positional = (*self.required, "batch")
        self.parameter_names = (
            positional,
            tuple(name for name in self._argument_names if name not in positional),
        )
        lists = (name for names in self._edges.values() for name in names if name)
        self.index_names = (*lists, *self._search_names, "batch", "ptr")
        self.indexed_axes = (*self._endpoint_axes, *self._edges, GRAPHS)

    def __call__(self, positional: tuple[Any, ...], named: Arguments, sizes: Any) -> SparseCall:
        return self._read(*self._bind_call(positional, named, self.required), sizes)

    @property
    def input_axes(self) -> dict[str, tuple[str, ...]]:
        """The axes of each argument that holds features."""
        return {name: single.axes for name, (_, single, _) in self._values.items()}

    def has_queries(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether the argument has a leading dimension of queries. A column of labels has none."""
        single = self._values[name][1]
        return tensor.dim() > len(single.dims) and not (single.labels and tensor.shape[1:] == (1,))

    def read_graph(
        self, positional: tuple[Any, ...], named: Arguments, sizes: Any
    ) -> tuple[SparseCall, Arguments]:
        """A call that may lack the features, and its arguments with the other fields of a Data."""
        indices = [name for name in self.required if name in self.index_names]
        given, field_names = self._bind_call(positional, named, indices)
        others = _list_fields(positional[0]) if positional and _is_data(positional[0]) else {}
        # The graph keeps a table's kinds as a tensor, so that no call copies them to the device.
        given = self._tables.expand_arguments(given, batched=False)
        fields = {name: value for name, value in others.items() if name not in named} | given
        return self._read(given, field_names, sizes), fields

    def read_prepared(
        self, graph: PreparedGraph, positional: tuple[Any, ...], named: Arguments, sizes: Any
    ) -> SparseCall:
        for name, value in (*named.items(), ("sizes", sizes)):
            if value is not None and name in (*self.index_names, *self.counts, "sizes"):
                raise TypeError(f"{name} is part of the PreparedGraph; pass it to prepare instead")
        fields = {
            name: graph._fields[name] for name in self._values if name in graph._fields and name not in named
        }
        inputs = [name for name in self.required if name in self._values]
        given = self._bind(
            fields, positional, named, [n for n in inputs if n not in named and n not in fields], inputs
        )
        given, extents = self._tables.expand_arguments(given, batched=False), dict(graph._extents)
        values, batched = self._read_values(given, list(fields), extents, [])
        table = next(iter(graph._tables.values()))
        self._require_one_device(given | {"the PreparedGraph": table}, ["the PreparedGraph"])
        weighted = self._complete_values(values, extents)
        validated = tuple([self._values[name][0] for name in fields])
        return SparseCall(values, extents, {}, batched, weighted, table, graph, validated)

    def _read(self, given: Arguments, fields: list[str], sizes: Any) -> SparseCall:
        given = self._tables.expand_arguments(given, batched=False)
        indices, extents = self._read_indices(given)
        counts = self._read_explicit_sizes(given, sizes)
        values, batched = self._read_values(given, fields, extents, counts)
        self._complete_extents(extents, counts, indices)
        self._require_one_device(given, indices)
        weighted = self._complete_values(values, extents)
        return SparseCall(values, extents, indices, batched, weighted, indices[self.index_names[0]])

    def _bind_call(
        self, positional: tuple[Any, ...], named: Arguments, required: list[str]
    ) -> tuple[Arguments, list[str]]:
        """The arguments by name, and the names of those that are fields of a Data."""
        if not (positional and _is_data(positional[0])):
            given = self._bind({}, positional, named, [*self.required, "batch"], required)
            if "batch" in given and "batch" not in named:
                self._reject_weights_as_batch(given)
            return given, []
        data = positional[0]
        found = {name: _get_field(data, name) for name in self._argument_names if name not in named}
        fields = {name: value for name, value in found.items() if value is not None}
        names = [name for name in self.required if name not in named and name not in fields]
        given = self._bind(fields, positional[1:], named, names, required)
        self._reject_ignored_weights(data, named, given, fields)
        return given, list(fields)

    def _bind(
        self,
        fields: Arguments,
        positional: tuple[Any, ...],
        named: Arguments,
        names: list[str],
        required: list[str],
    ) -> Arguments:
        """The arguments that are not None. `names` are the parameters that `positional` binds to."""
        for name, value in named.items():
            if name not in self._argument_names and (
                value is not None or name not in self._unsupported_weights
            ):
                raise self._build_unknown_input_error(name)
        if len(positional) > len(names):
            count = len(positional) + bool(fields)
            raise TypeError(f"the model takes {format_names(self.required)}, but is given {count} inputs")
        given = fields | named
        for name, value in zip(names, positional, strict=False):
            if name in named:
                raise TypeError(f"input {name!r} is given both by position and by name")
            given[name] = value
        given = {name: value for name, value in given.items() if value is not None}
        if missing := [name for name in required if name not in given]:
            raise TypeError(f"the model is not given its input {format_names(missing)}")
        return given

    def _build_unknown_input_error(self, name: str) -> TypeError:
        remedy = _NO_WEIGHTS if name in self._unsupported_weights else _REMEDIES.get(name)
        return TypeError(
            f"the model has no input {name!r}. {remedy or suggest_name(name, self._argument_names)}"
        )

    def _reject_ignored_weights(
        self, data: Any, named: Arguments, given: Arguments, fields: Arguments
    ) -> None:
        """Raise if `data` has edge weights that the caller neither disables nor passes as another input."""
        for name, alternatives in self._unsupported_weights.items():
            weights = None if name in named else getattr(data, name, None)
            if weights is not None and not any(
                alternative in given and (alternative not in fields or fields[alternative] is weights)
                for alternative in alternatives
            ):
                raise self._build_unknown_input_error(name)

    def _reject_weights_as_batch(self, given: Arguments) -> None:
        """Raise if a positional `batch` may be edge weights, which PyG's layers take in that position."""
        batch, edge_index = given["batch"], given[self.index_names[0]]
        if not (isinstance(batch, torch.Tensor) and isinstance(edge_index, torch.Tensor) and batch.numel()):
            return
        if is_floating_or_complex(batch):
            cause = f"has dtype {batch.dtype}"
        elif (
            "num_graphs" not in given
            and "ptr" not in given
            and not torch.compiler.is_exporting()  # the comparison would constrain dynamic shapes
            and batch.shape[:1] == edge_index.shape[1:]
        ):
            cause = "has an entry for each edge, as edge weights do. If it is batch, pass it as batch="
        else:
            return
        remedy = (
            f"Pass edge weights by name, as {format_names(self._weights)}." if self._weights else _NO_WEIGHTS
        )
        raise TypeError(f"the last positional input binds to batch, but {cause}. {remedy}")

    def _complete_values(self, values: dict[int, torch.Tensor], extents: Extents) -> bool:
        """Broadcast along the queries. If edge weights are passed, return True and give the others ones."""
        passed = [values[value_id] for value_id, _ in self._weights.values() if value_id in values]
        for value_id, axis in self._weights.values() if passed else ():
            if value_id not in values:
                values[value_id] = passed[0].new_ones(1, extents[axis], 1)
        queries = extents.setdefault("batch", 1)
        for value_id, value in values.items():
            if value.shape[0] != queries:
                values[value_id] = value.expand(queries, *value.shape[1:])
        return bool(passed)

    def _read_indices(self, given: Arguments) -> tuple[dict[str, torch.Tensor], Extents]:
        indices, extents = {}, {}
        for axis, (index, relation) in self._edges.items():
            indices[index] = _read_integers(given, index, (2, "edges"))
            extents[axis] = indices[index].shape[1]
            if relation:
                indices[relation] = _read_integers(given, relation, (extents[axis],))
        for name in [name for name in self._search_names if name in given]:
            shape = ("entries",) if name == SUBGRAPHS else getattr(given[name], "shape", ())
            indices[name] = _read_integers(given, name, tuple(shape))
        if "batch" in given:
            indices["batch"] = _read_integers(given, "batch", ("nodes",))
        if "ptr" in given:
            indices["ptr"] = _read_integers(given, "ptr", ("graphs + 1",))
        return indices, extents

    def _read_explicit_sizes(self, given: Arguments, sizes: Any) -> list[tuple[str, str, int]]:
        """The sizes that arguments other than the inputs' shapes specify, as (description, axis, size)."""
        counts = [
            (name, axis, _read_count(given[name], name))
            for name, axis in self.counts.items()
            if name in given
        ]
        if "batch" in given:
            counts.append(("the length of batch", self._node_axis, given["batch"].shape[0]))
        if "ptr" in given:
            subject, ptr = "len(ptr) - 1", _read_integers(given, "ptr", ("graphs + 1",))
            counts.append((subject, GRAPHS, _read_count(ptr.shape[0] - 1, subject)))
        if sizes is not None and not isinstance(sizes, Mapping):
            raise TypeError(f"sizes must be a dict such as {{'n': 100}}, not a {type(sizes).__name__}")
        for axis, size in (sizes or {}).items():
            if axis not in self._sizable_axes:
                remedy = suggest_name(axis, self._sizable_axes, "The axes to size are")
                raise ValueError(f"sizes names axis {axis!r}. {remedy}")
            counts.append((f"sizes[{axis!r}]", axis, _read_count(size, f"sizes[{axis!r}] of a sparse model")))
        return counts

    def _read_values(
        self, given: Arguments, fields: list[str], extents: Extents, counts: list[tuple[str, str, int]]
    ) -> tuple[dict[int, torch.Tensor], bool]:
        values, batched = {}, False
        seen: list[Argument] = []
        for name, (value_id, single, with_queries) in self._values.items():
            if name not in given:  # optional edge weights, or features that `prepare` is not given
                continue
            tensor = given[name]
            if isinstance(tensor, torch.Tensor) and len(single.axes) == 1:
                if single.labels and tensor.dim() == 2:
                    dim = single.dims[0]
                    stated = (size for _, axis, size in counts if axis == dim)
                    length = dim if isinstance(dim, int) else extents.get(dim, next(stated, None))
                    tensor = _resolve_label_columns(name, tensor, length, is_field=name in fields)
                elif single.dims[1:] == (1,) and tensor.dim() == 1:
                    tensor = tensor.unsqueeze(1)
            has_queries = isinstance(tensor, torch.Tensor) and tensor.dim() > len(single.dims)
            seen.append(with_queries if has_queries else single)
            seen[-1].bind_shape(tensor, extents, seen)
            values[value_id] = tensor if has_queries else tensor.unsqueeze(0)
            batched |= has_queries
        return values, batched

    def _complete_extents(
        self, extents: Extents, counts: list[tuple[str, str, int]], indices: dict[str, torch.Tensor]
    ) -> None:
        """Add the sizes that no input's shape gives. No size is inferred from the largest index."""
        for subject, axis, size in counts:
            if extents.setdefault(axis, size) != size:
                raise ValueError(
                    f"{subject} is {size}, but the other inputs give axis {axis!r} size {extents[axis]}"
                )
        if (
            "ptr" in indices
            and self._node_axis not in extents
            and not (is_tracing_or_in_dispatch_mode() or indices["ptr"].is_meta)
        ):
            extents[self._node_axis] = _read_count(int(indices["ptr"][-1]), "the last entry of ptr")
        for axis in self._endpoint_axes:
            if axis not in extents:
                keyword = next((name for name, counted in self.counts.items() if counted == axis), None)
                remedy = f"{keyword}=..." if keyword else f"sizes={{{axis!r}: ...}}"
                raise ValueError(f"no input gives the size of axis {axis!r}; pass {remedy}")
        if "batch" not in indices:
            if "ptr" not in indices and extents.setdefault(GRAPHS, 1) != 1:
                raise ValueError(
                    f"there are {extents[GRAPHS]} graphs; pass batch or ptr to assign the nodes to them"
                )
        elif GRAPHS not in extents and self._has_graph_values:
            raise ValueError(
                "batch does not determine the number of graphs, since the last may be empty; "
                "pass num_graphs=... or ptr=... too, or the whole Batch"
            )

    def _require_one_device(self, given: Arguments, indices: Iterable[str]) -> None:
        first, *others = (*indices, *self._values)
        for name in others:
            if name in given and given[name].device != given[first].device:
                raise ValueError(
                    f"{first} is on {given[first].device}, but {name} is on {given[name].device}; "
                    "move one with .to(device)"
                )


def _is_data(argument: Any) -> bool:
    return not isinstance(argument, torch.Tensor) and hasattr(argument, "edge_index")


def _list_fields(data: Any) -> Arguments:
    """The stored fields of a PyG object, or the public attributes of any other."""
    names = data.keys() if hasattr(data, "keys") else [name for name in dir(data) if not name.startswith("_")]
    return {name: value for name in names if not callable(value := getattr(data, name))}


def _get_field(data: Any, name: str) -> Any:
    # A PyG graph that does not store its number of nodes infers it from the edges.
    if name == "num_nodes" and hasattr(type(data), "__contains__") and name not in data:
        return None
    value = getattr(data, name, None)
    if name == "num_relations" and isinstance(value, torch.Tensor) and value.dim() == 1:
        # A PyG Batch collates its graphs' integers into a tensor.
        counts = [] if value.is_meta else value.unique().tolist()
        if len(counts) > 1:
            raise ValueError(
                f"the graphs of the batch share their relations, but their num_relations are {counts}; "
                "pass num_relations=..."
            )
        return counts[0] if counts else None
    return value


def _resolve_label_columns(
    name: str, labels: torch.Tensor, length: int | None, is_field: bool
) -> torch.Tensor:
    """Read a matrix of labels as one column [length, 1] or as queries [queries, length].

    `length` is the size of the input's axis, if another argument gives it. A field of a Data has a row for
    each node or edge, so it holds queries only if `length` rules that out.
    """
    row_count, column_count = labels.shape
    if is_field:
        has_queries = length is not None and column_count == length and row_count != length
    elif length is None:
        has_queries = column_count != 1
    else:
        has_queries = column_count == length or (column_count != 1 and row_count != length)
    if has_queries:
        return labels
    if column_count != 1:
        raise ValueError(
            f"input {name!r} has shape {list(labels.shape)}, which is {column_count} label columns, but the "
            f"model takes one. Select a column, as in {name}[:, 0], or declare an input for each. "
            f"Queries are [queries, {name}'s length], and are passed by name beside a Data"
        )
    return labels[:, 0]


def _read_count(value: Any, subject: str) -> int:
    try:
        count: Any = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    except TypeError:
        raise TypeError(f"{subject} must be an integer, but is a {type(value).__name__}") from None
    if count < 0:
        raise ValueError(f"{subject} cannot be {count}")
    return count


def _read_integers(given: Arguments, name: str, shape: tuple[int | str, ...]) -> torch.Tensor:
    tensor = given[name]
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        found = tensor.layout if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise TypeError(f"{name} must be a dense torch.Tensor of integers, but is {found}")
    if (is_floating_or_complex(tensor) or tensor.dtype is torch.bool) and tensor.numel():
        raise TypeError(f"{name} must hold integers, but has dtype {tensor.dtype}")
    if tensor.dim() != len(shape) or (not isinstance(shape[0], str) and tensor.shape[0] != shape[0]):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs [{', '.join(map(str, shape))}]")
    if not is_tracing_or_in_dispatch_mode() and type(tensor) is not torch.Tensor:
        tensor = (
            tensor.data
            if isinstance(tensor, torch.nn.Parameter)
            else tensor.clone().as_subclass(torch.Tensor)
        )
    return tensor.long()
