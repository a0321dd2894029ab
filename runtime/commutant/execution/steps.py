"""The interpreter loop: steps that run in order, and free each value after its last use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents, Run

Values = dict[int, Any]  # by value ID


@dataclass(frozen=True, eq=False)
class Step:
    run: Run
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    released: tuple[int, ...] = ()  # the values that no later step reads


def add_releases(steps: Sequence[Step], outputs: Iterable[int]) -> tuple[Step, ...]:
    live, result = set(outputs), []
    for step in reversed(steps):
        result.append(replace(step, released=tuple({*step.inputs, *step.outputs} - live)))
        live.update(step.inputs)
    return tuple(reversed(result))


def run_steps(steps: Iterable[Step], values: Values, extents: Extents, sizes: AuxiliaryInputs) -> None:
    for step in steps:
        values.update(
            zip(step.outputs, step.run([values[v] for v in step.inputs], extents, sizes), strict=True)
        )
        for value in step.released:
            del values[value]
