"""The distribution declares its files and dependencies, and imports follow the layer order."""

import ast
import contextlib
import graphlib
import importlib.util
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from setuptools import Distribution

from tests.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
SETUPTOOLS = PROJECT["tool"]["setuptools"]
# A + joins directories that import each other. Their files still form no cycle.
STAGES = {
    "commutant_compiler": """
        errors caching delimited types spec basis ir lowering layers+frontend passes pipeline schedule codegen
        explain __init__
    """,
    "commutant": """
        environment migrations locking progress cache backends+execution+jit+subgraphs+ops
        nn checkpoint_format checkpoints columns knowledge distributed export separation checking strategies
        benchmark __init__ cli __main__
    """,
}


def iter_package_files(package):
    """Each file of a top-level package, with the dotted name of the package that holds it."""
    directory = ROOT / SETUPTOOLS["package-dir"][package]
    for path in sorted(directory.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith("."):
            yield path, ".".join((package, *path.relative_to(directory).parent.parts))


def iter_imports(package, include_type_imports=True):
    """(file, dotted name) for every import, including those inside functions and those only for types."""
    for path, parent in iter_package_files(package):
        if path.suffix != ".py":
            continue
        tree = ast.parse(path.read_bytes())
        if not include_type_imports:
            tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


def test_setuptools_discovers_every_package():
    expected = {parent for package in SETUPTOOLS["package-dir"] for _, parent in iter_package_files(package)}
    with contextlib.chdir(ROOT):
        distribution = Distribution()
        distribution.parse_config_files()
        distribution.set_defaults()
    assert set(distribution.packages) == expected


@pytest.mark.parametrize("package", SETUPTOOLS["package-dir"])
def test_every_data_file_is_packaged(package):
    patterns = ["*.py", *SETUPTOOLS["package-data"]["*"]]
    assert [path for path, _ in iter_package_files(package) if not any(map(path.match, patterns))] == []


@pytest.mark.parametrize("package", SETUPTOOLS["package-dir"])
def test_every_imported_library_is_declared(package):
    requirements = [Requirement(line) for line in PROJECT["project"]["dependencies"]]
    declared = {canonicalize_name(requirement.name) for requirement in requirements}
    providers = packages_distributions()
    libraries = {name.partition(".")[0] for _, name in iter_imports(package)}
    libraries.discard("triton")  # torch installs it, under a distribution name that depends on the GPU vendor
    undeclared = [
        library
        for library in libraries - sys.stdlib_module_names - set(SETUPTOOLS["package-dir"])
        if declared.isdisjoint(map(canonicalize_name, providers.get(library, [library])))
    ]
    assert undeclared == []


@pytest.mark.parametrize("package", SETUPTOOLS["package-dir"])
def test_no_source_uses_torchscript(package):
    """The tests' stub of `torch.jit.script` would hide such a use."""
    assert [path for path, _ in iter_package_files(package) if b"torch.jit" in path.read_bytes()] == []


def test_the_compiler_imports_neither_the_runtime_nor_a_backend():
    forbidden = {"commutant", "torch", "triton", "numba"}
    imports = iter_imports("commutant_compiler")
    assert [(path, name) for path, name in imports if name.partition(".")[0] in forbidden] == []


@pytest.mark.parametrize("package", STAGES)
def test_each_stage_imports_only_earlier_ones(package):
    directory = ROOT / SETUPTOOLS["package-dir"][package]
    ranks = {part: rank for rank, stage in enumerate(STAGES[package].split()) for part in stage.split("+")}
    violations = []
    for path, name in iter_imports(package, include_type_imports=package != "commutant"):
        importer = path.relative_to(directory).parts[0].removesuffix(".py")
        root, imported, *_ = f"{name}.".split(".")
        if root == package and ranks.get(imported, ranks["__init__"]) > ranks[importer]:
            violations.append((path, name))
    assert violations == []


def test_no_files_import_each_other_in_a_cycle():
    """Imports inside functions count. Those under TYPE_CHECKING never run, so they do not."""
    modules = {
        f"{parent}.{path.stem}".removesuffix(".__init__"): path
        for package in STAGES
        for path, parent in iter_package_files(package)
        if path.suffix == ".py"
    }
    sorter = graphlib.TopologicalSorter()
    for package in STAGES:
        for path, name in iter_imports(package, include_type_imports=False):
            if imported := modules.get(name) or modules.get(name.rpartition(".")[0]):
                sorter.add(path, imported)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(str(path.relative_to(ROOT)) for path in error.args[1]))


def test_igraph_is_imported_in_one_module():
    importers = {
        path
        for package in SETUPTOOLS["package-dir"]
        for path, name in iter_imports(package)
        if name.partition(".")[0] == "igraph"
    }
    assert len(importers) <= 1, "igraph is GPL: keep it replaceable"
