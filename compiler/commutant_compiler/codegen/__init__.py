"""Printers from the IR to PyTorch, Triton and Numba source."""
