"""IR expressions as Triton tiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from commutant_compiler.codegen.hashing import compute_threshold
from commutant_compiler.codegen.triton.code import (
    Lane,
    Lanes,
    TileCode,
    Writer,
    broadcast_value,
    chain,
    combine,
    format_shape,
    sort_lanes,
)
from commutant_compiler.codegen.triton.functions import TEMPLATES
from commutant_compiler.codegen.triton.interface import Segments
from commutant_compiler.codegen.triton.parameters import Parameters
from commutant_compiler.codegen.triton.ranges import Ranges, Scope
from commutant_compiler.ir.algebra import add, get_terms, split_predicates, where
from commutant_compiler.ir.nodes import (
    Add,
    Bernoulli,
    Call,
    Const,
    Expr,
    Index,
    IndexEqual,
    Load,
    Max,
    Mul,
    Size,
    Sum,
    Where,
)
from commutant_compiler.schedule.gpu.reductions import (
    build_loop_nest,
    count_gathered_rows,
    find_reductions,
    get_static_length,
    match_matmul_factors,
)
from commutant_compiler.schedule.gpu.tiles import ITEM_BYTES, MIN_DOT_SIZE, Tiles
from commutant_compiler.schedule.table_loops import TableLoop, match_table_loop

# A sum of dynamic length is uncompensated within blocks of this many steps, and compensated across them.
BLOCK_STEPS = 32

Block = Callable[[], AbstractContextManager[None]]  # prints the code before and after a block's steps


@dataclass(frozen=True)
class Dialect:
    """What Triton's interpreter cannot run as a GPU does."""

    bfloat16_products: bool = True
    run_time_ranges: bool = True


