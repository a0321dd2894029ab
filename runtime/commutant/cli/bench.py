"""`commutant bench`: time a spec on each backend."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from commutant.cli.options import PROPERTY_FAILED, Backend, SpecArgument, parse_sizes

if TYPE_CHECKING:
    from commutant.benchmark.backends import Timing

DataType = StrEnum("DataType", ["float64", "float32", "bfloat16", "float16"])
Device = StrEnum("Device", ["cpu", "cuda"])


def bench(
    spec: SpecArgument,
    batch: Annotated[
        int | None,
        typer.Option(min=1, help="Examples in the batch. Default: 8, or 1 query on a sparse graph."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS=N",
            help="An axis's length, as in --size n=32,r=4. Default: up to 64, or more for a sparse graph.",
        ),
    ] = None,
    padded: Annotated[
        bool, typer.Option("--padded", help="Give the examples random sizes, from half the length up.")
    ] = False,
    dtype: Annotated[DataType, typer.Option(help="The type of inputs and weights.")] = DataType.float32,
    device: Annotated[Device | None, typer.Option(help="Default: cuda if there is one.")] = None,
    backend: Annotated[
        list[Backend] | None,
        typer.Option(help="A backend to time; repeat for more. Default: torch and the device's own."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="To time each backend and pass.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time a spec on each backend, after checking that they agree."""
    from commutant_compiler.frontend.build import build_graph
    from commutant_compiler.types.index_sets import get_declared_group, get_edge_inputs, is_sparse

    graph = build_graph(spec)
    group = graph.group
    lengths = parse_sizes(
        size, ["batch", *group.select_dynamic_axes(get_declared_group(group).axes), *get_edge_inputs(group)]
    )
    batch = lengths.get("batch", batch or (1 if is_sparse(group) else 8))
    if padded and is_sparse(group):
        raise typer.BadParameter("a sparse graph has no padding.", param_hint="--padded")
    if 0 in lengths.values():
        raise typer.BadParameter("an empty batch leaves nothing to time.", param_hint="--size")
    if math.isnan(seconds):
        raise typer.BadParameter("nan is not a time.", param_hint="--seconds")

    import torch
    from rich.console import Console

    from commutant import backends
    from commutant.benchmark.backends import BatchTooLargeError, choose_layout, time_backends
    from commutant.cli.placeholder_modules import create_model_with_placeholders

    device_type = str(
        device or ("cuda" if torch.cuda.is_available() and "numba" not in (backend or ()) else "cpu")
    )
    if device_type == "cuda" and not torch.cuda.is_available():
        raise typer.BadParameter("PyTorch finds no CUDA device.", param_hint="--device")
    names = list(dict.fromkeys(map(str, backend or ("torch", backends.get_native_backend(device_type)))))
    for name in set(names).difference(backends.list_available_backends(device_type)):
        raise typer.BadParameter(f"{name} cannot run on {device_type}.", param_hint="--backend")
    try:
        layout = choose_layout(graph, batch, lengths, padded)
    except BatchTooLargeError as error:
        raise typer.BadParameter(f"{error}. Lower --batch or --size.") from None

    torch.manual_seed(0)
    model = create_model_with_placeholders(graph)
    with Console(stderr=True).status("Timing; kernels are built on first use"):
        timings = time_backends(
            model, layout, names, torch.device(device_type), getattr(torch, dtype), seconds
        )
    settings = {"batch": layout.batch, "sizes": layout.lengths, "padded": padded, "dtype": str(dtype)}
    settings |= {"device": device_type, "threads": torch.get_num_threads()}
    if as_json:
        rows = [asdict(row) | {"error": row.error if math.isfinite(row.error) else None} for row in timings]
        typer.echo(json.dumps({"spec": spec, **settings, "backends": rows}, indent=2))
    elif all(timing.agrees for timing in timings):
        shape = ", ".join(f"{axis}={n}" for axis, n in ({"batch": layout.batch} | layout.lengths).items())
        threads = f" with {settings['threads']} thread(s)" if device_type == "cpu" else ""
        typer.echo(f"{spec}: {shape}{', padded' * padded}, {dtype} on {device_type}{threads}")
        _print_table(timings)
    if mismatched := [timing for timing in timings if not timing.agrees]:
        for timing in mismatched:
            typer.echo(
                f"error: {timing.backend} differs from torch in float64 by {timing.error:.1e}, "
                "so nothing was timed. `commutant check` looks for a small example.",
                err=True,
            )
        raise typer.Exit(PROPERTY_FAILED)


def _print_table(timings: list[Timing]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table("backend", box=box.SIMPLE_HEAD)
    for header in (
        "forward\nms",
        "with backward\nms",
        "speed-up",
        "workspace\nMiB",
        "first call\ns",
        "error",
    ):
        table.add_column(header, justify="right")
    for timing in timings:
        assert timing.cost and timings[0].cost
        table.add_row(
            timing.backend,
            f"{1e3 * timing.cost.forward_seconds:.3f}",
            f"{1e3 * timing.cost.forward_backward_seconds:.3f}",
            f"{timings[0].cost.forward_backward_seconds / timing.cost.forward_backward_seconds:.2f}x",
            f"{timing.cost.workspace_bytes / 2**20:.1f}",
            f"{timing.first_call_seconds:.2f}",
            f"{timing.error:.0e}",
        )
    Console().print(table)
