"""The symmetry type of a value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from commutant_compiler.types.groups import Axes

ValueSymmetry = Literal["ordered", "categorical", "mixed"]
COLUMN_KINDS = ("ordered", "categorical")  # a mixed table's kinds are indices into this tuple


@dataclass(frozen=True)
class TensorType:
    """A tensor [batch, *axes, channels], or integer labels [batch, *axes] below `categories`.

    With `values`, it is a table whose rows lie along the first axis, and each of its columns is known only up
    to an increasing map or a renaming. If it is `coded`, see `lowering.rank_statistics`.
    """

    axes: Axes
    channels: int
    categories: int | None = None
    values: ValueSymmetry | None = None
    coded: bool = False

    @property
    def exact(self) -> bool:
        """Whether it keeps its own dtype, whatever the model's, and has no gradient."""
        return bool(self.categories or self.values)

    def __str__(self) -> str:
        channels = f"{self.channels} channel{'' if self.channels == 1 else 's'}"
        entries = f"{self.categories} categories" if self.categories else channels
        suffix = f" of {self.values} {'codes' if self.coded else 'values'}" if self.values else ""
        return f"[{', '.join(self.axes)}] with {entries}{suffix}"


def find_kinds_inputs(inputs: Mapping[str, TensorType]) -> dict[str, str]:
    """Map each mixed table to the name of its column-kinds input. These follow the declared inputs."""
    mixed = [name for name, value_type in inputs.items() if value_type.values == "mixed"]
    return {name: f"{name}_kinds" if number else "kinds" for number, name in enumerate(mixed)}
