"""Launches a program's Triton kernels.

A launch plan serves a bucket of sizes. Its grids, splits and workspace are those of the bucket's largest
size; the kernels take the exact extents, and their surplus programs exit at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
import triton

from commutant.backends import segments
from commutant.backends.linking import round_up_to_bucket
from commutant.backends.triton.devices import select_device
from commutant_compiler.codegen.triton.interface import (
    H100_MULTIPROCESSORS,
    Array,
    ConfigSpace,
    KernelConfig,
    KernelLaunch,
    Pointer,
    Segments,
    Workspace,
    get_operand_dtype,
)
from commutant_compiler.ir.nodes import Operand, Tensor
from commutant_compiler.schedule.gpu.grids import ExtentOf, Formula, ReciprocalOf, Shape
from commutant_compiler.schedule.gpu.settings import Numerics

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Signature

DTYPES = {getattr(torch, name): name for name in ("float64", "float32", "bfloat16", "float16")}
ALIGNMENT = 16
PLAN_CACHE_SIZE = 512
SHAPE_CACHE_SIZE = 16


def _make_aligned(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor as kernels read it: dense, and aligned for vector loads."""
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor.detach())


def _get_sorted_table(array: Segments, extents: Extents, sizes: AuxiliaryInputs) -> torch.Tensor:
    if labels := array.table.labels:
        category_count = array.table.dims[-1].extent({})
        return segments.compute_label_segments(sizes[labels.name], category_count, array.part)
    parts = segments.get_segments(array.table, array.key_columns, array.value_columns, extents, sizes)
    table = parts[array.part]
    if table.is_cuda:  # a cached table may be freed while another stream than its own still reads it
        table.record_stream(torch.cuda.current_stream())
    return table


class _Launch:
    """One call of a kernel. `positions` are the indices of its parameters among the arguments of a run."""

    def __init__(self, call: KernelLaunch, positions: list[int], function: Any) -> None:
        self._positions, self._grid = positions, (call.programs, 1, 1)
        self._launch: Callable[..., Any] = partial(function[self._grid], **call.kernel.tiling.options)

    def __call__(self, arguments: list[Any]) -> None:
        compiled = self._launch(*map(arguments.__getitem__, self._positions))
        if isinstance(compiled, triton.compiler.CompiledKernel):
            # Types and alignment never change, so later calls skip Triton's specialization lookup.
            self._launch = compiled[self._grid]


@dataclass(eq=False)
class GpuLaunchPlan:
    """The arguments of a run are the inputs, `integer_inputs`, `tables`, the outputs, the workspace,
    `constants`, and the values of `exact_formulas`.
    """

    program: Signature
    input_dtypes: list[torch.dtype]
    output_dtypes: list[torch.dtype]
    integer_inputs: list[str]  # keys of `sizes`
    tables: list[Segments]  # the run-time tables
    workspace: tuple[int, torch.dtype]
    constants: list[torch.Tensor | int]
    exact_formulas: Sequence[Formula]  # the integers that differ within the bucket
    launches: list[_Launch]

    def __post_init__(self) -> None:
        self._axes = [dim.name for dim in self.program.dims]
        self._evaluate = lru_cache(SHAPE_CACHE_SIZE)(self._evaluate_formulas)

    def _evaluate_formulas(self, lengths: tuple[int, ...]) -> tuple[list[Any], list[Any], list[int]]:
        extents = dict(zip(self._axes, lengths, strict=True))
        shape = Shape(extents, {})
        return (
            [operand.shape(extents) for operand in self.program.inputs],
            [operand.shape(extents) for operand in self.program.outputs],
            [formula(shape) for formula in self.exact_formulas],
        )

    def run(
        self, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> list[torch.Tensor]:
        input_shapes, output_shapes, integers = self._evaluate(tuple(map(extents.__getitem__, self._axes)))
        device, shapes = tensors[0].device, [tensor.shape for tensor in tensors]
        if shapes != input_shapes:  # the kernels would read past the end of a tensor
            raise ValueError(
                f"the operands should have the shapes {input_shapes}, not {list(map(tuple, shapes))}"
            )
        pairs = zip(output_shapes, self.output_dtypes, strict=True)
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pairs]
        arguments = [
            *map(_make_aligned, tensors, self.input_dtypes),
            *[_make_aligned(sizes[name], torch.int64) for name in self.integer_inputs],
            *[_get_sorted_table(array, extents, sizes) for array in self.tables],
            *outputs,
            torch.empty(self.workspace[0], dtype=self.workspace[1], device=device),
            *self.constants,
            *integers,
        ]
        for launch in self.launches:
            launch(arguments)
        return outputs


