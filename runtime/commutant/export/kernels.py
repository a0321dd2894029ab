"""Generates the files of an exported package's Numba and Triton kernels."""

from __future__ import annotations

import abc
import dataclasses
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch

from commutant import backends
from commutant.backends.scans import create_scan_runner
from commutant.backends.torch_launcher import build_torch_callable
from commutant.export.collector import RecordingOperator
from commutant.export.literals import INDENT, Code, SourceFile
from commutant.export.vendored_runtime.operators import select_kernels
from commutant.jit.operators import NUMBA_ROUTINES
from commutant_compiler.codegen.torch import collect_constants, emit_function
from commutant_compiler.codegen.triton.calls import GeneratedKernels
from commutant_compiler.codegen.triton.expressions import Dialect
from commutant_compiler.codegen.triton.interface import KernelConfig, KernelHeader
from commutant_compiler.codegen.triton.kernel import PrintedKernel
from commutant_compiler.codegen.triton.scans import emit_scan
from commutant_compiler.ir.scans import ScanLayout, get_scan_layout, match_single_scan
from commutant_compiler.schedule.gpu.settings import Numerics
from commutant_compiler.schedule.gpu.tiles import BY_SHAPE

TRITON_KERNELS = "commutant.export.vendored_runtime.triton_kernels"  # importing it would import Triton
HALF_DTYPES = ("bfloat16", "float16")


class KernelWriter(abc.ABC):
    """Writes a file with `build(signature)` for each operator, and the modules that those load on demand."""

    backend: ClassVar[str]

    def __init__(self, dtypes: Sequence[str], create_file: Callable[[str, int], SourceFile]) -> None:
        self.sources: dict[str, str] = {}
        self._dtypes, self._create_file = dtypes, create_file
        self._module_names: dict[str, str] = {}  # by source

    def add_operator(self, operator: RecordingOperator) -> None:
        file = self._create_file(f"The kernels of {operator.name}.", 2)
        if scan := match_single_scan(operator.source.program):
            layout = file.add_assignment("LAYOUT", get_scan_layout(scan))
            kernel = self._format_scan(file, operator.name, get_scan_layout(scan))
            run = file.format_call(create_scan_runner, Code("signature"), layout, kernel)
        else:
            run = self._format_kernels(file, operator)
        file.add_block(f"def build(signature):\n{textwrap.indent(f'return {run}', INDENT)}")
        self.sources[f"{operator.name}.py"] = str(file)

    def _add_module(self, source: str, name: str) -> str:
        """Write `source` once, and return its module name within the package."""
        name = self._module_names.setdefault(source, name)
        self.sources[f"modules/{name}.py"] = source
        return f"kernels.{self.backend}.modules.{name}"

    @abc.abstractmethod
    def get_tensor_dtypes(self) -> list[torch.dtype]: ...

    @abc.abstractmethod
    def _format_kernels(self, file: SourceFile, operator: RecordingOperator) -> Code: ...

    @abc.abstractmethod
    def _format_scan(self, file: SourceFile, name: str, layout: ScanLayout) -> Code: ...


class NumbaWriter(KernelWriter):
    """Each function is compiled on its own, so each has a module, which equal kernels share."""

    backend = "numba"

    def get_tensor_dtypes(self) -> list[torch.dtype]:
        names = self._get_compute_dtypes()
        return [getattr(torch, name) for name in (*names, *(HALF_DTYPES if "float32" in names else ()))]

    def _get_compute_dtypes(self) -> list[str]:
        return list(dict.fromkeys("float64" if dtype == "float64" else "float32" for dtype in self._dtypes))

    def _format_kernels(self, file: SourceFile, operator: RecordingOperator) -> Code:
        from commutant.backends.numba.codegen import create_kernel_getter
        from commutant.backends.numba.executable import Executable

        program, signature = operator.source.program, Code("signature")
        if operator.has_numba_routines:
            file.add_import("torch")
            file.add_block(emit_function(program, "run", NUMBA_ROUTINES).rstrip())
            return file.format_call(
                build_torch_callable, Code("run"), list(collect_constants(program).values()), signature
            )
        get_kernels = create_kernel_getter(program)
        kernels = {
            dtype: [
                self._add_kernel(file, kernel, f"{operator.name}_{dtype}_{number}")
                for number, kernel in enumerate(get_kernels(dtype), start=1)
            ]
            for dtype in self._get_compute_dtypes()
        }
        return file.format_call(Executable, signature, self._format_selector(file, kernels))

    def _add_source_module(self, file: SourceFile, source: str, name: str) -> Code:
        read_source = Code(f"{file.add_import('...store', 'STORE')}.read_source")
        module_class = file.add_import("commutant.backends.numba.units", "SourceModule")
        return file.format_call(module_class, file.format_call(read_source, self._add_module(source, name)))

    def _add_kernel(self, file: SourceFile, kernel: Any, name: str) -> object:
        body = self._add_source_module(file, kernel.body.source, name)
        walk = kernel.walk and self._add_source_module(
            file, kernel.walk.source, f"loop_nest{len(self._module_names)}"
        )
        return dataclasses.replace(kernel, body=body, walk=walk)

    def _format_scan(self, file: SourceFile, name: str, layout: ScanLayout) -> Code:
        from commutant.backends.numba.codegen import create_scan_module
        from commutant.backends.numba.scanning import create_scan_kernel

        loaders = {
            dtype: self._add_source_module(file, create_scan_module(layout, dtype).source, f"{name}_{dtype}")
            for dtype in self._get_compute_dtypes()
        }
        load_module = Code(f"lambda dtype: {self._format_selector(file, loaders)}(dtype)()")
        return file.format_call(create_scan_kernel, Code("LAYOUT"), load_module)

    def _format_selector(self, file: SourceFile, kernels_by_dtype: object) -> Code:
        select = file.add_import(select_kernels.__module__, select_kernels.__name__)
        return file.format_call(partial, select, "numba", file.add_assignment("KERNELS", kernels_by_dtype))


