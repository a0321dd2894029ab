"""`commutant check`: test a spec's model on random examples."""

from __future__ import annotations

import warnings
from typing import Annotated

import typer

from commutant.cli.options import PROPERTY_FAILED, Backend, SpecArgument


def check(
    spec: SpecArgument,
    examples: Annotated[int, typer.Option(min=1, help="Random examples for each property.")] = 50,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds the weights and examples.")] = 0,
    backend: Annotated[
        list[Backend] | None,
        typer.Option(help="A backend to compare with torch; repeat for more. Default: all that can run."),
    ] = None,
) -> None:
    """Test equivariance and other properties on random examples."""
    from commutant_compiler.frontend.build import build_graph

    graph = build_graph(spec)  # a bad spec is reported before the slow import of torch

    import torch
    from rich.console import Console

    from commutant import backends, checking
    from commutant.cli.placeholder_modules import create_model_with_placeholders

    device = "cuda" if torch.cuda.is_available() and "numba" not in (backend or ()) else "cpu"
    for name in set(backend or ()).difference(backends.list_available_backends(device)):
        raise typer.BadParameter(
            f"{name} cannot run on {device}. Without a GPU, triton needs TRITON_INTERPRET=1.",
            param_hint="--backend",
        )
    torch.manual_seed(seed)
    model = create_model_with_placeholders(graph)
    selected = [str(name) for name in backend] if backend else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", checking.VacuousCheckWarning)  # the report says so
        try:
            report = checking.check(model, examples=examples, seed=seed, backends=selected, device=device)
        except checking.CheckFailed as failure:
            report = failure.report
    Console().print(report)
    if not report.passed:
        raise typer.Exit(PROPERTY_FAILED)
