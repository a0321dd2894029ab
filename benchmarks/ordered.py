"""Ordered axes.

The 1->1 layer along an axis ordered by a key, against `torch.sort`, `searchsorted` and `cumsum`. Both sides
sort in every call. A case is named for rows x channels, and for its keys: normally distributed, or from a few
distinct values. Each implementation is called consecutively, as in training. `--take-turns` interleaves them,
which adds page faults to every call and lowers the speedups.

    python -m benchmarks.ordered --passes forward+backward
"""

from __future__ import annotations

import itertools
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import commutant
from benchmarks.compare import (
    compare_passes,
)
from benchmarks.ranks import add_sort_cost
from benchmarks.records import Row
from benchmarks.suite import Cases, parse_positive_integer, run_suite
from commutant.benchmark.timing import (
    Workload,
)


def apply_ordered_layer(weight: Tensor, bias: Tensor, dim: int, x: Tensor, key: Tensor) -> Tensor:
    """Apply the maps self, ties, smaller and larger to one set, with prefix sums on dimension `dim`.

    The searches run in sorted order, and the three means are mixed from two prefix sums and the total.
    """
    x, count = x[0], x.shape[1]
    values, order = key[0].sort()
    starts, stops = (torch.searchsorted(values, values, right=right) for right in (False, True))
    rows = x.index_select(0, order)
    padded = torch.nn.functional.pad(rows, (0, 0, 1, 0))
    sums = padded.T.contiguous().cumsum(1).T.contiguous() if dim else padded.cumsum(0)
    ties, smaller, larger = weight[1:] / count
    y = torch.addmm(bias + sums[-1] @ larger, rows, weight[0])
    y.addmm_(sums.index_select(0, starts), smaller - ties)
    y.addmm_(sums.index_select(0, stops), ties - larger)
    return torch.empty_like(y).index_copy_(0, order, y).unsqueeze(0)


def run_case(
    row_count: int, channels: int, key_count: int, has_baseline: bool, options: Namespace
) -> Iterator[Row]:
    layer = commutant.Linear("S_n", 1, 1, channels, channels, key="ordered", backend=options.backend)
    layer.to(options.device)
    key = torch.randint(key_count, (1, row_count)).float() if key_count else torch.randn(1, row_count)
    key = key.to(options.device)
    x, grad_output = torch.randn(2, 1, row_count, channels, device=options.device).unbind()
    leaves = [x.requires_grad_(), layer.weight, layer.bias]

    def create_workload(function: Callable[[Tensor, Tensor], Tensor]) -> Workload:
        return Workload(lambda: [function(x, key)], leaves, [grad_output])

    variants = {
        f"cumsum on dim {dim}": create_workload(partial(apply_ordered_layer, layer.weight, layer.bias, dim))
        for dim in (0, 1)
    }
    baselines = {"PyTorch": variants} if has_baseline else {}
    for row in compare_passes(options, create_workload(layer), baselines, interleave=options.take_turns):
        yield add_sort_cost(row, row_count)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--rows", type=parse_positive_integer, nargs="+", default=[1_000_000])
    add("--channels", type=parse_positive_integer, nargs="+", default=[1, 16])
    add("--distinct", type=int, nargs="+", default=[0, 1000], help="key counts; 0 draws normal numbers")
    add(
        "--growth",
        type=parse_positive_integer,
        nargs="*",
        default=[250_000, 4_000_000],
        metavar="ROWS",
        help="row counts to measure without a baseline",
    )
    add("--take-turns", action="store_true", help="interleave the implementations")


def create_cases(options: Namespace) -> Cases:
    shapes = [
        *itertools.product(options.rows, options.channels, options.distinct, [True]),
        *(
            (row_count, options.channels[-1], 0, False)
            for row_count in options.growth
            if row_count not in options.rows
        ),
    ]
    return {
        f"{row_count}x{channels}, {key_count or 'normal'} keys": partial(
            run_case, row_count, channels, key_count, has_baseline, options
        )
        for row_count, channels, key_count, has_baseline in shapes
    }


if __name__ == "__main__":
    sys.exit(run_suite("ordered"))
