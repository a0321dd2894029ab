"""Reading YAML 1.2 within limits, and finding the line of a key."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from commutant_compiler.errors import Location, SpecError
from commutant_compiler.spec.limits import MAX_FILE_BYTES, check_depth, check_values

# The types of plain scalars in YAML 1.2's core schema, and the merge key. Any other scalar is a string.
_SCALAR_PATTERNS = {
    "null": re.compile(r"null|Null|NULL|~|"),
    "bool": re.compile(r"true|True|TRUE|false|False|FALSE"),
    "int": re.compile(r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+"),
    "float": re.compile(
        r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
    ),
    "merge": re.compile(r"<<"),
}
# Numbers with groups of three digits, such as 1_024 and 0.000_1. As a label of a graph, each is a string.
_GROUPED_PATTERNS = {
    "int": re.compile(r"[-+]?[0-9]{1,3}(_[0-9]{3})+"),
    "float": re.compile(r"[-+]?[0-9]+(_[0-9]{3})*\.[0-9_]*([eE][-+]?[0-9]+)?"),
}
_LABEL_KEYS = ("edges", "nodes", "colors", "edge_colors")  # of `automorphisms`


@dataclass(frozen=True, eq=False)
class YamlFile:
    path: Path
    root: Node

    def line(self, keys: tuple[str | int, ...]) -> int:
        """Return the line number of the deepest of `keys` that exists in the file."""
        marked = node = self.root
        for key in keys:
            if isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
                marked = node = node.value[key]
            elif isinstance(node, MappingNode):
                entries = (entry for entry in reversed(node.value) if entry[0].value == str(key))
                marked, node = next(entries, (marked, node))
        return marked.start_mark.line + 1


def read_yaml(path: Path) -> tuple[Any, YamlFile]:
    file_location = Location(str(path))
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpecError(
            f"the file cannot be read: {error.strerror}", "Check its permissions.", file_location
        ) from None
    if len(content) > MAX_FILE_BYTES:
        size = max(path.stat().st_size, len(content))
        raise SpecError(
            f"the file has {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}",
            "Put large graphs in files of their own.",
            file_location,
        )

    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _CoreSchemaResolver
    yaml.Composer = _BoundedComposer  # type: ignore[assignment]
    try:
        root = yaml.compose(content)
        if root is None:
            raise SpecError("the file is empty", "A spec needs `group`, `inputs` and `layers`.")
        return yaml.constructor.construct_document(root), YamlFile(path, root)
    except SpecError as error:
        raise SpecError(error.cause, error.remedy, Location(file_location.file, error.line or 1)) from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        origin = f" (from line {error.context_mark.line + 1})" if error.context_mark else ""
        context = f"{error.context}{origin}, " if error.context else ""
        raise SpecError(
            f"this is not valid YAML: {context}{error.problem}",
            "Check the brackets, quotes and indentation here. Use plain spaces, not tabs or no-break spaces.",
            Location(file_location.file, mark.line + 1),
        ) from None
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        # The library raises the built-in errors for a value that does not match its tag, as in `!!int x`.
        cause = str(error).partition("\n")[0]
        raise SpecError(
            f"this is not valid YAML: {cause}", "Save it as plain YAML in UTF-8.", file_location
        ) from None


class _CoreSchemaResolver(VersionedResolver):
    """ruamel.yaml keeps types of YAML 1.1, under which `1_0` is the integer 10 and `2024-01-31` is a date."""

    _path: tuple[str | int | None, ...] = ()  # the keys and indices of the current node; None for a key

    def descend_resolver(self, current_node: Any, current_index: Any) -> None:
        self._path += (getattr(current_index, "value", current_index),)

    def ascend_resolver(self) -> None:
        self._path = self._path[:-1]

    def _is_label(self) -> bool:
        """Return whether the current scalar is a mapping key, or an item in a list of a graph's labels."""
        *parents, index = self._path
        is_in_labels = "automorphisms" in parents and any(key in _LABEL_KEYS for key in parents)
        return index is None or (is_in_labels and isinstance(index, int))

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0] and self.processing_version != (1, 1):
            patterns = [*_SCALAR_PATTERNS.items()]
            if "_" in value and not self._is_label():
                patterns += _GROUPED_PATTERNS.items()
            names = (name for name, pattern in patterns if pattern.fullmatch(value))
            return Tag(suffix=f"tag:yaml.org,2002:{next(names, 'str')}")
        return super().resolve(kind, value, implicit)


class _BoundedComposer(Composer):
    """Rejects duplicate keys, deep nesting and large expansions of aliases, before any data is built."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._nesting = 0
        self._expanded: dict[int, int] = {}

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        line = self.parser.peek_event().start_mark.line + 1
        self._nesting += 1
        try:
            check_depth(self._nesting)
            node = super().compose_node(parent, index)
            if id(node) not in self._expanded:
                self._expanded[id(node)] = 1 + sum(
                    self._expanded[id(child)] for child in self._get_children(node)
                )
                check_values(self._expanded[id(node)])
        except SpecError as error:
            raise SpecError(error.cause, error.remedy, error.location or Location("", line)) from None
        self._nesting -= 1
        return node

    def _get_children(self, node: Node) -> list[Node]:
        if isinstance(node, ScalarNode):
            return []
        if node.end_mark is None:
            raise SpecError("an alias refers to the value that contains it", "Remove the alias.")
        if isinstance(node, SequenceNode):
            return node.value
        _check_unique_keys([key for key, _ in node.value])
        return [child for entry in node.value for child in entry]


def _check_unique_keys(keys: list[Node]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        location = Location("", key.start_mark.line + 1)
        if not isinstance(key, ScalarNode):
            raise SpecError("a key is a list or a mapping", "Check the brackets and colons here.", location)
        if key.value in lines:
            raise SpecError(
                f"duplicate key {key.value!r}, first given on line {lines[key.value]}",
                "Remove one of the two. Each layer in a list starts with its own `-`.",
                location,
            )
        lines[key.value] = key.start_mark.line + 1
