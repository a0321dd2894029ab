"""Several programs as one native call. The driver computes their arguments from one integer array."""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from commutant.backends.linking import KernelCall, SizeFormula, assign_buffers, round_up_to_bucket
from commutant.backends.numba.library import DTYPE_NAMES, load_driver
from commutant.backends.numba.memory import CPU, HUGE_PAGE, allocate
from commutant.backends.numba.planner import ALIGNMENT, CpuLaunchPlan, Length, Variable
from commutant.backends.numba.sorting import counting_sort
from commutant.backends.numba.threads import get_thread_count
from commutant.backends.segments import get_segments
from commutant_compiler.codegen.numba.arguments import (
    Extent,
    SegmentsAddress,
    SizesAddress,
    Stride,
    count_strided_dims,
)
from commutant_compiler.ir.nodes import BATCH, Dim, Operand

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents

SHAPE_CACHE_SIZE = 256
# Up to this many rows, a plan costs more than a call and its workspace is small, so its size bucket is wider.
SMALL_ROWS = 1 << 14
# The first entries of the integer array.
ZERO, WORKSPACE = range(2)

Row = tuple[int, int, int]  # (a, coefficient, b) stands for numbers[a] + coefficient * numbers[b]
_describe = attrgetter("shape", "dtype", "is_cpu")


@dataclass(frozen=True)
class _Layout:
    """The data that is common to all calls with the same extents."""

    input_descriptions: list[tuple[tuple[int, ...], torch.dtype, bool]]
    output_shapes: list[tuple[int, ...]]
    has_huge_output: bool
    workspace_bytes: int
    numbers: list[int]  # the plans' addresses, the products of extents, and the buffers' offsets
    plans: list[CpuLaunchPlan]  # referenced while their addresses are in use


