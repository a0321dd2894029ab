"""The command line. Each command imports what it needs when it runs, so that `--help` is fast."""

from __future__ import annotations

import atexit
import functools
import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import commutant
from commutant.cli import bench, check, compile, explain, separate, specs
from commutant.cli.options import BAD_INPUT
from commutant_compiler.errors import SpecError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"commutant {commutant.__version__}")
        raise typer.Exit


@app.callback()
def _declare_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Equivariant PyTorch models from short specs.

    Exit status: 0 fine, 1 a property failed, 2 bad spec or usage.
    """


def _report_input_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        try:
            command(**arguments)
        except BrokenPipeError:
            raise  # as under `| head`; typer exits silently
        except (SpecError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(BAD_INPUT) from None

    return wrapper


for _command in (
    explain.explain,
    check.check,
    compile.compile,
    bench.bench,
    separate.separate,
    specs.specs,
    specs.schema,
):
    app.command()(_report_input_errors(_command))


def main() -> None:
    # Garbage collection of freshly imported classes, and again at exit, is a third of `explain`'s time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Escape the characters that the terminal cannot encode.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="commutant")
