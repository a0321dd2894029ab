"""Helpers that format error messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def format_names(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names))


def suggest_name(word: object, choices: Iterable[str], introduction: str = "The choices are") -> str:
    """Suggest the closest match of `word` in `choices`, or else list them all."""
    by_case = {choice.casefold(): choice for choice in choices}
    if matches := difflib.get_close_matches(str(word).casefold(), by_case, n=1):
        return f"Did you mean {by_case[matches[0]]!r}?"
    return (
        f"{introduction} {format_names(by_case.values())}." if by_case else "There are none to choose from."
    )
