"""A program as a sequence of kernels: what the Triton and Numba emitters print."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from commutant_compiler.ir.algebra import Renaming, rename_subscripts, split_predicates, substitute
from commutant_compiler.ir.nodes import Expr, Index, InTable, Load, Operand, Reduce, Tensor
from commutant_compiler.ir.printing import format_assignment, format_subscripts


def get_domain(indices: Iterable[Index]) -> tuple[Index, ...]:
    return tuple(index for index in indices if index.dim.size is None)


def find_pooled_axes(expr: Reduce) -> tuple[Index, ...]:
    """The dynamic indices that it runs over in full, and not by a table's rows."""
    tabled = {i for c in split_predicates(expr.body)[0] if isinstance(c, InTable) for i in c.indices}
    return get_domain(index for index in expr.indices if index not in tabled)


@dataclass(frozen=True)
class Store:
    """`target = value` at each point of the kernel's domain, and of the target's other indices.

    An `accumulate` store adds to a tensor that starts at zero. So it sums over the indices of the domain that
    the target lacks, and several may share one tensor.

    In a blocked kernel, any other store is its tensor's only one. It gives the sum over the one axis that
    the target lacks or, if `largest`, the maximum.
    """

    target: Load
    value: Expr
    accumulate: bool = False
    largest: bool = False

    def renamed(self, renaming: Renaming) -> Store:
        scope = {index: index for index in self.target.free if not index.owner}
        target = Load(self.target.tensor, rename_subscripts(self.target.subscripts, renaming))
        return Store(target, substitute(self.value, {**scope, **renaming}), self.accumulate)


@dataclass(frozen=True)
class Kernel:
    """One pass over `domain`: the batch and the axes sized at run time, each after its owner.

    Only points whose `ascending` indices are in order (i <= j <= k) are visited. No store reads a tensor that
    the kernel writes; equal subexpressions of its stores are meant to be computed once.

    A `blocked` kernel is a fused reduction that runs in cache-sized blocks. The string identifies its stores'
    common subexpression.
    """

    domain: tuple[Index, ...]
    stores: tuple[Store, ...]
    ascending: tuple[Index, ...] = ()
    blocked: str = ""

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for store in self.stores for tensor in store.value.reads))

    @cached_property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(store.target.tensor for store in self.stores))

    def __str__(self) -> str:
        order = f" with {' <= '.join(index.name for index in self.ascending)}" if self.ascending else ""
        order += " in blocks" if self.blocked else ""
        stores = (
            format_assignment(
                s.target, "max=" if s.largest else "+=" if s.accumulate or self.blocked else "=", s.value
            )
            for s in self.stores
        )
        return "\n".join([f"for {format_subscripts(self.domain) or 'once'}{order}:", *stores])


@dataclass(frozen=True)
class Schedule:
    inputs: tuple[Operand, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[Operand, ...]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.kernels))
