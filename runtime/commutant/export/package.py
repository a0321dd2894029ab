"""Serializes a model's plan and programs as the files of a Python package."""

from __future__ import annotations

import gzip
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import torch

from commutant.environment import Environment, set_environment
from commutant.execution.sparse.run import SparseRunner
from commutant.export.collector import ProgramCollector, RecordingOperator
from commutant.export.kernels import KERNEL_WRITERS
from commutant.export.literals import Code, SourceFile
from commutant.export.vendored_runtime import torch_search
from commutant.export.vendored_runtime.model import ExportedModel, create_plan
from commutant.export.vendored_runtime.operators import CONSTANTS_FILE, SPEC_FILE, Store, StoredOperator
from commutant.export.vendored_runtime.tensor_files import encode_tensors
from commutant.export.vendoring import VENDOR_DIRECTORY, vendor_imports
from commutant.jit.execution_plans import build_execution_plan
from commutant.subgraphs.records import get_record_format
from commutant_compiler.basis.matching import build_matching_plan
from commutant_compiler.codegen.torch import collect_constants, emit_function
from commutant_compiler.codegen.triton.interface import Integer, Pointer
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.ir.nodes import ConstantArray, Dim, Index, IndexTable, Operand, Tensor
from commutant_compiler.schedule.gpu.grids import Grid
from commutant_compiler.schedule.gpu.settings import Tiling
from commutant_compiler.types.families import Family, Pairs, has_families
from commutant_compiler.types.index_sets import is_sparse

# An instance of these types is printed once in a file, and assigned to a variable.
NAMED_TYPES = (Dim, Index, Tensor, Operand, IndexTable, Family, Pairs, Grid, Tiling, Pointer, Integer)

PACKAGE_DOCSTRING = """An equivariant PyTorch model, written by `commutant compile` from spec.json.

    model = Model()                    # new weights
    model = load("model.safetensors")  # a checkpoint from `save`, or from `commutant.save`

model.py      the inputs, the steps in order, and the parameters
steps/        what each step computes, as PyTorch calls under their formulas
operators.py  the signature and the derivatives of each of those functions
kernels/      the same steps in Numba or Triton, if they were requested
_runtime/     the modules of Commutant that validate a call and run the steps
"""


def generate_package(
    graph: ModelGraph, backends: Sequence[str] = (), dtypes: Sequence[str] = ("float32",)
) -> dict[str, bytes]:
    """Return each file's content by its path. The package has kernels for `backends`, in `dtypes`."""
    # Rebuilt from the resolved spec, so that no error message holds a local path.
    graph = build_graph(graph.spec, self_contained=True)
    kernel_backends = [name for name in KERNEL_WRITERS if name in backends]
    return _PackageWriter(graph, kernel_backends, list(dict.fromkeys(dtypes))).generate_files()


