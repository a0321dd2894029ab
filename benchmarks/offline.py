"""Static analysis of the Triton kernels, without a GPU. Run `python -m benchmarks.offline --help`.

Registers, spills and instructions are read from each kernel's build. Bytes are counted from its loads.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.cases import SIGNATURES, Case
from commutant_compiler.codegen.triton import scans
from commutant_compiler.codegen.triton.calls import GeneratedKernels
from commutant_compiler.codegen.triton.interface import H100_MULTIPROCESSORS, KernelLaunch, get_operand_dtype
from commutant_compiler.codegen.triton.kernel import PrintedKernel
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.layer_groups import ProgramGroup
from commutant_compiler.ir.algebra import get_terms, split_predicates
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.ir.nodes import DimKind, Load, Program, Tensor
from commutant_compiler.ir.scans import ScanLayout
from commutant_compiler.schedule.gpu.grids import count_points
from commutant_compiler.schedule.gpu.launches import Pipeline, SubKernel
from commutant_compiler.schedule.gpu.settings import Numerics
from commutant_compiler.schedule.gpu.tiles import ITEM_BYTES, TILINGS

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# Each type's name in a kernel's signature.
TYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "int64": "i64",
    "int32": "i32",
}
NUMERICS = {
    "float64": Numerics("float64"),
    "float32": Numerics("float32"),
    "tf32": Numerics("float32", "tf32"),
    "bfloat16": Numerics("bfloat16", "tf32"),
    "float16": Numerics("float16", "tf32"),
}
CASES = (
    Case("2to2", 32, 32, 32),
    Case("2to2", 1, 512, 32),
    Case("2to2", 1, 2048, 64),
    Case("2to2", 256, 112, 64, ragged=True),
    Case("1to1", 256, 4096, 128),
    Case("2to0", 2, 1024, 64),
    Case("3to3", 8, 64, 64),
)


@dataclass(frozen=True)
class Resources:
    """Read from a build. Instructions are counted in the machine code, not as they run."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    vector_loads: int  # of 16 bytes, from global memory
    other_loads: int
    tensor_core_instructions: int


def build_kernel(kernel: PrintedKernel, target: str) -> Any:
    """Compile `kernel` as a launch on `target` would."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from commutant.backends.triton.codegen import load_kernel_function
    from commutant.backends.triton.launcher import ALIGNMENT

    signature = {pointer.name: f"*{TYPES[pointer.dtype]}" for pointer in kernel.pointers}
    signature |= {integer.name: TYPES[integer.dtype] for integer in kernel.integers}
    aligned = {(position,): [["tt.divisibility", ALIGNMENT]] for position in range(len(kernel.pointers))}
    source = ASTSource(load_kernel_function(kernel), signature, attrs=aligned)
    return triton.compile(source, target=GPUTarget(*TARGETS[target]), options=kernel.tiling.options)


def build_scan(layout: ScanLayout, target: str, dtype: str = "float32") -> dict[str, Any]:
    """Compile the kernels of a scan for `target`, by name."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from commutant.cache import load_module

    module, pointer_type = load_module(scans.emit_scan(layout)), f"*{TYPES[dtype]}"
    signature = dict(zip(scans.POINTERS, (pointer_type, pointer_type, "*i64", "*fp64", "*fp64"), strict=True))
    signature |= dict.fromkeys(scans.INTEGERS, "i32")
    return {
        name: triton.compile(ASTSource(getattr(module, name), signature), target=GPUTarget(*TARGETS[target]))
        for name in scans.KERNELS
    }


def read_resources(compiled: Any) -> Resources:
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers, spilled = (
            _parse_number(r"\.vgpr_count: +", code),
            _parse_number(r"\.private_segment_fixed_size: +", code),
        )
        loads = re.findall(r"\b(?:global|buffer)_load_\w+", code)
        vectors, products = sum(load.endswith("x4") for load in loads), code.count("v_mfma")
    else:
        code = _run_cuobjdump(compiled.asm["cubin"])
        registers, spilled = (
            _parse_number("REG:", code),
            _parse_number("STACK:", code) + _parse_number("LOCAL:", code),
        )
        loads = re.findall(r"\bLDG(?:STS)?\.\S+", code)
        vectors, products = sum(".128" in load for load in loads), len(re.findall(r"\b(?:HG|H|D)MMA\b", code))
    return Resources(registers, spilled, compiled.metadata.shared, vectors, len(loads) - vectors, products)


def _parse_number(label: str, text: str) -> int:
    (number,) = re.findall(rf"{label}(\d+)", text)
    return int(number)


