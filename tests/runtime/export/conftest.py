import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from commutant.export.output_directory import write_directory
from commutant.export.package import generate_package
from commutant_compiler.frontend.build import build_graph

# Our dependencies, other than those that PyTorch has itself.
OTHER_LIBRARIES = (
    "hypothesis igraph matplotlib opt_einsum platformdirs pydantic rich ruamel safetensors scipy typer yaml"
)
KERNEL_LIBRARIES = "llvmlite numba numpy triton"


def _start_worker(blocked, directory):
    command = [sys.executable, "-P", str(Path(__file__).with_name("isolated_process.py")), *blocked.split()]
    environment = {name: value for name, value in os.environ.items() if name != "COMMUTANT_BACKEND"}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def run(function, package, *arguments):
            torch.save((function, package, arguments), directory / "job")
            print(directory / "job", file=process.stdin, flush=True)
            assert process.stdout.readline(), "the process has ended"
            passed, result = torch.load(directory / "job", weights_only=False)
            assert passed, result
            return result

        yield run
        process.kill()  # a normal exit takes seconds


@pytest.fixture(scope="session")
def run_with_torch_only(tmp_path_factory):
    """Runs a function of `isolated_process` on a package."""
    yield from _start_worker(f"{OTHER_LIBRARIES} {KERNEL_LIBRARIES}", tmp_path_factory.mktemp("jobs"))


@pytest.fixture(scope="session")
def run_with_kernels(tmp_path_factory):
    yield from _start_worker(OTHER_LIBRARIES, tmp_path_factory.mktemp("jobs"))


@pytest.fixture(scope="session")
def export_package(tmp_path_factory):
    """The directory of a spec's package."""
    root, numbers, directories = tmp_path_factory.mktemp("packages"), itertools.count(), {}

    def write(spec, backends=(), dtypes=("float32",)):
        key = repr((spec, backends, dtypes))
        if key not in directories:
            directory = root / f"package{next(numbers)}"
            write_directory(directory, generate_package(build_graph(spec), backends, dtypes))
            directories[key] = directory
        return directories[key]

    return write
