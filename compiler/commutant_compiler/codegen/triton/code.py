"""Lines of Triton, and values annotated with their tile's dimensions."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count

from commutant_compiler.codegen.text import Source
from commutant_compiler.ir.nodes import Index


@dataclass(frozen=True)
class Lane:
    """One dimension of a tile: `width` neighbors in the flattened range of `indices`."""

    rank: float  # a tile's dimensions are in this order
    width: int
    indices: tuple[Index, ...]


Lanes = tuple[Lane, ...]


def sort_lanes(lanes: Iterable[Lane]) -> Lanes:
    return tuple(sorted(set(lanes), key=lambda lane: lane.rank))


def format_shape(lanes: Lanes) -> str:
    return str([lane.width for lane in lanes])


@dataclass(frozen=True)
class TileCode:
    """A tile with a dimension for each lane, or a scalar. It is zero where one of its `masks` is false."""

    code: str
    lanes: Lanes = ()
    masks: frozenset[TileCode] = frozenset()

    def within(self, lanes: Lanes) -> str:
        """Its code as an operand among tiles over `lanes`."""
        if not self.lanes or self.lanes == lanes:
            return f"({self.code})"
        return f"({self.code})[{', '.join(':' if lane in self.lanes else 'None' for lane in lanes)}]"


def combine(template: str, *values: TileCode) -> TileCode:
    """An elementwise operation, with a pair of braces for each operand."""
    lanes = sort_lanes(lane for value in values for lane in value.lanes)
    return TileCode(template.format(*(value.within(lanes) for value in values)), lanes)


def chain(operator: str, values: Iterable[TileCode]) -> TileCode:
    operands = tuple(values)
    return (
        operands[0]
        if len(operands) == 1
        else combine(f" {operator} ".join(["{}"] * len(operands)), *operands)
    )


def broadcast_value(value: TileCode, lanes: Lanes) -> TileCode:
    """The value, repeated along the lanes that it lacks."""
    if value.lanes == lanes:
        return value
    return TileCode(f"tl.broadcast_to({value.within(lanes)}, {format_shape(lanes)})", lanes)


class Names:
    """Identifiers that are all different. A hint may be any text, such as the name of a user's axis."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {"tl", "triton", "range", "float", *taken}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"\W|^(?=\d|$)", "_", hint, flags=re.ASCII)
        candidates = (f"{stem}_{number}" if number else stem for number in count())
        name = next(name for name in candidates if name not in self.taken and not keyword.iskeyword(name))
        self.taken.add(name)
        return name


class Writer(Source):
    """The body of a function. No name is given twice, because Triton fixes a name's shape across branches."""

    def __init__(self, names: Names) -> None:
        super().__init__(depth=1)
        self.names = names
        self.called: set[str] = set()  # the functions that it calls, of which some need a definition

    def statement(self, text: str) -> None:
        self.line(_remove_redundant_parentheses(text))

    def comment(self, text: str) -> None:
        super().comment("\n".join(line.encode("unicode_escape").decode() for line in text.splitlines()))

    def branch(self, condition: TileCode) -> AbstractContextManager[None]:
        return self.block(f"if {_remove_redundant_parentheses(condition.code)}")

    def variable(self, hint: str, value: TileCode) -> TileCode:
        name = self.names.fresh(hint)
        self.statement(f"{name} = {value.code}")
        return TileCode(name, value.lanes, value.masks)

    def named(self, hint: str, value: TileCode) -> TileCode:
        """The value under a name, unless it already is one."""
        return value if value.code.isidentifier() else self.variable(hint, value)


def _remove_redundant_parentheses(text: str) -> str:
    """`ast.unparse` keeps only the parentheses that operator precedence requires."""
    return ast.unparse(ast.parse(text))
