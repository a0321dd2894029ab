"""The integer arrays of the subgraph search, from the environment's search backend.

The search calls only those functions of `xp` that NumPy and PyTorch share, so an exported package that may
not import NumPy runs it on tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from commutant.environment import get_environment

if TYPE_CHECKING:
    from numpy import ndarray as Ints
else:
    Ints = object

_backend = get_environment().import_search_backend()
xp, as_array, repeat_elements = _backend.xp, _backend.as_array, _backend.repeat_elements
get_loops = partial(_backend.load_loops, __package__)


def convert_to_integers(values: Sequence[int] | Sequence[Sequence[int]]) -> Ints:
    return xp.asarray(values, dtype=xp.int64)


def get_maximum(values: Ints, default: int) -> int:
    return int(values.max()) if len(values) else default