class TritonWriter(KernelWriter):
    """It imports Triton only to write for its interpreter."""

    backend = "triton"

    def get_tensor_dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys(getattr(torch, _get_numerics(dtype).dtype) for dtype in self._dtypes))

    def _format_kernels(self, file: SourceFile, operator: RecordingOperator) -> Code:
        dialect = Dialect()
        if "triton" in backends.list_available_backends("cpu"):
            from commutant.backends.triton import codegen as triton

            dialect = triton.get_dialect()
        file.add_import("triton")
        file.add_import("triton.language as tl")
        kernels, function_names = GeneratedKernels(operator.source.program, dialect), dict[str, Code]()
        pipelines = {
            numerics: _format_pipeline(file, kernels, numerics, function_names)
            for numerics in map(_get_numerics, self._dtypes)
        }
        create_launcher = file.add_import(TRITON_KERNELS, "create_launcher")
        return file.format_call(create_launcher, Code("signature"), file.add_assignment("KERNELS", pipelines))

    def _format_scan(self, file: SourceFile, name: str, layout: ScanLayout) -> Code:
        import_module = Code(f"{file.add_import('...store', 'STORE')}.import_module")
        module = file.format_call(import_module, self._add_module(emit_scan(layout), name))
        scan_kernel = file.add_import("commutant.backends.triton.scans", "create_scan_kernel")
        return file.format_call(scan_kernel, Code("LAYOUT"), module)


KERNEL_WRITERS: dict[str, type[NumbaWriter | TritonWriter]] = {"numba": NumbaWriter, "triton": TritonWriter}


def _get_numerics(dtype: str) -> Numerics:
    if dtype == "tf32":
        return Numerics("float32", "tf32")
    return Numerics(dtype, "tf32" if dtype in HALF_DTYPES else "ieee")


def _format_pipeline(
    file: SourceFile, kernels: GeneratedKernels, numerics: Numerics, function_names: dict[str, Code]
) -> Code:
    layout, stored_kernel = kernels.layout(numerics), file.add_import(TRITON_KERNELS, "StoredKernel")
    launches: list[dict[str, Code]] = [{} for _ in layout.launches]
    for tiling in BY_SHAPE:
        printed = kernels.printed(numerics, KernelConfig(False, (tiling.name,) * len(launches)))
        for launch, kernel in zip(launches, printed, strict=True):
            header = {field.name: getattr(kernel, field.name) for field in dataclasses.fields(KernelHeader)}
            function = _add_function(file, kernel, function_names)
            launch[tiling.name] = file.format_call(stored_kernel, **header, function=function)
    return file.format_call(file.add_import(TRITON_KERNELS, "Pipeline"), layout, tuple(launches))


def _add_function(file: SourceFile, kernel: PrintedKernel, function_names: dict[str, Code]) -> Code:
    """Tilings that differ only in their warps share a function. They differ in the first line, a comment."""
    for helper in kernel.helpers:
        if helper not in function_names:
            function_names[helper] = Code()
            file.add_block(helper)
    text = kernel.text.partition("\n")[2]
    if text not in function_names:
        function_names[text] = Code(f"{kernel.name}_{kernel.tiling.name}_{len(function_names) + 1}")
        file.add_block(text.replace(f"def {kernel.name}(", f"def {function_names[text]}(", 1))
    return function_names[text]
