"""Sparse graphs.

Relational propagation has 15,000 nodes, 500,000 edges, 474 relations and 256 channels. Its baseline gathers
the messages and calls `index_add_`.

A training step includes the loss and fused Adam. Its baseline is the fastest of PyG's forms: edge lists, CSR
or a sorted `EdgeIndex`, with normalization or self-loops precomputed, and under `torch.compile`. The large
graph has 100,000 nodes and a million edges. The `mutag` cases draw 128 new molecules in each step. PyG needs
Python 3.14 or older.

    python -m benchmarks.sparse --data $DATA --passes forward+backward
"""

from __future__ import annotations

import itertools
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import commutant
from benchmarks import graphs
from benchmarks.baselines.graph_networks import adapted_spec
from benchmarks.compare import (
    Implementation,
    compare,
    compare_passes,
)
from benchmarks.records import Row
from benchmarks.suite import Cases, run_suite
from commutant.benchmark.timing import (
    Workload,
)

NODE_COUNT, EDGE_COUNT, RELATION_COUNT, WIDTH = 15_000, 500_000, 474, 256
LARGE_NODE_COUNT, LARGE_EDGE_COUNT = 100_000, 1_000_000
MODELS = ("gcn", "gin", "gat")
RELATIONAL = {
    "group": "S_n x S_r",
    "inputs": {
        "x": {"axes": ["n"], "channels": WIDTH},
        "relations": {"axes": ["r"], "channels": WIDTH},
        "edges": {"axes": ["n", "n", "r"], "sparse": True},
    },
    "layers": [{"propagate": {"with": "relations"}}],
}


def run_relational_case(power_law: bool, options: Namespace) -> Iterator[Row]:
    generator = torch.Generator().manual_seed(0)
    node_count, edge_count = round(NODE_COUNT * options.scale), round(EDGE_COUNT * options.scale)
    source, target, edge_type = (
        graphs.draw_indices(size, edge_count, power_law, generator).to(options.device)
        for size in (node_count, node_count, RELATION_COUNT)
    )
    x, relations, grad_output = (
        torch.randn(row_count, WIDTH, generator=generator).to(options.device)
        for row_count in (node_count, RELATION_COUNT, node_count)
    )
    model, edge_index = commutant.compile(RELATIONAL, options.backend), torch.stack([source, target])

    def gather_and_add() -> list[Tensor]:
        messages = x.index_select(0, source) * relations.index_select(0, edge_type)
        return [torch.zeros_like(x).index_add_(0, target, messages)]

    leaves = [x.requires_grad_(), relations.requires_grad_()]
    ours = Workload(lambda: [model(x, relations, edge_index, edge_type)], leaves, [grad_output])
    return compare_passes(options, ours, {"gather": {"": Workload(gather_and_add, leaves, [grad_output])}})


def _get_pyg_forms(
    name: str, batches: list[Any]
) -> dict[str, tuple[dict[str, bool], Callable[[Tensor, int], Tensor]]]:
    """Return each form's model keywords and edge conversion. A single graph's conversion is not timed."""
    from torch_geometric import EdgeIndex
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import add_remaining_self_loops, sort_edge_index, to_torch_csr_tensor

    def keep_edge_list(edges: Tensor, nodes: int) -> Tensor:
        return edges

    def convert_to_csr(edges: Tensor, nodes: int) -> Tensor:
        return to_torch_csr_tensor(edges.flip(0), size=nodes)

    def convert_to_normalized_csr(edges: Tensor, nodes: int) -> Tensor:
        edges, weights = gcn_norm(edges, num_nodes=nodes)
        return to_torch_csr_tensor(edges.flip(0), weights, size=nodes)

    def sort_by_target(edges: Tensor, nodes: int) -> Tensor:
        edges = sort_edge_index(edges, num_nodes=nodes, sort_by_row=False)
        return EdgeIndex(edges, sparse_size=(nodes, nodes), sort_order="col").fill_cache_()

    def add_loops(edges: Tensor, nodes: int) -> Tensor:
        return sort_edge_index(add_remaining_self_loops(edges, num_nodes=nodes)[0], sort_by_row=False)

    return {
        "gcn": {
            "edge_index": ({"cached": len(batches) == 1}, keep_edge_list),
            "CSR, normalized once": ({"normalize": False}, convert_to_normalized_csr),
        },
        "gin": {
            "edge_index": ({}, keep_edge_list),
            "CSR": ({}, convert_to_csr),
            "sorted EdgeIndex": ({}, sort_by_target),
        },
        "gat": {
            "edge_index": ({}, keep_edge_list),
            "loops added once": ({"add_self_loops": False}, add_loops),
        },
    }[name]


