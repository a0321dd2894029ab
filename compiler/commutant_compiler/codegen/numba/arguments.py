"""A generated function takes its addresses and sizes from a frame: an array of integers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from commutant_compiler.codegen.text import Source, format_tuple
from commutant_compiler.ir.nodes import Dim, Index, IndexTable, Load, Tensor
from commutant_compiler.ir.scans import ScanLayout


@dataclass(frozen=True)
class Extent:
    dim: Dim


@dataclass(frozen=True)
class SizesAddress:
    dim: Dim


@dataclass(frozen=True)
class Address:
    """The address of a tensor. A writing thread may be given a private copy to accumulate in."""

    tensor: Tensor
    written: bool


@dataclass(frozen=True)
class PendingAddress:
    """The address of the partial sums that are not yet added to `tensor`. They have its strides.

    If the sums over `summed` have at most `max_uncompensated_terms` terms, it is the address of the tensor
    itself.
    """

    tensor: Tensor
    summed: tuple[Dim, ...]
    max_uncompensated_terms: int


@dataclass(frozen=True)
class Stride:
    tensor: Tensor
    position: int


@dataclass(frozen=True)
class SegmentsAddress:
    """The address of the offsets (`part` 0) or the values (1) of `table`, sorted by `keys`."""

    table: IndexTable
    keys: tuple[int, ...]
    values: tuple[int, ...]
    part: int


@dataclass(frozen=True)
class LaunchParameter:
    name: str


Field = Extent | SizesAddress | Address | PendingAddress | Stride | SegmentsAddress | LaunchParameter


def count_strided_dims(tensor: Tensor) -> int:
    """How many leading dimensions may have any stride. The others are of fixed size, and contiguous."""
    return max((position + 1 for position, dim in enumerate(tensor.dims) if dim.size is None), default=0)


class ArgumentBuffer:
    """The fields that a function uses, and the lines that read them."""

    def __init__(self) -> None:
        self.fields: list[Field] = []
        self.header = Source()
        self._declared: set[str] = set()

    def position(self, field: Field) -> int:
        if field not in self.fields:
            self.fields.append(field)
        return self.fields.index(field)

    def declare(self, name: str, code: str) -> str:
        if name not in self._declared:
            self._declared.add(name)
            self.header.line(f"{name} = {code}")
        return name

    def declare_parameter(self, name: str) -> str:
        return self.declare(name, f"frame[{self.position(LaunchParameter(name))}]")

    def extent(self, dim: Dim) -> str:
        if dim.size is not None:
            return str(dim.size)
        return self.declare(f"size_{dim.name}", f"frame[{self.position(Extent(dim))}]")

    def length(self, index: Index) -> str:
        """The end of the range of `index`."""
        if not index.dim.ragged:
            return self.extent(index.dim)
        batch, *owners = index.bounded_by
        offset = batch.name
        for owner in owners:
            offset = f"({offset}) * {self.extent(owner.dim)} + {owner.name}"
        table = f"pointer(frame[{self.position(SizesAddress(index.dim))}], int64)"
        return f"{self.declare(f'sizes_{index.dim.name}', table)}[{offset}]"

    def strides(self, tensor: Tensor) -> list[str]:
        leading = count_strided_dims(tensor)
        fixed = [dim.extent({}) for dim in tensor.dims[leading:]]
        given = [f"frame[{self.position(Stride(tensor, position))}]" for position in range(leading)]
        return given + [str(math.prod(fixed[position + 1 :])) for position in range(len(fixed))]

    def view(self, tensor: Tensor, written: bool) -> str:
        """A tuple of the tensor's address and strides."""
        dtype = "int64" if tensor.exact else "REAL"
        address = f"pointer(frame[{self.position(Address(tensor, written))}], {dtype})"
        return self.declare(f"{tensor.name}_view", format_tuple([address, *self.strides(tensor)]))

    def declare_pending_view(
        self, target: Load, domain: tuple[Index, ...], max_uncompensated_terms: int
    ) -> str:
        """The view in which the sums over the indices of `domain` that `target` lacks are compensated."""
        summed = tuple(index.dim for index in domain if index not in target.subscripts)
        position = self.position(PendingAddress(target.tensor, summed, max_uncompensated_terms))
        parts = [f"pointer(frame[{position}], REAL)", *self.strides(target.tensor)]
        return self.declare(f"{target.tensor.name}_pending{position}", format_tuple(parts))


# The integers of a scan's call. `codes` is the address of the key's column, or of the sizes, or zero.
SCAN_FRAME = (
    *("sums", "thread_query", "threads_query", "x", "y", "totals", "codes"),
    *("batch_step", "row_step", "slot_step", "batch", "outer", "length", "inner", "parts"),
)


def needs_totals(layout: ScanLayout, parts: int) -> bool:
    return parts > 1 and any(relation != "=" for _, relation, _ in layout.terms)
