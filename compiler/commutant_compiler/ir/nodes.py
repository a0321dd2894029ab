"""The nodes of the IR. Build expressions with `ir.algebra`, which keeps them in normal form.

Padding is part of an index's range, not of an expression: an index over a ragged dimension stops at its
batch element's size. So no statement reads padding, and a program's outputs are zero there.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


class DimKind(enum.Enum):
    BATCH = "batch"
    DYNAMIC = "axis"  # sized at run time
    STATIC = "point"  # of fixed size: a finite group's points, or its orbits
    STACK = "slot"  # a few tensors of one shape, stacked
    CHANNEL = "channel"

    @property
    def rank(self) -> int:
        return list(DimKind).index(self)


@dataclass(frozen=True)
class Dim:
    """What an index ranges over. `size` is None if it is given at run time, under `name`.

    A ragged dimension has a table of sizes [batch, *outer dimensions, outermost first].
    """

    kind: DimKind
    size: int | None = None
    name: str = ""
    ragged: bool = False
    outer: Dim | None = None

    def extent(self, extents: Mapping[str, int]) -> int:
        return extents[self.name] if self.size is None else self.size

    def sizes_shape(self, extents: Mapping[str, int]) -> tuple[int, ...]:
        if self.outer is None:
            return (extents[BATCH.name],)
        return (*self.outer.sizes_shape(extents), self.outer.extent(extents))


@dataclass(frozen=True)
class Index:
    """A loop variable. Over a `within` axis, `owner` is the outer index whose copy of the axis it is in."""

    name: str
    dim: Dim
    owner: Index | None = None

    @property
    def owners(self) -> tuple[Index, ...]:
        return (*self.owner.owners, self.owner) if self.owner else ()

    @property
    def bounded_by(self) -> tuple[Index, ...]:
        """The subscripts into the table of sizes; none if the range is the whole dimension."""
        return (BATCH_INDEX, *self.owners) if self.dim.ragged else ()


BATCH = Dim(DimKind.BATCH, name="batch")
BATCH_INDEX = Index("b", BATCH)
INDEX_LETTERS = {
    DimKind.DYNAMIC: "ijklmn",
    DimKind.STATIC: "pquv",
    DimKind.STACK: "str",
    DimKind.CHANNEL: "cde",
}


def create_fresh_name(kind: DimKind, used_names: set[str]) -> str:
    """Return the first index name for `kind` that is not in `used_names`, and add it to that set."""
    letters = INDEX_LETTERS.get(kind, "b")
    names = (f"{letter}{round_ or ''}" for round_ in range(len(used_names) + 1) for letter in letters)
    name = next(name for name in names if name not in used_names)
    used_names.add(name)
    return name


def create_indices(dims: tuple[Dim, ...]) -> tuple[Index, ...]:
    """One index for each dimension. An inner index belongs to the nearest outer index before it."""
    used_names: set[str] = set()
    latest: dict[Dim, Index] = {}
    indices = []
    for dim in dims:
        latest[dim] = Index(
            create_fresh_name(dim.kind, used_names), dim, latest[dim.outer] if dim.outer else None
        )
        indices.append(latest[dim])
    return tuple(indices)


@dataclass(frozen=True)
class ConstantArray:
    """An array known at compile time. It is computed on first use, and `key` identifies its content."""

    key: str
    compute: Callable[[], np.ndarray] = field(compare=False, repr=False)

    @cached_property
    def array(self) -> np.ndarray:
        return self.compute()


@dataclass(frozen=True)
class Tensor:
    """A named array: a program's input, a statement's result, or a constant that carries its `data`.

    An `exact` one is never cast and has no gradient. It is int64, unless it is a table for `sort` to read. A
    program takes it as an auxiliary input, under its name, and not as an operand.
    """

    name: str
    dims: tuple[Dim, ...]
    data: ConstantArray | None = None
    exact: bool = False

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        return create_indices(self.dims)

    def shape(self, extents: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(dim.extent(extents) for dim in self.dims)

    def __getitem__(self, subscripts: Subscript | tuple[Subscript, ...]) -> Load:
        return Load(self, subscripts if isinstance(subscripts, tuple) else (subscripts,))


@dataclass(frozen=True)
class IndexTable:
    """A relation, with one column of integers for each dimension. A row that is repeated counts each time.

    A table known at compile time has `data` [row_count, columns]. Any other is given at run time, as an
    auxiliary input under its name, as an int64 tensor [columns, rows] that must not be mutated afterwards.
    The whole batch shares it, and its dimensions are not ragged.

    A table with `labels` is derived from that exact input by a backend. Each entry of the tensor gives one
    row: its indices, then its label.
    """

    name: str
    dims: tuple[Dim, ...]
    data: ConstantArray | None = None
    row_count: int = 0
    length: Dim | None = None  # counts the rows in costs, unless the first column does
    labels: Tensor | None = None


# Kernels prefetch by the values of a run-time table this many rows ahead, so it is padded by as many rows.
TABLE_PREFETCH_DISTANCE = 12


@dataclass(frozen=True)
class Shifted:
    """The subscript `index + offset`, into `dim`. A `Bounded` condition keeps it in range where needed."""

    index: Index
    offset: int
    dim: Dim


def list_indices(subscripts: Iterable[Subscript]) -> tuple[Index, ...]:
    """The distinct indices that the subscripts depend on, in order of appearance."""
    indices: list[Index] = []
    for subscript in subscripts:
        if isinstance(subscript, Index):
            indices.append(subscript)
        elif isinstance(subscript, Shifted):
            indices.append(subscript.index)
        elif isinstance(subscript, Load):
            indices += list_indices(subscript.subscripts)
    return tuple(dict.fromkeys(indices))


@dataclass(frozen=True)
class IndexEqual:
    """Holds where two subscripts are equal: on a diagonal, in one slot, or at a label."""

    left: Index
    right: Subscript

    @property
    def free(self) -> frozenset[Index]:
        return frozenset(list_indices((self.left, self.right)))


@dataclass(frozen=True)
class InTable:
    """Holds where the indices form a row of the table.

    It appears directly under a `Reduce` over some of them: a loop over the rows that match the others.
    """

    table: IndexTable
    indices: tuple[Index, ...]

    @property
    def free(self) -> frozenset[Index]:
        return frozenset(self.indices)


@dataclass(frozen=True)
class Bounded:
    """Holds where `start <= index < stop`. The index is one of the statement's own, and is of fixed size."""

    index: Index
    start: int
    stop: int

    @property
    def free(self) -> frozenset[Index]:
        return frozenset([self.index])


