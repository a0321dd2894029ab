"""From a schedule to launches: tiled sub-kernels, split sums, and fusion of independent sub-kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from commutant_compiler.ir.algebra import (
    ZERO,
    add,
    get_factors,
    get_terms,
    map_children,
    split_predicates,
    where_equal,
)
from commutant_compiler.ir.kernels import Kernel, Schedule, Store, find_pooled_axes
from commutant_compiler.ir.nodes import (
    BATCH_INDEX,
    Add,
    Dim,
    DimKind,
    Expr,
    Index,
    Load,
    Mul,
    Operand,
    Reduce,
    Sum,
    Tensor,
    Where,
    list_indices,
)
from commutant_compiler.schedule.gpu.grids import Radix, Range
from commutant_compiler.schedule.gpu.reductions import (
    build_loop_nest,
    collect_dependencies,
    collect_table_indices,
    count_gathered_rows,
    find_reductions,
    get_static_length,
    match_matmul_factors,
)
from commutant_compiler.schedule.table_loops import match_table_loop

# Fewer rows than this would be mostly padding in the smallest matrix product.
MIN_MATMUL_ROWS = 8


@dataclass(frozen=True, eq=False)
class SubKernel:
    """Stores that are tiled alike. A program owns one tile of `rows` by `columns`, at one value of `scalars`.

    Both `rows` and `columns` are flattened. With a `split`, which is the first of the scalars, a program
    takes only its split of each outermost sum over the batch or an axis.
    """

    stores: tuple[Store, ...]
    scalars: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]
    ascending: tuple[Index, ...] = ()
    split: Index | None = None

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel((*self.scalars, *self.rows, *self.columns), self.stores, self.ascending)

    @cached_property
    def sums(self) -> list[Reduce]:
        return [node for store in self.stores for node in find_reductions(store.value)]

    @cached_property
    def multiplies(self) -> bool:
        return any(match_matmul_factors(node, self.rows, self.columns) for node in self.sums)

    @cached_property
    def summed_lanes(self) -> list[tuple[Index, ...]]:
        return [lane for node in self.sums for lane in build_loop_nest(node).lanes]

    @cached_property
    def gathered_rows(self) -> int:
        """Each loop over a table has registers of its own. An indirect load in it doubles its addresses."""
        loops = [loop for loop in map(match_table_loop, self.sums) if loop]
        return (
            sum(count_gathered_rows(loop) * (1 + any(t.exact for t in loop.body.reads)) for loop in loops)
            or 1
        )

    @cached_property
    def order(self) -> int:
        """The power of the axes' size that its work grows with."""
        return _count_dynamic_indices(self.kernel.domain) + max(
            map(_count_dynamic_indices, self.summed_lanes), default=0
        )

    def radices(self, indices: tuple[Index, ...]) -> Range:
        return tuple(Radix(index.dim, self.pair(indices)[1:] == (index,)) for index in indices)

    def pair(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        """The ascending indices, if they are among these. The second counts on from the first, cyclically."""
        return self.ascending if set(self.ascending) <= set(indices) else ()


Launch = tuple[SubKernel, ...]


@dataclass(frozen=True)
class Pipeline:
    """Launches that run in order. No sub-kernel reads what another one of its launch writes."""

    inputs: tuple[Operand, ...]
    launches: tuple[Launch, ...]
    outputs: tuple[Operand, ...]

    @cached_property
    def sub_kernels(self) -> tuple[SubKernel, ...]:
        return tuple(sub_kernel for launch in self.launches for sub_kernel in launch)

    @cached_property
    def tensor_to_operand(self) -> dict[Tensor, Operand]:
        return {part: operand for operand in (*self.inputs, *self.outputs) for part in operand.parts}

    @cached_property
    def temporaries(self) -> tuple[Tensor, ...]:
        written = (tensor for sub_kernel in self.sub_kernels for tensor in sub_kernel.kernel.writes)
        return tuple(tensor for tensor in dict.fromkeys(written) if tensor not in self.tensor_to_operand)


def build_pipeline(schedule: Schedule) -> Pipeline:
    tensors = (tensor for kernel in schedule.kernels for tensor in (*kernel.reads, *kernel.writes))
    splitter = _Splitter(max(map(count_axes, tensors), default=0))
    stages: dict[int, list[SubKernel]] = {}
    ready: dict[Tensor, int] = {}
    for kernel in schedule.kernels:
        for sub_kernel in splitter.sub_kernels(kernel):
            stage = max((ready.get(tensor, 0) for tensor in sub_kernel.kernel.reads), default=0)
            stages.setdefault(stage, []).append(sub_kernel)
            ready |= {tensor: max(stage + 1, ready.get(tensor, 0)) for tensor in sub_kernel.kernel.writes}
    # Programs start in order, so those with long loops go first and the short ones fill the gaps.
    launches = (
        sorted(stages[stage], key=lambda sub_kernel: not _has_dynamic_loop(sub_kernel))
        for stage in sorted(stages)
    )
    return Pipeline(schedule.inputs, tuple(map(tuple, launches)), schedule.outputs)


def _convert_accumulating_stores(kernel: Kernel) -> Iterator[Store]:
    """The kernel's stores, with those that accumulate into a tensor as one store of sums."""
    yield from (store for store in kernel.stores if not store.accumulate)
    for tensor in dict.fromkeys(store.target.tensor for store in kernel.stores if store.accumulate):
        stores = [store for store in kernel.stores if store.target.tensor == tensor]
        indices = tuple(
            subscript if isinstance(subscript, Index) else Index(f"slot{position}", tensor.dims[position])
            for position, subscript in enumerate(stores[0].target.subscripts)
        )
        summed = tuple(index for index in kernel.domain if index not in indices)
        terms = (
            where_equal(zip(indices, store.target.subscripts, strict=True), Sum(summed, store.value))
            for store in stores
        )
        yield Store(tensor[indices], add(*terms))


def count_axes(tensor: Tensor) -> int:
    return sum(dim.kind is DimKind.DYNAMIC for dim in tensor.dims)


def _count_dynamic_indices(indices: frozenset[Index] | tuple[Index, ...]) -> int:
    return sum(index.dim.kind is DimKind.DYNAMIC for index in indices)


def _has_dynamic_loop(sub_kernel: SubKernel) -> bool:
    return any(get_static_length(lane) is None for lane in sub_kernel.summed_lanes)


class _Splitter:
    """Turns kernels into sub-kernels. A sum with few results and many terms uses a partial buffer."""

    def __init__(self, highest_order: int) -> None:
        self._highest_order = highest_order
        self._numbers = count()

    def sub_kernels(self, kernel: Kernel) -> Iterator[SubKernel]:
        groups: dict[frozenset[Index], list[Store]] = {}
        for store in _convert_accumulating_stores(kernel):
            groups.setdefault(store.target.free, []).append(store)
        for stores in groups.values():
            indices = list_indices(stores[0].target.subscripts)
            partials: dict[Expr, Load] = {}
            finished = tuple(Store(s.target, self._split(s.value, indices, partials)) for s in stores)
            for value, partial in partials.items():
                split, *kept = (s for s in partial.subscripts if isinstance(s, Index))
                sub_kernel = _create_sub_kernel((Store(partial, value),), tuple(kept), kernel.ascending)
                yield replace(sub_kernel, scalars=(split, *sub_kernel.scalars), split=split)
            yield _create_sub_kernel(finished, indices, kernel.ascending)

    def _split(self, expr: Expr, indices: tuple[Index, ...], partials: dict[Expr, Load]) -> Expr:
        """The value with its long sums read from partial buffers, which it adds to `partials`."""
        long_sums = add(*(term for term in get_terms(expr) if self._is_long(term, indices)))
        if long_sums == ZERO:
            if isinstance(expr, Reduce):
                return expr
            return map_children(expr, lambda child: self._split(child, indices, partials))
        if long_sums not in partials:
            number = next(self._numbers)
            split = Index("split", Dim(DimKind.BATCH, name=f"splits {number}"))
            kept = (split, *(index for index in indices if index in collect_dependencies(long_sums.free)))
            partials[long_sums] = Tensor(f"partials{number}", tuple(index.dim for index in kept))[kept]
        split_indices = tuple(partials[long_sums].free - set(indices))
        rest = (
            self._split(term, indices, partials)
            for term in get_terms(expr)
            if term not in get_terms(long_sums)
        )
        return add(Sum(split_indices, partials[long_sums]), *rest)

    def _is_long(self, expr: Expr, kept: tuple[Index, ...]) -> bool:
        """Whether the value is the sum of the values that each split of its long sums gives."""
        match expr:
            case Sum(_, body) if indices := find_pooled_axes(expr):
                reads_largest = any(count_axes(tensor) == self._highest_order for tensor in body.reads)
                shrinks = _count_dynamic_indices(indices) > _count_dynamic_indices(kept)
                return BATCH_INDEX in indices or (
                    shrinks and (reads_largest or _count_dynamic_indices(indices) > 1)
                )
            case Sum(_, body) | Where(_, body):
                return self._is_long(body, kept)
            case Add(terms):
                return all(self._is_long(term, kept) for term in terms)
            case Mul(factors):
                with_sums = [factor for factor in factors if find_reductions(factor)]
                return len(with_sums) == 1 and self._is_long(with_sums[0], kept)
        return False


def _create_sub_kernel(
    stores: tuple[Store, ...], indices: tuple[Index, ...], ascending: tuple[Index, ...]
) -> SubKernel:
    channels = tuple(index for index in indices if index.dim.kind is DimKind.CHANNEL)
    columns = channels[-1:]
    in_tables = frozenset().union(*(collect_table_indices(store.value) for store in stores))
    points = (index for index in indices if index.dim.kind not in (DimKind.CHANNEL, DimKind.STACK))
    rows = channels[-2:-1] or tuple(index for index in points if index not in in_tables)
    for store in stores:
        for node in find_reductions(store.value):
            rows = _select_matmul_rows(node, rows, columns)
    scalars = tuple(index for index in indices if index not in (*rows, *columns))
    return SubKernel(stores, scalars, rows, columns, ascending)


def _select_matmul_rows(
    expr: Reduce, rows: tuple[Index, ...], columns: tuple[Index, ...]
) -> tuple[Index, ...]:
    """The rows without the indices that select a matrix, if the sum is then a matrix product."""
    right = (f for f in get_factors(split_predicates(expr.body)[1]) if not f.free.isdisjoint(columns))
    selecting = collect_dependencies(index for factor in right for index in factor.free)
    kept = tuple(index for index in rows if index not in selecting)
    has_enough_rows = (get_static_length(kept) or math.inf) >= MIN_MATMUL_ROWS
    return kept if has_enough_rows and match_matmul_factors(expr, kept, columns) else rows