class _PackageWriter:
    def __init__(self, graph: ModelGraph, backends: list[str], dtypes: list[str]) -> None:
        self._spec, self._execution_plan = graph.spec, build_execution_plan(graph)
        layer_kinds = {step.output.number: [node.kind for node in step.nodes] for step in graph.steps}
        self._collector = ProgramCollector(self._execution_plan, layer_kinds, backends)
        self._kernel_writers = {name: KERNEL_WRITERS[name](dtypes, self._create_file) for name in backends}
        self._constant_names: dict[ConstantArray, str] = {}

    def generate_files(self) -> dict[str, bytes]:
        sources = {
            "__init__.py": self._generate_entry_point(),
            "model.py": self._generate_model(),
            "store.py": self._generate_store(),
            f"{VENDOR_DIRECTORY}/commutant/__init__.py": self._generate_environment(),
            "operators.py": self._generate_operators(),
            **self._generate_steps(),
            **self._generate_kernels(),
        }
        sources = vendor_imports(sources, self._list_loaded_modules())
        for directory in {parent for path in sources for parent in PurePosixPath(path).parents}:
            sources.setdefault(str(directory / "__init__.py"), "")
        sources[SPEC_FILE] = json.dumps(self._spec, indent=2, ensure_ascii=False) + "\n"
        files = {path: source.encode(errors="backslashreplace") for path, source in sorted(sources.items())}
        if self._constant_names:
            arrays = {name: torch.tensor(data.array.copy()) for data, name in self._constant_names.items()}
            files[CONSTANTS_FILE] = gzip.compress(encode_tensors(arrays, {}), compresslevel=6, mtime=0)
        return files

    def _list_loaded_modules(self) -> list[str]:
        """The modules that the runtime loads without an import statement."""
        modules = ["commutant.subgraphs.loops"] if has_families(self._execution_plan.group) else []
        if "numba" in self._kernel_writers:
            modules += [
                f"commutant.backends.numba.{name}" for name in ("counting_loops", "driver", "sorting")
            ]
        return modules

    def _create_file(self, docstring: str, depth: int = 0) -> SourceFile:
        """A file that is `depth` directories below the package's root."""

        def format_store(file: SourceFile) -> Code:
            return file.add_import(f"{'.' * depth}.store", "STORE")

        def format_constant(file: SourceFile, data: ConstantArray) -> Code:
            name = self._constant_names.setdefault(data, f"constant{len(self._constant_names) + 1}")
            return file.format_call(Code(f"{format_store(file)}.get_constant"), name)

        printers: dict[type, Any] = {
            ConstantArray: format_constant,
            RecordingOperator: lambda _, operator: Code(operator.name),
        }
        return SourceFile(docstring, printers, NAMED_TYPES)

    def _generate_entry_point(self) -> str:
        file, group = self._create_file(PACKAGE_DOCSTRING), self._execution_plan.group
        modules = {"Model": ".model", "CheckpointError": "commutant.checkpoint_format"}
        modules |= dict.fromkeys(("read_state", "save"), ExportedModel.__module__)
        modules |= (
            {
                "forget_graphs": "commutant.execution.sparse.graph_cache",
                "PreparedGraph": "commutant.execution.sparse.prepared",
            }
            if is_sparse(group)
            else {}
        )
        if has_families(group):
            modules |= {"FindSubgraphs": ".model", "TooManySubgraphs": "commutant.subgraphs.search"}
        for name, module in modules.items():
            file.add_import(module, name)
        file.add_assignment("__all__", sorted([*modules, "load"]))
        file.add_assignment("load", Code("Model.load"))
        return str(file)

    def _generate_store(self) -> str:
        file = self._create_file("Locates the model's constants and kernels.")
        dtypes = {name: writer.get_tensor_dtypes() for name, writer in self._kernel_writers.items()}
        file.add_assignment("STORE", file.format_call(Store, Code("__package__"), dtypes))
        return str(file)

    def _generate_environment(self) -> str:
        file, group = (
            self._create_file("Configures the modules of Commutant in this directory."),
            self._execution_plan.group,
        )
        searched = get_record_format(group).searched if has_families(group) else []
        plans = {
            (f.name, size): build_matching_plan(f, size)
            for f in searched
            if f.kind != "cycles"
            for size in f.sizes
        }
        is_compiled = has_families(group) and "numba" in self._kernel_writers
        search_backend = "commutant.backends.numba_search" if is_compiled else torch_search.__name__
        package, _, name = search_backend.rpartition(".")
        file.add_block(f"def import_search_backend():\n    from {package} import {name}\n\n    return {name}")
        environment = file.format_call(
            Environment,
            backends=("torch", *self._kernel_writers),
            get_cache_directory=Code(
                f"lambda: {file.add_import('pathlib', 'Path')}(__file__).parents[2] / '__pycache__'"
            ),
            import_search_backend=Code("import_search_backend"),
            get_matching_plan=Code(
                f"lambda family, size: {file.add_assignment('PLANS', plans)}[family.name, size]"
            ),
        )
        file.add_block(file.format_call(set_environment, environment))
        return str(file)

    def _generate_model(self) -> str:
        file, execution_plan = (
            self._create_file("The model's inputs, steps and parameters."),
            self._execution_plan,
        )
        store, operators = file.add_import(".store", "STORE"), file.add_import(".", "operators")
        names: dict[int, Any] = {
            output: Code(f"{operators}.{name}") for output, name in self._collector.step_names.items()
        }
        steps = tuple(replace(step, operator=names.get(step.output)) for step in execution_plan.steps)
        fields: dict[str, Any] = {
            "group": file.add_assignment("GROUP", execution_plan.group),
            "inputs": file.add_assignment(
                "INPUTS", execution_plan.inputs, "Value IDs count from 0, inputs first."
            ),
            "steps": file.add_assignment("STEPS", steps, "Each step reads earlier values, and defines one."),
            "results": file.add_assignment("OUTPUTS", execution_plan.results),
            "parameters": file.add_assignment(
                "PARAMETERS",
                execution_plan.parameters,
                "Each starts as its mean, plus noise with these variances.",
            ),
        }
        sparse = is_sparse(execution_plan.group)
        fields |= {"batching": file.format_lambda(execution_plan.batching())} if sparse else {}
        fields["nested"] = file.format_lambda(execution_plan.nested()) if execution_plan.nested() else tuple
        plan_name = file.add_assignment("EXECUTION_PLAN", replace(execution_plan, **fields))
        arguments: list[object] = [plan_name, store]
        if sparse:
            arguments.append(file.add_import(SparseRunner.__module__, SparseRunner.__name__))
        if sparse and self._kernel_writers:
            sources = map(SparseRunner(execution_plan, "").get_source, (False, True))
            arguments.append(
                file.add_assignment("SORTED_TABLES", tuple(each.sorted_tables for each in sources))
            )
        file.add_block(
            f"class Model({file.add_import(ExportedModel.__module__, ExportedModel.__name__)}):\n"
            '    """`Model(backend="auto", modules=None)`. It runs the STEPS on the INPUTS."""\n\n'
            f"    _store = {store}\n"
            f"    _stored_plan = {file.format_call(create_plan, *arguments)}"
        )
        if has_families(execution_plan.group):
            transform = file.add_import("commutant.subgraphs.transform", "SubgraphTransform")
            file.add_block(
                f"class FindSubgraphs({transform}):\n"
                '    """Searches a graph once, ahead of training."""\n\n'
                f"    def __init__(self, model=None):\n        super().__init__({plan_name})"
            )
        return str(file)

    def _generate_steps(self) -> dict[str, str]:
        files: dict[str, SourceFile] = {}
        for operator in self._collector.operators.values():
            if "torch" in operator.backends:
                file = files.setdefault(operator.step, self._create_file(f"What {operator.step} computes."))
                file.add_import("torch")
                file.add_block(emit_function(operator.source.program, operator.variant).rstrip())
        return {f"steps/{step}.py": str(file) for step, file in files.items()}

    def _generate_operators(self) -> str:
        file = self._create_file("The programs of each step: their operands, code and derivatives.")
        store, written = file.add_import(".store", "STORE"), set[RecordingOperator]()

        def write_operator(operator: RecordingOperator) -> None:
            if operator in written:
                return
            written.add(operator)
            for stage in (stage for stages in operator.stages.values() for stage in stages):
                write_operator(stage)
            options: dict[str, object] = {"has_numba_routines": operator.has_numba_routines}
            if "torch" in operator.backends:
                file.add_import(".steps", f"{operator.step} as {operator.step}_code")
                options["function"] = Code(f"{operator.step}_code.{operator.variant}")
                options["constants"] = list(collect_constants(operator.source.program).values())
            derivatives = sorted(operator.derivatives.values(), key=lambda each: sum(each.needs_input_grad))
            options["stages"] = operator.stages
            options["get_derivatives"] = derivatives and file.format_lambda(derivatives)
            arguments = (store, operator.name, operator.key, operator.role, operator.signature)
            keywords = {name: value for name, value in options.items() if value}
            file.add_assignment(operator.name, file.format_call(StoredOperator, *arguments, **keywords))

        for operator in self._collector.operators.values():
            write_operator(operator)
        for step, operators in self._collector.step_operators.items():
            file.add_assignment(step, operators)
        return str(file)

    def _generate_kernels(self) -> dict[str, str]:
        sources: dict[str, str] = {}
        for backend, writer in self._kernel_writers.items():
            for operator in self._collector.operators.values():
                if backend in operator.backends:
                    writer.add_operator(operator)
            sources |= {f"kernels/{backend}/{path}": source for path, source in writer.sources.items()}
        return sources
