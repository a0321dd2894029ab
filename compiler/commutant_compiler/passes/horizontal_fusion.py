"""One pass over a tensor: sums over axes become accumulating stores, and kernels of one domain merge."""

from __future__ import annotations

from dataclasses import replace

from commutant_compiler.ir.algebra import (
    add,
    create_fresh_indices,
    find_label_condition,
    get_terms,
    mul,
    reduce_sum,
    rename_subscripts,
    split_predicates,
    substitute,
    where,
)
from commutant_compiler.ir.kernels import Kernel, Store, find_pooled_axes, get_domain
from commutant_compiler.ir.nodes import Expr, Index, IndexEqual, Load, Mul, Sum, Where


def hoist_sums(kernel: Kernel) -> list[Kernel]:
    """One kernel for each term that sums over an axis, and one for the other terms."""
    if len(kernel.stores) > 1 or kernel.stores[0].accumulate:
        return [kernel]
    (store,) = kernel.stores
    terms = [_lift_sums(term) for term in get_terms(store.value)]
    if not any(summed for summed, _ in terms):
        return [kernel]
    unsummed = get_terms(add(*(term for summed, term in terms if not summed)))
    pieces = [((), term) for term in unsummed] + [(summed, term) for summed, term in terms if summed]
    return [
        _create_accumulating_kernel(kernel.domain + summed, store.target, term) for summed, term in pieces
    ]


def _lift_sums(expr: Expr) -> tuple[tuple[Index, ...], Expr]:
    """The dynamic indices, and the indices of labels, that `expr` is a sum over, and the summand."""
    match expr:
        case Sum(indices, body):
            inner, summand = _lift_sums(body)
            pooled = indices if find_label_condition(body) else find_pooled_axes(expr)
            return pooled + inner, reduce_sum((index for index in indices if index not in pooled), summand)
        case Where(conditions, body):
            summed, summand = _lift_sums(body)
            return summed, where(conditions, summand)
        case Mul(factors):
            for position, factor in enumerate(factors):
                summed, summand = _lift_sums(factor)
                if summed:
                    return summed, mul(*factors[:position], summand, *factors[position + 1 :])
    return (), expr


def _create_accumulating_kernel(domain: tuple[Index, ...], target: Load, term: Expr) -> Kernel:
    """The domain is ordered and named after the widest load, which is then read in memory order."""
    if label_condition := find_label_condition(term):
        # Each term is added to the row that its label selects.
        category, labels = label_condition
        target = Load(target.tensor, rename_subscripts(target.subscripts, {category: labels}))
        term = substitute(term, {**{index: index for index in domain}, category: labels})
    slots = {
        c.left: c.right
        for c in split_predicates(term)[0]
        if isinstance(c, IndexEqual) and isinstance(c.right, int)
    }
    loads = [node for node in term.walk() if isinstance(node, Load)]
    widest = max(reversed(loads), key=lambda load: len(load.free & set(domain)), default=target)
    order = [
        i
        for s in (*widest.subscripts, *domain)
        if isinstance(s, Index) and s in domain
        for i in (*s.owners, s)
    ]
    ordered = sorted(dict.fromkeys(get_domain(order)), key=lambda index: index.dim.kind.rank)
    renaming = create_fresh_indices(ordered, set(), slots)
    renamed = tuple(index for index in rename_subscripts(ordered, renaming) if isinstance(index, Index))
    return Kernel(renamed, (Store(target, term, accumulate=True).renamed(renaming),))


def merge_passes(kernels: list[Kernel]) -> list[Kernel]:
    """Move each kernel into the latest one with its domain, unless it needs a result from there on."""
    merged: list[Kernel] = []
    for kernel in kernels:
        dependencies = [
            index for index, other in enumerate(merged) if not set(other.writes).isdisjoint(kernel.reads)
        ]
        earliest = max(dependencies, default=-1) + 1
        shape = replace(kernel, stores=())
        candidates = [
            index for index in range(earliest, len(merged)) if replace(merged[index], stores=()) == shape
        ]
        if candidates:
            merged[candidates[-1]] = replace(kernel, stores=merged[candidates[-1]].stores + kernel.stores)
        else:
            # Work on weights alone goes first, so that it does not separate the passes over the batch.
            merged.insert(len(merged) if kernel.domain or dependencies else 0, kernel)
    return merged
