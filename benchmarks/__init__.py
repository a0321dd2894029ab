"""Benchmarks against hand-written PyTorch and other libraries. Run `python -m benchmarks.run --help`."""

from benchmarks.jit_stub import install_jit_script_stub

install_jit_script_stub()
