"""Linking: consecutive kernel calls as one function, whose temporaries share a workspace."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import torch

    from commutant.backends import AuxiliaryInputs, Extents, Run
    from commutant_compiler.ir.nodes import Operand


@dataclass(frozen=True)
class KernelCall:
    """A built program, and the value ID of each of its operands."""

    executable: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    integer_inputs: Mapping[str, int]


class Linkable(abc.ABC):
    """A built program that can be called alone, or linked with others of its backend."""

    linkable_dtypes: ClassVar[Collection[torch.dtype]]
    # From (calls, inputs, outputs, operands, dtype) to a function from the values `inputs` to `outputs`.
    # `operands` gives the shape of each value.
    link: ClassVar[Callable[..., Run]]

    @staticmethod  # noqa: B027
    def load_kernels(executables: Sequence[Any], dtype: torch.dtype) -> None:
        """Load or build the kernels of several programs of this backend at once, ahead of their calls."""

    @abc.abstractmethod
    def __call__(
        self, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> Sequence[torch.Tensor]: ...


@dataclass(frozen=True)
class SizeFormula:
    """`coefficient` times the product of the extents of `axes`."""

    coefficient: int
    axes: tuple[str, ...]

    @staticmethod
    def from_template(template: Sequence[int | str]) -> SizeFormula:
        """The number of elements of a shape, in which a name stands for an extent."""
        coefficient = math.prod(length for length in template if isinstance(length, int))
        return SizeFormula(coefficient, tuple(sorted(axis for axis in template if isinstance(axis, str))))


def round_up_to_bucket(length: int, significant_bits: int = 4) -> int:
    """The largest length of its bucket. A stream of new sizes falls into few buckets."""
    step = 1 << max(length.bit_length() - significant_bits, 0)
    return -(-length // step) * step


def assign_buffers(
    calls: Sequence[KernelCall], outputs: Collection[int], operands: Mapping[int, Operand]
) -> tuple[dict[int, int], list[SizeFormula]]:
    """The buffer index of each result that is not in `outputs`, and the size of each buffer.

    A result reuses a buffer of equal size whose value is dead, the most recently used one first.
    """
    last_uses = {value: index for index, call in enumerate(calls) for value in (*call.outputs, *call.inputs)}
    buffers: dict[int, int] = {}
    sizes: list[SizeFormula] = []
    free: dict[SizeFormula, list[int]] = {}
    for index, call in enumerate(calls):
        for value in call.outputs:
            if value not in outputs:
                size = SizeFormula.from_template(operands[value].template)
                if not free.get(size):
                    free[size] = [len(sizes)]
                    sizes.append(size)
                buffers[value] = free[size].pop()
        for value in dict.fromkeys((*call.outputs, *call.inputs)):
            if value in buffers and last_uses[value] == index:
                free[sizes[buffers[value]]].append(buffers[value])
    return buffers, sizes
