"""Constructors that keep expressions in normal form, and substitution."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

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
    InTable,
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
    create_fresh_name,
    list_indices,
)

ZERO, ONE = Const(0.0), Const(1.0)
Renaming = Mapping[Index, Subscript]


def _to_expr(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else Const(float(value))


def get_terms(expr: Expr) -> tuple[Expr, ...]:
    return expr.terms if isinstance(expr, Add) else () if expr == ZERO else (expr,)


def get_factors(expr: Expr) -> tuple[Expr, ...]:
    return expr.factors if isinstance(expr, Mul) else () if expr == ONE else (expr,)


def split_predicates(expr: Expr) -> tuple[tuple[Condition, ...], Expr]:
    return (expr.conditions, expr.body) if isinstance(expr, Where) else ((), expr)


def find_label_condition(expr: Expr) -> tuple[Index, Load] | None:
    """The category index and the label that it must equal, if `expr` is guarded by such a condition."""
    for condition in split_predicates(expr)[0]:
        if isinstance(condition, IndexEqual) and isinstance(condition.right, Load):
            return condition.left, condition.right
    return None


def remove_condition(expr: Expr, removed: Condition) -> Expr:
    conditions, body = split_predicates(expr)
    return where((condition for condition in conditions if condition != removed), body)


def split_multiplicity(expr: Expr) -> tuple[Expr, Expr]:
    """The body of a maximum as its value, and the number of candidates that it represents."""
    if isinstance(expr, Call) and expr.function == "counted":
        return expr.arguments[0], expr.arguments[1]
    return expr, ONE


def is_elementwise(expr: Expr) -> bool:
    return not any(isinstance(node, Reduce) for node in expr.walk())


def is_random(expr: Expr) -> bool:
    return any(isinstance(node, Bernoulli) for node in expr.walk())


def add(*values: Expr | float) -> Expr:
    terms = tuple(term for value in values for term in get_terms(_to_expr(value)))
    return Add(terms) if len(terms) > 1 else terms[0] if terms else ZERO


def mul(*values: Expr | float) -> Expr:
    """A product, with its constants folded into a first factor and its conditions moved outside."""
    guarded = [split_predicates(_to_expr(value)) for value in values]
    factors = [factor for _, body in guarded for factor in get_factors(body)]
    scale = math.prod(factor.value for factor in factors if isinstance(factor, Const))
    if scale == 0:
        return ZERO
    kept = (*get_factors(Const(float(scale))), *(f for f in factors if not isinstance(f, Const)))
    product = Mul(kept) if len(kept) > 1 else kept[0] if kept else ONE
    return where([condition for conditions, _ in guarded for condition in conditions], product)


def subtract(left: Expr | float, right: Expr | float) -> Expr:
    return add(left, mul(-1, right))


def call(function: str, *arguments: Expr | float) -> Expr:
    return Call(function, tuple(_to_expr(argument) for argument in arguments))


def where(conditions: Iterable[Condition], body: Expr) -> Expr:
    inner, body = split_predicates(body)
    kept = tuple(
        c for c in dict.fromkeys((*conditions, *inner)) if not isinstance(c, IndexEqual) or c.left != c.right
    )
    return Where(kept, body) if kept and body != ZERO else body


def where_equal(pairs: Iterable[tuple[Subscript, Subscript]], body: Expr) -> Expr:
    conditions = []
    for left, right in pairs:
        if isinstance(left, Index):
            conditions.append(IndexEqual(left, right))
        elif isinstance(right, Index):
            conditions.append(IndexEqual(right, left))
        elif left != right:
            return ZERO
    return where(conditions, body)


def shift_subscript(subscript: Subscript, offset: int, dim: Dim) -> Subscript:
    """`subscript + offset`, as a subscript into `dim`."""
    if isinstance(subscript, Shifted):
        return shift_subscript(subscript.index, subscript.offset + offset, dim)
    if isinstance(subscript, Index):
        return Shifted(subscript, offset, dim) if offset or subscript.dim != dim else subscript
    assert isinstance(subscript, int), "a label has no offset"
    return subscript + offset


def where_bounded(subscript: Subscript, start: int, stop: int, body: Expr) -> Expr:
    """`body` where `start <= subscript < stop`. A condition that always or never holds is folded."""
    if isinstance(subscript, Shifted):
        return where_bounded(subscript.index, start - subscript.offset, stop - subscript.offset, body)
    if isinstance(subscript, Index):
        size = subscript.dim.extent({})
        start, stop = max(start, 0), min(stop, size)
        if stop - start == size:
            return body
        return where([Bounded(subscript, start, stop)], body) if start < stop else ZERO
    assert isinstance(subscript, int), "a label has no bounds"
    return body if start <= subscript < stop else ZERO


def _solve_equality(equality: IndexEqual) -> list[tuple[Subscript, Subscript]]:
    """Each way to express one side's index by the other side."""
    left, right = equality.left, equality.right
    if isinstance(right, Shifted):
        return [(right.index, shift_subscript(left, -right.offset, right.index.dim)), (left, right)]
    return [(right, left), (left, right)]


