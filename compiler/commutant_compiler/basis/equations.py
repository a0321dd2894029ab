"""Einsum equations over typed axes, and the rule that says which of them are equivariant."""

from __future__ import annotations

import re
from dataclasses import dataclass

from commutant_compiler.basis.partitions import MAX_ORDER
from commutant_compiler.errors import SpecError
from commutant_compiler.types.groups import Axes, Finite, Group

MAX_OPERANDS = 16
_EQUATION_PATTERN = re.compile(r"([A-Za-z,]*)(?:->|→)([A-Za-z]*)")


@dataclass(frozen=True)
class Letter:
    """An index of an equation. Over a `within` axis, it runs over its `owner`'s copy."""

    name: str
    axis: str
    owner: Letter | None = None


Term = tuple[Letter, ...]


@dataclass(frozen=True)
class Equation:
    operands: tuple[Term, ...]
    output: Term

    @property
    def axes(self) -> Axes:
        return tuple(letter.axis for letter in self.output)

    @property
    def reduced(self) -> Term:
        letters = {letter.name: letter for term in self.operands for letter in term}
        kept = {letter.name for letter in self.output}
        return tuple(letter for name, letter in letters.items() if name not in kept)


def read_equation(group: Group, text: str, operands: tuple[Axes, ...], result: Axes | None) -> Equation:
    """Parse `text`. It is equivariant exactly if the group acts equally on all uses of each letter.

    `result` names the output's axes, which is needed only for a letter that no operand has.
    """
    terms, output = _split_equation(text, operands)
    letters: dict[str, Letter] = {}
    typed = tuple(
        _bind_letters(group, term, axes, letters) for term, axes in zip(terms, operands, strict=True)
    )
    if result is None:
        result = tuple(_infer_axis(group, name, letters) for name in output)
    elif len(result) != len(output):
        raise SpecError(
            f"the result '{output}' does not have one letter for each of [{', '.join(result)}]",
            "Correct 'axes', or remove it.",
        )
    return Equation(typed, _bind_letters(group, output, result, letters))


def _split_equation(text: str, operands: tuple[Axes, ...]) -> tuple[list[str], str]:
    form = _EQUATION_PATTERN.fullmatch("".join(text.split()))
    if not form:
        raise SpecError(
            f"cannot read the equation {text!r}",
            'Give each axis a letter, and none to the batch or the channels, as in "ik,kj->ij". '
            "Inside {...}, YAML needs the quotes.",
        )
    terms, output = form[1].split(","), form[2]
    if len(terms) != len(operands):
        raise SpecError(
            f"the equation {text!r} has {len(terms)} operands, but the layer is given {len(operands)}",
            "The first is the previous result or `from`; list the others in `with`.",
        )
    if len(terms) > MAX_OPERANDS:
        raise SpecError(
            f"the equation has {len(terms)} operands, past the limit of {MAX_OPERANDS}", "Split it in two."
        )
    if len(output) > MAX_ORDER:
        raise SpecError(
            f"a tensor of order {len(output)} is past the limit of {MAX_ORDER}", "Use fewer axes."
        )
    for number, (term, axes) in enumerate(zip(terms, operands, strict=True), start=1):
        if len(term) != len(axes):
            raise SpecError(
                f"operand {number} has the axes [{', '.join(axes)}], but is written '{term}'",
                "Give each axis one letter, and none to the batch or the channels.",
            )
    return terms, output


def _infer_axis(group: Group, name: str, letters: dict[str, Letter]) -> str:
    if name in letters:
        return letters[name].axis
    if len(group.axes) > 1:
        raise SpecError(
            f"no operand has the letter '{name}', so its axis is unknown",
            "To broadcast along it, give the result's 'axes'.",
        )
    return group.axes[0]


def _bind_letters(group: Group, term: str, axes: Axes, letters: dict[str, Letter]) -> Term:
    bound: list[Letter] = []
    for name, axis, owner in zip(term, axes, group.owners(axes), strict=True):
        letter = Letter(name, axis, None if owner is None else bound[owner])
        first = letters.setdefault(name, letter)
        if first.axis != axis and not _are_trivial_axes(group, first.axis, axis):
            raise SpecError(
                f"the letter '{name}' is used for both the axes '{first.axis}' and '{axis}', "
                "which are permuted independently, so the result would not be equivariant",
                "Use a different letter for each axis.",
            )
        if first.owner and letter.owner and first.owner.name != letter.owner.name:
            raise SpecError(
                f"the letter '{name}' lies within both '{first.owner.name}' and '{letter.owner.name}', whose "
                f"copies of '{axis}' are permuted independently, so the result would not be equivariant",
                "Put the same outer letter before it everywhere, or use two inner letters.",
            )
        bound.append(letter)
    return tuple(bound)


def _are_trivial_axes(group: Group, *axes: str) -> bool:
    """Whether `axes` have the same static size, and the group acts trivially on them."""
    factors = [group[axis] for axis in axes]
    finite = [factor for factor in factors if isinstance(factor, Finite)]
    is_trivial = all(images == tuple(range(f.size)) for f in finite for images in f.generators)
    return finite == factors and is_trivial and len({factor.size for factor in finite}) == 1
