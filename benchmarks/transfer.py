"""Transfer models.

`graphany` with 140 labels and `holognn` with 4,096 pairs, on a random graph of Cora's size. The baseline is
the same model in PyTorch on CSR matrices. Both sides precompute what depends only on the graph.

    python -m benchmarks.transfer --passes forward+backward
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import commutant
from benchmarks.baselines.transfer import GraphAny, HoloGNN
from benchmarks.compare import (
    Implementation,
    compare,
    get_pass,
)
from benchmarks.records import Row
from benchmarks.suite import Cases, run_suite
from commutant.benchmark.timing import (
    Workload,
)

BASELINE = "PyTorch CSR"
NODE_COUNT, EDGE_COUNT, LABEL_COUNT, PAIR_COUNT = 2708, 5278, 140, 4096
FEATURE_COUNT, CLASS_COUNT = 1433, 7


def run_case(name: str, options: Namespace) -> Iterator[Row]:
    node_count, edge_count, label_count, pair_count = (
        round(count * options.scale) for count in (NODE_COUNT, EDGE_COUNT, LABEL_COUNT, PAIR_COUNT)
    )
    with options.device:
        endpoints = torch.randint(node_count, (2, edge_count))
        endpoints = endpoints[:, endpoints[0] != endpoints[1]]
        edges = torch.cat([endpoints, endpoints.flip(0)], 1).unique(dim=1)
        x = torch.randn(node_count, FEATURE_COUNT)
        labels = torch.stack([torch.arange(label_count), torch.arange(label_count) % CLASS_COUNT])
        sets = torch.randint(node_count, (2, pair_count))
        members = torch.stack([sets.flatten(), torch.arange(pair_count).repeat(2)])
    model = commutant.compile(name, options.backend).to(options.device).eval()

    def call_model() -> list[Tensor]:
        if name == "graphany":
            return [model(x[..., None], edges, labels, sizes={"c": CLASS_COUNT})["scores"][..., 0]]
        return [model(x, edges, members, sizes={"s": pair_count})["head"]]

    baseline_type, arguments = (GraphAny, (labels, CLASS_COUNT)) if name == "graphany" else (HoloGNN, (sets,))
    baseline, weights = baseline_type(edges, node_count, x.dtype), model.state_dict(keep_vars=True)
    leaves, grad_outputs = list(model.parameters()), [torch.randn_like(call_model()[0])]
    workloads = [
        Workload(call, leaves, grad_outputs)
        for call in (call_model, lambda: [baseline(weights, x, *arguments)])
    ]
    for work in options.passes:
        ours, other = (Implementation(get_pass(each, work), each.forward) for each in workloads)
        yield compare(options, work, ours, {BASELINE: {"": other}})


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the graph's sizes")


def create_cases(options: Namespace) -> Cases:
    return {name: partial(run_case, name, options) for name in ("graphany", "holognn")}


if __name__ == "__main__":
    sys.exit(run_suite("transfer"))
