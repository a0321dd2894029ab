"""Source text for tensors whose dimensions are named by indices."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from commutant_compiler.codegen.text import join_with_commas
from commutant_compiler.ir.nodes import Dim, Index, Shifted, Subscript, list_indices

Layout = tuple[Index, ...]


def format_extent(dim: Dim) -> str:
    return f"size_{dim.name}" if dim.size is None else str(dim.size)


def format_shape(dims: Iterable[Dim]) -> str:
    return f"[{join_with_commas(map(format_extent, dims))}]"


def sort_by_layout(indices: Iterable[Index], layout: tuple[Index, ...]) -> tuple[Index, ...]:
    chosen = set(indices)
    return tuple(index for index in layout if index in chosen)


@dataclass(frozen=True)
class TensorCode:
    """Code for a tensor with one dimension for each index or, if `number`, for a Python number.

    `sources` are the program's inputs that it depends on. Under `vmap`, a tensor may be updated in place only
    by one whose sources it shares.
    """

    code: str
    indices: tuple[Index, ...] = ()
    sources: frozenset[str] = frozenset()
    number: bool = False

    @staticmethod
    def at(code: str, subscripts: tuple[Subscript, ...], sources: frozenset[str] = frozenset()) -> TensorCode:
        """A view that applies constant subscripts and takes the diagonals of repeated ones."""
        for position, subscript in reversed(list(enumerate(subscripts))):
            if isinstance(subscript, int):
                code += f".select({position}, {subscript})"
            elif isinstance(subscript, Shifted):
                code += f".narrow({position}, {subscript.offset}, {format_extent(subscript.index.dim)})"
        indices = [index for subscript in subscripts for index in list_indices([subscript])]
        while repeated := next((index for index in indices if indices.count(index) > 1), None):
            first = indices.index(repeated)
            second = indices.index(repeated, first + 1)
            code += f".diagonal(0, {first}, {second})"
            indices = [*(index for at, index in enumerate(indices) if at not in (first, second)), repeated]
        return TensorCode(code, tuple(indices), sources)

    def permute(self, layout: tuple[Index, ...]) -> TensorCode:
        indices = sort_by_layout(self.indices, layout)
        if indices == self.indices:
            return self
        return replace(
            self,
            code=f"{self.code}.permute({join_with_commas(map(self.indices.index, indices))})",
            indices=indices,
        )

    def align(self, indices: tuple[Index, ...]) -> str:
        """Code that broadcasts against a tensor over `indices`."""
        code, started = self.permute(indices).code, False
        for position, index in enumerate(indices):
            started |= index in self.indices
            if started and index not in self.indices:
                code += f".unsqueeze({sum(i in self.indices for i in indices[position:]) * -1 - 1})"
        return code

    def expand(self, indices: tuple[Index, ...]) -> str:
        shape = join_with_commas(format_extent(index.dim) for index in indices)
        if self.number:
            return f"like.new_ones([{shape}]).mul({self.code})"
        return self.align(indices) + ("" if len(indices) == len(self.indices) else f".expand({shape})")