class ExpressionPrinter:
    def __init__(self, tiles: Tiles, dialect: Dialect, parameters: Parameters, out: Writer) -> None:
        self._tiles, self._dialect, self._parameters, self._out = tiles, dialect, parameters, out
        self._numerics = tiles.numerics
        self._type = f"tl.{tiles.numerics.accumulator}"
        self.ranges = Ranges(tiles.job, parameters, out)
        self._shared = {node for node, uses in Counter(tiles.job.sums).items() if uses > 1}

    def value(self, scope: Scope, expr: Expr) -> TileCode:
        """The expression in the accumulation type. Equal expressions in one scope are computed once."""
        return scope.once(expr, lambda: self._compute(scope, expr))

    def _compute(self, scope: Scope, expr: Expr) -> TileCode:
        match expr:
            case Const(number):
                return self._create_full((), number)
            case Load(tensor):
                stored = self._load_raw(scope, expr)
                if self._parameters.dtype(tensor) == self._numerics.accumulator:
                    return stored
                return replace(stored, code=f"{stored.code}.to({self._type})")
            case Bernoulli():
                return self._compute_bernoulli(scope, expr)
            case Size(index, inverse):
                # Not the masks' own load of the size: Triton 3.6 can fail to give one load both layouts.
                size = combine(f"tl.cast({{}}, {self._type})", self.ranges.size(scope, index, unneeded=1))
                return (
                    self._out.variable("share", combine("1.0 / tl.maximum({}, 1.0)", size))
                    if inverse
                    else size
                )
            case Mul(factors):
                return chain("*", [self.value(scope, factor) for factor in factors])
            case Call("counted" | "detach", (argument, *_)):
                return self.value(scope, argument)
            case Call(function, arguments):
                self._out.called.add(function)
                values = [self._out.named("argument", self.value(scope, a)) for a in arguments]
                return self._out.variable(f"{function}_of", combine(TEMPLATES[function], *values))
            case Where(conditions, body) if not self._find_uniform_conditions(scope, expr):
                inner = scope.inner()
                tests = [self._out.variable("holds", self._emit_condition(scope, c)) for c in conditions]
                inner.guards += tests
                return self.select(inner, tests, self.value(inner, body))
            case Max():
                return self._emit_max(scope, expr)
            case Add(terms) if not any(self._adds_in_place(scope, term) for term in terms):
                return self._out.variable("terms", chain("+", [self.value(scope, term) for term in terms]))
        if not isinstance(expr, Add | Sum | Where):
            raise TypeError(f"the Triton emitter has no form for {type(expr).__name__}")
        total = self._out.variable("total", self._create_full(scope.lanes(expr.free), 0.0))
        self._add_terms(scope, expr, total)
        return total

    def _compute_bernoulli(self, scope: Scope, expr: Bernoulli) -> TileCode:
        seed = self._load_raw(scope, expr.seed)
        row = self.ranges.position(scope, expr.dims[:-1], expr.subscripts[:-1])
        column = self.ranges.evaluate_subscript(scope, expr.subscripts[-1], expr.dims[-1])
        self._out.called.add("mix_bits")
        row_key = self._out.variable("row_key", combine("mix_bits({} + {})", seed, row))
        column_key = self._out.variable("column_key", combine("mix_bits(({} >> 32) + {}) | 1", seed, column))
        is_kept = f"tl.mul({{}}, {{}}, sanitize_overflow=False) < {compute_threshold(expr.probability)}"
        return self._out.variable("kept", combine(f"({is_kept}).to({self._type})", row_key, column_key))

    def select(self, scope: Scope, guards: Iterable[TileCode], value: TileCode) -> TileCode:
        """The value where all the guards hold, and zero elsewhere."""
        needed = [guard for guard in guards if guard not in value.masks]
        return combine("tl.where({}, {}, 0.0)", self.ranges.all_of(scope, needed), value) if needed else value

    def _create_full(self, lanes: Lanes, number: float) -> TileCode:
        literal = repr(number) if math.isfinite(number) else f"float('{number}')"
        return TileCode(f"tl.full({format_shape(lanes)}, {literal}, {self._type})", lanes)

    def _load_raw(self, scope: Scope, element: Load) -> TileCode:
        """A load in the type that the tensor is stored in."""

        def load() -> TileCode:
            tile = self.ranges.load(scope, self.ranges.address(scope, element))
            return self._out.variable(f"{element.tensor.name}_tile", tile)

        return scope.once((element, "stored"), load)

    def _emit_condition(self, scope: Scope, condition: object) -> TileCode:
        assert isinstance(condition, IndexEqual), "a table appears directly under its sum"
        right = self.ranges.evaluate_subscript(scope, condition.right, condition.left.dim)
        return combine("{} == {}", scope.at(condition.left), right)

    def _find_uniform_conditions(self, scope: Scope, expr: Expr) -> list[IndexEqual]:
        """The conditions that are the same for the whole tile."""
        return [
            c
            for c in split_predicates(expr)[0]
            if isinstance(c, IndexEqual) and not self._emit_condition(scope, c).lanes
        ]

    def _adds_in_place(self, scope: Scope, expr: Expr) -> bool:
        return (isinstance(expr, Sum) and expr not in self._shared) or bool(
            self._find_uniform_conditions(scope, expr)
        )

    def _add(self, scope: Scope, expr: Expr, total: TileCode) -> None:
        """Print `total += expr`."""
        if isinstance(expr, Add) or self._adds_in_place(scope, expr):
            self._add_terms(scope, expr, total)
        else:
            self._increase(total, self.value(scope, expr))

    def _increase(self, total: TileCode, value: TileCode) -> None:
        self._out.statement(f"{total.code} += {value.within(total.lanes)}")

    def _add_terms(self, scope: Scope, expr: Expr, total: TileCode) -> None:
        remaining_terms = []
        for term in get_terms(expr):
            if branches := self._find_uniform_conditions(scope, term):
                conditions, body = split_predicates(term)
                with self._out.branch(chain("&", [self._emit_condition(scope, c) for c in branches])):
                    self._add(scope.inner(), where([c for c in conditions if c not in branches], body), total)
            elif isinstance(term, Sum) and (term is expr or term not in self._shared):
                self._add_sum(scope, term, total)
            else:
                remaining_terms.append(term)
        # Together and last: a product's result has a layout of its own, and each change of layout costs.
        if remaining_terms:
            self._increase(total, self.value(scope, add(*remaining_terms)))

    def _add_sum(self, scope: Scope, expr: Sum, total: TileCode) -> None:
        loops, lanes = build_loop_nest(expr), scope.lanes(expr.free)
        if table := match_table_loop(expr):
            self._add_rows(scope, table, total)
            return
        scope = scope.inner(expr.indices)
        factors = None
        if len(lanes) == 2 and min(lane.width for lane in lanes) >= MIN_DOT_SIZE:
            factors = match_matmul_factors(expr, lanes[0].indices, lanes[1].indices)
        with ExitStack() as scalar_loops:
            for index in loops.scalars:
                stop = self._parameters.extent(index.dim)
                scope.indices[index] = scalar_loops.enter_context(
                    self._emit_loop(index.name, TileCode("0"), stop, 1)
                )
            if factors:
                self._add_product(scope, loops.lanes[0], factors, lanes, total)
            elif loops.lanes:
                self._add_reduction(scope, loops.lanes, expr.body, lanes, total)
            else:
                self._add(scope, expr.body, total)

    def _add_rows(self, scope: Scope, loop: TableLoop, total: TileCode) -> None:
        body = Sum(loop.other, loop.body) if loop.other else loop.body
        scope = scope.inner(loop.values)
        if loop.table.data:
            with self._emit_table_loop(scope, loop, None):
                self._add(scope, body, total)
            return
        lane = self._create_rows_lane(scope, loop, total.lanes)
        with (
            self._accumulate(total, total.lanes, [lane], not loop.is_lookup) as (partial, block),
            self._emit_table_loop(scope, loop, lane, block) as guards,
        ):
            self._increase(partial, self.select(scope, guards, self.value(scope, body)))

    @contextmanager
    def _accumulate(
        self, total: TileCode, lanes: Lanes, summed: list[Lane], is_long: bool
    ) -> Iterator[tuple[TileCode, Block | None]]:
        """A tile to add terms to, whose sum over the `summed` lanes is then added to `total`.

        If the sum may be long, the loop over the terms must also run in blocks.
        """
        out, zeros = self._out, self._create_full(sort_lanes((*lanes, *summed)), 0.0)
        if not is_long or self._numerics.accumulator == "float64":
            partial = out.variable("partial", zeros) if summed or total.lanes != lanes else total
            yield partial, None
            if partial != total:
                self._increase(total, _reduce_lanes("tl.sum({}, {})", partial, summed))
            return
        carried, pending = (
            out.variable(hint, self._create_full(lanes, 0.0)) for hint in ("carried", "pending")
        )
        partial = TileCode(out.names.fresh("partial"), zeros.lanes) if summed else pending
        out.called.add("carry")

        @contextmanager
        def block() -> Iterator[None]:
            if summed:
                out.statement(f"{partial.code} = {zeros.code}")
            yield
            if summed:
                self._increase(pending, _reduce_lanes("tl.sum({}, {})", partial, summed))
            out.statement(f"{carried.code}, {pending.code} = carry({carried.code}, {pending.code})")

        yield partial, block
        self._increase(total, carried)

    def _create_rows_lane(self, scope: Scope, loop: TableLoop, lanes: Lanes) -> Lane:
        return Lane(_compute_rank_before_last(scope, lanes), count_gathered_rows(loop), loop.values)

    @contextmanager
    def _emit_table_loop(
        self, scope: Scope, loop: TableLoop, lane: Lane | None, block: Block | None = None
    ) -> Iterator[list[TileCode]]:
        """A loop over the rows that match the keys: one by one, or along a lane for a whole tile of keys."""
        offsets, values = (
            self._parameters.pointer(
                Segments(loop.table, loop.key_columns, loop.value_columns, part),
                f"{loop.table.name} {hint}",
                dtype,
            )
            for part, (hint, dtype) in enumerate((("offsets", "int64"), ("rows", "int32")))
        )
        key = self.ranges.position(scope, tuple(index.dim for index in loop.keys), loop.keys)
        first, stop = (
            self._out.variable(hint, self.ranges.load(scope, combine(f"{offsets} + {{}}{after}", key)))
            for hint, after in (("first", ""), ("stop", " + 1"))
        )
        outer_guard_count = len(scope.guards)
        with ExitStack() as stack:
            if lane is None:
                entry = stack.enter_context(self._emit_loop("entry", first, stop, 1))
            else:
                count = combine("{} - {}", stop, first)
                longest = self._out.variable("longest", _reduce_lanes("tl.max({}, {})", count, count.lanes))
                step = stack.enter_context(self._emit_loop("step", TileCode("0"), longest, lane.width, block))
                steps = TileCode(f"tl.arange(0, {lane.width})", (lane,))
                entry = self._out.variable("entry", chain("+", (first, step, steps)))
                scope.guards.append(self._out.variable("listed", combine("{} < {}", entry, stop)))
            for column, index in enumerate(loop.values):
                address = combine(f"{values} + {{}} * {len(loop.values)} + {column}", entry)
                value = combine(
                    f"{{}}.to(tl.{self._parameters.index_dtype})", self.ranges.load(scope, address)
                )
                scope.indices[index] = self._out.variable(index.name, value)
            self.ranges.exclude_padding(scope, loop.values)
            yield scope.guards[outer_guard_count:]

    def _emit_max(self, scope: Scope, expr: Max) -> TileCode:
        """`tl.max` drops NaN, so `seen` tells no candidate (0), numbers (1) and NaN (2) apart."""
        loops, table, lanes = build_loop_nest(expr), match_table_loop(expr), scope.lanes(expr.free)
        scope = scope.inner(expr.indices)
        rows = [self._create_rows_lane(scope, table, lanes)] if table else []
        reduced = [*rows, *self._create_summed_lanes(scope, loops.lanes, (*lanes, *rows))]
        best = self._out.variable("best", self._create_full(sort_lanes((*lanes, *reduced)), -math.inf))
        seen = self._out.variable("seen", self._create_full(best.lanes, 0.0))
        with ExitStack() as stack:
            guards = stack.enter_context(self._emit_table_loop(scope, table, rows[0])) if table else []
            for index in (index for index in loops.scalars if not table or index in table.other):
                stop = self._parameters.extent(index.dim)
                scope.indices[index] = stack.enter_context(
                    self._emit_loop(index.name, TileCode("0"), stop, 1)
                )
            for lane in reduced[len(rows) :]:
                guards = guards + stack.enter_context(self._emit_tile_loop(scope, lane))
            value = self._out.named("candidate", self.value(scope, table.body if table else expr.body))
            better = chain("&", [*guards, combine("{} > {}", value, best)])
            state = self.select(scope, guards, combine("tl.where({0} == {0}, 1.0, 2.0)", value))
            self._out.statement(f"{best.code} = {combine('tl.where({}, {}, {})', better, value, best).code}")
            self._out.statement(f"{seen.code} = {combine('tl.maximum({}, {})', seen, state).code}")
        best, seen = (
            self._out.named("largest", _reduce_lanes("tl.max({}, {})", v, reduced)) for v in (best, seen)
        )
        template = "tl.where({0} == 1, {1}, tl.where({0} == 0, 0.0, float('nan')))"
        return self._out.variable("maximum", combine(template, seen, best))

    def _add_product(
        self,
        scope: Scope,
        indices: tuple[Index, ...],
        factors: tuple[Expr, Expr],
        lanes: Lanes,
        total: TileCode,
    ) -> None:
        half = self._numerics.half and all(map(self._fits_half, factors))
        staged = sum(
            side.width * ITEM_BYTES[self._parameters.dtype(load.tensor)]
            for factor, side in zip(factors, lanes, strict=True)
            for load in set(factor.walk())
            if isinstance(load, Load)
        )
        lane = Lane((lanes[0].rank + lanes[1].rank) / 2, self._tiles.depth(indices, staged), indices)
        # Tensor cores round their operands more coarsely than a sequential sum rounds its terms.
        is_long = get_static_length(indices) is None and not self._numerics.tensor_cores
        with (
            self._accumulate(total, lanes, [], is_long) as (result, block),
            self._emit_tile_loop(scope, lane, block) as guards,
        ):
            left, right = (
                self._out.named(
                    hint,
                    broadcast_value(
                        self._emit_operand(scope, factor, guards, half), sort_lanes((side, lane))
                    ),
                )
                for hint, factor, side in zip(("left", "right"), factors, lanes, strict=True)
            )
            options = "" if half else f", input_precision={self._precision!r}, out_dtype={self._type}"
            self._out.statement(f"{result.code} = tl.dot({left.code}, {right.code}, {result.code}{options})")

    @property
    def _precision(self) -> str:
        return self._numerics.precision if self._numerics.accumulator == "float32" else "ieee"

    def _fits_half(self, factor: Expr) -> bool:
        """Whether rounding to the half type loses no more than PyTorch would. A sum could overflow it."""
        is_stored_as_half = all(
            t.exact or self._parameters.dtype(t) == self._numerics.dtype for t in factor.reads
        )
        return is_stored_as_half and not find_reductions(factor)

    def _emit_operand(self, scope: Scope, factor: Expr, guards: list[TileCode], half: bool) -> TileCode:
        if half and isinstance(factor, Load):
            value = self.select(scope, guards, self._load_raw(scope, factor))
        else:
            value = self.select(scope, guards, self.value(scope, factor))
            value = combine(f"{{}}.to(tl.{self._numerics.dtype})", value) if half else value
        widened = half and self._numerics.dtype == "bfloat16" and not self._dialect.bfloat16_products
        return combine(f"{{}}.to({self._type})", value) if widened else value

    def _add_reduction(
        self, scope: Scope, groups: tuple[tuple[Index, ...], ...], body: Expr, lanes: Lanes, total: TileCode
    ) -> None:
        """Terms are added up elementwise, and across threads only once for each block."""
        summed = self._create_summed_lanes(scope, groups, lanes)
        is_long = get_static_length(summed[0].indices) is None
        with self._accumulate(total, lanes, summed, is_long) as (partial, block), ExitStack() as loops:
            guards = loops.enter_context(self._emit_tile_loop(scope, summed[0], block))
            for lane in summed[1:]:
                guards = guards + loops.enter_context(self._emit_tile_loop(scope, lane))
            self._increase(partial, self.select(scope, guards, self.value(scope, body)))

    def _create_summed_lanes(
        self, scope: Scope, groups: tuple[tuple[Index, ...], ...], lanes: Lanes
    ) -> list[Lane]:
        summed: list[Lane] = []
        for indices in reversed(groups):
            results = math.prod(lane.width for lane in (*lanes, *summed))
            summed.insert(
                0,
                Lane(
                    _compute_rank_before_last(scope, (*lanes, *summed)),
                    self._tiles.summed(indices, results),
                    indices,
                ),
            )
        return summed

    @contextmanager
    def _emit_tile_loop(
        self, scope: Scope, lane: Lane, block: Block | None = None
    ) -> Iterator[list[TileCode]]:
        """A loop over the tiles of a summed lane. It yields the guards that mask out invalid terms."""
        start, stop = TileCode("0"), self.ranges.length(lane.indices)
        length, split = get_static_length(lane.indices), self._tiles.job.split
        if length is None and split in scope.indices:
            # Taking the split out of the scope leaves the nested sums unsplit.
            number, split_count = scope.indices.pop(split), self._parameters.extent(split.dim)
            template = f"(({{}} + {lane.width - 1}) // {lane.width} + {{}} - 1) // {{}} * {lane.width}"
            split_length = self._out.variable("share", combine(template, stop, split_count, split_count))
            start = self._out.variable("first", chain("*", (number, split_length)))
            stop = self._out.variable("stop", combine("tl.minimum({} + {}, {})", start, split_length, stop))
        outer_guard_count = len(scope.guards)
        with ExitStack() as loop:
            if length is None or length > lane.width:
                start = loop.enter_context(self._emit_loop("start", start, stop, lane.width, block))
            self.ranges.enter(scope, lane, start, stop)
            self.ranges.exclude_padding(scope, lane.indices)
            yield scope.guards[outer_guard_count:]

    @contextmanager
    def _emit_loop(
        self, hint: str, start: TileCode, stop: TileCode, step: int, block: Block | None = None
    ) -> Iterator[TileCode]:
        if block:
            with self._emit_loop("block", start, stop, step * BLOCK_STEPS) as first, block():
                end = combine(f"tl.minimum({{}} + {step * BLOCK_STEPS}, {{}})", first, stop)
                with self._emit_loop(hint, first, self._out.variable("block_stop", end), step) as counter:
                    yield counter
        elif stop.code.isdigit() or self._dialect.run_time_ranges:
            name = self._out.names.fresh(hint)
            bounds = stop.code if (start.code, step) == ("0", 1) else f"{start.code}, {stop.code}, {step}"
            with self._out.block(f"for {name} in range({bounds})"):
                yield TileCode(name)
        else:
            counter = self._out.variable(hint, start)
            with self._out.block(f"while {counter.code} < {stop.code}"):
                yield counter
                self._out.statement(f"{counter.code} += {step}")


def _reduce_lanes(template: str, value: TileCode, lanes: Iterable[Lane]) -> TileCode:
    """The value reduced along each of the lanes, by a function of a tile and an axis."""
    for lane in lanes:
        kept = tuple(other for other in value.lanes if other != lane)
        value = TileCode(template.format(value.code, value.lanes.index(lane)), kept)
    return value


def _compute_rank_before_last(scope: Scope, lanes: Lanes) -> float:
    """A new rank, which leaves the last of the lanes last."""
    last = max((lane.rank for lane in lanes), default=1.0)
    others = (lane.rank for value in scope.indices.values() for lane in value.lanes)
    return (
        last
        + max((rank for rank in (*others, *(lane.rank for lane in lanes)) if rank < last), default=last - 1)
    ) / 2
