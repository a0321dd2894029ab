"""An exported package holds unmodified copies of modules that need no compiler and no other library."""

import re
from importlib.resources import files

import pytest

from commutant.export.vendoring import VENDOR_DIRECTORY, vendor_imports
from tests.runtime.export.assertions import list_libraries

MODEL_MODULES = [
    "commutant.export.vendored_runtime.model",
    "commutant.export.vendored_runtime.torch_search",
    "commutant.execution.sparse.run",
    "commutant.subgraphs.loops",
    "commutant.subgraphs.transform",
]
NUMBA_MODULES = [
    *(
        f"commutant.backends.numba.{n}"
        for n in ("counting_loops", "driver", "executable", "ranks", "scanning")
    ),
    "commutant.backends.numba_search",
]
TRITON_MODULES = ["commutant.backends.triton.scans", "commutant.export.vendored_runtime.triton_kernels"]
# The compiler's plain data. Any other module of it would bring along printers, passes or libraries.
DATA_MODULES = """
    caching errors frontend/model ir/nodes ir/scans spec/messages
    types/families types/groups types/index_sets types/tensors
    codegen/hashing codegen/numba/arguments codegen/text codegen/triton/interface
    schedule/cpu/registers schedule/gpu/grids schedule/gpu/settings
"""


def copy_sources(modules):
    return {
        path.removeprefix(f"{VENDOR_DIRECTORY}/"): source
        for path, source in vendor_imports({}, modules).items()
    }


@pytest.mark.parametrize(
    ("modules", "libraries"),
    [([], set()), (NUMBA_MODULES, {"llvmlite", "numba", "numpy"}), (TRITON_MODULES, {"triton"})],
    ids=["torch", "numba", "triton"],
)
def test_copied_modules_import_only_torch_and_their_backend(modules, libraries):
    sources, base_sources = copy_sources(MODEL_MODULES + modules), copy_sources(MODEL_MODULES)
    for path, source in sources.items():
        assert list_libraries(source) <= {"torch", *(() if path in base_sources else libraries)}, path
        assert not re.search(r"""import_(module|atomically)\(\s*f?["']commutant""", source), path
    compiler_paths = {path for path in sources if path.startswith("commutant_compiler/")}
    assert compiler_paths <= {f"commutant_compiler/{name}.py" for name in DATA_MODULES.split()}


def test_copies_differ_only_in_the_import_root(export_package):
    directory = export_package("gcn") / VENDOR_DIRECTORY
    paths = [path for path in directory.rglob("*.py") if path.stat().st_size]
    paths.remove(directory / "commutant" / "__init__.py")  # sets the environment
    assert directory / "commutant" / "execution" / "region.py" in paths
    for path in paths:
        root, *parts = path.relative_to(directory).parts
        restored = re.sub(r"(?m)^( *from )\.+(?=commutant)", r"\1", path.read_text("utf-8"))
        assert restored == files(root).joinpath(*parts).read_text("utf-8"), path
