"""Ordered values.

`ranks` on one column of a million rows, against PyTorch: `sort` with `searchsorted`, in the given or in
sorted order, and `unique` or `unique_consecutive` with `cumsum`. The other row counts show the growth.

The last two cases are single forward passes on a random graph with 10 columns: STAGE's 420 frequencies for
each edge, and the whole `stage` model.

    python -m benchmarks.ranks --edges 100000
"""

from __future__ import annotations

import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import commutant
from benchmarks.compare import (
    FORWARD,
    Implementation,
    compare,
)
from benchmarks.records import Measurement, Row
from benchmarks.suite import Cases, parse_positive_integer, run_suite
from commutant.benchmark.timing import (
    measure_mean_seconds,
    measure_workspace_bytes,
)

COLUMNS: dict[str, Callable[[int], Tensor]] = {
    "float32": torch.randn,
    "float64": lambda count: torch.randn(count, dtype=torch.float64),
    "timestamps": lambda count: 1_700_000_000 * 10**9 + torch.randint(10**16, (count,)),
    "100 values": lambda count: torch.randint(100, (count,)).float(),
}


def _compute_fractions(below: Tensor, at_most: Tensor, x: Tensor) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else torch.float32
    return torch.stack([below, at_most - below, len(x) - at_most], -1).to(dtype) / len(x)


def search_values(x: Tensor) -> Tensor:
    values = x.sort().values
    return _compute_fractions(torch.searchsorted(values, x), torch.searchsorted(values, x, right=True), x)


def search_in_order(x: Tensor) -> Tensor:
    """Search in sorted order, which has better cache locality."""
    values, order = x.sort()
    y = _compute_fractions(
        torch.searchsorted(values, values), torch.searchsorted(values, values, right=True), x
    )
    return torch.empty_like(y).index_copy_(0, order, y)


def count_distinct(x: Tensor) -> Tensor:
    _, inverse, counts = x.unique(return_inverse=True, return_counts=True)
    at_most = counts.cumsum(0)
    return _compute_fractions(at_most - counts, at_most, x).index_select(0, inverse)


def count_runs(x: Tensor) -> Tensor:
    values, order = x.sort()
    _, runs, counts = values.unique_consecutive(return_inverse=True, return_counts=True)
    at_most = counts.cumsum(0)
    return _compute_fractions(at_most - counts, at_most, x).index_select(
        0, torch.empty_like(runs).scatter_(0, order, runs)
    )


BASELINES = {
    "searchsorted": {"given order": search_values, "sorted order": search_in_order},
    "unique": {"unique": count_distinct, "unique_consecutive": count_runs},
}
TOLERANCE = 1e-6


def add_sort_cost(row: Row, row_count: int) -> Row:
    nanoseconds = 1e9 * row.ours.seconds / (row_count * math.log2(max(row_count, 2)))
    return replace(row, metrics={"ns / (n log2 n)": nanoseconds})


def run_ranks_case(column: str, row_count: int, options: Namespace) -> Iterator[Row]:
    spec = {"group": "S_n", "inputs": {"x": {"axes": ["n"], "values": "ordered"}}, "layers": ["ranks"]}
    model, x = commutant.compile(spec, options.backend), COLUMNS[column](row_count).to(options.device)
    baselines = {
        name: {variant: Implementation(lambda f=function: [f(x)]) for variant, function in variants.items()}
        for name, variants in BASELINES.items()
        if row_count == options.rows
    }
    ours = Implementation(lambda: [model(x[None])[0]])
    yield add_sort_cost(compare(options, FORWARD, ours, baselines, [count_runs(x)], TOLERANCE), row_count)


def run_stage_case(frequencies_only: bool, options: Namespace) -> Iterator[Row]:
    """Half of the columns are categorical, and 5% of the values are missing."""
    spec = commutant.compile("stage").graph.spec
    if frequencies_only:
        layers = [layer | {"name": layer["frequencies"]["of"]} for layer in spec["layers"][:2]]
        spec = spec | {"layers": layers, "outputs": [layer["name"] for layer in layers]}
    model, node_count = commutant.compile(spec, options.backend).to(options.device), options.edges // 10
    kinds = [("ordered", "categorical")[index % 2] for index in range(options.columns)]
    x = torch.randn(node_count, options.columns)
    x[:, 1::2] = (8 * x[:, 1::2]).round()
    x[torch.rand_like(x) < 0.05] = torch.nan
    x, edge_index = x.to(options.device), torch.randint(node_count, (2, options.edges), device=options.device)
    durations = []

    @torch.no_grad()
    def call_model() -> list[Tensor]:
        outputs = []
        durations.append(measure_mean_seconds(lambda: outputs.append(model(x, edge_index, kinds)), x.device))
        return list(outputs[0].values()) if frequencies_only else outputs

    with torch.no_grad():
        model(x, edge_index[:, :20_000], kinds)  # builds the kernels
    # The call is slow, so one measurement gives both its time and its memory.
    workspace_bytes = measure_workspace_bytes(call_model, x.device)
    yield Row(FORWARD, Measurement(durations[0], workspace_bytes))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=parse_positive_integer, default=1_000_000)
    parser.add_argument("--edges", type=parse_positive_integer, default=1_000_000)
    parser.add_argument("--columns", type=parse_positive_integer, default=10)


def create_cases(options: Namespace) -> Cases:
    if options.rows < 32 or options.edges < 10:
        raise ValueError("--rows must be at least 32, and --edges at least 10")
    shapes = [(column, options.rows) for column in COLUMNS]
    shapes += [("float32", count) for count in (options.rows // 16, options.rows // 4, options.rows * 4)]
    return {
        **{
            f"{column}, {count:,} rows": partial(run_ranks_case, column, count, options)
            for column, count in shapes
        },
        f"frequencies, {options.edges:,} edges": partial(run_stage_case, True, options),
        f"stage, {options.edges:,} edges": partial(run_stage_case, False, options),
    }


if __name__ == "__main__":
    sys.exit(run_suite("ranks"))
