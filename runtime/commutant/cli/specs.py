"""`commutant specs` and `commutant schema`: the built-in specs and their JSON Schema."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from commutant_compiler.spec.builtin import list_builtin_specs, read_spec_summary
from commutant_compiler.spec.messages import suggest_name


def specs(
    name: Annotated[
        str | None, typer.Argument(help="Print this spec's YAML, to start your own from.")
    ] = None,
) -> None:
    """List the built-in specs, or print one."""
    paths = list_builtin_specs()
    if name is None:
        width = max(map(len, paths))
        for stem, path in paths.items():
            typer.echo(f"{stem:{width}}  {read_spec_summary(path)}")
    elif name in paths:
        typer.echo(paths[name].read_text(encoding="utf-8"), nl=False)
    else:
        suggestion = suggest_name(name.removesuffix(".yaml"), paths)
        raise typer.BadParameter(f"no built-in spec is named {name!r}. {suggestion}")


def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from commutant_compiler.frontend.schema import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))
