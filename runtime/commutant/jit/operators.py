"""Operators whose code and derivatives the compiler generates on first use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from commutant import backends
from commutant.backends.torch import build as build_torch_callable
from commutant.cache import compute_digest
from commutant.execution.operators import AutogradPrograms, Mask, Operator, ProgramSignature, Role
from commutant.locking import lock_builds
from commutant_compiler.caching import cache_on_instance
from commutant_compiler.codegen.torch import has_only_rank_operations
from commutant_compiler.ir.autodiff import build_gradient_program, differentiate_program
from commutant_compiler.ir.extern import EXTERN_OPERATIONS, has_adjoint_rule, is_view
from commutant_compiler.ir.fused_reductions import find_fused_reductions, is_fused_reduction
from commutant_compiler.ir.nodes import ExternCall, Program
from commutant_compiler.ir.scans import match_single_scan
from commutant_compiler.passes.extern_matmul import lower_narrow_matmuls, lower_to_extern_matmul
from commutant_compiler.passes.partition import partition_program
from commutant_compiler.pipeline import ScheduleOptions, schedule_program
from commutant_compiler.schedule.table_loops import match_table_loop

if TYPE_CHECKING:
    from commutant.backends import Run
    from commutant.backends.segments import SortedTable

NUMBA_ROUTINES = "commutant.backends.numba.ranks"

_OPERATORS: WeakValueDictionary[str, JitOperator] = WeakValueDictionary()


@cache_on_instance
def get_operator(program: Program) -> JitOperator:
    """The unique operator of all equal programs, so that equal layers share their kernels."""
    operator = JitOperator(program)
    with lock_builds():  # WeakValueDictionary.setdefault is not atomic
        return _OPERATORS.setdefault(operator.key, operator)


class JitOperator(Operator):
    def __init__(self, program: Program) -> None:
        externs = [s.value for s in program.statements if isinstance(s.value, ExternCall)]
        is_constant = bool(externs) and all(
            EXTERN_OPERATIONS[call.operation].is_piecewise_constant for call in externs
        )
        role = Role.KERNELS
        if externs:
            has_rules = is_constant or all(map(has_adjoint_rule, externs))
            role = Role.VIEW if is_view(program) else Role.EXTERN if has_rules else Role.BOUNDARY
        has_numba_routines = bool(externs) and has_only_rank_operations(program)
        super().__init__(
            compute_digest(repr(program)), role, _create_signature(program, is_constant), has_numba_routines
        )
        self.program = program

    @cache_on_instance
    def get_stages(self, backend: str) -> Sequence[Operator]:
        lower_products = lower_to_extern_matmul if backend == "triton" else lower_narrow_matmuls
        return [
            get_operator(stage)
            for stage in partition_program(lower_products(self.program))
            if stage != self.program
        ]

    @cache_on_instance
    def differentiate(self, needs_input_grad: Mask, accumulates: Mask) -> AutogradPrograms:
        program = self.program
        # A scan, a library call and a blocked reduction overwrite their results.
        if (
            self.role is not Role.KERNELS
            or match_single_scan(program)
            or any(map(is_fused_reduction, program.nodes()))
        ):
            accumulates = (False,) * len(accumulates)
        split = differentiate_program(program, needs_input_grad, accumulates)
        return AutogradPrograms(
            needs_input_grad,
            accumulates,
            get_operator(split.forward),
            get_operator(split.backward),
            tuple(index for index, operand in enumerate(program.inputs) if operand in split.saved),
            tuple(index for index, operand in enumerate(split.forward.outputs) if operand in split.saved),
        )

    @cache_on_instance
    def get_gradient_operator(self, needs_input_grad: Mask) -> Operator:
        return get_operator(build_gradient_program(self.program, needs_input_grad))

    @cache_on_instance
    def list_sorted_tables(self) -> Sequence[SortedTable]:
        if self.role is not Role.KERNELS or not self.signature.reads_graph_tables:
            return ()
        stores = (
            store
            for kernel in schedule_program(self.program, ScheduleOptions()).kernels
            for store in kernel.stores
        )
        loops = filter(None, (match_table_loop(node) for store in stores for node in store.value.walk()))
        return [(loop.table, loop.key_columns, loop.value_columns) for loop in loops if not loop.table.data]

    def _build(self, backend: str) -> Run:
        if self.has_numba_routines and backend == "numba":
            return build_torch_callable(self.program, NUMBA_ROUTINES)
        return backends.build_program(backend, self.program)


def _create_signature(program: Program, is_constant: bool) -> ProgramSignature:
    columns = tuple((table.name, len(table.dims)) for table in program.tables if table.data is None)
    reads_graph_tables = bool(columns)
    # Unlike rank statistics and labels, a graph's table has no batch dimension.
    columns += tuple((t.name, t.dims[0].size) for t in program.exact_inputs if t.dims and t.dims[0].size)
    return ProgramSignature(
        program.inputs,
        tuple(replace(o, differentiable=False) if is_constant else o for o in program.outputs),
        program.dims,
        program.auxiliary_input_names,
        program.exact_inputs,
        columns,
        reads_graph_tables,
        reads_graph_tables or bool(find_fused_reductions(program) or match_single_scan(program)),
    )
