"""The Triton backend: generated GPU kernels, and their launcher and autotuner."""

from commutant.backends.triton.codegen import build

__all__ = ["build"]
