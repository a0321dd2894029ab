"""What the emitters share for writing Python source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Source:
    """Indented lines, and unused variable names."""

    def __init__(self, depth: int = 0) -> None:
        self._lines: list[str] = []
        self._depth = depth
        self._counts: dict[str, int] = {}

    def line(self, text: str) -> None:
        self._lines += ["    " * self._depth + line for line in text.split("\n")]

    def comment(self, text: str) -> None:
        self.line("\n".join(f"# {line}" for line in text.split("\n")))

    def name(self, prefix: str) -> str:
        self._counts[prefix] = self._counts.get(prefix, -1) + 1
        return f"{prefix}{self._counts[prefix]}"

    def assign(self, text: str, prefix: str = "v") -> str:
        name = self.name(prefix)
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


def join_with_commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def format_tuple(items: Iterable[object]) -> str:
    items = tuple(items)
    return f"({join_with_commas(items)}{',' if len(items) == 1 else ''})"
