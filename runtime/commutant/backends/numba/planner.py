"""Plans the threads, phases and workspace of a program for one shape.

With enough batch elements, each thread takes a cache-sized chunk of them through consecutive kernels.
Otherwise the threads share each kernel's rows. Sums across threads go through private copies, so results
depend on the thread count alone. A plan is made for rounded-up sizes, and each call gives the exact ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from commutant.backends.numba import threads
from commutant.backends.numba.library import CpuKernel, load_driver
from commutant.backends.numba.sorting import sort_constant_table
from commutant_compiler.caching import cache_on_instance
from commutant_compiler.codegen.numba.arguments import (
    Address,
    Extent,
    Field,
    LaunchParameter,
    PendingAddress,
    SegmentsAddress,
    SizesAddress,
    Stride,
)
from commutant_compiler.ir.nodes import BATCH, BATCH_INDEX, ConstantArray, Operand, Tensor

if TYPE_CHECKING:
    from commutant.backends import Signature

NUMBER, WORKSPACE, FIRST_OPERAND = 0, 1, 2
ALIGNMENT = 64
CHUNK_BYTES = 1 << 18
CHUNK_ROWS = 48
COST_PER_THREAD = 30_000
COPY_BYTES = 1 << 26
TRANSPOSED_BLOCK = 32
DEFAULT_BLOCK = 256

Entry = tuple[int, int]  # a base and an offset
Value = int | Entry | list[Entry]  # a list has an entry for each worker


@dataclass(frozen=True)
class Length:
    """The size of an output, in elements or in bytes."""

    tensor: Tensor
    in_bytes: bool = True
    per_batch_element: bool = False


Variable = Extent | Stride | Length | SizesAddress | SegmentsAddress


@dataclass(frozen=True)
class CpuLaunchPlan:
    """Its bases are zero, the workspace, the inputs, outputs and integer inputs, and the variables."""

    address: int
    workspace_bytes: int
    arrays: tuple[np.ndarray, ...]  # everything that it points to


def _get_operands(program: Signature) -> tuple[Operand, ...]:
    return (*program.inputs, *program.outputs, *map(Operand.of, program.exact_inputs))


def collect_variables(program: Signature, kernels: Sequence[CpuKernel]) -> tuple[Variable, ...]:
    """The integers that a call supplies, whichever plan runs it."""
    operand_parts = {part for operand in _get_operands(program) for part in operand.parts}
    variables: list[Variable] = [
        field
        for kernel in kernels
        for field in (*kernel.fields, *kernel.walk_fields)
        if isinstance(field, Extent | SizesAddress)
        or (isinstance(field, Stride) and field.tensor in operand_parts)
        or (isinstance(field, SegmentsAddress) and not field.table.data)
    ]
    accumulated = {tensor for kernel in kernels for tensor in kernel.accumulated}
    accumulated.update(f.tensor for kernel in kernels for f in kernel.fields if isinstance(f, PendingAddress))
    for part in (part for operand in program.outputs for part in operand.parts):
        if part in accumulated or _is_ragged(part):
            variables += [Length(part), Length(part, in_bytes=False), Length(part, per_batch_element=True)]
    return tuple(dict.fromkeys(variables))


class Planner:
    def __init__(
        self,
        program: Signature,
        kernels: Sequence[CpuKernel],
        variables: Sequence[Variable],
        extents: Mapping[str, int],
        dtype: np.dtype,
        thread_limit: int,
    ) -> None:
        self.kernels, self.extents, self.dtype = kernels, extents, dtype
        self.team_size = thread_limit
        self.batch = extents.get(BATCH.name, 1)
        self.arrays: list[np.ndarray] = []
        self.workspace_bytes = 0
        self.accumulated = list(dict.fromkeys(tensor for kernel in kernels for tensor in kernel.accumulated))
        self.padded = [
            part for o in program.outputs if not o.saved_for_backward for part in o.parts if _is_ragged(part)
        ]
        self.workers, self.chunk = self._divide_work(thread_limit)

        operands = _get_operands(program)
        self.locations: dict[Tensor, Entry] = {}
        for base, operand in enumerate(operands, start=FIRST_OPERAND):
            offset = 0
            for part in operand.parts:
                self.locations[part] = (base, offset)
                offset += self._count_bytes(part)
        self.operand_parts = set(self.locations)
        self.variables = {v: (base, 0) for base, v in enumerate(variables, FIRST_OPERAND + len(operands))}
        self.copies = {
            tensor: [
                self._locate_tensor(tensor),
                *(self._reserve_bytes(self._count_bytes(tensor)) for _ in range(1, self.workers)),
            ]
            for tensor in self.accumulated
            if not (self.chunk and BATCH in tensor.dims)
        }
        fields = (field for kernel in kernels for field in kernel.fields)
        long_sums = dict.fromkeys(
            f.tensor for f in fields if isinstance(f, PendingAddress) and self._is_long(f)
        )
        # One buffer for each copy of the tensor.
        self.pending = {
            tensor: [
                self._reserve_bytes(self._count_bytes(tensor)) for _ in self.copies.get(tensor, [tensor])
            ]
            for tensor in long_sums
        }
        scratch = max(kernel.scratch for kernel in kernels) * dtype.itemsize
        runs = max(kernel.capacity * (len(kernel.domain) + 2) for kernel in kernels) * 8
        self.private = [
            (self._reserve_bytes(scratch), self._reserve_bytes(runs)) for _ in range(self.workers)
        ]
        self.frames: list[list[Entry]] = [[] for _ in range(self.workers)]
        self.steps: list[tuple[int, int]] = []
        self.phases: list[tuple[int, int, int, int, bool]] = []
        self.phase_cost = 0
        self.frame_pointers: list[int] = []

    def create_plan(self) -> CpuLaunchPlan:
        self._add_phases()
        length = len(self.frames[0])
        # The resolved frames and the driver's job come first in the workspace.
        reserved = _align_length(8 * (self.workers * length + 3))
        fields = np.array(self.frames, np.int64)
        fields[..., 1] += (fields[..., 0] == WORKSPACE) * reserved
        fields[:, self.frame_pointers, 1] += 8 * length * np.arange(self.workers)[:, None] - reserved
        tables = [
            self._retain_array(np.array(table, np.int64)) for table in (self.phases, self.steps, fields)
        ]
        header = [
            self.workers,
            length,
            self.batch,
            len(self.phases),
            *tables,
            load_driver().work.address,
            self.team_size,
        ]
        address = self._retain_array(np.array([*header, *threads.get_openmp_entry_points()], np.int64))
        return CpuLaunchPlan(address, reserved + self.workspace_bytes, tuple(self.arrays))

    def _divide_work(self, thread_limit: int) -> tuple[int, int]:
        rows = [self._count_rows(kernel) for kernel in self.kernels]
        cost = sum(count * kernel.row_cost for count, kernel in zip(rows, self.kernels, strict=True))
        tensors = {t for kernel in self.kernels for t in (*kernel.reads, *kernel.writes)}
        largest = max((self._count_bytes(tensor) for tensor in tensors if BATCH in tensor.dims), default=0)

        def count_workers(copied: Iterable[Tensor]) -> int:
            max_copies = max(COPY_BYTES, largest // 4) // max(sum(map(self._count_bytes, copied)), 1)
            return max(1, min(thread_limit, cost // COST_PER_THREAD, 2 + max_copies))

        workers = count_workers(tensor for tensor in self.accumulated if BATCH not in tensor.dims)
        if -(-self.batch // workers) * workers > 1.15 * self.batch:
            return count_workers(self.accumulated), 0
        ideal = max(
            CHUNK_BYTES * self.batch // max(largest, 1), -(-CHUNK_ROWS * self.batch // max(*rows, 1)), 1
        )
        rounds = max(1, round(self.batch / (ideal * workers)))
        chunk = -(-self.batch // (rounds * workers))
        while chunk > 1 and -(-self.batch // (chunk * workers)) * chunk * workers > 1.15 * self.batch:
            chunk -= 1
        return workers, max(chunk, 1)

    def _count_rows(self, kernel: CpuKernel) -> int:
        return math.prod(index.dim.extent(self.extents) for index in kernel.domain)

    def _is_long(self, field: PendingAddress) -> bool:
        term_count = math.prod(dim.extent(self.extents) for dim in field.summed)
        return self.dtype == np.float32 and term_count > field.max_uncompensated_terms

    def _add_phases(self) -> None:
        cleared = dict.fromkeys([*self.accumulated, *self.padded, *self.pending])
        uncleared = [tensor for tensor in cleared if tensor not in self.copies]
        for tensor, copies in self.copies.items():
            for buffers in filter(None, (copies, self.pending.get(tensor))):
                values: list[Value] = [buffers, self._resolve_length(Length(tensor)), 0]
                self._add_step(load_driver().clear.address, values, self._estimate_pass_cost(tensor))
        while uncleared and not self.chunk:
            self._add_clear_steps(uncleared.pop())
        self._end_phase(0, self.workers)

        uncombined: list[Tensor] = []
        for kernel in self.kernels:
            batched = BATCH_INDEX in kernel.domain
            if not batched or any(tensor in uncombined for tensor in kernel.reads):
                self._end_phase(self.chunk, self.workers)
                self._add_combine_steps([tensor for tensor in uncombined if tensor in kernel.reads])
                uncombined = [tensor for tensor in uncombined if tensor not in kernel.reads]
            for tensor in kernel.writes:
                if tensor in uncleared:
                    uncleared.remove(tensor)
                    self._add_clear_steps(tensor)
                # Even a single thread must take all its chunks through a sum before one of them reads it.
                if tensor in self.copies and tensor not in uncombined:
                    uncombined.append(tensor)
            self._add_kernel_step(kernel)
            if not (batched and self.chunk):
                self._end_phase(0, self.workers if kernel.domain else 1)
        self._end_phase(self.chunk, self.workers)
        self._add_combine_steps(uncombined)

    def _end_phase(self, chunk: int, parts: int) -> None:
        first = self.phases[-1][1] if self.phases else 0
        if first < len(self.steps):
            forks = parts > 1 and self.phase_cost >= COST_PER_THREAD
            self.phases.append((first, len(self.steps), chunk, parts, forks))
        self.phase_cost = 0

    def _add_clear_steps(self, tensor: Tensor) -> None:
        for buffer in (self._locate_tensor(tensor), *self.pending.get(tensor, [])):
            values: list[Value] = [buffer, 0, self._resolve_length(Length(tensor, per_batch_element=True))]
            self._add_step(load_driver().clear.address, values, self._estimate_pass_cost(tensor))

    def _add_combine_steps(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            target, *others = self.copies[tensor] + self.pending.get(tensor, [])
            if others:
                length = self._resolve_length(Length(tensor, in_bytes=False))
                values: list[Value] = [target, length, self.dtype.itemsize, len(others), *others]
                self._add_step(load_driver().combine.address, values, self._estimate_pass_cost(tensor))
        self._end_phase(0, self.workers)

    def _add_kernel_step(self, kernel: CpuKernel) -> None:
        block = TRANSPOSED_BLOCK if kernel.transposes else DEFAULT_BLOCK
        if not (self.chunk and BATCH_INDEX in kernel.domain):
            block = max(1, min(block, -(-self._count_rows(kernel) // self.workers)))
        settings: dict[str, Value] = {
            "scratch": [scratch for scratch, _ in self.private],
            "runs_address": [runs for _, runs in self.private],
            "body_address": kernel.addresses[0],
            "body_frame": (WORKSPACE, 8 * len(self.frames[0])),
            "capacity": kernel.capacity,
            "block": block,
            "strip_count": 0,
            "turns": max(1, min(8, self._count_rows(kernel) // (16 * block * self.workers))),
        }
        self._extend_frames(self._resolve_field(field, settings) for field in kernel.fields)
        fields = kernel.walk_fields or (LaunchParameter("body_address"), LaunchParameter("body_frame"))
        self.frame_pointers.append(len(self.frames[0]) + fields.index(LaunchParameter("body_frame")))
        cost = self._count_rows(kernel) * kernel.row_cost
        self._add_step(kernel.addresses[1], [self._resolve_field(field, settings) for field in fields], cost)

    def _resolve_field(self, field: Field, settings: Mapping[str, Value]) -> Value:
        match field:
            case Address(tensor, written):
                return (
                    self.copies[tensor] if written and tensor in self.copies else self._locate_tensor(tensor)
                )
            case PendingAddress(tensor) if self._is_long(field):
                return self.pending[tensor] if tensor in self.copies else self.pending[tensor][0]
            case PendingAddress(tensor):
                return self._resolve_field(Address(tensor, written=True), settings)
            case Stride(tensor, position) if tensor not in self.operand_parts:
                return math.prod(tensor.shape(self.extents)[position + 1 :])
            case SegmentsAddress(table, keys, values, part) if table.data:
                return self._retain_array(sort_constant_table(table, keys, values)[part])
            case LaunchParameter(name):
                return settings[name]
            case _:
                return self.variables[field]

    def _resolve_length(self, length: Length) -> Value:
        if length.tensor in self.operand_parts:
            return self.variables[length]
        unit = 1 if length.in_bytes else self.dtype.itemsize
        return (
            self._count_bytes(length.tensor)
            // unit
            // (max(self.batch, 1) if length.per_batch_element else 1)
        )

    def _add_step(self, function: int, values: Iterable[Value], cost: int) -> None:
        self.phase_cost += cost
        self.steps.append((function, len(self.frames[0])))
        self._extend_frames(values)

    def _extend_frames(self, values: Iterable[Value]) -> None:
        for value in values:
            entries = (
                value
                if isinstance(value, list)
                else [(NUMBER, value) if isinstance(value, int) else value] * self.workers
            )
            for frame, entry in zip(self.frames, entries, strict=True):
                frame.append(entry)

    def _locate_tensor(self, tensor: Tensor) -> Entry:
        if tensor not in self.locations:
            constant = tensor.data and (
                NUMBER,
                self._retain_array(_convert_constant(tensor.data, self.dtype)),
            )
            self.locations[tensor] = constant or self._reserve_bytes(self._count_bytes(tensor))
        return self.locations[tensor]

    def _count_bytes(self, tensor: Tensor) -> int:
        return math.prod(tensor.shape(self.extents)) * self.dtype.itemsize

    def _estimate_pass_cost(self, tensor: Tensor) -> int:
        return self.workers * self._count_bytes(tensor) // ALIGNMENT

    def _reserve_bytes(self, length: int) -> Entry:
        self.workspace_bytes += _align_length(length)
        return WORKSPACE, self.workspace_bytes - _align_length(length)

    def _retain_array(self, array: np.ndarray) -> int:
        self.arrays.append(array)
        return array.ctypes.data


@cache_on_instance
def _convert_constant(data: ConstantArray, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(data.array, dtype)


def _align_length(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


def _is_ragged(tensor: Tensor) -> bool:
    return any(dim.ragged for dim in tensor.dims)
