"""Stores as loops over a row tile's rows, on vectors along the target's last channel or else the rows."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from commutant_compiler.codegen.hashing import compute_threshold
from commutant_compiler.codegen.numba.arguments import ArgumentBuffer, SegmentsAddress, count_strided_dims
from commutant_compiler.codegen.text import Source, format_tuple, join_with_commas
from commutant_compiler.ir.algebra import (
    add,
    get_factors,
    get_terms,
    is_elementwise,
    mul,
    reduce_sum,
    split_predicates,
    where,
)
from commutant_compiler.ir.kernels import Kernel, Store
from commutant_compiler.ir.nodes import (
    TABLE_PREFETCH_DISTANCE,
    Add,
    Bernoulli,
    Call,
    Const,
    Dim,
    DimKind,
    Expr,
    Index,
    IndexEqual,
    Load,
    Max,
    Mul,
    Reduce,
    Shifted,
    Size,
    Subscript,
    Sum,
    Tensor,
    Where,
    list_indices,
)
from commutant_compiler.schedule.cpu.lanes import (
    MAX_WIDTH,
    ONE_CHANNEL,
    ROW_WIDTH,
    Lanes,
    is_contiguous_along,
    is_contiguous_along_heads,
)
from commutant_compiler.schedule.table_loops import TableLoop, match_table_loop

# The position of a row in the row tile: the first subscript of all scratch memory.
ROW = Index("row", Dim(DimKind.DYNAMIC, name="strip"))
# Tensors with narrower rows mostly fit the cache, so prefetching them only costs time.
MIN_PREFETCH_WIDTH = 8
# A long sum adds this many terms without compensation, and those blocks with it.
BLOCK_TERMS = 32
# A sum into memory, or one of fixed length, is long if it has more terms than this.
MAX_UNCOMPENSATED_TERMS = 256


def format_subscript(subscript: Subscript) -> str:
    if isinstance(subscript, Shifted):
        return f"{subscript.index.name} + {subscript.offset}"
    return subscript.name if isinstance(subscript, Index) else str(subscript)


def _has_long_segments(loop: TableLoop) -> bool:
    if loop.table.data is None:
        return not loop.is_lookup
    return loop.table.row_count > MAX_UNCOMPENSATED_TERMS * math.prod(key.dim.extent({}) for key in loop.keys)


def _merge_table_sums(terms: Sequence[Expr]) -> list[Expr]:
    """The terms, with the sums over the same rows of a table joined."""
    groups: dict[object, list[tuple[Expr, Sum | None]]] = {}
    for number, term in enumerate(terms):
        sums = [factor for factor in get_factors(term) if not is_elementwise(factor)]
        rows = sums[0] if len(sums) == 1 and isinstance(sums[0], Sum) else None
        loop = rows and match_table_loop(rows)
        key = (rows.indices, split_predicates(rows.body)[0]) if rows and loop and not loop.other else number
        groups.setdefault(key, []).append((term, rows))
    joined = []
    for (term, rows), *others in groups.values():
        if rows and others:
            bodies = (
                mul(
                    *(
                        split_predicates(own.body)[1] if own and factor is own else factor
                        for factor in get_factors(one)
                    )
                )
                for one, own in [(term, rows), *others]
            )
            term = Sum(rows.indices, where(split_predicates(rows.body)[0], add(*bodies)))
        joined.append(term)
    return joined


class VectorLoopEmitter:
    def __init__(self, kernel: Kernel, frame: ArgumentBuffer, source: Source) -> None:
        self.kernel, self.frame, self.source = kernel, frame, source
        self.scratch: set[Tensor] = set()
        self.prefetch_distance = 0  # if set, the prefetch distance in rows
        self._prefetched: set[tuple[Tensor, int]] = set()

    def _get_view(self, tensor: Tensor) -> str:
        if tensor in self.scratch:
            return tensor.name
        return self.frame.view(tensor, tensor in self.kernel.writes)

    def format_address(self, load: Load, zeroed: Sequence[Index | None] = ()) -> str:
        """A view and a position in it, at the start of the `zeroed` indices."""
        return f"{self._get_view(load.tensor)}, {self._format_position(load, zeroed)}"

    def _format_position(self, load: Load, zeroed: Sequence[Index | None] = ()) -> str:
        subscripts = zip(load.subscripts, load.tensor.dims, strict=True)
        return format_tuple(0 if s in zeroed else self._format_subscript(s, dim) for s, dim in subscripts)

    def _format_subscript(self, subscript: Subscript, dim: Dim) -> str:
        if isinstance(subscript, Load):
            return f"load_label({self.format_address(subscript)}, {dim.size})"
        return format_subscript(subscript)

    def accumulate(
        self, target: Load, value: str, max_uncompensated_terms: int = MAX_UNCOMPENSATED_TERMS
    ) -> None:
        """Add `value` to a sum in memory, which is compensated above `max_uncompensated_terms` terms."""
        if set(target.subscripts).issuperset(self.kernel.domain):  # a label subscript sums over its indices
            self.source.line(f"increase({self.format_address(target)}, {value})")
            return
        pending = self.frame.declare_pending_view(target, self.kernel.domain, max_uncompensated_terms)
        arguments = [self._get_view(target.tensor), pending, self._format_position(target), value]
        self.source.line(f"accumulate({join_with_commas(arguments)})")

    def format_pending_address(
        self, target: Load, max_uncompensated_terms: int, zeroed: Sequence[Index | None] = ()
    ) -> str:
        """Like `format_address`, in the part of the target's sums that is still pending."""
        pending = self.frame.declare_pending_view(target, self.kernel.domain, max_uncompensated_terms)
        return f"{pending}, {self._format_position(target, zeroed)}"

    def vector(self, expr: Expr, column: Index, width: int) -> str:
        """The expression at the current point, for `width` values of the column."""
        return self._emit_value(expr, Lanes(column, width, ChainMap()))

    @contextmanager
    def loops(self, indices: Sequence[Index]) -> Iterator[None]:
        with ExitStack() as stack:
            for index in indices:
                length = "rows" if index == ROW else self.frame.length(index)
                stack.enter_context(self.source.block(f"for {index.name} in range({length})"))
            yield

    def _sum_range(self, name: str, start: str, stop: str, lanes: Lanes, emit_term: Callable[[], str]) -> str:
        """The sum of a term over a range that may be long. A short one runs a separate uncompensated loop."""
        source, result = self.source, self._emit_zero(lanes)
        start, stop = source.assign(start, "range_start"), source.assign(stop, "range_stop")
        is_short = f"{stop} - {start} <= {BLOCK_TERMS}"
        with source.block(f"if {is_short}"), source.block(f"for {name} in range({start}, {stop})"):
            source.line(f"{result} += {emit_term()}")
        with source.block("else"):
            pending, first = self._emit_zero(lanes), source.name("block")
            with source.block(f"for {first} in range({start}, {stop}, {BLOCK_TERMS})"):
                with source.block(f"for {name} in range({first}, min({first} + {BLOCK_TERMS}, {stop}))"):
                    source.line(f"{pending} += {emit_term()}")
                source.line(f"{result}, {pending} = carry({result}, {pending})")
        return result

    @contextmanager
    def table_rows(self, loop: TableLoop, width: int = 1) -> Iterator[None]:
        entry, (start, stop, values) = self.source.name("entry"), self._locate_segment(loop)
        with self.source.block(f"for {entry} in range({start}, {stop})"):
            self._read_entry(loop, values, entry, width)
            yield

    def _locate_segment(self, loop: TableLoop) -> tuple[str, str, str]:
        """The range of the entries that match the keys, and the array of all entries."""
        arrays = []
        for part, (name, dtype) in enumerate([("offsets", "int64"), ("values", "int32")]):
            position = self.frame.position(
                SegmentsAddress(loop.table, loop.key_columns, loop.value_columns, part)
            )
            arrays.append(self.frame.declare(f"{name}_{position}", f"pointer(frame[{position}], {dtype})"))
        key = "0"
        for index in loop.keys:
            key = index.name if key == "0" else f"({key}) * {self.frame.extent(index.dim)} + {index.name}"
        return f"{arrays[0]}[{key}]", f"{arrays[0]}[{key} + 1]", arrays[1]

    def _read_entry(self, loop: TableLoop, values: str, entry: str, width: int) -> None:
        column_count = len(loop.values)
        if not loop.table.data:
            self._prefetch(
                loop, f"int64({values}[({entry} + {TABLE_PREFETCH_DISTANCE}) * {column_count} + {{}}])", width
            )
        for column, index in enumerate(loop.values):
            self.source.line(f"{index.name} = int64({values}[{entry} * {column_count} + {column}])")

    def _prefetch(self, loop: TableLoop, entry_template: str, width: int) -> None:
        """Prefetch what a later row reads, which the hardware prefetcher cannot predict."""
        inner = {index for node in loop.body.walk() if isinstance(node, Reduce) for index in node.indices}
        inner.update(loop.other)
        for load in dict.fromkeys(node for node in loop.body.walk() if isinstance(node, Load)):
            row = math.prod(dim.extent({}) for dim in load.tensor.dims[count_strided_dims(load.tensor) :])
            if row >= MIN_PREFETCH_WIDTH and not load.free.isdisjoint(loop.values) and not load.exact_loads:
                position = [
                    entry_template.format(loop.values.index(s))
                    if s in loop.values
                    else 0
                    if s in inner
                    else format_subscript(s)
                    for s in load.subscripts
                ]
                prefetch_count = min(row, width if load.free.isdisjoint(inner) else MAX_WIDTH)
                self.source.line(
                    f"prefetch({self._get_view(load.tensor)}, {format_tuple(position)}, {prefetch_count})"
                )

    def emit_stores(self, stores: Sequence[Store], bound: frozenset[Index]) -> None:
        """Emit `stores` over the row tile. Those with the same local indices share loops and values."""
        groups: dict[tuple[Index, ...], list[Store]] = {}
        bound_indices = bound | {ROW, *self.kernel.domain}
        for store in stores:
            own = tuple(
                index for index in list_indices(store.target.subscripts) if index not in bound_indices
            )
            groups.setdefault(own, []).append(store)
        with ExitStack() as stack:
            if groups and self.kernel.domain:
                names = [*(index.name for index in self.kernel.domain[:-1]), "start", "stop", "shift"]
                stack.enter_context(self.source.block("for run in range(count)"))
                self.source.line(f"{join_with_commas(names)} = read_run(runs, run, {len(names)})")
            for own, group in groups.items():
                exprs = [expr for store in group for expr in (store.target, store.value)]
                channels = [
                    index if index.dim.kind == DimKind.CHANNEL else None for index in (ROW, ROW, *own)
                ]
                heads, column = channels[-2:]
                if heads and column and all(is_contiguous_along_heads(expr, heads, column) for expr in exprs):
                    looped, vectors = own[:-2], self._iter_head_vectors(heads, column)
                elif column and all(is_contiguous_along(expr, column, by_heads=True) for expr in exprs):
                    looped, vectors = own[:-1], self._iter_vectors(column)
                else:
                    looped, vectors = own, self._iter_vectors(None)
                with self.loops(looped):
                    for lanes in vectors:
                        in_vectors = column and column.dim == ONE_CHANNEL and self._fills_vectors(exprs)
                        first = (
                            self._emit_row_vectors(group, bound_indices | set(own)) if in_vectors else "start"
                        )
                        self._emit_row_range(group, lanes, bound_indices | set(own), f"{first}, stop")

    def _fills_vectors(self, exprs: Sequence[Expr]) -> bool:
        """Whether consecutive rows can share a vector. On one axis that is not worth the compile time."""
        domain = self.kernel.domain
        return len(domain) > 2 and all(
            ROW not in e.free and is_contiguous_along(e, domain[-1]) for e in exprs
        )

    def _emit_row_vectors(self, stores: Sequence[Store], scope: frozenset[Index]) -> str:
        """Emit the rows that fill entire vectors. Return the name of the first remaining row."""
        inner, rest = self.kernel.domain[-1], self.source.assign("start", "rest")
        nodes = (node for store in stores for node in (store.target, *store.value.walk()))
        strides = dict.fromkeys(
            f"{self._get_view(node.tensor)}[{1 + node.subscripts.index(inner)}] == 1"
            for node in nodes
            if isinstance(node, Load) and inner in node.free
        )
        with self.source.block(f"if {' and '.join([f'stop - start >= {ROW_WIDTH}', *strides])}"):
            self.source.line(f"{rest} = stop - (stop - start) % {ROW_WIDTH}")
            self._emit_row_range(
                stores, Lanes(inner, ROW_WIDTH, ChainMap()), scope, f"start, {rest}, {ROW_WIDTH}"
            )
        return rest

    def _iter_head_vectors(self, heads: Index, column: Index) -> Iterator[Lanes]:
        """One vector for all the heads."""
        self.source.line(f"{heads.name} = {column.name} = 0")
        yield Lanes(column, heads.dim.extent({}) * column.dim.extent({}), ChainMap(), heads)

    def _iter_vectors(self, column: Index | None) -> Iterator[Lanes]:
        """Cover the column with vectors: a loop of the widest, and one for the rest."""
        if column is None:
            yield Lanes(None, 1, ChainMap())
            return
        size = column.dim.extent({})
        looped = 0 if size <= MAX_WIDTH else size - size % MAX_WIDTH
        if looped:
            with self.source.block(f"for {column.name} in range(0, {looped}, {MAX_WIDTH})"):
                yield Lanes(column, MAX_WIDTH, ChainMap())
        if size > looped:
            self.source.line(f"{column.name} = {looped}")
            yield Lanes(column, size - looped, ChainMap())

    def _emit_row_range(
        self, stores: Sequence[Store], lanes: Lanes, scope: frozenset[Index], span: str
    ) -> None:
        """Emit one row range. Its loop-invariant operands and accumulators stay in registers."""
        running = {ROW, *self.kernel.domain[-1:]}
        sums = {}
        with ExitStack() as stack:
            if self.kernel.domain:
                for store in stores:
                    self._hoist(store.value, scope - running, lanes)
                    if (
                        store.accumulate
                        and store.target.free.isdisjoint(running)
                        and store.target not in sums
                    ):
                        sums[store.target] = self._emit_zero(lanes)
                inner = self.kernel.domain[-1].name
                stack.enter_context(self.source.block(f"for {inner} in range({span})"))
                self.source.line(f"row = shift + {inner}")
                if self.prefetch_distance:
                    self._prefetch_next_tile(stores, lanes)
            values = [self._emit_value(store.value, lanes) for store in stores]
            for store, value in zip(stores, values, strict=True):
                if store.target in sums:
                    self.source.line(f"{sums[store.target]} += {value}")
                elif store.accumulate:
                    self.accumulate(store.target, value)
                else:
                    self.source.line(f"store({self.format_address(store.target)}, {value})")
        for target, value in sums.items():
            summed = f"sum_lanes({value}, 1)" if lanes.column in running else value
            self.accumulate(target, summed)

    def _prefetch_next_tile(self, stores: Sequence[Store], lanes: Lanes) -> None:
        """Overlap the loads of the next row tile with the matrix products of this one."""
        inner = self.kernel.domain[-1]
        for node in (node for store in stores for node in (store.target, *store.value.walk())):
            streamed = isinstance(node, Load) and node.subscripts == (*self.kernel.domain, lanes.column)
            if isinstance(node, Load) and streamed and (node.tensor, lanes.width) not in self._prefetched:
                self._prefetched.add((node.tensor, lanes.width))
                position = (
                    f"{inner.name} + {self.prefetch_distance}" if s == inner else format_subscript(s)
                    for s in node.subscripts
                )
                self.source.line(
                    f"prefetch({self._get_view(node.tensor)}, {format_tuple(position)}, {lanes.width})"
                )

    def _hoist(self, expr: Expr, fixed: frozenset[Index], lanes: Lanes) -> None:
        if expr.free <= fixed:
            self._emit_value(expr, lanes)
        elif not isinstance(expr, Where | Reduce):
            for child in expr.children:
                self._hoist(child, fixed, lanes)

    def _emit_splat(self, number: str, lanes: Lanes) -> str:
        return self.source.assign(f"splat({number}, REAL, {lanes.width})")

    def _emit_zero(self, lanes: Lanes) -> str:
        return self._emit_splat("0.0", lanes)

    def _emit_value(self, expr: Expr, lanes: Lanes) -> str:
        if expr not in lanes.known:
            lanes.known[expr] = self._compute(expr, lanes)
        return lanes.known[expr]

    def _compute(self, expr: Expr, lanes: Lanes) -> str:
        match expr:
            case Const(value):
                return self._emit_splat(repr(value), lanes)
            case Size(index, inverse):
                length = self.frame.length(index)
                return self._emit_splat(f"share({length})" if inverse else length, lanes)
            case Bernoulli():
                return self._compute_bernoulli(expr, lanes)
            case Load() if lanes.heads in expr.free and lanes.column not in expr.free:
                heads = f"load({self.format_address(expr)}, {lanes.width // lanes.head_width})"
                return self.source.assign(f"resample({heads}, {lanes.width})")
            case Load():
                reader = "load" if lanes.column in expr.free else "spread"
                return self.source.assign(f"{reader}({self.format_address(expr)}, {lanes.width})")
            case Mul(factors):
                return self.source.assign(" * ".join(self._emit_value(factor, lanes) for factor in factors))
            case Call(function, arguments):
                return self.source.assign(
                    f"{function}({join_with_commas(self._emit_value(a, lanes) for a in arguments)})"
                )
            case Add() | Where():
                return self._emit_add(get_terms(expr), lanes)
            case Sum():
                return self._emit_sum(expr, lanes)
            case Max():
                return self._emit_max(expr, lanes)
        raise TypeError(f"cannot print {expr!r}")

    def _compute_bernoulli(self, expr: Bernoulli, lanes: Lanes) -> str:
        # Read once, ahead of all stores, so that LLVM can hoist the column keys out of the loop over rows.
        seed = self.frame.declare(expr.seed.tensor.name, f"{self._get_view(expr.seed.tensor)}[0][0]")
        row, *inner, column = map(format_subscript, expr.subscripts)
        for subscript, dim in zip(inner, expr.dims[1:], strict=False):
            row = f"({row}) * {self.frame.extent(dim)} + {subscript}"
        column_step, threshold = int(lanes.column in expr.free), compute_threshold(expr.probability)
        return self.source.assign(
            f"bernoulli({join_with_commas([seed, row, column, column_step, threshold, 'REAL', lanes.width])})"
        )

    def _emit_add(self, terms: Sequence[Expr], lanes: Lanes) -> str:
        unconditional = [
            self._emit_value(term, lanes) for term in _merge_table_sums(terms) if not isinstance(term, Where)
        ]
        result = self.source.assign(" + ".join(unconditional)) if unconditional else self._emit_zero(lanes)
        for term in (term for term in terms if isinstance(term, Where)):
            tests = (
                f"{c.left.name} == {format_subscript(c.right)}"
                for c in term.conditions
                if isinstance(c, IndexEqual)
            )
            with self.source.block(f"if {' and '.join(tests)}"):
                self.source.line(f"{result} += {self._emit_value(term.body, lanes.nested())}")
        return result

    def _emit_max(self, expr: Max, lanes: Lanes) -> str:
        result, empty = self._emit_splat("-inf", lanes), self.source.assign("True", "empty")
        loop = match_table_loop(expr)
        with (
            self.table_rows(loop, lanes.width) if loop else nullcontext(),
            self.loops(loop.other if loop else expr.indices),
        ):
            value = self._emit_value(loop.body if loop else expr.body, lanes.nested())
            self.source.line(f"{result} = maximum({result}, {value})\n{empty} = False")
        with self.source.block(f"if {empty}"):
            self.source.line(f"{result} = {self._emit_zero(lanes)}")
        return result

    def _sum_segment(self, loop: TableLoop, lanes: Lanes) -> str:
        entry, (start, stop, values) = self.source.name("entry"), self._locate_segment(loop)

        def emit_term() -> str:
            self._read_entry(loop, values, entry, lanes.width)
            return self._emit_value(reduce_sum(loop.other, loop.body), lanes.nested())

        return self._sum_range(entry, start, stop, lanes, emit_term)

    def _emit_sum(self, expr: Sum, lanes: Lanes) -> str:
        loop, outer, last = match_table_loop(expr), expr.indices[0], expr.indices[-1]
        if loop and _has_long_segments(loop):
            return self._sum_segment(loop, lanes)
        if (
            not loop
            and outer.dim.kind != DimKind.CHANNEL
            and (outer.dim.size or math.inf) > MAX_UNCOMPENSATED_TERMS
        ):
            term = Sum(expr.indices[1:], expr.body) if expr.indices[1:] else expr.body
            length = self.frame.length(outer)
            return self._sum_range(
                outer.name, "0", length, lanes, lambda: self._emit_value(term, lanes.nested())
            )
        result = self._emit_zero(lanes)
        if loop:
            with self.table_rows(loop, lanes.width):
                self.source.line(
                    f"{result} += {self._emit_value(reduce_sum(loop.other, loop.body), lanes.nested())}"
                )
        elif lanes.column and not lanes.heads and not is_contiguous_along(expr.body, lanes.column):
            for inner_lanes in self._iter_head_vectors(lanes.column, last):
                sums = f"sum_groups({self._emit_value(expr.body, inner_lanes)}, {inner_lanes.head_width})"
                self.source.line(f"{result} += resample({sums}, {lanes.width})")
        elif (
            last.dim.kind == DimKind.CHANNEL
            and lanes.column not in expr.free
            and is_contiguous_along(expr.body, last)
        ):
            with self.loops(expr.indices[:-1]):
                for inner_lanes in self._iter_vectors(last):
                    self.source.line(
                        f"{result} += sum_lanes({self._emit_value(expr.body, inner_lanes)}, {lanes.width})"
                    )
        else:
            with self.loops(expr.indices):
                self.source.line(f"{result} += {self._emit_value(expr.body, lanes.nested())}")
        return result
