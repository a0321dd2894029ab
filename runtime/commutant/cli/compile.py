"""`commutant compile`: write a spec's model as a package that runs without Commutant."""

from __future__ import annotations

import keyword
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from commutant.cli.options import Backend, SpecArgument

if TYPE_CHECKING:
    Dtype = str
else:
    Dtype = StrEnum("Dtype", ("float32", "tf32", "float64", "bfloat16", "float16"))


def compile(
    spec: SpecArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", file_okay=False, help="The output directory.")
    ],
    backend: Annotated[
        list[Backend] | None,
        typer.Option(help="Add this backend's kernels; repeat for more. torch is always included."),
    ] = None,
    dtype: Annotated[
        list[Dtype] | None, typer.Option(help="Add kernels for this type, beside float32; repeat for more.")
    ] = None,
) -> None:
    """Write the model as a readable package that needs only PyTorch."""
    from commutant_compiler.frontend.build import build_graph

    graph, backends = build_graph(spec), [str(name) for name in backend or ()]
    if dtype and not set(backends) - {"torch"}:
        raise typer.BadParameter(
            "it needs --backend numba or --backend triton. The torch backend takes any dtype.",
            param_hint="--dtype",
        )
    from commutant.export.output_directory import write_directory
    from commutant.export.package import generate_package

    files = generate_package(graph, backends, ["float32", *map(str, dtype or ())])
    write_directory(output, files)
    typer.echo(f"Wrote {len(files)} files to {output}. Import `Model` from that package.")
    name = output.resolve().name
    if not name.isidentifier() or keyword.iskeyword(name):
        typer.echo(f"note: `import` cannot name {name!r}. Rename the directory, or use importlib.", err=True)