Condition = IndexEqual | InTable | Bounded


class Expr:
    """A scalar that depends on its `free` indices."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset().union(*(child.free for child in self.children))

    @property
    def exact_loads(self) -> tuple[Load, ...]:
        """The integers that the node itself reads. They are not values, so they are not `children`."""
        return ()

    def walk(self) -> Iterator[Expr]:
        yield self
        yield from self.exact_loads
        for child in self.children:
            yield from child.walk()

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(node.tensor for node in self.walk() if isinstance(node, Load)))


@dataclass(frozen=True)
class Const(Expr):
    value: float


@dataclass(frozen=True)
class Load(Expr):
    """An entry of a tensor.

    A load of an exact tensor is an indirect subscript. Its label is clamped to the dimension that it
    indexes, so no label causes an access out of bounds.
    """

    tensor: Tensor
    subscripts: tuple[Subscript, ...]

    @cached_property
    def exact_loads(self) -> tuple[Load, ...]:
        return tuple(subscript for subscript in self.subscripts if isinstance(subscript, Load))

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset(list_indices(self.subscripts))


Subscript = Index | int | Shifted | Load


@dataclass(frozen=True)
class Size(Expr):
    """The length of an index's range or, if `inverse`, 1 / max(length, 1). The index itself is not free."""

    index: Index
    inverse: bool = False

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset(self.index.bounded_by)


@dataclass(frozen=True)
class Bernoulli(Expr):
    """An entry of a random array over `dims`: one with `probability`, and zero otherwise.

    It is a hash of the exact scalar `seed` and of the subscripts, which `codegen.hashing` defines. So every
    backend computes the same array, and a backward program recomputes it.
    """

    seed: Load
    dims: tuple[Dim, ...]
    subscripts: tuple[Subscript, ...]
    probability: float

    @property
    def exact_loads(self) -> tuple[Load, ...]:
        return (self.seed,)

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset(list_indices(self.subscripts))


@dataclass(frozen=True)
class Add(Expr):
    terms: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.terms


@dataclass(frozen=True)
class Mul(Expr):
    factors: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.factors


@dataclass(frozen=True)
class Call(Expr):
    """An elementary function; `ir.functions` lists them."""

    function: str
    arguments: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.arguments


@dataclass(frozen=True)
class Where(Expr):
    """`body` where all the conditions hold and zero elsewhere: a select, never a product."""

    conditions: tuple[Condition, ...]
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    @cached_property
    def exact_loads(self) -> tuple[Load, ...]:
        return tuple(
            c.right for c in self.conditions if isinstance(c, IndexEqual) and isinstance(c.right, Load)
        )

    @cached_property
    def free(self) -> frozenset[Index]:
        return self.body.free.union(*(condition.free for condition in self.conditions))


@dataclass(frozen=True)
class Reduce(Expr):
    """`body` combined over `indices`, owners first. An empty range gives zero."""

    indices: tuple[Index, ...]
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    @cached_property
    def free(self) -> frozenset[Index]:
        return self.body.free.union(*(index.bounded_by for index in self.indices)) - set(self.indices)


@dataclass(frozen=True)
class Sum(Reduce):
    pass


