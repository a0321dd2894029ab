"""The Numba backend: generated CPU kernels, their vector intrinsics, and their threads."""

from commutant.backends.numba.codegen import build

__all__ = ["build"]
