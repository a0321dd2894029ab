"""The backend-independent layout of a scan statement."""

from __future__ import annotations

import math
from dataclasses import dataclass

from commutant_compiler.ir.nodes import Const, Dim, DimKind, Program, Scan, Statement, Tensor

MIRRORED = {"=": "=", "<": ">", ">": "<"}


@dataclass(frozen=True)
class ScanLayout:
    """Both tensors are [batch, *outer, axis, *inner, slots, width]. One of them has a single slot.

    Each term (source, relation, target) adds to a row's `target` slot the `source` slot of all rows whose
    keys have that relation to its own. `key` holds codes [batch, axis, columns, 4]: see
    `lowering.rank_statistics`.
    """

    operand: Tensor
    result: Tensor
    outer: tuple[Dim, ...]
    axis: Dim
    inner: tuple[Dim, ...]
    width: int
    terms: tuple[tuple[int, str, int], ...]
    mean: bool
    key: Tensor | None
    column: int

    @property
    def sources(self) -> int:
        return 1 + max(source for source, _, _ in self.terms)

    @property
    def targets(self) -> int:
        return 1 + max(target for _, _, target in self.terms)

    def reads(self, target: int) -> list[tuple[int, str]]:
        return [(source, relation) for source, relation, own in self.terms if own == target]


def get_scan_layout(statement: Statement) -> ScanLayout:
    scan = statement.value
    assert isinstance(scan, Scan)
    dims = (statement.tensor if scan.adjoint else scan.operand.tensor).dims
    trailing = 2 if dims[-2].kind == DimKind.STACK else 1
    return ScanLayout(
        scan.operand.tensor,
        statement.tensor,
        dims[1 : scan.position],
        dims[scan.position],
        dims[scan.position + 1 : -trailing],
        math.prod(dim.extent({}) for dim in dims[-trailing:]),
        tuple(
            (slot, MIRRORED[relation], 0) if scan.adjoint else (0, relation, slot)
            for slot, relation in enumerate(scan.relations)
        ),
        scan.mean,
        scan.key.tensor if scan.key else None,
        scan.column,
    )


def match_single_scan(program: Program) -> Statement | None:
    """The scan of a program that computes nothing else. A derivative may also return zeros."""
    computed = [statement for statement in program.statements if statement.value != Const(0.0)]
    return computed[0] if len(computed) == 1 and isinstance(computed[0].value, Scan) else None
