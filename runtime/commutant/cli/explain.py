"""`commutant explain`: a spec's bases, parameters and costs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from commutant.cli.options import SpecArgument, parse_sizes


def explain(
    spec: SpecArgument,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="Put a size into the costs, as in --size n=32,batch=8."),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(min=1, metavar="P", help="Put a number of processes into the communication costs."),
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="List large bases in full.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_latex: Annotated[bool, typer.Option("--latex", help="Print a LaTeX document.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Draw pictures, into a directory or one .png, .svg or .pdf file."),
    ] = None,
) -> None:
    """Show each layer's basis, parameters, FLOPs and memory, and what sharding would send."""
    if as_json and as_latex:
        raise typer.BadParameter("give --json or --latex, not both.")

    from commutant_compiler.explain.axes import select_displayed_axes
    from commutant_compiler.explain.explanation import explain_graph
    from commutant_compiler.explain.json_form import to_json
    from commutant_compiler.explain.latex_form import to_latex
    from commutant_compiler.explain.text_form import to_text
    from commutant_compiler.frontend.build import build_graph
    from commutant_compiler.types.groups import Finite

    graph = build_graph(spec)
    dynamic_axes = (
        axis for axis, factor in select_displayed_axes(graph.group).items() if not isinstance(factor, Finite)
    )
    sizes = parse_sizes(size, ["batch", *dynamic_axes])
    explanation = explain_graph(graph, Path(spec).name, sizes, processes)
    if plot:
        from commutant_compiler.explain.plots.gallery import draw_pictures
        from commutant_compiler.explain.plots.picture import save_pictures

        for file in save_pictures(draw_pictures(explanation), plot):
            typer.echo(f"Wrote {file}", err=True)
    if as_json:
        typer.echo(to_json(explanation))
    else:
        typer.echo((to_latex if as_latex else to_text)(explanation, show_all))
