"""Assembling a program, one statement at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from commutant_compiler.ir.algebra import canonicalize_indices
from commutant_compiler.ir.nodes import BATCH, Dim, DimKind, Expr, Operand, Program, Statement, Tensor
from commutant_compiler.types.groups import Axes, Finite, Group, Within
from commutant_compiler.types.tensors import TensorType

CODE_SLOTS = Dim(DimKind.STACK, 4)  # see `lowering.rank_statistics`
RANDOM_SEED = Tensor("_random_seed", (), exact=True)  # drawn for each call of a program that reads it


def create_channel_dim(size: int) -> Dim:
    return Dim(DimKind.CHANNEL, size)


class Builder:
    """Builds a program. `padded` names the axes whose sizes differ within the batch.

    Names come from the compiler, never from a spec, so equal layers give equal programs and share kernels.
    """

    def __init__(self, group: Group, padded: frozenset[str] = frozenset()) -> None:
        self.group, self.padded = group, padded
        self._inputs: list[Operand] = []
        self._statements: list[Statement] = []
        self._names: set[str] = set()

    def axis_dims(self, axes: Axes) -> tuple[Dim, ...]:
        return tuple(self._axis_dim(axis) for axis in axes)

    def _axis_dim(self, axis: str) -> Dim:
        factor = self.group[axis]
        if isinstance(factor, Finite):
            return Dim(DimKind.STATIC, factor.size, axis)
        outer = self._axis_dim(factor.outer) if isinstance(factor, Within) else None
        return Dim(DimKind.DYNAMIC, None, axis, axis in self.padded, outer)

    def dims(self, value_type: TensorType) -> tuple[Dim, ...]:
        channels = () if value_type.categories else (create_channel_dim(value_type.channels),)
        return (BATCH, *self.axis_dims(value_type.axes), *channels, *[CODE_SLOTS] * value_type.coded)

    def tensor(self, name: str, dims: tuple[Dim, ...], exact: bool = False) -> Tensor:
        """A new tensor under an unused name. `define` it, or make it an input."""
        candidates = (f"{name}{f'_{count}' if count else ''}" for count in range(len(self._names) + 1))
        unused = next(candidate for candidate in candidates if candidate not in self._names)
        self._names.add(unused)
        return Tensor(unused, dims, exact=exact)

    def input(self, name: str, dims: tuple[Dim, ...]) -> Tensor:
        """The program's next input."""
        tensor = self.tensor(name, dims)
        self._inputs.append(Operand.of(tensor))
        return tensor

    @cached_property
    def like(self) -> Tensor:
        """For a program that has no other operand: a scalar with the dtype and device of its numbers."""
        return self.input("like", ())

    def weight(
        self, name: str, leading: list[tuple[Dim, ...]], trailing: tuple[Dim, ...]
    ) -> tuple[Tensor, ...]:
        """The program's next input [rows, *trailing], seen as one tensor for each entry of `leading`."""
        name = self.tensor(name, ()).name
        parts = tuple(
            self.tensor(f"{name}{number}", (*dims, *trailing)) for number, dims in enumerate(leading)
        )
        self._inputs.append(Operand(name, parts, len(trailing)))
        return parts

    def define(self, tensor: Tensor, value: Expr) -> Tensor:
        """Add `tensor[tensor.indices] = value`."""
        self._statements.append(Statement(tensor, canonicalize_indices(value, tensor.indices)))
        return tensor

    def finish(self, *outputs: Tensor, statistics: Sequence[Tensor] = ()) -> Program:
        """`statistics` are further outputs, which have no gradient."""
        operands = (*map(Operand.of, outputs), *(Operand.of(t, differentiable=False) for t in statistics))
        return Program(tuple(self._inputs), tuple(self._statements), operands)
