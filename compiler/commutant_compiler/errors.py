"""Spec errors and their source locations."""

from __future__ import annotations

from dataclasses import dataclass


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of `text`, except newlines."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True)
class Location:
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return escape_control_characters(self.file if self.line is None else f"{self.file}:{self.line}")


class SpecError(ValueError):
    """An invalid spec. If `location` is None, a caller adds it with `SpecPath.attach_location`."""

    def __init__(self, cause: str, remedy: str, location: Location | None = None) -> None:
        super().__init__(cause, remedy, location)
        self.cause, self.remedy, self.location = cause, remedy, location

    @property
    def file(self) -> str | None:
        return self.location.file if self.location else None

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    def __str__(self) -> str:
        prefix = f"{self.location}: " if self.location else ""
        return escape_control_characters(f"{prefix}{self.cause}\n  {self.remedy}")
