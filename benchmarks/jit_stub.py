"""A stub of `torch.jit.script`, with which the tests and benchmarks can import PyG."""

import torch


def install_jit_script_stub() -> None:
    """PyG 2.8 applies `torch.jit.script`, which torch 2.16 has removed, to two classes on import."""
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda definition: definition
