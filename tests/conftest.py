"""Settings for the whole test run, made before any test module is imported."""

import os
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def configure_libraries():
    """Sets the environment variables that torch and Triton read on import."""
    if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

    import torch

    from benchmarks.jit_stub import install_jit_script_stub

    install_jit_script_stub()
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


# Not in pytest_configure, which runs after the conftest.py of each directory on the command line is imported.
configure_libraries()
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the wide sweeps, marked `long`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_configure(config):
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # Kernels for every test's model would take too long to build. See the fixture `auto_uses_kernels`.
    environment.setenv("COMMUTANT_BACKEND", os.environ.get("COMMUTANT_BACKEND", "torch"))
    # A developer may keep kernels between runs. xdist workers inherit the controller's cache directory.
    if "COMMUTANT_CACHE" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="commutant-tests-")
        config.add_cleanup(cache.cleanup)
        environment.setenv("COMMUTANT_CACHE", cache.name)


@pytest.fixture(params=["torch", "numba", "triton"])
def backend(request):
    """Each backend. A test that does not also request `device` uses CPU tensors."""
    from commutant.backends import list_available_backends

    device = get_device(request.param) if "device" in request.fixturenames else "cpu"
    if request.param not in list_available_backends(device):
        pytest.skip(f"the backend {request.param} does not run on the device {device}")
    return request.param


@pytest.fixture
def device(backend):
    """The device for the tensors of `backend`."""
    return get_device(backend)


def get_device(backend):
    import torch

    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


@pytest.fixture
def auto_uses_kernels(monkeypatch):
    """`backend="auto"` selects the device's kernel backend, as it does outside the tests."""
    monkeypatch.delenv("COMMUTANT_BACKEND")


@pytest.fixture
def interpret_kernels(monkeypatch):
    """The numba backend keeps its regions and derived programs, but PyTorch runs them: nothing is built."""
    from commutant.jit.operators import JitOperator

    build = JitOperator.build
    monkeypatch.setattr("commutant.execution.compiled_model._PLANS", {})
    monkeypatch.setattr(JitOperator, "build", lambda operator, backend: build(operator, "torch"))


@pytest.fixture
def require_pyg_message_passing():
    """Skips a test that constructs a PyG `MessagePassing` layer if this Python version cannot."""
    pytest.importorskip("torch_geometric")
    if sys.version_info >= (3, 15):
        pytest.skip("PyG 2.8's MessagePassing calls typing._eval_type in a way that Python 3.15 rejects")


@pytest.fixture(scope="session")
def shared():
    """The directory of data sets beside the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"the data sets are not part of the repository, and there is no directory {SHARED}")
    return SHARED
