"""A program as a function of CPU tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from commutant.backends.linking import KernelCall, Linkable
from commutant.backends.numba.library import DRIVER, DTYPE_NAMES, CpuKernel
from commutant.backends.numba.linker import LinkedKernels
from commutant.backends.numba.planner import CpuLaunchPlan, Planner, Variable, collect_variables
from commutant.backends.numba.units import load_units
from commutant.backends.torch_launcher import run_in_float32
from commutant_compiler.ir.nodes import Operand

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Signature

HALF_DTYPES = (torch.float16, torch.bfloat16)
PLAN_CACHE_SIZE = 256


class Executable(Linkable):
    linkable_dtypes = DTYPE_NAMES
    link = LinkedKernels

    def __init__(self, program: Signature, kernels: Callable[[str], Sequence[CpuKernel]]) -> None:
        self.program, self.kernels = program, kernels
        self.axes = [dim.name for dim in program.dims]
        self.get_variables = cache(self._collect_variables)
        self.get_plan = lru_cache(PLAN_CACHE_SIZE)(self._create_plan)
        self._get_linked = cache(self._link_single_call)

    def __call__(
        self, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> list[torch.Tensor]:
        dtype = tensors[-1].dtype
        if dtype in HALF_DTYPES:
            return run_in_float32(self, self.program, tensors, extents, sizes)
        integer_inputs = [sizes[tensor.name] for tensor in self.program.exact_inputs]
        return self._get_linked(dtype)([*tensors, *integer_inputs], extents, sizes)

    @staticmethod
    def load_kernels(executables: Sequence[Executable], dtype: torch.dtype) -> None:
        dtype_name = DTYPE_NAMES.get(torch.float32 if dtype in HALF_DTYPES else dtype)
        kernels = (
            [kernel for each in executables for kernel in each.kernels(dtype_name)] if dtype_name else []
        )
        load_units([DRIVER, *(unit for kernel in kernels for unit in (kernel.body, kernel.walk) if unit)])

    def _link_single_call(self, dtype: torch.dtype) -> LinkedKernels:
        program = self.program
        operands = dict(
            enumerate([*program.inputs, *map(Operand.of, program.exact_inputs), *program.outputs])
        )
        values, first_output = tuple(operands), len(operands) - len(program.outputs)
        integer_inputs = {t.name: value for value, t in enumerate(program.exact_inputs, len(program.inputs))}
        call = KernelCall(self, values[: len(program.inputs)], values[first_output:], integer_inputs)
        return LinkedKernels([call], values[:first_output], call.outputs, operands, dtype)

    def _collect_variables(self, dtype: torch.dtype) -> tuple[Variable, ...]:
        return collect_variables(self.program, self.kernels(DTYPE_NAMES[dtype]))

    def _create_plan(self, lengths: tuple[int, ...], dtype: torch.dtype, threads: int) -> CpuLaunchPlan:
        extents, dtype_name = dict(zip(self.axes, lengths, strict=True)), DTYPE_NAMES[dtype]
        variables = self.get_variables(dtype)
        return Planner(
            self.program, self.kernels(dtype_name), variables, extents, np.dtype(dtype_name), threads
        ).create_plan()
