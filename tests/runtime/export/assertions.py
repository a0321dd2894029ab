"""Assertions that compare an exported package with the library."""

import ast
import builtins
import copy
import symtable
import sys
from functools import cache

import torch

import commutant
from commutant.checkpoints import read_notes
from tests.builtin_specs import create_example_arguments
from tests.runtime.export import isolated_process

INTERPRETER_GLOBALS = {"__file__", "__conditional_annotations__"}  # Python 3.14 added the second


def copy_modules(model):
    attributes = model._plan.execution_plan.modules
    return {name: copy.deepcopy(getattr(model, attribute)) for name, attribute in attributes.items()}


def find_imported_libraries(directory):
    return {name for path in directory.rglob("*.py") for name in list_libraries(path.read_text("utf-8"))}


@cache
def list_libraries(source):
    """The third-party libraries that any line can import at run time."""
    body = ast.parse(source).body
    statements = [s for s in body if not (isinstance(s, ast.If) and ast.unparse(s.test) == "TYPE_CHECKING")]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = [
        *(alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names),
        *(node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level),
    ]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def find_undefined_names(directory):
    """The global names that some line of a package would fail to find."""
    # The Numba kernels are in the kernel language, which Python never executes.
    paths = set(directory.rglob("*.py")) - set(directory.glob("kernels/numba/modules/*.py"))
    return {(path.name, name) for path in paths for name in _find_undefined_names(path.read_bytes())}


@cache
def _find_undefined_names(source):
    if b"import *" in source:
        return set()
    tables = [symtable.symtable(source.decode(), "package", "exec")]
    defined = {s.get_name() for s in tables[0].get_symbols() if s.is_assigned() or s.is_imported()}
    for table in tables:
        tables += table.get_children()
    read = {
        s.get_name() for table in tables for s in table.get_symbols() if s.is_global() and s.is_referenced()
    }
    return read - defined - set(dir(builtins)) - INTERPRETER_GLOBALS


def create_calls(model, size=4, **options):
    """Without padding, with all of it, and with that of the first axis only."""
    calls = [create_example_arguments(model, size, **options)]
    if not model._plan.sparse and "sizes" in (
        padded := create_example_arguments(model, size, padded=True, **options)
    ):
        first, *others = padded["sizes"].items()
        calls += [padded, *([padded | {"sizes": dict([first])}] if others else [])]
    return calls


def assert_same_training(run, directory, model, calls, checkpoint, backend="auto", **tolerances):
    """The package loads the library's checkpoint, trains alike, and saves one that the library loads."""
    commutant.save(model, checkpoint)
    modules = copy_modules(model)
    actual = run("train_checkpoint", directory, checkpoint, backend, modules, calls)
    torch.testing.assert_close(actual, isolated_process.train_and_evaluate(model, calls), **tolerances)
    loaded = commutant.load(checkpoint, modules=modules)
    torch.testing.assert_close(loaded.state_dict(), actual[0][-1]["state"], rtol=0, atol=0)
    assert not loaded.training and read_notes(checkpoint) == {"by": "the package"}
    return actual
