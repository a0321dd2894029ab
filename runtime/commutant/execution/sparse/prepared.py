"""A validated graph with its tables, which can be pickled and moved between devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from commutant.backends.segments import get_sorted_tables
from commutant.execution.torch_compat import disable_tracing_modes

MAX_CONSTANT_SETS = 4  # that one graph holds, for different models and dtypes
ALIGNMENT = 16  # of each packed tensor, in bytes

Values = dict[int, torch.Tensor]
# For each tensor, its key, byte offset, shape and dtype. A key is ("table", name), ("sorted", name,
# sort key, part), ("constant", constant set, value ID) or ("field", name).
Layout = list[tuple[tuple[Any, ...], int, tuple[int, ...], torch.dtype]]


class Origin(NamedTuple):
    """What `Model.prepare` prepared a graph for."""

    structure_key: str = ""
    weighted: bool = False
    # The axes whose true lengths are tables. The other tables then have only their sorted forms.
    padded: tuple[str, ...] = ()


class PreparedGraph:
    """An immutable graph or batch of graphs, as `Model.prepare` returns it. Its attributes are the data's."""

    _extents: dict[str, int]
    _tables: dict[str, torch.Tensor]  # each carries its sorted forms
    _constants: dict[Hashable, Values]  # sets of values that depend on the graph alone
    _fields: dict[str, Any]
    _origin: Origin
    # The tables, sorted forms, constants and integer fields are views of this. The graph cache does not pack.
    _storage: torch.Tensor
    _layout: Layout

    def __init__(self, extents: dict[str, int], tables: dict[str, torch.Tensor]) -> None:
        for table in tables.values():
            table.__dict__["is_validated"] = True
        self.__dict__.update(_extents=extents, _tables=tables, _constants={}, _fields={}, _origin=Origin())

    @property
    def device(self) -> torch.device:
        return next(iter(self._tables.values())).device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> PreparedGraph:
        """The graph on `device`: one copy for its tables, and one for each floating-point field."""
        target = torch.device(device)
        return self._map_tensors(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> PreparedGraph:
        """The graph in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._map_tensors(torch.Tensor.pin_memory)

    def __getattr__(self, name: str) -> Any:
        fields = self.__dict__.get("_fields", {})
        if name not in fields:
            raise AttributeError(f"the PreparedGraph has no field {name!r}. Its fields are {list(fields)}")
        return fields[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a PreparedGraph is immutable. Pass a new input as model(graph, {name}=...)")

    def __repr__(self) -> str:
        fields = (
            f"{name}={list(v.shape) if torch.is_tensor(v) else repr(v)}" for name, v in self._fields.items()
        )
        return f"PreparedGraph({', '.join(fields)})"

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self._get_unpacked_fields()
        return _unpack, (self._storage, self._layout, self._extents, fields, self._origin)

    def _add_constants(self, key: Hashable, values: Values) -> None:
        """Copy on write, since other threads read the dict."""
        self.__dict__["_constants"] = dict(list(self._constants.items())[1 - MAX_CONSTANT_SETS :]) | {
            key: values
        }

    def _get_unpacked_fields(self) -> dict[str, Any]:
        return self._fields | {key[1]: None for key, *_ in self._layout if key[0] == "field"}

    def _map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> PreparedGraph:
        fields = {n: function(v) if torch.is_tensor(v) else v for n, v in self._get_unpacked_fields().items()}
        with disable_tracing_modes():
            return _unpack(function(self._storage), self._layout, self._extents, fields, self._origin)


def pack_graph(graph: PreparedGraph, fields: Mapping[str, Any], origin: Origin) -> PreparedGraph:
    """`graph` with `fields`, in one allocation. Floating-point fields are not copied, and keep gradients."""
    tensors: dict[tuple[Any, ...], torch.Tensor] = {("table", name): x for name, x in graph._tables.items()}
    for name, table in graph._tables.items():
        for key, parts in get_sorted_tables(table).items():
            tensors |= {("sorted", name, key, part): tensor for part, tensor in enumerate(parts)}
    for constant_set, values in graph._constants.items():
        tensors |= {("constant", constant_set, value): tensor for value, tensor in values.items()}
    for name, field in fields.items():
        is_dense = type(field) is torch.Tensor and field.layout is torch.strided
        if (
            is_dense
            and field.device == graph.device
            and not (field.is_floating_point() or field.is_complex())
        ):
            tensors["field", name] = field
    layout: Layout = []
    byte_count = 0
    for key, tensor in tensors.items():
        layout.append((key, byte_count, tuple(tensor.shape), tensor.dtype))
        byte_count += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
    with disable_tracing_modes():
        storage = torch.zeros(byte_count, dtype=torch.uint8, device=graph.device)
        for key, view in _create_views(storage, layout).items():
            view.copy_(tensors[key])
    return _unpack(storage, layout, graph._extents, fields, origin)


def _create_views(storage: torch.Tensor, layout: Layout) -> dict[tuple[Any, ...], torch.Tensor]:
    """`.data` gives each its own version counter, so an in-place change to a field invalidates no table."""
    return {
        key: storage[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape).data
        for key, offset, shape, dtype in layout
    }


def _unpack(
    storage: torch.Tensor, layout: Layout, extents: dict[str, int], fields: Mapping[str, Any], origin: Origin
) -> PreparedGraph:
    with disable_tracing_modes():
        views = _create_views(storage, layout)
    graph = PreparedGraph(extents, {key[1]: view for key, view in views.items() if key[0] == "table"})
    for table in graph._tables.values() if origin.padded else ():
        table.__dict__["is_padded"] = True
    graph.__dict__.update(_storage=storage, _layout=layout, _fields=dict(fields), _origin=origin)
    for (kind, name, *rest), view in views.items():
        if kind == "field":
            graph._fields[name] = view
        elif kind == "constant":
            graph._constants.setdefault(name, {})[rest[0]] = view
        elif kind == "sorted" and rest[1]:
            get_sorted_tables(graph._tables[name])[rest[0]] = (views[kind, name, rest[0], 0], view)
    return graph