def _create_training_step(
    model: nn.Module, batches: list[Any], get_edges: Callable[[Any], Tensor]
) -> Implementation:
    """Return a step that cycles through `batches`. The initial output in evaluation mode is verified."""
    optimizer, stream = torch.optim.Adam(model.parameters(), fused=True), itertools.cycle(batches)

    def compute_logits(data: Any) -> Tensor:
        if data.batch is None:
            return model(data.x, get_edges(data))
        return model(data.x, get_edges(data), data.batch, num_graphs=data.num_graphs)

    def run_step() -> list[Tensor]:
        data = next(stream)
        optimizer.zero_grad()
        logits = compute_logits(data)
        functional.cross_entropy(logits, data.y % logits.shape[1]).backward()
        optimizer.step()
        return []

    model.eval()
    initial_logits = compute_logits(batches[0]).detach()
    model.train()
    for _ in batches[1:4]:  # torch.compile builds a dynamic graph only after it has seen a second size
        run_step()
    return Implementation(run_step, lambda: [initial_logits])


def run_training_case(name: str, load_batches: Callable[[], list[Any]], options: Namespace) -> Iterator[Row]:
    from benchmarks.baselines import pyg

    batches = [data.to(options.device) for data in load_batches()]
    feature_count, per_graph = batches[0].num_features, batches[0].batch is not None

    def create_baseline(keywords: dict[str, bool]) -> Any:
        torch.manual_seed(0)
        return pyg.MODELS[name](feature_count, **keywords).to(options.device)

    model = commutant.compile(adapted_spec(name, feature_count, per_graph), options.backend)
    model.load_state_dict(create_baseline({}).weights())
    ours = _create_training_step(model.to(options.device), batches, lambda data: data.edge_index)
    torch.compiler.reset()
    variants = {}
    for form, (keywords, prepare) in _get_pyg_forms(name, batches).items():

        def get_edges(data: Any, prepare: Callable[[Tensor, int], Tensor] = prepare) -> Tensor:
            return prepare(data.edge_index, data.num_nodes)

        edges = get_edges(batches[0])
        models = {form: create_baseline(keywords)}
        # torch.compile supports neither sparse tensors nor the products of a sorted EdgeIndex.
        if not options.no_compile and type(edges) is Tensor and edges.layout is torch.strided:
            models[f"{form}, compiled"] = torch.compile(create_baseline(keywords))
        for variant, baseline in models.items():
            variants[variant] = _create_training_step(
                baseline, batches, get_edges if per_graph else lambda _, edges=edges: edges
            )
    yield compare(options, "training step", ours, {"PyG": variants})


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="has cora/ and MUTAG/; without it, their cases are omitted")
    add("--no-compile", action="store_true", help="omit PyG under torch.compile")
    add("--scale", type=float, default=1.0, help="multiplies the node and edge counts of the random graphs")


def create_cases(options: Namespace) -> Cases:
    cases: Cases = {
        "relational-uniform": partial(run_relational_case, False, options),
        "relational-power-law": partial(run_relational_case, True, options),
    }
    counts = (round(count * options.scale) for count in (LARGE_NODE_COUNT, LARGE_EDGE_COUNT))
    loaders = {"large": partial(graphs.generate_graph, *counts)}
    if options.data:
        if not all((options.data / name).is_dir() for name in ("cora", "MUTAG")):
            raise ValueError(f"--data {options.data} must contain the directories cora and MUTAG")
        loaders["cora"] = partial(graphs.read_cora, options.data / "cora")
        loaders["mutag"] = partial(graphs.read_molecule_batches, options.data / "MUTAG")
    for name, (graph, load_batches) in itertools.product(MODELS, loaders.items()):
        cases[f"{name}-{graph}"] = partial(run_training_case, name, load_batches, options)
    return cases


if __name__ == "__main__":
    sys.exit(run_suite("sparse"))