class Launcher:
    """A program as a function of tensors. `function` finds the Triton function of a kernel."""

    def __init__(self, program: Signature, kernels: ConfigSpace, function: Callable[[Any], Any]) -> None:
        self._program, self.kernels, self._function = program, kernels, function
        self._axes = [dim.name for dim in program.dims]
        self._dtype_position = next(
            (i for i, operand in enumerate(program.inputs) if not operand.saved_for_backward), 0
        )
        self._plans: dict[object, GpuLaunchPlan] = {}
        self._constants: dict[tuple[Array, str, torch.device], torch.Tensor] = {}

    def __call__(
        self, tensors: Sequence[torch.Tensor], extents: Extents, sizes: AuxiliaryInputs
    ) -> list[torch.Tensor]:
        reference = tensors[self._dtype_position]
        device, deterministic = reference.device, torch.are_deterministic_algorithms_enabled()
        bucket = tuple(map(round_up_to_bucket, map(extents.__getitem__, self._axes)))
        key = (device, reference.dtype, _get_float32_precision(), deterministic, bucket)
        with select_device(
            device, (*tensors, *[sizes[name] for name in self._program.auxiliary_input_names])
        ):
            plan = self._plans.get(key)
            if plan is None:
                max_extents = dict(zip(self._axes, bucket, strict=True))
                numerics = self.get_numerics(reference.dtype, max_extents)
                config = None if deterministic else self._tune(numerics, max_extents, tensors, extents, sizes)
                plan = self.create_plan(numerics, max_extents, device, config)
                if len(self._plans) >= PLAN_CACHE_SIZE:
                    self._plans.clear()
                if not is_capturing(device):  # nothing is tuned during a capture
                    self._plans[key] = plan
            return plan.run(tensors, extents, sizes)

    def get_numerics(self, dtype: torch.dtype, extents: Extents) -> Numerics:
        if dtype not in DTYPES:
            raise TypeError(f"the backend 'triton' computes in {', '.join(DTYPES.values())}, not in {dtype}")
        # TF32 keeps as many digits as float16, so it serves the half types' float32 intermediates too.
        inexact = dtype.itemsize == 2 or (dtype == torch.float32 and _get_float32_precision() == "tf32")
        precision = "tf32" if inexact and not torch.version.hip else "ieee"
        return self.kernels.numerics(DTYPES[dtype], precision, extents)

    def create_plan(
        self, numerics: Numerics, max_extents: Extents, device: torch.device, config: KernelConfig | None
    ) -> GpuLaunchPlan:
        """The plan for extents up to `max_extents`. The default `config` depends on those extents."""
        program, multiprocessors = self._program, count_multiprocessors(device)
        config = config or self.kernels.by_shape(numerics, max_extents, multiprocessors)
        calls = self.kernels.calls(numerics, config, max_extents, multiprocessors)
        pointers = {pointer.array: pointer for call in calls.calls for pointer in call.kernel.pointers}
        integer_inputs = [array for array in pointers if isinstance(array, str)]
        tables = [array for array in pointers if isinstance(array, Segments) and not array.table.data]
        arrays = [array for array in pointers if isinstance(array, Tensor | Segments) and array not in tables]
        formulas = dict.fromkeys(integer.value for call in calls.calls for integer in call.kernel.integers)
        exact = [
            formula
            for formula in formulas
            if isinstance(formula, ReciprocalOf)
            or (isinstance(formula, ExtentOf) and formula.dimension in max_extents)
        ]
        fixed = [formula for formula in formulas if formula not in exact]
        order = [
            *program.inputs,
            *integer_inputs,
            *tables,
            *program.outputs,
            Workspace(),
            *arrays,
            *fixed,
            *exact,
        ]

        def get_dtype(operand: Operand) -> torch.dtype:
            return getattr(torch, get_operand_dtype(operand, numerics))

        def create_launch(call: KernelLaunch) -> _Launch:
            parameters = (*(p.array for p in call.kernel.pointers), *(i.value for i in call.kernel.integers))
            return _Launch(call, list(map(order.index, parameters)), self._function(call.kernel))

        return GpuLaunchPlan(
            program,
            list(map(get_dtype, program.inputs)),
            list(map(get_dtype, program.outputs)),
            integer_inputs,
            tables,
            (calls.workspace, getattr(torch, numerics.accumulator)),
            [*(self._get_constant(pointers[a], device) for a in arrays), *(f(calls.shape) for f in fixed)],
            exact,
            list(map(create_launch, calls.calls)),
        )

    def _get_constant(self, pointer: Pointer, device: torch.device) -> torch.Tensor:
        key = (pointer.array, pointer.dtype, device)
        if key not in self._constants:
            data = _create_constant(pointer.array).to(getattr(torch, pointer.dtype)).contiguous()
            # While torch.compile warms up a CUDA graph, this thread allocates from that graph's pool.
            with ThreadPoolExecutor(1) as other_thread:
                self._constants.setdefault(key, other_thread.submit(data.to, device).result())
        return self._constants[key]

    def _tune(
        self,
        numerics: Numerics,
        max_extents: Extents,
        tensors: Sequence[torch.Tensor],
        extents: Extents,
        sizes: AuxiliaryInputs,
    ) -> KernelConfig | None:
        return None


def _create_constant(array: Array) -> torch.Tensor:
    if isinstance(array, Tensor):
        assert array.data
        return torch.asarray(array.data.array, device="cpu", copy=True)
    assert isinstance(array, Segments) and array.table.data
    rows = torch.asarray(array.table.data.array, dtype=torch.int64, device="cpu", copy=True).T
    lengths = tuple(dim.size or 1 for dim in array.table.dims)
    return segments.sort_on_device(rows, lengths, array.key_columns, array.value_columns)[array.part]


def _get_float32_precision() -> str:
    return torch.backends.cuda.matmul.fp32_precision


def count_multiprocessors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else H100_MULTIPROCESSORS


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
