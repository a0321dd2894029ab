"""Expressions as PyTorch calls. Every stored tensor is kept zero in its padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from commutant_compiler.codegen.text import Source, join_with_commas
from commutant_compiler.codegen.torch.chunks import (
    CHUNK,
    emit_chunked_reduction,
    find_chunk_index,
    narrow_to_chunk,
)
from commutant_compiler.codegen.torch.hashing import emit_bernoulli
from commutant_compiler.codegen.torch.operations import Operations, collect_indices, collect_sources
from commutant_compiler.codegen.torch.rows import TableReduction, emit_dense_table_contraction, is_dense
from commutant_compiler.codegen.torch.values import (
    Layout,
    TensorCode,
    format_extent,
    format_shape,
    sort_by_layout,
)
from commutant_compiler.ir.algebra import (
    ONE,
    add,
    find_label_condition,
    get_factors,
    get_terms,
    reduce_like,
    remove_condition,
    split_multiplicity,
    split_predicates,
    substitute,
    where,
)
from commutant_compiler.ir.fused_reductions import is_fused_reduction, is_matrix_product
from commutant_compiler.ir.nodes import (
    Add,
    Bernoulli,
    Bounded,
    Call,
    Condition,
    Const,
    Dim,
    Expr,
    Index,
    IndexEqual,
    Load,
    Max,
    Mul,
    Reduce,
    Size,
    Subscript,
    Tensor,
    Where,
)
from commutant_compiler.ir.slices import find_bounds, split_range
from commutant_compiler.schedule.table_loops import TableLoop, match_table_loop

TEMPLATES = {
    "difference": "{} - {}",
    # PyTorch differentiates expm1 as its result plus one, which cancels where the result is near -1.
    "expm1": "torch.where({0} < -1, torch.exp({0}) - 1, torch.expm1({0}))",
    "if_nonzero": "torch.where({} == 0, 0, {})",
    "if_not_less": "torch.where({} < {}, 0, {})",
    "if_positive": "torch.where({} > 0, {}, {})",
    "if_equal": "torch.where({} == {}, {}, 0)",
    "parity": "torch.remainder({}.detach(), 2)",
}


def _is_zero_in_padding(expr: Expr, index: Index) -> bool:
    """Whether the expression is zero, with no mask, where the index is in the padding."""
    match expr:
        case Load():
            return index in expr.subscripts
        case Mul(factors):
            return any(_is_zero_in_padding(factor, index) for factor in factors)
        case Add() | Where() | Reduce() | Call("relu" | "tanh" | "erf" | "detach"):
            return all(_is_zero_in_padding(child, index) for child in expr.children)
    return False


def _find_slot_condition(term: Expr) -> IndexEqual | None:
    conditions = split_predicates(term)[0]
    return next((c for c in conditions if isinstance(c, IndexEqual) and isinstance(c.right, int)), None)


class Printer:
    def __init__(self, source: Source) -> None:
        self.source, self.calls = source, Operations(source)
        self.sources: dict[Tensor, frozenset[str]] = {}
        self._rows: TableReduction | None = None  # inside a loop over a table's rows

    def value(self, expr: Expr, layout: Layout, ragged: Iterable[Index] = ()) -> TensorCode:
        """The expression's value, made zero in the padding of the `ragged` indices."""
        unmasked = [index for index in ragged if not _is_zero_in_padding(expr, index)]
        return self.calls.mask_padding(self._emit_value(expr, layout), unmasked, layout)

    def _emit_value(self, expr: Expr, layout: Layout) -> TensorCode:
        match expr:
            case Const(number):
                return TensorCode(repr(number), number=True)
            case Load(tensor, (Load() as labels, *subscripts)):
                rows = self._load_labels(labels, tensor.dims[0], layout)
                index = self.source.assign(rows.code)
                vectors = f"gather_rows({tensor.name}, 0, {index}.flatten())"
                code = self.source.assign(f"{vectors}.view(*{index}.shape, *{tensor.name}.shape[1:])")
                return TensorCode.at(code, (*rows.indices, *subscripts), rows.sources | self.sources[tensor])
            case Load(tensor, subscripts):
                value = TensorCode.at(tensor.name, subscripts, self.sources.get(tensor, frozenset()))
                return self._rows.gather(value) if self._rows else narrow_to_chunk(value)
            case Bernoulli():
                return emit_bernoulli(self.source, expr)
            case Size(index, inverse) if index.dim.ragged:
                count = f"sizes_{index.dim.name}.to(like.dtype)"
                return TensorCode.at(
                    f"{count}.clamp(min=1).reciprocal()" if inverse else count, index.bounded_by
                )
            case Size(index, inverse):
                return TensorCode(
                    f"(1 / max({format_extent(index.dim)}, 1))" if inverse else format_extent(index.dim),
                    number=True,
                )
            case Mul(factors):
                values = sorted(
                    (self.value(f, layout) for f in factors), key=lambda value: len(value.indices)
                )
                return self.calls.combine(" * ", values, layout)
            case Call(function, arguments):
                # An exponential that overflowed in the padding would turn the zeros there into NaN.
                ragged = sort_by_layout(expr.free, layout) if function == "exp" else ()
                values = [self.value(argument, layout, ragged) for argument in arguments]
                template = TEMPLATES.get(function, f"torch.{function}({{}})")
                return self.calls.apply(template, list(map(self.calls.tensor, values)), layout)
            case Add() | Where() if bounds := find_bounds(expr):
                return self._concatenate(expr, bounds, layout)
            case Add() | Where():
                return self._emit_add(get_terms(expr), layout)
            case Reduce(indices, body) if label_condition := find_label_condition(body):
                return self._sum_by_label(expr, *label_condition, (*layout, *indices))
            case Reduce(indices, body):
                loop, inner = match_table_loop(expr), (*layout, *indices)
                if loop and is_dense(loop):
                    values = self._emit_factors(loop.body, loop.other, inner)
                    return emit_dense_table_contraction(self.calls, loop, values, indices, inner)
                if loop:
                    return self._reduce_rows(expr, loop, layout)
                is_unchunked = all(index.dim != CHUNK for index in layout) and not is_matrix_product(expr)
                if (
                    is_unchunked
                    and is_fused_reduction(expr)
                    and (chunk_index := find_chunk_index(expr, layout))
                ):
                    value = emit_chunked_reduction(self.source, expr, chunk_index, layout, self._emit_value)
                    return self.calls.mask_padding(value, [chunk_index], layout)
                if isinstance(expr, Max):
                    body, ties = split_multiplicity(body)
                    counts = None if ties == ONE else self.value(ties, inner)
                    return self.calls.largest(self.value(body, inner), indices, inner, counts)
                return self.calls.contract(self._emit_factors(body, indices, inner), indices, inner)
        raise TypeError(f"cannot print {expr!r}")

    def _concatenate(self, expr: Expr, bounds: list[Bounded], layout: Layout) -> TensorCode:
        sliced, indices = bounds[0].index, sort_by_layout(expr.free, layout)
        values, pieces = [], []
        for part in split_range(sliced, bounds):
            local_layout = tuple(part.index if index == sliced else index for index in layout)
            renaming = {**{index: index for index in layout}, **part.renaming}
            values.append(self.value(substitute(expr, renaming), local_layout))
            pieces.append(values[-1].expand(sort_by_layout({*indices, part.index}, local_layout)))
        code = self.source.assign(f"torch.cat([{join_with_commas(pieces)}], {indices.index(sliced)})")
        return TensorCode(code, indices, collect_sources(values))

    def _load_labels(self, labels: Load, categories: Dim, layout: Layout) -> TensorCode:
        value = self._emit_value(labels, layout)
        return replace(value, code=f"{value.code}.clamp(0, {categories.extent({}) - 1})")

    def _sum_by_label(self, expr: Reduce, category: Index, labels: Load, layout: Layout) -> TensorCode:
        rows = self._load_labels(labels, category.dim, layout)
        terms = self.value(remove_condition(expr.body, IndexEqual(category, labels)), layout, expr.indices)
        columns = sort_by_layout(expr.free - {category}, layout)
        targets = self.source.assign(f"{rows.code}.flatten()")
        flattened = f"{terms.expand((*rows.indices, *columns))}.flatten(0, {len(rows.indices) - 1})"
        wide = self.source.assign(f"{flattened}.to(get_sum_dtype(like, {targets}))")
        zeros = f"{wide}.new_zeros({format_shape(index.dim for index in (category, *columns))})"
        code = self.source.assign(f"{zeros}.index_add(0, {targets}, {wide}).to(like.dtype)")
        return TensorCode(code, (category, *columns), collect_sources([rows, terms]))

    def _reduce_rows(self, expr: Reduce, loop: TableLoop, layout: Layout) -> TensorCode:
        def emit_message(rows: TableReduction) -> TensorCode:
            self._rows = rows
            value = self.value(reduce_like(expr, loop.other, loop.body), rows.layout)
            self._rows = None
            return value

        rows = TableReduction(self.source, loop, sort_by_layout(expr.free - set(loop.keys), layout))
        return rows.reduce(emit_message, isinstance(expr, Max))

    def _emit_add(self, terms: Sequence[Expr], layout: Layout) -> TensorCode:
        summands = [self.value(term, layout) for term in terms if not isinstance(term, Where)]
        slotted = [(slot, term) for term in terms if (slot := _find_slot_condition(term))]
        for index in dict.fromkeys(equality.left for equality, _ in slotted):
            summands.append(
                self._emit_stack(index, [entry for entry in slotted if entry[0].left == index], layout)
            )
        diagonals = [
            (t.conditions, self.value(t.body, layout))
            for t in terms
            if isinstance(t, Where) and not _find_slot_condition(t)
        ]
        all_values = [*summands, *(value for _, value in diagonals)]
        indices = sort_by_layout(add(*terms).free, layout)

        # Two terms make a new tensor of the full shape. The others are added in place where that is safe.
        summands.sort(key=lambda value: (-len(value.indices), -len(value.sources)))
        summands[1:] = sorted(summands[1:], key=lambda value: -len(value.sources))
        if (
            len(summands) < 2
            or collect_indices(summands[:2], layout) != indices
            or collect_sources(summands[:2]) != collect_sources(all_values)
        ):
            summands += [
                self.calls.select_diagonal(conditions, value, layout) for conditions, value in diagonals
            ]
            return self.calls.combine(" + ", sorted(summands, key=lambda value: len(value.indices)), layout)
        result = self.calls.combine(" + ", summands[:2], layout)
        for value in summands[2:]:
            self.source.line(f"{result.code}.add_({value.align(indices)})")
        if diagonals:
            # A select fuses with its neighbors, and ONNX has no way to write to a diagonal.
            with self.source.block("if torch.compiler.is_compiling()"):
                selects = [
                    self.calls.select_diagonal(conditions, value, layout) for conditions, value in diagonals
                ]
                self.source.line(
                    f"{result.code} = {self.calls.combine(' + ', [result, *selects], layout).code}"
                )
            with self.source.block("else"):
                self._add_on_diagonals(result, diagonals)
        return result

    def _add_on_diagonals(
        self, result: TensorCode, diagonals: Sequence[tuple[Sequence[Condition], TensorCode]]
    ) -> None:
        indices = result.indices
        for conditions, value in diagonals:
            merged: dict[Index, Subscript] = {}
            for equality in conditions:
                assert isinstance(equality, IndexEqual) and isinstance(equality.right, Index)
                kept, dropped = (merged.get(index, index) for index in (equality.right, equality.left))
                merged = {index: kept if to == dropped else to for index, to in merged.items()}
                merged |= {index: kept for index in indices if index == dropped}
            view = TensorCode.at(result.code, tuple(merged.get(index, index) for index in indices))
            term = TensorCode.at(value.code, tuple(merged.get(index, index) for index in value.indices))
            self.source.line(f"{view.code}.add_({term.align(view.indices)})")

    def _emit_stack(
        self, index: Index, terms: Sequence[tuple[IndexEqual, Expr]], layout: Layout
    ) -> TensorCode:
        bodies: list[list[Expr]] = [[] for _ in range(index.dim.extent({}))]
        for equality, term in terms:
            conditions, body = split_predicates(term)
            assert isinstance(equality.right, int)
            bodies[equality.right].append(
                where((condition for condition in conditions if condition != equality), body)
            )
        slots = [
            self.value(substitute(add(*terms), {index: slot_index}), layout)
            for slot_index, terms in enumerate(bodies)
        ]
        shared = collect_indices(slots, layout)
        indices = sort_by_layout((*shared, index), layout)
        code = f"torch.stack([{join_with_commas(s.expand(shared) for s in slots)}], {indices.index(index)})"
        return TensorCode(self.source.assign(code), indices, collect_sources(slots))

    def _emit_factors(self, body: Expr, summed: Layout, layout: Layout) -> list[TensorCode]:
        if all(_is_zero_in_padding(body, index) for index in summed if index.dim.ragged):
            return [self.value(factor, layout) for factor in get_factors(body) or [body]]
        return [self.value(body, layout, summed)]
