"""Products.

The PPGN block, the max-plus product and triangular attention on pair tensors, verified against float64. A
case is named for batch x n x channels. *Eager* materializes the n^3 tensor if it fits in 1 GiB, or processes
one row at a time, whichever is faster. The PPGN block is mostly matrix products, which eager PyTorch also
runs in a tuned library.

    python -m benchmarks.products --passes forward+backward
"""

from __future__ import annotations

import itertools
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import commutant
from benchmarks.baselines import products
from benchmarks.compare import (
    compare_passes,
)
from benchmarks.records import Row
from benchmarks.suite import Cases, parse_positive_integer, run_suite
from commutant.benchmark.timing import (
    Workload,
)

BASELINES = ("eager", "compiled")
SIZES = (32, 128, 256)
GPU_BATCH_FACTOR = 4


@dataclass(frozen=True)
class Problem:
    """A spec on tensors of pairs, and its PyTorch variants: (*inputs, *parameters) -> output."""

    inputs: tuple[str, ...]
    channels: int
    layers: list[Any]
    batches: dict[int, int]  # on the CPU, by size; any other size has one element
    variants: dict[str, Callable[..., Tensor]]

    def compile_model(self, backend: str) -> commutant.Model:
        inputs = {name: {"order": 2, "channels": self.channels} for name in self.inputs}
        return commutant.compile({"group": "S_n", "inputs": inputs, "layers": self.layers}, backend)


PROBLEMS = {
    "ppgn": Problem(
        ("x",),
        32,
        [
            {"mlp": {}, "name": "left"},
            {"mlp": {}, "from": "x", "name": "right"},
            {"contract": "ik,kj->ij", "from": ["left", "right"]},
            {"mlp": {"hidden": [], "with": "x"}},
        ],
        {32: 32, 128: 4, 256: 2},
        {"channels first": products.ppgn_channels_first, "channels last": products.ppgn_channels_last},
    ),
    "max-plus": Problem(
        ("a", "b"),
        16,
        [{"contract": {"equation": "ik,kj->ij", "with": "b", "combine": "sum", "reduce": "max"}}],
        {32: 16, 128: 2},
        {"materialized": products.max_plus, "by rows": products.max_plus_by_rows},
    ),
    "attention": Problem(
        ("query", "key", "left", "right"),
        32,
        [{"attention": {"with": ["key", "left", "right"], "heads": products.HEADS}}],
        {32: 8},
        {"materialized": products.triangular_attention, "by rows": products.triangular_attention_by_rows},
    ),
}


def run_case(problem: Problem, batch: int, size: int, options: Namespace) -> Iterator[Row]:
    torch.compiler.reset()
    model = problem.compile_model(options.backend).to(options.device)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=problem.channels**-0.5)
    # Sums of these rounded values are exact, so all precisions find the same ties and the same ReLU signs.
    shape = (1 + len(problem.inputs), batch, size, size, problem.channels)
    grad_output, *inputs = (torch.randn(shape, device=options.device) * 2**10).round() / 2**10
    leaves = [*(x.requires_grad_() for x in inputs), *model.parameters()]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(2**8).round_().div_(2**8)

    def create_workload(function: Callable[..., Tensor], tensors: list[Tensor] = leaves) -> Workload:
        return Workload(lambda: [function(*tensors)], tensors, [grad_output.to(tensors[0].dtype)])

    baselines: dict[str, dict[str, Workload]] = {name: {} for name in options.baselines}
    can_materialize = size * grad_output.nbytes <= options.cube_gib * 2**30
    for variant, function in problem.variants.items():
        if "eager" in baselines and (variant != "materialized" or can_materialize):
            baselines["eager"][variant] = create_workload(function)
        if "compiled" in baselines and variant != "by rows":  # torch.compile would unroll the loop over rows
            compiled = torch.compile(function, fullgraph=True, dynamic=False)
            baselines["compiled"][variant] = create_workload(compiled)
    double_leaves = [leaf.detach().double().requires_grad_() for leaf in leaves]
    reference = create_workload([*problem.variants.values()][-1], double_leaves)
    return compare_passes(options, create_workload(lambda *_: model(*inputs)), baselines, reference)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--sizes", type=parse_positive_integer, nargs="+", default=SIZES, metavar="N")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="default: both")
    add("--cube-gib", type=float, default=1.0, help="the maximum size of eager's n^3 tensor (default: 1)")


def create_cases(options: Namespace) -> Cases:
    cases: Cases = {}
    for (name, problem), size in itertools.product(PROBLEMS.items(), options.sizes):
        batch = problem.batches.get(size, 1) * (GPU_BATCH_FACTOR if options.device.type == "cuda" else 1)
        cases[f"{name}-{batch}x{size}x{problem.channels}"] = partial(run_case, problem, batch, size, options)
    return cases


if __name__ == "__main__":
    sys.exit(run_suite("products"))
