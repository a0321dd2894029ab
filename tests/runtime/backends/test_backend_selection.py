"""Which backends count as usable, given Triton's settings and the C compiler that its launcher needs."""

import subprocess
import sys
import warnings
from unittest.mock import Mock

import pytest
import torch

import commutant
from commutant import backends

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def clear_launcher_probe():
    backends._can_launch_triton.cache_clear()
    yield
    backends._can_launch_triton.cache_clear()


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize(
    ("value", "expected"), [("1", True), ("true", True), ("ON", True), ("0", False), ("false", False)]
)
def test_triton_interpret_is_parsed_as_triton_parses_it(monkeypatch, value, expected):
    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert ("triton" in backends.list_available_backends("cpu")) is expected


@pytest.mark.parametrize("compiler", [None, "missing-cc"])
def test_auto_on_a_gpu_with_no_c_compiler_uses_torch_and_warns_once(no_compiler, monkeypatch, compiler):
    if compiler:
        monkeypatch.setenv("CC", compiler)
    with pytest.warns(RuntimeWarning, match=f"C compiler '{compiler or 'gcc'}'") as caught:
        assert [backends.get_native_backend("cuda") for _ in range(3)] == ["torch"] * 3
        assert backends.list_available_backends("cuda:0") == ("torch",)
    assert len(caught) == 1


@pytest.mark.parametrize("compilation_fails", [False, True])
def test_auto_uses_triton_only_if_the_compiler_builds_its_driver(no_compiler, monkeypatch, compilation_fails):
    """Compilation fails where Python's headers are missing."""
    driver = Mock()
    if compilation_fails:
        driver.active.get_current_device.side_effect = subprocess.CalledProcessError(1, "gcc")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (backends.get_native_backend("cuda"), len(caught)) == (
            ("torch", 1) if compilation_fails else ("triton", 0)
        )


def test_auto_uses_torch_on_a_gpu_that_triton_does_not_support(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    with pytest.warns(RuntimeWarning, match=r"compute capability \(7, 5\)"):
        assert backends.get_native_backend("cuda") == "torch"


def test_a_named_backend_never_falls_back(no_compiler):
    with pytest.raises(RuntimeError, match="'triton' needs tensors on a GPU"):
        commutant.Linear("S_n", 1, 1, 5, 13, backend="triton")(torch.ones(1, 2, 5))
