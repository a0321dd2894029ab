"""`commutant separate`: which graphs a spec's model cannot tell apart."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from commutant.cli.options import BAD_INPUT, SpecArgument

if TYPE_CHECKING:
    from commutant.separation import Separation

MAX_LISTED = 10


def separate(
    spec: SpecArgument,
    graphs: Annotated[Path, typer.Argument(metavar="GRAPHS.g6", help="A graph6 file: one graph a line.")],
    trials: Annotated[int, typer.Option(min=1, help="Draws of random weights.")] = 3,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds the weights and relabelling.")] = 0,
    show_all: Annotated[bool, typer.Option("--all", help="List every class of confused graphs.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all results as JSON.")] = False,
) -> None:
    """Find the graphs that a model cannot tell apart, beside 1-WL."""
    from commutant_compiler.frontend.build import build_graph
    from commutant_compiler.spec.graph_files import read_graphs

    graph, input_graphs = build_graph(spec), read_graphs(graphs)

    import torch

    from commutant import separation
    from commutant.cli.placeholder_modules import create_model_with_placeholders

    torch.manual_seed(seed)
    try:
        result = separation.separate(create_model_with_placeholders(graph), input_graphs, trials, seed)
    except ValueError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(BAD_INPUT) from None
    typer.echo(_format_json(result) if as_json else _format_text(result, show_all))


def _format_json(result: Separation) -> str:
    tests = {
        name: {
            "classes": len(classes.members),
            "confused_pairs": classes.confused_pairs,
            "confused": [members for members in classes.members if len(members) > 1],
        }
        for name, classes in (("model", result.model), ("1-WL", result.weisfeiler_leman))
    }
    overall = {"graphs": len(result.model.labels), "noise": result.noise, "threshold": result.threshold}
    return json.dumps({**overall, **tests, "confused_by_both": result.confused_by_both})


def _format_text(result: Separation, show_all: bool) -> str:
    model, baseline, both = result.model, result.weisfeiler_leman, result.confused_by_both
    count = len(model.labels)
    lines = [
        f"{count:,} graphs, {count * (count - 1) // 2:,} pairs",
        "",
        f"{'classes':>17}{'confused pairs':>17}",
    ]
    for name, classes in (("model", model), ("1-WL", baseline)):
        lines.append(f"{name:<7}{len(classes.members):>10,}{classes.confused_pairs:>17,}")
    lines += [
        "",
        f"Pairs that only the model tells apart: {baseline.confused_pairs - both:,}",
        f"Pairs that only 1-WL tells apart: {model.confused_pairs - both:,}",
        f"Outputs count as different from {result.threshold:.1e} of their size. "
        f"Relabelling changed them by at most {result.noise:.1e}.",
    ]
    confused = [members for members in model.members if len(members) > 1]
    if confused:
        limit = None if show_all else MAX_LISTED
        lines += ["", "Graphs that the model confuses, numbered from 0:"]
        for members in confused[:limit]:
            rest = len(members) - len(members[:limit])
            lines.append(f"  {' '.join(map(str, members[:limit]))}{f' and {rest:,} more' if rest else ''}")
        if len(confused) > len(confused[:limit]):
            lines.append(f"  ... and {len(confused) - MAX_LISTED:,} more classes; --all lists them.")
    return "\n".join(lines)
