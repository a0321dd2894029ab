"""The subgraph search without NumPy and Numba: its arrays are tensors, and its loops run on lists."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch

xp, repeat_elements = torch, torch.repeat_interleave


def as_array(tensor: torch.Tensor) -> torch.Tensor:
    """The result is on the default device, where the search allocates its other arrays."""
    return tensor.to(torch.get_default_device(), torch.int64)


class _Matrix(dict[tuple[int, int], int]):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__({(i, j): x for i, row in enumerate(tensor.tolist()) for j, x in enumerate(row)})
        self.shape = tensor.shape

    def __len__(self) -> int:
        return self.shape[0]


@cache
def load_loops(package: str) -> SimpleNamespace:
    loops = importlib.import_module(f"{package}.loops")
    return SimpleNamespace(**{name: partial(_call_on_lists, each) for name, each in vars(loops).items()})


def _call_on_lists(function: Callable[..., Any], *arguments: Any) -> Any:
    """A loop that returns nothing fills its first argument."""
    lists = [
        x if not isinstance(x, torch.Tensor) else _Matrix(x) if x.dim() == 2 else x.tolist()
        for x in arguments
    ]
    result = function(*lists)
    if result is None:
        arguments[0].copy_(_convert_to_tensors(lists[0]))
    return _convert_to_tensors(result)


def _convert_to_tensors(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_convert_to_tensors, result))
    return torch.tensor(result, dtype=torch.int64) if isinstance(result, list) else result
