"""A spec as built-in Python data, and the source location of each key."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from commutant_compiler.errors import Location, SpecError
from commutant_compiler.spec.builtin import list_builtin_specs
from commutant_compiler.spec.limits import check_depth, check_values
from commutant_compiler.spec.messages import suggest_name

if TYPE_CHECKING:
    from commutant_compiler.spec.yaml_file import YamlFile

Source = str | os.PathLike[str] | Mapping[str, Any]
KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class SpecPath:
    """A key path in a spec, which is a file or else a dict."""

    file: YamlFile | None = None
    path: KeyPath = ()

    def at(self, *keys: str | int) -> SpecPath:
        return SpecPath(self.file, (*self.path, *keys))

    @property
    def location(self) -> Location:
        if self.file:
            return Location(str(self.file.path), self.file.line(self.path))
        return Location("spec" + "".join(f"[{key!r}]" for key in self.path))

    @property
    def directory(self) -> Path:
        """The base directory of the spec's relative paths."""
        return self.file.path.parent if self.file else Path()

    def error(self, cause: str, remedy: str) -> SpecError:
        return SpecError(cause, remedy, self.location)

    @contextmanager
    def attach_location(self) -> Iterator[None]:
        """Set this location on any `SpecError` that is raised without one."""
        try:
            yield
        except SpecError as error:
            if error.location:
                raise
            raise self.error(error.cause, error.remedy) from None


def read_document(source: Source) -> tuple[Any, SpecPath]:
    """Read a path, a dict or a built-in spec's name. A dict is deep-copied."""
    if isinstance(source, Mapping):
        data, root = source, SpecPath()
    elif isinstance(source, str | os.PathLike):
        from commutant_compiler.spec.yaml_file import read_yaml

        data, file = read_yaml(_resolve_spec_file(os.fspath(source)))
        root = SpecPath(file)
    else:
        raise SpecError(
            f"a spec cannot be a {type(source).__name__}", "Give a path, a dict or a built-in spec's name."
        )
    with root.attach_location():
        return _copy_as_builtins(data), root


def _resolve_spec_file(name: str) -> Path:
    if name.lower().endswith(".safetensors"):
        raise SpecError(
            "this is a checkpoint, not a spec",
            "Read it in Python with commutant.load; its spec is then model.graph.spec.",
            Location(name),
        )
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    builtin_specs = list_builtin_specs()
    if name in builtin_specs:
        return builtin_specs[name]
    if "\n" in name:
        raise SpecError("this is the text of a spec, not its path", "Save it to a file, or give a dict.")
    remedy = suggest_name(Path(name).stem, builtin_specs, "The built-in specs are")
    raise SpecError("there is no such file or built-in spec", f"Check the path. {remedy}", Location(name))


def _copy_as_builtins(data: Any) -> Any:
    """Copy `data` as dicts, lists and built-in numbers. Other objects, such as graphs, are not copied."""
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        check_depth(depth)
        check_values(count)
        if isinstance(value, str | bool | int):
            return value
        if isinstance(value, Mapping) and isinstance(value, Set):  # networkx's `nodes` and `edges`
            value = list(value)
        if isinstance(value, Mapping):
            return {key: copy(entry, depth + 1) for key, entry in value.items()}
        if isinstance(value, list | tuple | range):
            return [copy(entry, depth + 1) for entry in value]
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        return value

    return copy(data, 1)
