"""The kernel cache: generated source, machine code and tuning choices on disk, named by their content."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import linecache
import os
import re
import shutil
import sys
import time
import uuid
import weakref
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from types import ModuleType

from commutant.environment import get_environment
from commutant.locking import lock_builds

MAX_CACHE_BYTES = 512 << 20
MACHINE_CODE_DIRECTORY = "__pycache__"
CHECKSUM_BYTES = hashlib.sha256().digest_size
# Eviction deletes no other file, since COMMUTANT_CACHE may name a directory that has other uses.
_ENTRY_NAME = re.compile(r"commutant_[0-9a-f]{24}(\.py|\.\w+\.[0-9a-f]{24}\.bin)|tuning_[0-9a-f]{24}\.json")
# A temporary file of `write_atomically` that is this old was left by a process that was killed.
_PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_MIN_PARTIAL_AGE_SECONDS = 3600

_bytes_until_eviction: dict[Path, int] = {}  # by cache directory
_module_owners: dict[str, list[weakref.ref[object]]] = {}  # by module name


def get_cache_directory() -> Path:
    return get_environment().get_cache_directory()


def read_entry(path: Path) -> bytes:
    """Return an entry's content, or no bytes if it cannot be read, and mark it as recently used."""
    content = b""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        os.utime(path)
    return content


def write_entry(path: Path, content: bytes) -> None:
    """Write an entry if the directory allows it. A failure only costs a later process a rebuild."""
    if read_entry(path) == content:
        return
    root = path.parent.parent if path.parent.name == MACHINE_CODE_DIRECTORY else path.parent
    # A scan reads the metadata of every entry, so it runs at the first write and then only at intervals.
    with lock_builds():
        remaining_bytes = _bytes_until_eviction.get(root, 0) - len(content)
        if remaining_bytes < 0:
            remaining_bytes = MAX_CACHE_BYTES // 64
            _evict_entries(root, MAX_CACHE_BYTES - remaining_bytes - len(content))
        _bytes_until_eviction[root] = remaining_bytes
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def read_verified(path: Path) -> bytes:
    """Return what `write_verified_entry` wrote, or no bytes if the entry is missing or corrupt."""
    entry = read_entry(path)
    checksum, content = entry[:CHECKSUM_BYTES], entry[CHECKSUM_BYTES:]
    return content if checksum == hashlib.sha256(content).digest() else b""


def write_verified_entry(path: Path, content: bytes) -> None:
    write_entry(path, hashlib.sha256(content).digest() + content)


def _evict_entries(root: Path, max_bytes: int) -> None:
    """Delete the least recently used entries. A process that then misses one builds it again."""
    total_bytes = 0
    for _, size, path in sorted(_scan_entries(root), reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _scan_entries(root: Path) -> Iterator[tuple[int, int, str]]:
    """Yield each entry's modification time, size and path. Another process may delete any of them."""
    for parent in (root, root / MACHINE_CODE_DIRECTORY):
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.is_file(follow_symlinks=False) and _is_evictable(entry):
                        status = entry.stat()
                        yield status.st_mtime_ns, status.st_size, entry.path


def _is_evictable(entry: os.DirEntry[str]) -> bool:
    if _PARTIAL_NAME.fullmatch(entry.name):
        return time.time() - entry.stat().st_mtime > _MIN_PARTIAL_AGE_SECONDS
    return bool(_ENTRY_NAME.fullmatch(entry.name))


def write_atomically(path: Path, content: bytes, durable: bool = False) -> None:
    """Readers see the old or the new content, even after a kill or, with `durable`, a power failure."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # `path.name` may be as long as names can be
    try:
        with partial.open("wb") as stream:
            with contextlib.suppress(OSError):  # a file that was private stays so
                shutil.copymode(path, partial)
            stream.write(content)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def load_resource_module(package: str, filename: str) -> ModuleType:
    """Load a file of `package` through the cache, which then holds its machine code."""
    return load_module(files(package).joinpath(filename).read_text("utf-8"), package=package)


def load_module(source: str, owner: object = None, package: str = "") -> ModuleType:
    """Execute `source` as a module of `package`. Its file is for reading, and locates its machine code.

    It stays in `sys.modules` while an `owner` lives. With no `owner` it stays permanently, as Numba's
    modules must: LLVM never frees machine code, so loading one again would add a second copy.
    """
    name = f"{package}.commutant_{compute_digest(source)}".lstrip(".")
    with lock_builds():
        if name not in sys.modules:
            _unload_unowned_modules()
            _execute_module(name, source)
        module = sys.modules[name]
        references = (*_module_owners.get(name, ()), weakref.ref(module if owner is None else owner))
        _module_owners[name] = list({id(ref()): ref for ref in references if ref() is not None}.values())
        return module


def _execute_module(name: str, source: str) -> None:
    path = get_cache_directory() / f"{name.rpartition('.')[2]}.py"
    write_entry(path, source.encode())
    # Whatever happens to the file, `source` is what runs and what Triton reads back.
    linecache.cache[str(path)] = (len(source), None, source.splitlines(keepends=True), str(path))
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    try:
        exec(compile(source, str(path), "exec"), module.__dict__)
    except BaseException:
        _unload_module(name)
        raise


def _unload_unowned_modules() -> None:
    """A finalizer could do this sooner, but would change `sys.modules` while a library iterates over it."""
    for name, references in list(_module_owners.items()):
        if all(reference() is None for reference in references):
            _unload_module(name)


def _unload_module(name: str) -> None:
    _module_owners.pop(name, None)
    if module := sys.modules.pop(name, None):
        linecache.cache.pop(str(module.__file__), None)
