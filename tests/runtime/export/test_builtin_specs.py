"""Every built-in spec, as a package in a process that has only PyTorch."""

import pytest
import torch

import commutant
from commutant_compiler.frontend.build import build_graph
from tests.builtin_specs import SPECS, create_example_arguments, create_seeded_model
from tests.runtime.export import isolated_process
from tests.runtime.export.assertions import (
    assert_same_training,
    copy_modules,
    create_calls,
    find_imported_libraries,
    find_undefined_names,
)

pytestmark = pytest.mark.parametrize("name", SPECS)


def test_package_imports_only_torch(export_package, name):
    assert find_imported_libraries(export_package(name)) == {"torch"}
    assert not find_undefined_names(export_package(name))


def test_initial_weights_match_the_library(export_package, run_with_torch_only, name):
    modules = copy_modules(create_seeded_model(name))
    actual = run_with_torch_only("create_initial_state", export_package(name), modules)
    torch.manual_seed(0)
    expected = commutant.compile(name, modules=modules).state_dict()
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_training_and_checkpoints_match_the_library(export_package, run_with_torch_only, tmp_path, name):
    model = create_seeded_model(name, "torch").double()
    calls = create_calls(model, dtype=torch.float64)
    steps, _ = assert_same_training(
        run_with_torch_only, export_package(name), model, calls, tmp_path / "weights"
    )
    assert any(gradient.any() for gradient in steps[0]["gradients"].values())


def test_spec_round_trips(export_package, name):
    assert build_graph(export_package(name) / "spec.json").spec == build_graph(name).spec


@pytest.mark.long
def test_frozen_weights_and_second_derivatives(export_package, run_with_torch_only, tmp_path, name):
    model = create_seeded_model(name, "torch").double()
    arguments = create_example_arguments(model, 4, dtype=torch.float64)
    commutant.save(model, tmp_path / "weights")
    actual = run_with_torch_only(
        "differentiate_twice",
        export_package(name),
        tmp_path / "weights",
        "auto",
        copy_modules(model),
        arguments,
    )
    torch.testing.assert_close(actual, isolated_process.compute_second_derivatives(model, arguments))


@pytest.mark.long
def test_kernels_import_only_their_backends(export_package, run_with_kernels, name):
    pytest.importorskip("triton")
    directory = export_package(name, ("numba", "triton"))
    assert find_imported_libraries(directory) <= {"torch", "triton", "numba", "llvmlite", "numpy"}
    assert not find_undefined_names(directory)
    assert (
        run_with_kernels("load_kernel_files", directory)
        == len(list(directory.glob("kernels/*/step*.py")))
        > 0
    )


@pytest.mark.long
@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_kernel_training_matches_the_library(export_package, run_with_kernels, tmp_path, name, backend):
    pytest.importorskip(backend)
    model, directory = (
        create_seeded_model(name, "torch").double(),
        export_package(name, (backend,), ("float64",)),
    )
    calls = create_calls(model, 3, dtype=torch.float64)[-1:]
    assert_same_training(run_with_kernels, directory, model, calls, tmp_path / "weights", backend)
