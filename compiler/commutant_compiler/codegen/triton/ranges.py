"""Indices as Triton values: decoding flattened ranges, their masks, and the addresses that they give."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from commutant_compiler.codegen.triton.code import Lane, Lanes, TileCode, Writer, chain, combine, sort_lanes
from commutant_compiler.codegen.triton.parameters import Parameters
from commutant_compiler.ir.nodes import BATCH, Dim, Index, Load, Shifted, Subscript
from commutant_compiler.schedule.gpu.grids import ReciprocalOf
from commutant_compiler.schedule.gpu.launches import SubKernel
from commutant_compiler.schedule.gpu.reductions import collect_dependencies, get_static_length


@dataclass
class Scope:
    """The bindings at one point of a kernel. No value is needed where one of the `guards` is false."""

    indices: dict[Index, TileCode] = field(default_factory=dict)
    guards: list[TileCode] = field(default_factory=list)
    known: dict[object, TileCode] = field(default_factory=dict)

    def inner(self, binding: Iterable[Index] = ()) -> Scope:
        shadows = not self.indices.keys().isdisjoint(binding)
        return Scope(dict(self.indices), list(self.guards), {} if shadows else dict(self.known))

    def once(self, key: object, compute: Callable[[], TileCode]) -> TileCode:
        if key not in self.known:
            self.known[key] = compute()
        return self.known[key]

    def at(self, subscript: Subscript) -> TileCode:
        return self.indices[subscript] if isinstance(subscript, Index) else TileCode(str(subscript))

    def lanes(self, indices: Iterable[Index]) -> Lanes:
        return sort_lanes(
            lane for index in collect_dependencies(indices) for lane in self.indices[index].lanes
        )


class Ranges:
    def __init__(self, sub_kernel: SubKernel, parameters: Parameters, out: Writer) -> None:
        self._sub_kernel, self._parameters, self._out = sub_kernel, parameters, out

    def _get_radix(self, index: Index, indices: tuple[Index, ...]) -> TileCode:
        extent = self._parameters.extent(index.dim)
        return combine("{} // 2 + 1", extent) if self._sub_kernel.pair(indices)[1:] == (index,) else extent

    def length(self, indices: tuple[Index, ...]) -> TileCode:
        length = get_static_length(indices)
        return (
            chain("*", (self._get_radix(i, indices) for i in indices))
            if length is None
            else TileCode(str(length))
        )

    def _emit_quotient(self, position: TileCode, index: Index, indices: tuple[Index, ...]) -> TileCode:
        if index.dim.size is not None or self._parameters.index_dtype == "int64":
            return combine("{} // {}", position, self._get_radix(index, indices))
        # A GPU has no division instruction, and this runs for every row.
        radix = self._sub_kernel.radices(indices)[indices.index(index)]
        name = f"{index.dim.name} pairs" if radix.halved else index.dim.name
        multiplier = self._parameters.integer(f"{name} multiplier", ReciprocalOf(radix, 0), "int64")
        shift = self._parameters.integer(f"{name} shift", ReciprocalOf(radix, 1), "int32")
        return combine("({}.to(tl.int64) * {} >> {}).to(tl.int32)", position, multiplier, shift)

    def decode(self, scope: Scope, indices: tuple[Index, ...], position: TileCode) -> None:
        """Bind the indices to the digits of a position in their flattened range."""
        if len(indices) > 1:
            position = self._out.named("position", position)
        for index in reversed(indices[1:]):
            higher = "".join(other.name for other in indices[: indices.index(index)])
            rest = self._out.variable(higher, self._emit_quotient(position, index, indices))
            digit = combine("{} - {} * {}", position, rest, self._get_radix(index, indices))
            scope.indices[index], position = self._out.variable(index.name, digit), rest
        for index in indices[:1]:
            scope.indices[index] = self._out.named(index.name, position)

    def enter(self, scope: Scope, lane: Lane, start: TileCode, stop: TileCode | None = None) -> None:
        """Bind a lane's indices to the tile that begins at `start`, and guard its end."""
        offsets = TileCode(f"tl.arange(0, {lane.width})", (lane,))
        hint = lane.indices[0].name if len(lane.indices) == 1 else "row"
        position = self._out.variable(hint, offsets if start.code == "0" else chain("+", (start, offsets)))
        self.decode(scope, lane.indices, position)
        length = get_static_length(lane.indices)
        if length is None or length % lane.width:
            inside = combine("{} < {}", position, stop or self.length(lane.indices))
            scope.guards.append(self._out.variable(f"{hint}_inside", inside))
        if self._sub_kernel.pair(lane.indices):
            self._order_pair(scope, *self._sub_kernel.pair(lane.indices))

    def _order_pair(self, scope: Scope, first: Index, second: Index) -> None:
        """Each unordered pair is a point and a cyclic offset of at most half the extent."""
        extent, point, step = self._parameters.extent(first.dim), scope.at(first), scope.at(second)
        once = combine("({1} * 2 != {2}) | ({0} < {1})", point, step, extent)
        scope.guards.append(self._out.variable("once", once))
        other = self._out.variable(
            "other", combine("tl.where({0} + {1} < {2}, {0} + {1}, {0} + {1} - {2})", point, step, extent)
        )
        scope.indices[first] = self._out.variable(first.name, combine("tl.minimum({}, {})", point, other))
        scope.indices[second] = self._out.variable(second.name, combine("tl.maximum({}, {})", point, other))

    def exclude_padding(self, scope: Scope, indices: Iterable[Index]) -> None:
        for index in sorted((i for i in indices if i.dim.ragged), key=lambda index: len(index.owners)):
            is_valid = combine("{} < {}", scope.at(index), self.size(scope, index))
            scope.guards.append(self._out.variable(f"{index.name}_real", is_valid))

    def is_padding(self, scope: Scope, index: Index) -> TileCode:
        return combine("{} >= {}", scope.at(index), self.size(scope, index))

    def padding_tests(self, scope: Scope, lane: Lane, start: TileCode) -> list[TileCode]:
        """Scalars of which any one shows, from a tile's first and last row, that all of it is padding."""
        pair = self._sub_kernel.pair(lane.indices)
        # Neither index of a pair increases monotonically along the lane.
        monotonic = lane.indices[: lane.indices.index(pair[0])] if pair else lane.indices
        if not any(index.dim.ragged for index in monotonic):
            return []
        first, last = scope.inner(), scope.inner()
        self.decode(first, lane.indices, start)
        self.decode(last, lane.indices, combine(f"{{}} + {lane.width - 1}", start))
        return [
            chain(
                "&",
                [
                    *(combine("{} == {}", first.at(i), last.at(i)) for i in monotonic[:position]),
                    self.is_padding(first, index),
                ],
            )
            for position, index in enumerate(monotonic)
            if index.dim.ragged
        ]

    def size(self, scope: Scope, index: Index, unneeded: int = 0) -> TileCode:
        """The length of the index's range. It is `unneeded` where a guard is false."""
        if not index.dim.ragged:
            return self._parameters.extent(index.dim)

        def load() -> TileCode:
            table = self._parameters.pointer(index.dim.name, f"{index.dim.name} sizes", "int64")
            dims = (BATCH, *(owner.dim for owner in index.owners))
            address = chain("+", (TileCode(table), self.position(scope, dims, index.bounded_by)))
            size = combine(f"{{}}.to(tl.{self._parameters.index_dtype})", self.load(scope, address, unneeded))
            return self._out.variable(f"{index.dim.name} size", size)

        return scope.once((index.dim, index.bounded_by, unneeded), load)

    def position(self, scope: Scope, dims: tuple[Dim, ...], subscripts: tuple[Subscript, ...]) -> TileCode:
        """The row-major position of an element."""
        position = TileCode("0")
        for dim, subscript in zip(dims, subscripts, strict=True):
            position = _multiply_add(
                position, self._parameters.extent(dim), self.evaluate_subscript(scope, subscript, dim)
            )
        return position

    def evaluate_subscript(self, scope: Scope, subscript: Subscript, dim: Dim) -> TileCode:
        if isinstance(subscript, Shifted):
            return combine(f"{{}} + {subscript.offset}", scope.at(subscript.index))
        if not isinstance(subscript, Load):
            return scope.at(subscript)

        def load_label() -> TileCode:
            template = (
                f"tl.minimum(tl.maximum({{}}, 0), {dim.extent({}) - 1}).to(tl.{self._parameters.index_dtype})"
            )
            return self._out.variable(
                "label", combine(template, self.load(scope, self.address(scope, subscript)))
            )

        return scope.once((subscript, dim), load_label)

    def address(self, scope: Scope, element: Load) -> TileCode:
        tensor, subscripts = element.tensor, element.subscripts
        base = scope.once(tensor, lambda: self._out.named(tensor.name, self._parameters.address(tensor)))
        if not subscripts:
            return base
        row = self.position(scope, tensor.dims[:-1], subscripts[:-1])
        if math.prod(dim.size or math.inf for dim in tensor.dims) >= 2**31:
            row = combine("tl.cast({}, tl.int64)", row)
        offset = _multiply_add(
            row,
            self._parameters.extent(tensor.dims[-1]),
            self.evaluate_subscript(scope, subscripts[-1], tensor.dims[-1]),
        )
        return chain("+", (base, offset))

    def all_of(self, scope: Scope, guards: Iterable[TileCode]) -> TileCode:
        guards = tuple(guards)
        return scope.once(guards, lambda: self._out.named("mask", chain("&", guards)))

    def load(self, scope: Scope, address: TileCode, other: int = 0) -> TileCode:
        """A masked load, which returns `other` where a guard over the address's lanes is false."""
        guards = [guard for guard in scope.guards if set(guard.lanes) <= set(address.lanes)]
        if not guards:
            return combine("tl.load({})", address)
        loaded = combine(f"tl.load({{}}, {{}}, other={other})", address, self.all_of(scope, guards))
        return TileCode(loaded.code, loaded.lanes, frozenset(() if other else guards))


def _multiply_add(position: TileCode, extent: TileCode, digit: TileCode) -> TileCode:
    if position.code == "0":
        return digit
    if position.code.isdigit() and extent.code.isdigit():
        position = TileCode(str(int(position.code) * int(extent.code)))
    elif extent.code != "1":
        position = chain("*", (position, extent))
    return position if digit.code == "0" else chain("+", (position, digit))