def _run_cuobjdump(cubin: bytes) -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        environment = {**os.environ, "NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


class Traffic:
    """Bytes to and from global memory, for a batch with no padding."""

    def __init__(self, pipeline: Pipeline, numerics: Numerics, extents: Mapping[str, int]) -> None:
        self._pipeline, self._numerics, self._extents = pipeline, numerics, extents

    def _get_item_bytes(self, tensor: Tensor) -> int:
        operand = self._pipeline.tensor_to_operand.get(tensor)
        return ITEM_BYTES[
            get_operand_dtype(operand, self._numerics) if operand else self._numerics.accumulator
        ]

    def _count_tensor_bytes(self, tensor: Tensor) -> int:
        return math.prod(tensor.shape(self._extents)) * self._get_item_bytes(tensor)

    def _find_accesses(self, job: SubKernel) -> Iterator[tuple[Tensor, int]]:
        """Yield the tensor and bytes of each distinct access. Different slots run in different programs."""
        accesses = {(store.target, ()) for store in job.stores}
        for term in (term for store in job.stores for term in get_terms(store.value)):
            slots = tuple(
                c for c in split_predicates(term)[0] if all(i.dim.kind is DimKind.STACK for i in c.free)
            )
            accesses |= {(node, slots) for node in term.walk() if isinstance(node, Load)}
        for load, _ in accesses:
            yield (
                load.tensor,
                count_points(job.radices(tuple(load.free)), self._extents)
                * self._get_item_bytes(load.tensor),
            )

    def count_bytes(self, call: KernelLaunch) -> tuple[int, int]:
        """Return the bytes if every repeated access misses the cache, and if every one hits."""
        uncached: dict[Tensor, int] = {}
        for tiles in call.kernel.tiles:
            for tensor, size in self._find_accesses(tiles.job):
                uncached[tensor] = uncached.get(tensor, 0) + size
        return sum(uncached.values()), sum(
            min(size, self._count_tensor_bytes(tensor)) for tensor, size in uncached.items()
        )

    def count_min_bytes(self) -> int:
        """Return the bytes if each input is read once and each output is written once."""
        operands = (
            operand for operand in self._pipeline.tensor_to_operand.values() if not operand.saved_for_backward
        )
        return sum(self._count_tensor_bytes(part) for operand in set(operands) for part in operand.parts)


def build_programs(case: Case) -> dict[str, Program]:
    """Return the forward and backward programs of the case's linear layer."""
    in_axes, out_axes = SIGNATURES[case.kind]
    spec = {
        "group": dict.fromkeys(in_axes, "symmetric"),
        "inputs": {"x": {"axes": list(in_axes), "channels": case.channels}},
        "layers": [{"linear": {"axes": list(out_axes), "channels": case.channels}}],
    }
    (step,) = build_graph(spec).steps
    assert isinstance(step, ProgramGroup)
    program = step.program(frozenset("n" if case.ragged else ""))
    split = differentiate_program(program, (True,) * len(program.inputs))
    return {"forward": split.forward, "backward": split.backward}


def analyze_launches(
    case: Case, dtype: str, target: str, fourier: bool, tiling: str | None
) -> Iterator[dict[str, Any]]:
    """Yield one row for each launch."""
    extents = {"batch": case.batch, "n": case.n, "r": case.r}
    for name, program in build_programs(case).items():
        kernels = GeneratedKernels(program)
        precision = NUMERICS[dtype].precision if TARGETS[target][0] == "cuda" else "ieee"
        numerics = kernels.numerics(NUMERICS[dtype].dtype, precision, extents)
        fourier = fourier and kernels.has_fourier
        by_shape = kernels.by_shape(numerics, extents, H100_MULTIPROCESSORS, fourier)
        choice = kernels.uniform(numerics, tiling, fourier) if tiling else by_shape
        calls = kernels.calls(numerics, choice, extents, H100_MULTIPROCESSORS)
        traffic = Traffic(kernels.pipeline(numerics, fourier), numerics, calls.shape.extents)
        for call in calls.calls:
            uncached, cached = traffic.count_bytes(call)
            yield {
                "case": case.name,
                "dtype": dtype,
                "pass": name,
                "kernel": call.kernel.name,
                "tiling": call.kernel.tiling.name,
                "programs": call.programs,
                "bytes": uncached,
                "bytes_if_cached": cached,
                "minimum_bytes_of_pass": traffic.count_min_bytes(),
                **asdict(read_resources(build_kernel(call.kernel, target))),
            }


def _parse_case(name: str) -> Case:
    """Parse a case name, such as 2to2-ragged-8x128x64 or nnr-4x48x16x32."""
    match = re.fullmatch(r"(\w+)-(ragged-)?(\d+)x(\d+)x(?:(\d+)x)?(\d+)", name)
    if not match or match[1] not in SIGNATURES:
        raise argparse.ArgumentTypeError(
            f"expected KIND-BATCHxNxCHANNELS, with a kind in {', '.join(SIGNATURES)}"
        )
    return Case(match[1], int(match[3]), int(match[4]), int(match[6]), int(match[5] or 0), bool(match[2]))


def _print_table(rows: list[dict[str, Any]]) -> None:
    columns = [key for key in rows[0] if key not in ("case", "dtype", "minimum_bytes_of_pass")]
    print(f"\n{rows[0]['case']}, {rows[0]['dtype']}\n")
    for cells in (columns, ["---"] * len(columns), *([row[key] for key in columns] for row in rows)):
        print("|", " | ".join(f"{cell:,}" if isinstance(cell, int) else cell for cell in cells), "|")
    print()
    for name in dict.fromkeys(row["pass"] for row in rows):
        launches = [row for row in rows if row["pass"] == name]
        min_bytes = launches[0]["minimum_bytes_of_pass"]
        uncached, cached = (
            sum(row[key] for row in launches) / min_bytes for key in ("bytes", "bytes_if_cached")
        )
        print(f"{name}: {len(launches)} launches, {cached:.2f} to {uncached:.2f} times the minimum bytes")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("cases", nargs="*", type=_parse_case, default=CASES, help="such as 2to2-8x128x64")
    parser.add_argument("--dtype", nargs="+", choices=NUMERICS, default=["float32", "bfloat16"])
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    parser.add_argument("--fourier", action="store_true", help="the variant with the Fourier rewrite")
    parser.add_argument("--tiling", choices=TILINGS, help="overrides the tiling selected by shape")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each launch")
    arguments = parser.parse_args()
    # Triton reads this when it is imported, and builds nothing if it is set.
    os.environ.pop("TRITON_INTERPRET", None)
    for case in arguments.cases:
        for dtype in arguments.dtype:
            rows = list(analyze_launches(case, dtype, arguments.target, arguments.fourier, arguments.tiling))
            if arguments.json:
                print("\n".join(map(json.dumps, rows)), flush=True)
            else:
                _print_table(rows)


if __name__ == "__main__":
    main()
