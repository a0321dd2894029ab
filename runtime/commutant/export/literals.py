"""Serializes data as Python source. Text from a spec only becomes an escaped string literal."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

WIDTH, INDENT = 110, "    "


class Code(str):
    """Source text, as opposed to a string to quote."""


def format_sequence(opening: str, items: Iterable[str], closing: str) -> Code:
    """On one line if that is short, or else with a line for each item, or for as many numbers as fit."""
    items = list(items)
    line = ", ".join(items)
    if "\n" not in line and len(opening) + len(line) < WIDTH - 4 * len(INDENT):
        return Code(opening + line + closing)
    if all(re.fullmatch(r"[-+\d.e(), ]+", item) for item in items):
        body = textwrap.fill(line + ",", WIDTH - 4 * len(INDENT), break_on_hyphens=False)
    else:
        body = "\n".join(f"{item}," for item in items)
    return Code(f"{opening}\n{textwrap.indent(body, INDENT)}\n{closing.lstrip(',')}")


class SourceFile:
    """One generated file. `printers` print their types, and instances of `named_types` get a variable."""

    def __init__(
        self,
        docstring: str,
        printers: Mapping[type, Callable[[SourceFile, Any], Any]],
        named_types: tuple[type, ...] = (),
    ) -> None:
        self._docstring, self._printers, self._named_types = docstring, printers, named_types
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._names: dict[str, Code] = {}
        self._counts: dict[str, int] = defaultdict(int)
        self._blocks: list[str] = []

    def add_import(self, module: str, name: str = "") -> Code:
        """Import `name` from `module`, or else the module itself."""
        self._imports[module].add(name)
        return Code(name or module)

    def add_block(self, block: str) -> None:
        self._blocks.append(block)

    def add_assignment(self, name: str, value: Any, comment: str = "") -> Code:
        self.add_block(f"# {comment}\n" * bool(comment) + f"{name} = {self.format_literal(value)}")
        return Code(name)

    def format_call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Code:
        name = (
            function
            if isinstance(function, Code)
            else self.add_import(function.__module__, function.__name__)
        )
        items = [
            *map(self.format_literal, arguments),
            *(f"{k}={self.format_literal(v)}" for k, v in keywords.items()),
        ]
        return format_sequence(f"{name}(", items, ")")

    def format_lambda(self, value: Any) -> Code:
        return Code(f"lambda: {self.format_literal(value)}")

    def format_literal(self, value: Any) -> str:
        if type(value) in self._printers:
            return self.format_literal(self._printers[type(value)](self, value))
        match value:
            case Code():
                return value
            case torch.dtype():
                self.add_import("torch")
                return str(value)
            case enum.Enum():
                return f"{self.add_import(type(value).__module__, type(value).__name__)}.{value.name}"
            case str() | bool() | int() | None:
                return ascii(value)
            case float():
                return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
            case tuple():
                return format_sequence("(", map(self.format_literal, value), ",)" if len(value) == 1 else ")")
            case list():
                return format_sequence("[", map(self.format_literal, value), "]")
            case Mapping():
                return format_sequence(
                    "{",
                    (f"{self.format_literal(k)}: {self.format_literal(v)}" for k, v in value.items()),
                    "}",
                )
        if dataclasses.is_dataclass(value):
            return self._format_instance(value)
        raise TypeError(f"a {type(value).__name__} cannot be written into an exported package")

    def _format_instance(self, value: Any) -> Code:
        """Fields that have a default are passed by keyword, and are omitted if they have that value."""
        arguments: list[Any] = []
        keywords: dict[str, Any] = {}
        for field in dataclasses.fields(value):
            field_value, missing = getattr(value, field.name), dataclasses.MISSING
            default = field.default if field.default_factory is missing else field.default_factory()
            if default is missing and not field.kw_only and len(arguments) < 2 and not keywords:
                arguments.append(field_value)
            elif default is missing or field_value != default:
                keywords[field.name] = field_value
        code = self.format_call(type(value), *arguments, **keywords)
        if not isinstance(value, self._named_types):
            return code
        if code not in self._names:
            label = getattr(value, "name", "") or getattr(value, "size", "")
            stem = re.sub(r"[^A-Za-z0-9]+", "_", f"{type(value).__name__.lower()} {label}")[:40].strip("_")
            self._counts[stem] += 1
            # No stem has two underscores in a row, so no two names are alike.
            self._names[code] = self.add_assignment(f"{stem}__{self._counts[stem]}".removesuffix("__1"), code)
        return self._names[code]

    def __str__(self) -> str:
        module_imports = [
            f"import {module}" for module, names in sorted(self._imports.items()) if "" in names
        ]
        name_imports = []
        for module, names in sorted(self._imports.items()):
            ordered = sorted(names - {""})
            lines = ordered if " as " in "".join(ordered) else filter(None, [", ".join(ordered)])
            name_imports += [f"from {module} import {line}" for line in lines]
        text = "\n\n".join(
            filter(None, [f'"""{self._docstring}"""', "\n".join(module_imports), "\n".join(name_imports)])
        )
        previous = "\n"
        for block in self._blocks:
            has_definition = any(
                re.search(r"^(def|class) ", each, re.MULTILINE) for each in (previous, block)
            )
            text += "\n" * (3 if has_definition else 2 if "\n" in previous + block else 1) + block
            previous = block
        return text + "\n"
