"""Scaling.

A forward and backward pass at the shapes of the other suites, and with axes grown until the input is ten
times as large, against the formulas of `commutant explain`. The memory formula is twice `memory, forward`,
plus the gradients of the input and the parameters. Here MiB includes outputs and gradients. On the CPU the
time is the minimum CPU time on one thread. The formulas ignore caches, so the time of `propagate`, which
follows random edges, can grow faster than its FLOPs.

    python -m benchmarks.scaling
"""

from __future__ import annotations

import math
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import commutant
from benchmarks.records import Measurement, Row
from benchmarks.suite import Cases, run_suite
from commutant.benchmark.timing import (
    Workload,
    measure_mean_seconds,
    measure_workspace_bytes,
)
from commutant_compiler.explain.costs import compute_model_cost

GROWTH = 10
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Case:
    """A spec and its initial `sizes`. The axes in `growing` grow until the input is GROWTH times as large."""

    spec: dict[str, Any]
    sizes: dict[str, int]
    growing: tuple[str, ...] = ("n",)

    def scale_sizes(self, factor: float) -> Case:
        sizes = {axis: math.ceil(self.sizes[axis] * factor) for axis in self.growing}
        return Case(self.spec, self.sizes | sizes, self.growing)

    def get_grown_sizes(self) -> dict[str, int]:
        order = sum(axis in self.growing for axis in self.spec["inputs"]["x"]["axes"])
        return self.sizes | {axis: round(self.sizes[axis] * GROWTH ** (1 / order)) for axis in self.growing}


def create_dense_spec(axes: str, channels: int, layer: Any, group: Any = "S_n") -> dict[str, Any]:
    return {"group": group, "inputs": {"x": {"axes": list(axes), "channels": channels}}, "layers": [layer]}


def create_sparse_spec(channels: int, layer: Any, **fields: Any) -> dict[str, Any]:
    spec = create_dense_spec("n", channels, layer)
    return spec | {"inputs": spec["inputs"] | {"edges": {"axes": ["n", "n"], "sparse": True}}, **fields}


MAX_PLUS = {"contract": {"equation": "ik,kj->ij", "with": "x", "combine": "sum", "reduce": "max"}}
CASES = {
    "1to1": Case(create_dense_spec("n", 64, "linear"), {"batch": 32, "n": 4096}),
    "2to2": Case(create_dense_spec("nn", 64, "linear"), {"batch": 8, "n": 128}),
    "2to0": Case(create_dense_spec("nn", 64, {"linear": {"order": 0}}), {"batch": 8, "n": 128}),
    "3to3": Case(create_dense_spec("nnn", 32, "linear"), {"batch": 2, "n": 32}),
    "nnr": Case(create_dense_spec("nnr", 32, "linear", "S_n x S_r"), {"batch": 4, "n": 48, "r": 16}),
    "max-plus": Case(create_dense_spec("nn", 32, MAX_PLUS), {"batch": 1, "n": 128}),
    "attention": Case(
        create_dense_spec("nn", 32, {"attention": {"with": ["x"] * 3, "heads": 4}}), {"batch": 1, "n": 128}
    ),
    "propagate": Case(
        create_sparse_spec(64, "propagate"), {"batch": 1, "n": 15_000, "edges": 500_000}, ("n", "edges")
    ),
    "rings": Case(
        create_sparse_spec(
            128, {"linear": {"family": "rings", "order": 1}}, families={"rings": {"cycles": [5, 6]}}
        ),
        {"batch": 1, "n": 3000, "edges": 3000},
        ("n", "edges"),
    ),
}


@dataclass(frozen=True)
class Step:
    """A forward and backward pass, and its predicted cost."""

    workload: Workload
    flops: int
    predicted_bytes: int
    device: torch.device

    @staticmethod
    def from_spec(
        spec: dict[str, Any], sizes: dict[str, int], backend: str, device: torch.device = CPU
    ) -> Step:
        torch.manual_seed(0)
        model = commutant.compile(spec, backend).to(device)
        value = model.graph.inputs["x"]
        shape = (sizes["batch"], *(sizes[axis] for axis in value.axes), value.channels)
        x = torch.randn(shape, device=device, requires_grad=True)
        arguments = (x, _create_edges(sizes, "families" in spec).to(device)) if "edges" in sizes else (x,)
        if model._plan.sparse:  # adds the sizes of derived index sets
            sizes = model._plan.sparse.prepare(model, arguments, {}, None)[0].extents
        cost, leaves = compute_model_cost(model.graph).at(sizes), [x, *model.parameters()]
        with torch.no_grad():
            grad_output = torch.randn_like(model(*arguments))
        # Each tensor of the forward pass may have a gradient, and so may each input and parameter.
        numel = 2 * int(cost.forward_memory) + sum(leaf.numel() for leaf in leaves)
        workload = Workload(lambda: [model(*arguments)], leaves, [grad_output])
        return Step(workload, int(cost.forward_flops + cost.backward_flops), numel * x.itemsize, device)

    def measure_peak_bytes(self) -> int:
        return measure_workspace_bytes(lambda: self.workload.forward_backward()[:0], self.device)

    def measure_seconds(self) -> float:
        if self.device != CPU:
            return measure_mean_seconds(self.workload.forward_backward, self.device)
        start = time.process_time()
        self.workload.forward_backward()
        return time.process_time() - start


def _create_edges(sizes: dict[str, int], rings: bool) -> torch.Tensor:
    if not rings:
        return torch.randint(sizes["n"], (2, sizes["edges"]))
    nodes = torch.arange(sizes["n"] // 6 * 6).view(-1, 6)
    return torch.stack([nodes.flatten(), nodes.roll(1, 1).flatten()])


def run_case(case: Case, options: Namespace) -> Iterator[Row]:
    previous = None
    for sizes, repeats in ((case.sizes, 5), (case.get_grown_sizes(), 2)):
        step = Step.from_spec(case.spec, sizes, options.backend, options.device)
        if options.warmup_only:
            step.workload.forward_backward()
            return
        seconds, peak_bytes = min(step.measure_seconds() for _ in range(repeats)), step.measure_peak_bytes()
        metrics = {"Peak / formula": peak_bytes / step.predicted_bytes}
        if previous:
            metrics |= {"FLOP growth": step.flops / previous[0], "Time growth": seconds / previous[1]}
        previous = step.flops, seconds
        yield Row(f"n = {sizes['n']:,}", Measurement(seconds, peak_bytes), metrics=metrics)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes that grow")


def create_cases(options: Namespace) -> Cases:
    torch.set_num_threads(1)  # spinning threads would add to the CPU time
    return {name: partial(run_case, case.scale_sizes(options.scale), options) for name, case in CASES.items()}


if __name__ == "__main__":
    sys.exit(run_suite("scaling"))
