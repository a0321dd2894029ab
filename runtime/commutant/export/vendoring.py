"""Copies the modules that an exported package imports. Only the root of their imports changes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files

VENDOR_DIRECTORY = "_runtime"

_IMPORT = re.compile(r"^( *from )(commutant(?:_compiler)?\b[\w.]*)( import (?:\([^)]*\)|.*))", re.MULTILINE)
_TYPE_CHECKING_BLOCK = re.compile(r"^if TYPE_CHECKING:\n(?:(?: .*)?\n)*", re.MULTILINE)


def vendor_imports(sources: Mapping[str, str], loaded_modules: Iterable[str]) -> dict[str, str]:
    """Add to `sources`, by path, the modules that they import and the `loaded_modules`, transitively."""
    imported = (path for source in sources.values() for path in _find_imports(source))
    result, pending = dict(sources), [*imported, *filter(None, map(_find_path, loaded_modules))]
    while pending:
        path = pending.pop()
        if f"{VENDOR_DIRECTORY}/{path}" not in result:
            source, imports = _read_module(path)
            result[f"{VENDOR_DIRECTORY}/{path}"] = source
            pending += imports
    return {path: _rewrite_imports(source, path) for path, source in result.items()}


def _rewrite_imports(source: str, path: str) -> str:
    depth = path.count("/")
    root = "." * depth if path.startswith(f"{VENDOR_DIRECTORY}/") else f"{'.' * depth}.{VENDOR_DIRECTORY}."
    return _IMPORT.sub(rf"\1{root}\2\3", source)


@cache
def _read_module(path: str) -> tuple[str, list[str]]:
    root, _, relative_path = path.partition("/")
    source = files(root).joinpath(relative_path).read_text("utf-8")
    return source, _find_imports(source)


def _find_imports(source: str) -> list[str]:
    """The paths of the imported modules. An `__init__.py` counts only if a name comes from it."""
    paths = (
        _find_path(f"{module}.{entry.split()[0]}") or _find_path(module)
        for _, module, names in _IMPORT.findall(_TYPE_CHECKING_BLOCK.sub("", source))
        for entry in re.sub(r"#.*|[()]", "", names.removeprefix(" import ")).split(",")
        if entry.strip()
    )
    return list(filter(None, paths))


@cache
def _find_path(module: str) -> str | None:
    """The module is not imported, so its backend need not be installed."""
    root, *parts = module.split(".")
    candidates = ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py")
    is_module_name = module == module.lower()  # a file system may ignore case
    return next(
        (f"{root}/{p}" for p in candidates if is_module_name and files(root).joinpath(p).is_file()), None
    )
