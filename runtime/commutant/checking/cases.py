"""One test case: as data that can be printed and replayed, and as tensors."""

from __future__ import annotations

import zlib
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch

from commutant.checking.action import GroupElement, Moves
from commutant.checking.layout import Layout, get_outer_axes
from commutant.checking.signature import Signature
from commutant.checking.tables import draw_table, remap_columns
from commutant_compiler.types.tensors import TensorType, find_kinds_inputs

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True, repr=False)
class Example:
    """The parameters of one test case. Its `repr` is a Python expression that reconstructs it.

    `seed` fixes every random number. With `ties`, the inputs are small integers and not normal numbers.
    With `new_weights`, random weights near the model's weights replace them. For inputs with `values`,
    `missing` puts NaN in some entries, and `maps` adds a map of each column's values to the moves.
    """

    batch: int
    lengths: dict[str, int]
    sizes: dict[str, list[Any]] = field(default_factory=dict)
    moves: Moves = field(default_factory=dict)
    seed: int = 0
    ties: bool = False
    new_weights: bool = False
    missing: bool = False
    maps: bool = False

    def __repr__(self) -> str:
        arguments = [
            f"{entry.name}={getattr(self, entry.name)!r}"
            for entry in fields(self)
            if getattr(self, entry.name) or (entry.default is MISSING and entry.default_factory is MISSING)
        ]
        return f"Example({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class Case:
    """An example's tensors, on the CPU. Their padding is zero."""

    signature: Signature = field(repr=False)
    example: Example
    dtype: torch.dtype = torch.float64

    @cached_property
    def layout(self) -> Layout:
        group, example = self.signature.group, self.example
        full = Layout(group, example.batch, example.lengths, {})
        sizes = {
            axis: torch.tensor(table, dtype=torch.int64).reshape(full.shape(get_outer_axes(group, axis)))
            for axis, table in example.sizes.items()
        }
        return Layout(group, example.batch, example.lengths, sizes)

    @cached_property
    def element(self) -> GroupElement:
        return GroupElement(self.layout, self.example.moves)

    @cached_property
    def inputs(self) -> Tensors:
        return self.draw(self.signature.inputs, "input")

    @property
    def sizes(self) -> Tensors | None:
        return self.layout.sizes or None

    @property
    def moved_inputs(self) -> Tensors:
        return self.move_inputs(self.inputs)

    @property
    def moved_sizes(self) -> Tensors | None:
        return self.element.moved_layout.sizes or None

    def move_inputs(self, inputs: Tensors) -> Tensors:
        """Map the values of each table's columns, and then permute all the inputs."""
        types, mapped = self.signature.inputs, {}
        for name in self.signature.tables if self.example.maps else ():
            kinds = find_kinds_inputs(types).get(name)
            flags = inputs[kinds][..., None] if kinds else torch.tensor(types[name].values == "categorical")
            table = remap_columns(self.create_generator(f"maps {name}"), inputs[name], flags)
            mapped[name] = self.layout.fill(table, types[name].axes, 0)
        return self.move(inputs | mapped, types)

    def move(self, tensors: Tensors, types: dict[str, TensorType]) -> Tensors:
        transformed = {name: self.element.act(tensor, types[name].axes) for name, tensor in tensors.items()}
        for name in transformed.keys() & self.signature.pointers:
            transformed[name] = self.element.relabel(transformed[name], self.signature.pointers[name])
        return transformed

    def move_output(self, output: torch.Tensor | Tensors) -> torch.Tensor | Tensors:
        """Return the expected output for `moved_inputs`, given the `output` for `inputs`."""
        if isinstance(output, dict):
            return self.move(output, self.signature.outputs)
        (value,) = self.signature.outputs.values()
        return self.element.act(output, value.axes)

    def draw(self, types: dict[str, TensorType], purpose: str) -> Tensors:
        """Sample tensors in this layout. Each `purpose` selects an independent random stream."""
        tensors = {}
        for name, value in types.items():
            random, shape = self.create_generator(f"{purpose} {name}"), self.layout.shape(value.axes)
            if value.categories:
                target_axis = self.signature.pointers.get(name)
                labels = self.layout.length(target_axis) if target_axis else value.categories
                tensor = torch.from_numpy(random.integers(labels, size=shape))
            elif value.values:
                example = self.example
                tensor = draw_table(random, (*shape, value.channels), example.ties, example.missing).to(
                    self.dtype
                )
            elif self.example.ties:
                tensor = torch.from_numpy(random.integers(-1, 3, size=(*shape, value.channels))).to(
                    self.dtype
                )
            else:
                tensor = torch.from_numpy(random.standard_normal((*shape, value.channels))).to(self.dtype)
            if name in self.signature.positive_inputs and not value.exact:
                tensor = tensor.abs() + 0.5  # far enough from 0 for nudges and finite differences
            tensors[name] = self.layout.fill(tensor, value.axes, 0)
        return tensors

    def normal_like(self, tensor: torch.Tensor, purpose: str) -> torch.Tensor:
        return torch.from_numpy(self.create_generator(purpose).standard_normal(tensor.shape)).to(tensor)

    def create_generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.example.seed, zlib.crc32(purpose.encode())])
