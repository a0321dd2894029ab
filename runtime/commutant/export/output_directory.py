"""Writes a package into a directory that may hold the user's files or an earlier package."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

# For each file that was written, the digests that it may have. Only such a file is replaced or removed.
MANIFEST = ".commutant.json"
ENTRY_POINT = "__init__.py"
STAGING_PREFIX = ".commutant-partial-"

Digests = dict[str, list[str]]


def write_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write all the files or, after an error, none. A partly written package is never importable."""
    directory = directory.resolve()  # `new/../mine` would seem empty until `new` is made
    generated_files = _find_unchanged_files(directory, _read_manifest(directory))
    _check_conflicts(directory, files, generated_files)
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for leftover in directory.glob(f"{STAGING_PREFIX}*/"):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory) as staging:
            _replace_files(directory, Path(staging), files, generated_files)
    finally:
        unchanged = {name for name in files if generated_files.get(name) == [_compute_digest(files[name])]}
        _remove_stale_caches(directory, {*files, *generated_files} - unchanged)
        for path in new_directories:
            with contextlib.suppress(OSError):
                path.rmdir()


def _compute_digest(content: bytes) -> str:
    """Line endings are normalized, since Git may convert them."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:24]


def _read_manifest(directory: Path) -> Digests:
    path = directory / MANIFEST
    if not path.exists():
        return {}
    try:
        return {name: list(digests) for name, digests in json.loads(path.read_bytes())["files"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise FileExistsError(
            f"{path} is corrupt. Choose another output directory, or empty this one."
        ) from None


def _find_unchanged_files(directory: Path, manifest: Digests) -> Digests:
    """The files of `manifest` that are in the directory and still have a listed checksum."""
    unchanged = {}
    for name, digests in manifest.items():
        path = directory / name
        is_inside = not Path(name).is_absolute() and path.resolve() == path
        if is_inside and path.is_file() and (digest := _compute_digest(path.read_bytes())) in digests:
            unchanged[name] = [digest]
    return unchanged


def _check_conflicts(directory: Path, files: Iterable[str], generated_files: Digests) -> None:
    for name in files:
        path = directory / name
        parents = [directory / parent for parent in PurePosixPath(name).parents[:-1]]
        conflicts = [parent for parent in parents if parent.is_symlink() or parent.is_file()]
        conflicts += [path] if name not in generated_files and (path.is_symlink() or path.exists()) else []
        # A package shadows the module of its name.
        shadowed = [*(f"{parent}.py" for parent in parents), f"{path.with_suffix('')}/{ENTRY_POINT}"]
        conflicts += [Path(other) for other in shadowed if Path(other).exists()]
        if conflicts:
            raise FileExistsError(
                f"Cannot overwrite or shadow {conflicts[0]}: it is not listed in {MANIFEST}, or its checksum "
                "differs. Move the file or choose another output directory."
            )


def _replace_files(
    directory: Path, staging: Path, files: Mapping[str, bytes], generated_files: Digests
) -> None:
    new = {name: [_compute_digest(content)] for name, content in files.items()}
    # A run that is killed leaves files of both packages, so the manifest first lists them all.
    combined = {name: new.get(name, []) + generated_files.get(name, []) for name in (*new, *generated_files)}
    moves: list[tuple[Path, Path]] = []

    def stage_file(name: str, content: bytes) -> None:
        staged = staging / f"new{len(moves)}"
        staged.write_bytes(content)
        moves.append((staged, directory / name))

    def encode_manifest(digests: Digests) -> bytes:
        return json.dumps({"files": digests}, indent=0, sort_keys=True).encode() + b"\n"

    backup = (directory / MANIFEST).exists() and shutil.copy(directory / MANIFEST, staging / "manifest")
    stage_file(MANIFEST, encode_manifest(combined))
    moves += [
        (directory / name, staging / f"old{index}")
        for index, name in enumerate(sorted(generated_files, key=ENTRY_POINT.__ne__))
    ]
    for name in sorted(files, key=ENTRY_POINT.__eq__):
        stage_file(name, files[name])
    stage_file(MANIFEST, encode_manifest(new))

    try:
        for move_index, (source, target) in enumerate(moves):  # noqa: B007
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves[1 : move_index + 1]):
            if not source.exists():
                target.replace(source)
        if backup:
            Path(backup).replace(directory / MANIFEST)
        else:
            (directory / MANIFEST).unlink(missing_ok=True)
        raise


def _remove_stale_caches(directory: Path, names: set[str]) -> None:
    """Remove these files' bytecode, which Python validates by size and time only, and empty directories."""
    stems = {PurePosixPath(name).with_suffix("") for name in names}
    parents = {parent for stem in stems for parent in stem.parents}
    for parent in sorted(parents, key=lambda parent: -len(parent.parts)):
        cached = directory / parent / "__pycache__"
        for path in cached.glob("*"):
            if parent / path.name.partition(".")[0] in stems:
                with contextlib.suppress(OSError):
                    path.unlink()
        for path in (cached, *([directory / parent] if parent.parts else [])):
            with contextlib.suppress(OSError):
                path.rmdir()
