"""Finite groups.

`Linear` layers of finite groups, against expanding the shared weights into a dense matrix in each call. The
baseline does one gather, with precomputed indices, and one matrix product. A case is named for its group, its
orders and batch x channels.

    python -m benchmarks.groups --passes forward+backward
"""

from __future__ import annotations

import itertools
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import commutant
from benchmarks.compare import (
    compare_passes,
)
from benchmarks.records import Row
from benchmarks.suite import Cases, parse_positive_integer, run_suite
from commutant.benchmark.timing import (
    Workload,
)


def create_graph_factor(name: str, **options: Any) -> dict[str, Any]:
    return {"automorphisms": {"name": name, **options}}


def create_symmetric_factor(size: int) -> dict[str, Any]:
    return {"generators": [[1, 0, *range(2, size)], [*range(1, size), 0]]}


def create_paley_factor() -> dict[str, Any]:
    """Vertices are a + b sqrt(2) modulo 5, and are adjacent if they differ by a square."""
    field = list(itertools.product(range(5), repeat=2))
    squares = {((a * a + 2 * b * b) % 5, 2 * a * b % 5) for a, b in field[1:]}
    edges = [
        [first, second]
        for (first, (a, b)), (second, (c, d)) in itertools.combinations(enumerate(field), 2)
        if ((a - c) % 5, (b - d) % 5) in squares
    ]
    return {"automorphisms": {"edges": edges}}


BRANCHED_RING = {"automorphisms": {"edges": [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [5, 0], [0, 6]]}}

# The factor, the input and output orders, and the channels, which are fewer where the dense matrix is large.
LAYERS = {
    "6-cycle": (create_graph_factor("cycle", size=6), 1, 1, 32),
    "6-cycle pairs": (create_graph_factor("cycle", size=6), 2, 2, 32),
    "branched ring": (BRANCHED_RING, 1, 1, 32),
    "branched ring pairs": (BRANCHED_RING, 2, 2, 16),
    "no symmetry": ({"trivial": 24}, 1, 1, 16),
    "Petersen": (create_graph_factor("petersen"), 1, 1, 32),
    "Petersen pairs": (create_graph_factor("petersen"), 2, 2, 16),
    "cyclic 16": ({"cyclic": 16}, 1, 1, 16),
    "dihedral 64": ({"dihedral": 64}, 1, 1, 16),
    "cyclic 512": ({"cyclic": 512}, 1, 1, 8),
    "C60": (create_graph_factor("c60"), 1, 1, 32),
    "C60 pairs": (create_graph_factor("c60"), 2, 1, 8),
    "S_12": (create_symmetric_factor(12), 2, 2, 16),
    "Paley 25": (create_paley_factor(), 2, 2, 8),
    "torus 32x32": (create_graph_factor("torus", size=[32, 32]), 1, 1, 4),
}


def create_dense_layer(layer: commutant.Linear, x: torch.Tensor) -> Any:
    """Gather the weights directly into the layout of the matrix product, with precomputed indices."""
    basis = layer.graph.nodes[0].basis
    (part,), (bias_part,) = basis.finite, basis.bias.finite
    in_channels = x.shape[-1]
    labels = torch.tensor(part.orbits.labels(), dtype=torch.int64).view(part.outputs, part.inputs)
    rows = (labels.T[:, None] * in_channels + torch.arange(in_channels)[:, None]).flatten().to(x.device)
    bias_rows = torch.tensor(bias_part.orbits.labels(), dtype=torch.int64, device=x.device)
    shape = (len(x), *(part.factor.size,) * part.out_order, -1)

    def call() -> list[torch.Tensor]:
        matrix = layer.weight.flatten(0, 1).index_select(0, rows).view(part.inputs * in_channels, -1)
        bias = layer.bias.index_select(0, bias_rows).flatten()
        return [torch.addmm(bias, x.flatten(1), matrix).view(shape)]

    return call


def run_case(name: str, batch: int, options: Namespace) -> Iterator[Row]:
    factor, in_order, out_order, channels = LAYERS[name]
    layer = commutant.Linear(
        {"p": factor}, in_order, out_order, channels, channels, reduce="sum", backend=options.backend
    ).to(options.device)
    torch.nn.init.normal_(layer.bias)
    size = layer.graph.group["p"].size
    x = torch.randn(batch, *(size,) * in_order, channels, device=options.device, requires_grad=True)
    grad_outputs = [torch.randn(batch, *(size,) * out_order, channels, device=options.device)]
    leaves = [x, layer.weight, layer.bias]
    baseline = Workload(create_dense_layer(layer, x), leaves, grad_outputs)
    ours = Workload(lambda: [layer(x)], leaves, grad_outputs)
    return compare_passes(options, ours, {"dense matrix": {"": baseline}})


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--batches", nargs="+", type=parse_positive_integer, default=[32, 256])


def create_cases(options: Namespace) -> Cases:
    return {
        f"{name}, {in_order}->{out_order}, {batch}x{channels}": partial(run_case, name, batch, options)
        for name, (_, in_order, out_order, channels) in LAYERS.items()
        for batch in options.batches
    }


if __name__ == "__main__":
    sys.exit(run_suite("groups"))
