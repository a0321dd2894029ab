"""Runs a page's code blocks in the working directory."""

import contextlib
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from commutant import backends
from commutant.cli import app
from commutant_compiler.frontend.build import build_graph
from tests.docs.pages import get_blocks

DATA_SUFFIXES = (".g6",)


@contextlib.contextmanager
def use_torch_backend():
    """Make `torch` the only available backend, so that only an explicitly named backend builds kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "get_native_backend", lambda device_type: "torch")
        patch.setattr(backends, "list_available_backends", lambda device: ("torch",))
        yield


class BlockRunner:
    def __init__(self, namespace=None, runs_benchmarks=False):
        self.namespace = {} if namespace is None else namespace
        self._runs_benchmarks = runs_benchmarks

    def run_page(self, page):
        for block in get_blocks(page):
            if block.file_name:
                Path(block.file_name).write_text(block.text, encoding="utf-8")
            try:
                HANDLERS[block.language](self, block)
            except Exception as error:
                error.add_note(f"In the block at {page}:{block.line}")
                raise
        return self.namespace

    def _compile_yaml(self, block):
        file = Path(block.file_name or f"line_{block.line}.yaml")
        file.write_text(block.text, encoding="utf-8")
        build_graph(file)

    def _run_python(self, block):
        previous_names = set(self.namespace)
        exec(compile("\n" * block.line + block.text, str(block.page), "exec"), self.namespace)
        for name in sorted(set(self.namespace) - previous_names):
            if name.startswith("test_"):
                self.namespace[name]()

    def _run_shell(self, block):
        for arguments in parse_commands(block):
            self._run_command(arguments)

    def _run_console(self, block):
        """One command after `$`, then lines of its output in order, with `...` for any that are omitted."""
        (arguments,) = parse_commands(block)
        if (output := self._run_command(arguments)) is not None:
            output_lines = (line.rstrip() for line in output.splitlines())
            for line in block.text.splitlines()[1:]:
                assert line == "..." or line in output_lines, f"{line!r} is not in:\n{output}"

    def _check_text(self, block):
        assert not block.text.startswith("$ "), "a command with its output is a `console` block"

    def _run_command(self, arguments):
        """Run a `commutant` command and return its output. Return None for a command that is skipped."""
        if arguments[:3] == ["python", "-m", "commutant"]:
            arguments = arguments[2:]
        if arguments[0] != "commutant":
            return None
        arguments, target = (arguments[:-2], arguments[-1]) if ">" in arguments else (arguments, None)
        lacks_data = any(word.endswith(DATA_SUFFIXES) and not Path(word).exists() for word in arguments)
        if lacks_data or "cuda" in arguments or (arguments[1] == "bench" and not self._runs_benchmarks):
            return None
        result = CliRunner().invoke(app, arguments[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if target:
            Path(target).write_text(result.stdout, encoding="utf-8")
        return result.stdout


HANDLERS = {
    "yaml": BlockRunner._compile_yaml,
    "python": BlockRunner._run_python,
    "sh": BlockRunner._run_shell,
    "console": BlockRunner._run_console,
    **dict.fromkeys(["", "text", "csv", "json"], BlockRunner._check_text),
}


def parse_commands(block):
    """Return the argument list of each shell command in a block."""
    lines = block.text.replace("\\\n", " ").splitlines()
    if block.language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    elif block.language != "sh":
        return []
    return [arguments for line in lines if (arguments := shlex.split(line, comments=True))]
