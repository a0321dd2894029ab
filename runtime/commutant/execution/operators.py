"""Operators: the units of work that a call graph calls."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from commutant_compiler.ir.nodes import Dim, Operand, Tensor

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run
    from commutant.backends.segments import SortedTable
    from commutant.execution.call_graph import CallGraphBuilder

    TorchFunction = Callable[[Sequence[Any], Any, Any], torch.Tensor]  # of (inputs, extents, sizes)

Mask = tuple[bool, ...]  # one flag for each input of an operator or a graph


class Role(enum.Enum):
    """How the executor runs and differentiates an operator."""

    KERNELS = "kernels"  # generated kernels, with derived programs for gradients
    EXTERN = "extern"  # a library call, with an adjoint rule or no gradient
    VIEW = "view"  # the same memory under another shape
    BOUNDARY = "boundary"  # PyTorch calls that PyTorch differentiates, between two autograd regions


@dataclass(frozen=True)
class ProgramSignature:
    """The operands of a program, without its statements."""

    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    dims: tuple[Dim, ...] = ()  # the dynamic dimensions
    auxiliary_input_names: tuple[str, ...] = ()  # the keys that it reads from `sizes`
    exact_inputs: tuple[Tensor, ...] = ()
    table_columns: tuple[tuple[str, int], ...] = ()  # the column count of each run-time index table
    reads_graph_tables: bool = False
    # Whether PyTorch's autograd would save every term of a reduction, such as a message for each edge.
    has_fused_reductions: bool = False


@dataclass(frozen=True)
class AutogradPrograms:
    """An operator split for training.

    `forward` returns the original outputs, then intermediates. `backward` takes the `saved_inputs` and
    `saved_outputs` of `forward`, a cotangent for each differentiable original output, and a partial gradient
    for each input flagged in `accumulates`. It returns a gradient for each input in `needs_input_grad`.
    """

    needs_input_grad: Mask
    accumulates: Mask
    forward: Operator
    backward: Operator
    saved_inputs: tuple[int, ...]
    saved_outputs: tuple[int, ...]


class Operator:
    """A subclass supplies the code: the library generates it, and an exported package has it in files."""

    def __init__(
        self, key: str, role: Role, signature: ProgramSignature, has_numba_routines: bool = False
    ) -> None:
        self.key, self.role, self.signature = key, role, signature
        self.has_numba_routines = has_numba_routines  # whether Numba implements its library calls
        self.executors: dict[str, Any] = {}  # by backend, for running it alone
        self._callables: dict[str, Run] = {}

    def get_stages(self, backend: str) -> Sequence[Operator]:
        """The operators that replace this one on `backend`, in order. Their operands match by name."""
        return ()

    def add_calls(
        self, builder: CallGraphBuilder, inputs: Sequence[int], integer_inputs: Mapping[str, int]
    ) -> tuple[int, ...]:
        """Append this operator or its stages to a graph, and return the value IDs of its outputs."""
        stages = self.get_stages(builder.backend)
        if not stages:
            return builder.add_call(self, inputs, integer_inputs)
        values = dict(zip([operand.name for operand in self.signature.inputs], inputs, strict=True))
        values.update(integer_inputs)
        for stage in stages:
            outputs = stage.add_calls(builder, [values[o.name] for o in stage.signature.inputs], values)
            values.update(zip([operand.name for operand in stage.signature.outputs], outputs, strict=True))
        return tuple(values[operand.name] for operand in self.signature.outputs)

    def build(self, backend: str) -> Run:
        if self.role is not Role.KERNELS and not (self.has_numba_routines and backend == "numba"):
            backend = "torch"
        if backend not in self._callables:
            self._callables.setdefault(backend, self._build(backend))
        return self._callables[backend]

    def get_forward_operator(self, needs_input_grad: Mask) -> Operator:
        """This operator, with the intermediates that its backward program reads as additional outputs."""
        return self.differentiate(needs_input_grad, (False,) * len(needs_input_grad)).forward

    def differentiate(self, needs_input_grad: Mask, accumulates: Mask) -> AutogradPrograms:
        """The result has at least the requested gradients. Its `accumulates` may differ from the request."""
        raise NotImplementedError

    def get_gradient_operator(self, needs_input_grad: Mask) -> Operator | None:
        """A differentiable operator from the inputs and cotangents to the gradients, if there is one."""
        return None

    def list_sorted_tables(self) -> Sequence[SortedTable]:
        """The sorted forms of a graph's tables that its kernels read."""
        return ()

    def _build(self, backend: str) -> Run:
        raise NotImplementedError


class TorchOperator(Operator):
    """A function of PyTorch calls with one result, which is the same on every backend."""

    def __init__(
        self,
        key: str,
        role: Role,
        function: TorchFunction,
        output: Operand,
        inputs: tuple[Operand, ...] = (),
    ) -> None:
        dims = tuple(dim for dim in output.parts[0].dims if dim.size is None)
        super().__init__(key, role, ProgramSignature(inputs, (output,), dims))
        self._function = function

    def _build(self, backend: str) -> Run:
        return self._run

    def _run(
        self, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> list[torch.Tensor]:
        return [self._function(tensors, extents, sizes)]


def create_add_operator(operand: Operand) -> Operator:
    """Sums two gradients where the backward program does not accumulate."""
    return TorchOperator("add", Role.EXTERN, lambda xs, *_: xs[0] + xs[1], operand, (operand, operand))


def create_zeros_operator(operand: Operand, dtype_reference: Operand) -> Operator:
    """A gradient that nothing contributes to. Its input gives the dtype and the device."""

    def create_zeros(
        tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> torch.Tensor:
        return tensors[0].new_zeros(operand.shape(extents))

    return TorchOperator("zeros", Role.EXTERN, create_zeros, operand, (dtype_reference,))


def create_boundary_operator(key: str, function: TorchFunction) -> Operator:
    # No region returns its result, so the shape that is declared here is never read.
    return TorchOperator(key, Role.BOUNDARY, function, Operand.of(Tensor(key, ())))


def create_squeeze_operator(operand: Operand | None) -> Operator:
    """Removes a batch dimension of size 1: inside a region if the `operand` of its input is known."""

    def squeeze(tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs) -> torch.Tensor:
        return tensors[0].squeeze(0)

    if operand is None:
        return create_boundary_operator("squeeze", squeeze)
    squeezed = Operand.of(Tensor(operand.name, operand.parts[0].dims[1:]))
    return TorchOperator("squeeze", Role.VIEW, squeeze, squeezed, (operand,))