class LinkedKernels:
    """The integer array holds ZERO, WORKSPACE, a layout's numbers, the addresses of the inputs, outputs and
    tables, the strides of any non-contiguous inputs, and then space for one program's arguments.
    """

    def __init__(
        self,
        calls: Sequence[KernelCall],
        inputs: Sequence[int],
        outputs: Sequence[int],
        operands: Mapping[int, Operand],
        dtype: torch.dtype,
    ) -> None:
        if dtype not in DTYPE_NAMES:
            raise TypeError(f"the numba backend takes floating-point tensors, not {dtype}")
        self._calls, self._operands, self._dtype = calls, operands, dtype
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        self._executables = list(dict.fromkeys(call.executable for call in calls))
        self._variables = {each: each.get_variables(dtype) for each in self._executables}
        variables = dict.fromkeys(itertools.chain.from_iterable(self._variables.values()))
        self._ragged_dims = [v.dim for v in variables if isinstance(v, SizesAddress)]
        sorted_tables = (v for v in variables if isinstance(v, SegmentsAddress))
        self._sorted_tables = list(dict.fromkeys((v.table, v.keys, v.values) for v in sorted_tables))
        self._buffers, self._buffer_sizes = assign_buffers(calls, self._outputs, operands)

        templates = [operands[value].template for value in (*inputs, *outputs)]
        self._templates = list(dict.fromkeys(templates))
        self._template_indices = list(map(self._templates.index, templates))
        self._input_dtypes = [torch.int64 if operands[v].parts[0].exact else dtype for v in inputs]
        axes = [axis for each in self._executables for axis in each.axes]
        self._axes = list(dict.fromkeys([*axes, *(n for t in templates for n in t if isinstance(n, str))]))
        formulas = (_get_formula(v, dtype) for v in variables if isinstance(v, Extent | Stride | Length))
        self._products = list(dict.fromkeys(formula.axes for formula in (*formulas, *self._buffer_sizes)))
        kernels = (kernel for each in self._executables for kernel in each.kernels(DTYPE_NAMES[dtype]))
        self._has_linear_sizes = all(
            sum(dim.size is None and dim != BATCH for dim in tensor.dims) <= 1
            for kernel in kernels
            for tensor in kernel.writes
        )

        self._allocate = partial(torch.empty, dtype=dtype, device=CPU)
        self._get_layout = lru_cache(SHAPE_CACHE_SIZE)(self._create_layout)
        self._get_plans = lru_cache(SHAPE_CACHE_SIZE)(self._create_plans)
        self._get_table = lru_cache(None)(self._create_table)
        self._run = load_driver().run.ctypes

    def __call__(
        self, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> list[torch.Tensor]:
        layout = self._get_layout(tuple(map(extents.__getitem__, self._axes)), get_thread_count())
        if list(map(_describe, tensors)) != layout.input_descriptions:
            raise self._create_input_error(tensors, layout)
        strided: tuple[int, ...] = ()
        strides: list[int] = []
        if not all(map(torch.Tensor.is_contiguous, tensors)):
            tensors, strided, strides = self._bind_strided_inputs(tensors)
        # The kernels use the addresses of these tables without the GIL, so they are referenced until the end.
        tables = [_get_lengths(dim, extents, sizes) for dim in self._ragged_dims]
        for sorted_table in self._sorted_tables:
            tables += get_segments(*sorted_table, extents, sizes, counting_sort)
        for table in tables:
            if not table.is_cpu:
                raise ValueError(f"the numba backend runs on the CPU, but a table is on {table.device}")
        if layout.has_huge_output:
            results = [allocate(shape, self._dtype) for shape in layout.output_shapes]
        else:
            results = list(map(self._allocate, layout.output_shapes))
        workspace = allocate([layout.workspace_bytes], torch.uint8)
        _, table_address, argument_space = self._get_table(strided)
        addresses = map(torch.Tensor.data_ptr, (*tensors, *results, *tables))
        numbers = array.array("q", [0, workspace.data_ptr(), *layout.numbers, *addresses, *strides])
        numbers += argument_space
        self._run(table_address, numbers.buffer_info()[0])
        return results

    def _create_plans(self, lengths: tuple[int, ...], threads: int) -> list[CpuLaunchPlan]:
        extents = dict(zip(self._axes, lengths, strict=True))
        return [
            each.get_plan(tuple(map(extents.__getitem__, each.axes)), self._dtype, threads)
            for each in self._executables
        ]

    def _create_layout(self, lengths: tuple[int, ...], threads: int) -> _Layout:
        extents: dict[Any, int] = dict(zip(self._axes, lengths, strict=True))
        is_small = (
            self._has_linear_sizes and extents.get(BATCH.name, 1) * max(lengths, default=0) <= SMALL_ROWS
        )
        bits = 2 if is_small else 4
        rounded = [n if axis == BATCH.name else round_up_to_bucket(n, bits) for axis, n in extents.items()]
        plans = self._get_plans(tuple(rounded), threads)
        products = {axes: math.prod(map(extents.__getitem__, axes)) for axes in self._products}
        # Each program's own workspace comes first, and the buffers after it.
        byte_counts = [max([plan.workspace_bytes for plan in plans])]
        byte_counts += [s.coefficient * products[s.axes] * self._dtype.itemsize for s in self._buffer_sizes]
        *offsets, workspace_bytes = itertools.accumulate(
            [-(-n // ALIGNMENT) * ALIGNMENT for n in byte_counts]
        )
        distinct_shapes = [tuple(map(extents.get, template, template)) for template in self._templates]
        shapes: list[Any] = list(map(distinct_shapes.__getitem__, self._template_indices))
        output_shapes = shapes[len(self._inputs) :]
        return _Layout(
            list(zip(shapes, self._input_dtypes, itertools.repeat(True))),
            output_shapes,
            max(map(math.prod, output_shapes), default=0) * self._dtype.itemsize >= 2 * HUGE_PAGE,
            workspace_bytes,
            [*[plan.address for plan in plans], *products.values(), *offsets],
            plans,
        )

    def _create_input_error(self, tensors: Sequence[torch.Tensor], layout: _Layout) -> ValueError:
        """The kernels would read past the end of a tensor that differs."""
        triples = zip(self._inputs, tensors, layout.input_descriptions, strict=True)
        value, tensor, (shape, dtype, _) = next(each for each in triples if _describe(each[1]) != each[2])
        return _create_mismatch_error(self._operands[value].name, tensor, shape, dtype)

    def _bind_strided_inputs(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], tuple[int, ...], list[int]]:
        """The inputs in layouts that kernels read, the positions of the strided ones, and their strides."""
        readable, positions = list(tensors), []
        strides: list[int] = []
        for position, tensor in enumerate(tensors):
            if not tensor.is_contiguous():
                count = self._count_strided_dims(self._inputs[position])
                readable[position] = _make_trailing_dims_contiguous(tensor, count)
                positions.append(position)
                strides += readable[position].stride()[:count]
        return readable, tuple(positions), strides

    def _count_strided_dims(self, value: int) -> int:
        """How many leading dimensions of an input may have any stride, in all of its uses."""
        stored = self._operands[value]
        count = count_strided_dims(stored.parts[0])
        bound = (operand for call in self._calls for v, operand in _bind_operands(call) if v == value)
        return count if all(o.template[:count] == stored.template[:count] for o in bound) else 0

    def _create_table(self, strided: tuple[int, ...]) -> tuple[np.ndarray, int, array.array[int]]:
        """The table that `driver.run` reads, its address, and zeros for the arguments of one program."""
        entries: list[object] = [ZERO, WORKSPACE, *self._executables, *self._products]
        entries += [("buffer", index) for index in range(len(self._buffer_sizes))]
        entries += [("address", value) for value in (*self._inputs, *self._outputs)]
        entries += [*map(SizesAddress, self._ragged_dims)]
        entries += [SegmentsAddress(*table, part) for table in self._sorted_tables for part in range(2)]
        for value in map(self._inputs.__getitem__, strided):
            entries += [("stride", value, dim) for dim in range(self._count_strided_dims(value))]
        index_of = {entry: index for index, entry in enumerate(entries)}

        def get_operand_row(value: int) -> Row:
            if value in self._buffers:
                return WORKSPACE, 1, index_of["buffer", self._buffers[value]]
            return index_of["address", value], 0, ZERO

        def get_variable_row(variable: Variable, value_of: Mapping[object, int]) -> Row:
            if isinstance(variable, SizesAddress | SegmentsAddress):
                return index_of[variable], 0, ZERO
            if isinstance(variable, Stride):
                entry = ("stride", value_of[variable.tensor], variable.position)
                if entry in index_of:
                    return index_of[entry], 0, ZERO
            formula = _get_formula(variable, self._dtype)
            return ZERO, formula.coefficient, index_of[formula.axes]

        table, argument_count = [len(self._calls), len(entries)], 0
        for call in self._calls:
            bound = _bind_operands(call)
            value_of: dict[object, int] = {part: value for value, o in bound for part in o.parts}
            rows: list[Row] = [(ZERO, 0, ZERO), (WORKSPACE, 0, ZERO)]
            rows += [get_operand_row(value) for value, _ in bound]
            rows += [get_variable_row(variable, value_of) for variable in self._variables[call.executable]]
            table += [index_of[call.executable], len(rows), *itertools.chain.from_iterable(rows)]
            argument_count = max(argument_count, len(rows))
        packed = np.array(table, np.int64)
        return packed, packed.ctypes.data, array.array("q", [0] * argument_count)


def _bind_operands(call: KernelCall) -> list[tuple[int, Operand]]:
    """Each value with its operand, in the order of a plan's bases."""
    program = call.executable.program
    integers = [(call.integer_inputs[tensor.name], Operand.of(tensor)) for tensor in program.exact_inputs]
    return [*zip((*call.inputs, *call.outputs), (*program.inputs, *program.outputs), strict=True), *integers]


def _get_formula(variable: Extent | Stride | Length, dtype: torch.dtype) -> SizeFormula:
    if isinstance(variable, Extent):
        return SizeFormula(1, (variable.dim.name,))
    template = Operand.of(variable.tensor).template
    if isinstance(variable, Stride):
        return SizeFormula.from_template(template[variable.position + 1 :])
    factors = [length for length in template if not (variable.per_batch_element and length == BATCH.name)]
    return SizeFormula.from_template([*factors, dtype.itemsize if variable.in_bytes else 1])


def _get_lengths(dim: Dim, extents: Extents, sizes: AuxiliaryInputs) -> torch.Tensor:
    lengths, shape = sizes[dim.name], dim.sizes_shape(extents)
    if _describe(lengths) != (shape, torch.int64, True):
        raise _create_mismatch_error(f"sizes of {dim.name}", lengths, shape, torch.int64)
    return lengths.contiguous()


def _create_mismatch_error(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> ValueError:
    if not tensor.is_cpu:
        return ValueError(f"the numba backend runs on the CPU, but {name} is on {tensor.device}")
    return ValueError(
        f"{name} should be {dtype} of shape {shape}, not {tensor.dtype} of shape {tuple(tensor.shape)}"
    )


def _make_trailing_dims_contiguous(tensor: torch.Tensor, leading: int) -> torch.Tensor:
    """Copies no leading dimension that broadcasts."""
    if tensor[(0,) * leading].is_contiguous():
        return tensor
    compact = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride()[:leading])]
    return compact.contiguous().expand(tensor.shape)