def reduce_sum(indices: Iterable[Index], body: Expr) -> Expr:
    """A sum, split over terms, with diagonals substituted and invariant factors moved outside."""
    indices = tuple(sorted(indices, key=lambda index: (len(index.owners), len(index.bounded_by))))
    if not indices or body == ZERO:
        return body
    conditions, core = split_predicates(body)
    if isinstance(core, Add):
        return add(*(reduce_sum(indices, where(conditions, term)) for term in core.terms))
    for equality in sorted(
        (c for c in conditions if isinstance(c, IndexEqual)), key=lambda c: len(c.left.owners)
    ):
        for bound, other in _solve_equality(equality):
            if isinstance(bound, Index) and bound in indices:
                remaining = [_rename_index(index, {bound: other}) for index in indices if index != bound]
                summand = substitute(body, {bound: other})
                if isinstance(other, Shifted):
                    summand = where_bounded(other, 0, bound.dim.extent({}), summand)
                return reduce_sum(remaining, summand)
    if (label_condition := find_label_condition(body)) and not label_condition[1].free.issuperset(indices):
        # The label is tested once, outside the sum over the indices that it does not depend on.
        equality, labels = IndexEqual(*label_condition), label_condition[1]
        summand = reduce_sum((i for i in indices if i not in labels.free), remove_condition(body, equality))
        return reduce_sum((index for index in indices if index in labels.free), where([equality], summand))
    if (
        isinstance(core, Sum)
        and not conditions
        and not isinstance(core.body, Where)
        and not {i.name for i in indices} & {i.name for i in core.indices}
    ):
        return reduce_sum((*indices, *core.indices), core.body)
    for index in indices:
        if index not in body.free and not any(index in other.bounded_by for other in indices):
            length = Size(index) if index.dim.size is None else Const(float(index.dim.size))
            return reduce_sum((other for other in indices if other != index), mul(length, body))
    outside = [factor for factor in get_factors(core) if factor.free.isdisjoint(indices)]
    inside = mul(*(factor for factor in get_factors(core) if not factor.free.isdisjoint(indices)))
    outer = [condition for condition in conditions if condition.free.isdisjoint(indices)]
    inner = [condition for condition in conditions if condition not in outer]
    if isinstance(inside, Add):
        return where(outer, mul(*outside, reduce_sum(indices, where(inner, inside))))
    return where(outer, mul(*outside, Sum(indices, where(inner, inside))))


def reduce_max(indices: Iterable[Index], body: Expr) -> Expr:
    indices = tuple(sorted(indices, key=lambda index: (len(index.owners), len(index.bounded_by))))
    return Max(indices, body) if indices and body != ZERO else body


def reduce_like(template: Reduce, indices: Iterable[Index], body: Expr) -> Expr:
    return (reduce_max if isinstance(template, Max) else reduce_sum)(indices, body)


def reduce_mean(indices: Iterable[Index], body: Expr) -> Expr:
    """The mean over each index in turn; over an empty range it is zero."""
    indices = tuple(indices)
    scales = (Size(i, inverse=True) if i.dim.size is None else 1 / i.dim.size for i in indices)
    return reduce_sum(indices, mul(*scales, body))


def _rename_index(index: Index, renaming: Renaming) -> Index:
    replacement = renaming.get(index)
    if isinstance(replacement, Index):
        return replacement
    return Index(index.name, index.dim, _rename_index(index.owner, renaming)) if index.owner else index


def rename_subscripts(subscripts: Iterable[Subscript], renaming: Renaming) -> tuple[Subscript, ...]:
    return tuple(_rename_subscript(subscript, renaming) for subscript in subscripts)