@dataclass(frozen=True)
class Max(Reduce):
    """The largest value, or NaN if there is one. Ties share the gradient evenly; at NaN, all get NaN.

    The gradient finds the ties by computing `body` again. So a `Max` is the entire value of its statement,
    and its body adds no product to anything: fused multiply-add could round that in two ways.
    """


@dataclass(frozen=True)
class ExternCall(Expr):
    """An operation on entire tensors that a library computes; `ir.extern` lists them.

    It is the entire value of its statement. Each operand is a load of a tensor at its own indices.
    """

    operation: str
    operands: tuple[Load, ...]
    options: tuple[int, ...] = ()

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset()


@dataclass(frozen=True)
class Scan(Expr):
    """For each of `relations` ("=", "<", ">"), sums the rows whose keys have that relation to this row's.

    The rows lie along the operand's dimension `position`. Their keys are one `column` of the codes `key`, or
    else their positions. A row with no key is in no sum and gets zeros, and `mean` divides by the number of
    the others. The sums are stacked in front of the operand's own slots. The `adjoint` takes such a stack.

    It is the entire value of its statement, and both loads are at their tensors' own indices.
    """

    operand: Load
    position: int
    relations: tuple[str, ...]
    mean: bool = False
    key: Load | None = None
    column: int = 0
    adjoint: bool = False

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.operand, self.key) if self.key else (self.operand,)

    @cached_property
    def free(self) -> frozenset[Index]:
        return frozenset()


@dataclass(frozen=True)
class Statement:
    """`tensor[tensor.indices] = value`. It is the tensor's only definition."""

    tensor: Tensor
    value: Expr


@dataclass(frozen=True)
class Operand:
    """An array that a program takes or returns.

    Usually it is one tensor. A weight [basis, *trailing] is several `parts`, which lie one after another
    along its first dimension and share its last `trailing` dimensions. A backend may store an operand that is
    `saved_for_backward` in its accumulation dtype.
    """

    name: str
    parts: tuple[Tensor, ...]
    trailing: int | None = None
    saved_for_backward: bool = False
    differentiable: bool = True  # for an output: whether the backward program takes a cotangent for it

    @staticmethod
    def of(tensor: Tensor, saved_for_backward: bool = False, differentiable: bool = True) -> Operand:
        return Operand(tensor.name, (tensor,), None, saved_for_backward, differentiable and not tensor.exact)

    @cached_property
    def part_rows(self) -> tuple[int, ...]:
        """The length of each part of a weight along its first dimension."""
        return tuple(math.prod(part.shape({})[: -(self.trailing or 0)]) for part in self.parts)

    @cached_property
    def template(self) -> tuple[int | str, ...]:
        """Its shape, with the name of each dimension that is sized at run time."""
        shape = tuple(dim.name if dim.size is None else dim.size for dim in self.parts[0].dims)
        return shape if self.trailing is None else (sum(self.part_rows), *shape[-self.trailing :])

    def shape(self, extents: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([extents[length] if isinstance(length, str) else length for length in self.template])


@dataclass(frozen=True)
class Program:
    inputs: tuple[Operand, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Operand, ...]

    def nodes(self) -> Iterator[Expr]:
        for statement in self.statements:
            yield from statement.value.walk()

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        """The dimensions that are sized at run time, in order of appearance."""
        tensors = [part for operand in self.inputs for part in operand.parts]
        tensors += [statement.tensor for statement in self.statements]
        tensors += self.exact_inputs
        dims = [dim for tensor in tensors for dim in tensor.dims]
        dims += [node.index.dim for node in self.nodes() if isinstance(node, Size)]
        dims += [dim for table in self.tables for dim in table.dims]
        return tuple(dict.fromkeys(dim for dim in dims if dim.size is None))

    @cached_property
    def tables(self) -> tuple[IndexTable, ...]:
        conditions = (c for node in self.nodes() if isinstance(node, Where) for c in node.conditions)
        return tuple(dict.fromkeys(c.table for c in conditions if isinstance(c, InTable)))

    @cached_property
    def exact_inputs(self) -> tuple[Tensor, ...]:
        defined = {statement.tensor for statement in self.statements}
        reads = (tensor for statement in self.statements for tensor in statement.value.reads)
        return tuple(dict.fromkeys(tensor for tensor in reads if tensor.exact and tensor not in defined))

    @cached_property
    def auxiliary_input_names(self) -> tuple[str, ...]:
        """The keys of its auxiliary inputs: ragged dimensions, then tables, then exact tensors."""
        ragged = (dim.name for dim in self.dims if dim.ragged)
        tables = (table.name for table in self.tables if table.data is None)
        return (*ragged, *tables, *(tensor.name for tensor in self.exact_inputs))

    @cached_property
    def constants(self) -> tuple[Tensor, ...]:
        reads = (tensor for statement in self.statements for tensor in statement.value.reads)
        return tuple(dict.fromkeys(tensor for tensor in reads if tensor.data))
