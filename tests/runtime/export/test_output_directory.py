"""`commutant compile`, and what it does to a directory."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from commutant.cli import app
from commutant.export.output_directory import MANIFEST, write_directory

OLD = {"__init__.py": b"old", "model.py": b"old", "steps/a.py": b"old", "kernels/numba/a.py": b"old"}
NEW = {"__init__.py": b"new", "model.py": b"new", "steps/b.py": b"new\n"}


def run_compile(*arguments):
    return CliRunner().invoke(app, ["compile", *map(str, arguments)], catch_exceptions=False)


def read_tree(directory):
    paths = directory.rglob("*")
    return {p.relative_to(directory).as_posix(): p.is_file() and p.read_bytes() for p in paths}


def read_files(directory):
    return {name: content for name, content in read_tree(directory).items() if content and name != MANIFEST}


def test_output_depends_only_on_the_spec(tmp_path):
    assert run_compile("gcn", "-o", tmp_path / "a" / "b").exit_code == 0
    assert (
        run_compile(tmp_path / "a" / "b" / "spec.json", "-o", tmp_path / "c", "--backend", "torch").exit_code
        == 0
    )
    assert read_tree(tmp_path / "a" / "b") == read_tree(tmp_path / "c")
    assert not any(str(tmp_path).encode() in content for content in read_files(tmp_path).values())


def test_equal_steps_are_written_once_and_unused_modules_are_omitted(export_package):
    assert len(list(export_package("ign").glob("steps/step*.py"))) == 4
    assert "class CallReader" not in "".join(path.read_text() for path in export_package("ign").rglob("*.py"))


def test_non_identifier_directory_prints_a_note(tmp_path):
    result = run_compile("deepsets", "-o", tmp_path / "my-model")
    assert result.exit_code == 0 and "cannot name 'my-model'" in result.stderr


def test_errors_write_nothing(tmp_path):
    assert "--backend numba" in run_compile("ign", "-o", tmp_path / "out", "--dtype", "float64").stderr
    assert run_compile("no_such_spec", "-o", tmp_path / "out").exit_code == 2
    (tmp_path / "model.py").write_text("mine")
    result = run_compile("deepsets", "-o", tmp_path)
    assert result.exit_code == 2 and "model.py: it is not listed" in result.stderr
    assert read_tree(tmp_path) == {"model.py": b"mine"}


def test_new_package_replaces_generated_files_only(tmp_path):
    write_directory(tmp_path, OLD)
    user_files = {"weights": b"mine", "steps/notes.py": b"mine", "steps/a.py": b"edited"}
    (tmp_path / "__pycache__").mkdir()
    for name, content in (user_files | {"__pycache__/model.cpython-312.pyc": b"stale"}).items():
        (tmp_path / name).write_bytes(content)
    write_directory(tmp_path, NEW)
    assert read_files(tmp_path) == NEW | user_files and not (tmp_path / "kernels").exists()
    (tmp_path / "steps/b.py").write_bytes(b"new\r\n")
    write_directory(tmp_path, NEW)
    assert read_files(tmp_path) == NEW | user_files


@pytest.mark.parametrize(
    "name", ["model.py", "steps", "steps.py", "model/__init__.py", "steps/b.py", MANIFEST]
)
def test_conflicting_file_is_rejected(tmp_path, name):
    write_directory(tmp_path, {"__init__.py": b"old", "model.py": b"old"})
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = read_tree(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        write_directory(tmp_path, NEW)
    assert read_tree(tmp_path) == before


def test_nothing_outside_the_directory_is_modified(tmp_path):
    directory, outside = tmp_path / "package", tmp_path / "outside"
    write_directory(outside, OLD)
    before, digest = read_tree(outside), json.loads((outside / MANIFEST).read_text())["files"]["model.py"]
    directory.mkdir()
    (directory / "link").symlink_to(outside)
    names = ["../outside/model.py", str(outside / "model.py"), "link/model.py"]
    (directory / MANIFEST).write_text(json.dumps({"files": dict.fromkeys(names, digest)}))
    write_directory(directory, NEW)
    with pytest.raises(FileExistsError, match="link"):
        write_directory(directory, {"link/new.py": b"new"})
    assert read_tree(outside) == before


@pytest.mark.parametrize("previous", [OLD, None])
@pytest.mark.parametrize("method", ["write_bytes", "replace"])
def test_error_at_any_point_rolls_back(tmp_path, monkeypatch, previous, method):
    directory, original = tmp_path / "a" / "b", getattr(Path, method)
    if previous:
        write_directory(directory, previous)
    before, failures = read_tree(tmp_path), 0
    while True:
        calls = iter(range(100))

        def fail_once(*arguments, calls=calls, failures=failures):
            if next(calls) == failures:
                raise OSError("the disk is full")
            return original(*arguments)

        monkeypatch.setattr(Path, method, fail_once)
        try:
            write_directory(directory, NEW)
            break
        except OSError:
            assert read_tree(tmp_path) == before
            failures += 1
    assert failures > len(NEW) and read_files(directory) == NEW


def test_killed_run_leaves_no_importable_mixture_and_next_run_recovers(tmp_path, monkeypatch):
    directory, replace, states = tmp_path / "package", Path.replace, []
    write_directory(directory, OLD)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: (replace(*paths), states.append(read_tree(directory))))
        write_directory(directory, NEW)
    for number, state in enumerate(states):
        killed = tmp_path / str(number)
        for name, content in state.items():
            if content:
                (killed / name).parent.mkdir(parents=True, exist_ok=True)
                (killed / name).write_bytes(content)
        visible = {name: content for name, content in read_files(killed).items() if not name.startswith(".")}
        assert visible in (OLD, NEW) or "__init__.py" not in visible
        write_directory(killed, NEW)
        assert read_files(killed) == NEW


def test_path_through_missing_directory_detects_conflicts(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(FileExistsError, match="Cannot overwrite"):
        write_directory(tmp_path / "missing" / "..", NEW)
    assert read_tree(tmp_path) == {"model.py": b"mine"}