def _rename_subscript(subscript: Subscript, renaming: Renaming) -> Subscript:
    if isinstance(subscript, Index):
        return renaming.get(subscript, _rename_index(subscript, renaming))
    if isinstance(subscript, Shifted):
        return shift_subscript(_rename_subscript(subscript.index, renaming), subscript.offset, subscript.dim)
    if isinstance(subscript, Load):
        return Load(subscript.tensor, rename_subscripts(subscript.subscripts, renaming))
    return subscript


def create_fresh_indices(
    indices: Iterable[Index], used_names: set[str], renaming: Renaming
) -> dict[Index, Subscript]:
    """Extend `renaming` with a name outside `used_names` for each index. Owners come first."""
    extended = dict(renaming)
    for index in indices:
        owner = _rename_index(index.owner, extended) if index.owner else None
        extended[index] = Index(create_fresh_name(index.dim.kind, used_names), index.dim, owner)
    return extended


def substitute(expr: Expr, renaming: Renaming) -> Expr:
    """Replace free indices. Bound ones get the first unused names, so equivalent sums compare equal."""
    match expr:
        case Load(tensor, subscripts):
            return Load(tensor, rename_subscripts(subscripts, renaming))
        case Bernoulli(subscripts=subscripts):
            return replace(expr, subscripts=rename_subscripts(subscripts, renaming))
        case Size(index, inverse):
            owner = _rename_index(index.owner, renaming) if index.owner and index.dim.ragged else None
            return Size(Index("_", index.dim, owner), inverse)
        case Where(conditions, body):
            tables = [
                InTable(c.table, tuple(_rename_index(index, renaming) for index in c.indices))
                for c in conditions
                if isinstance(c, InTable)
            ]
            pairs = [
                rename_subscripts((c.left, c.right), renaming)
                for c in conditions
                if isinstance(c, IndexEqual)
            ]
            guarded = where(tables, where_equal(((a, b) for a, b in pairs), substitute(body, renaming)))
            for bounds in (c for c in conditions if isinstance(c, Bounded)):
                guarded = where_bounded(
                    _rename_subscript(bounds.index, renaming), bounds.start, bounds.stop, guarded
                )
            return guarded
        case Reduce(indices, body):
            visible = rename_subscripts((*expr.free, *renaming), renaming)
            used_names = {index.name for index in list_indices(visible)} - {"b"}
            inner = create_fresh_indices(indices, used_names, renaming)
            return reduce_like(
                expr, (_rename_index(index, inner) for index in indices), substitute(body, inner)
            )
    return map_children(expr, lambda child: substitute(child, renaming))


def map_children(expr: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    match expr:
        case Add(terms):
            return add(*map(transform, terms))
        case Mul(factors):
            return mul(*map(transform, factors))
        case Call(function, arguments):
            return call(function, *map(transform, arguments))
        case Where(conditions, body):
            return where(conditions, transform(body))
        case Reduce(indices, body):
            return reduce_like(expr, indices, transform(body))
    return expr


def canonicalize_indices(expr: Expr, indices: Iterable[Index]) -> Expr:
    """Name bound indices canonically, avoiding the names of `indices`."""
    return substitute(expr, {index: index for index in indices})


def inline(expr: Expr, definitions: Mapping[Tensor, Expr]) -> Expr:
    """Replace each load of a defined tensor by its value, which is in terms of the tensor's own indices."""
    if isinstance(expr, Load) and expr.tensor in definitions:
        return substitute(
            definitions[expr.tensor], dict(zip(expr.tensor.indices, expr.subscripts, strict=True))
        )
    if definitions.keys().isdisjoint(expr.reads):
        return expr
    return map_children(expr, lambda child: inline(child, definitions))


def scatter(target: Load, indices: Iterable[Index], value: Expr) -> Expr:
    """What `target += value`, run over all `indices`, adds to the tensor, in terms of its own indices."""
    indices = tuple(indices)
    target_indices = target.tensor.indices
    renaming = create_fresh_indices(indices, {index.name for index in target_indices} - {"b"}, {})
    pairs = zip(target_indices, rename_subscripts(target.subscripts, renaming), strict=True)
    summed = (_rename_index(index, renaming) for index in indices)
    # There is only one batch index, so it needs no condition to tie it to the tensor's.
    return canonicalize_indices(
        reduce_sum(
            (i for i in summed if i not in target_indices), where_equal(pairs, substitute(value, renaming))
        ),
        target_indices,
    )
