"""Subgraphs.

P-tensor layers between the bonds and the 5- and 6-rings of the first 128 molecules, at 128 channels. Order 1
has 5 maps and order 2 has 63. The baseline gathers each map with `index_add_`, concatenates the results and
applies one matrix. Both sides have precomputed indices.

The `ptensor` case times the subgraph search of all molecules, a training step on a new batch, and collation.

    python -m benchmarks.ptensors $DATA/zinc12k/train.csv $DATA/zinc12k/val.csv $DATA/zinc12k/test.csv
        --passes forward+backward
"""

from __future__ import annotations

import importlib.util
import itertools
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import commutant
from benchmarks.baselines.gathered import create_gathered_layer
from benchmarks.compare import (
    Implementation,
    compare,
    compare_passes,
)
from benchmarks.records import Measurement, Row
from benchmarks.suite import Cases, parse_positive_integer, run_suite
from commutant.benchmark.timing import (
    Workload,
    measure_median_seconds,
)
from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant.subgraphs import FindSubgraphs
from examples.csv_table import read_named
from examples.molecule_graphs import Molecule, collate, parse_smiles

FAMILIES = {"bonds": "edges", "rings": {"cycles": [5, 6]}}
FAMILY_PAIRS = (("bonds", "rings"), ("rings", "bonds"), ("rings", "rings"))


def run_layer_case(batch: Any, source: str, target: str, order: int, options: Namespace) -> Iterator[Row]:
    """Time the layer's operator alone, on precomputed index tables."""
    spec = {
        "group": "S_n",
        "inputs": {"x": {"axes": ["n"], "categories": 192}, "edges": {"axes": ["n", "n"], "sparse": True}},
        "families": FAMILIES,
        "layers": [
            {"embedding": options.channels},
            {"linear": {"family": source, "order": order}},
            {"linear": {"family": target, "order": order, "reduce": "sum", "bias": False}, "name": "timed"},
        ],
    }
    model = commutant.compile(spec, options.backend).to(options.device)
    graph, weight = model.graph, model.linear_timed.weight
    assert model._plan.sparse
    call, tables = model._plan.sparse.prepare(model, (batch,), {}, None)
    operator, node = get_operator(graph.steps[-1].program()), graph.nodes[-1]
    x, grad_output = (
        torch.randn(call.extents[value.type.axes[0]], options.channels, device=options.device)
        for value in (node.inputs[0], node.output)
    )
    maps = list(node.layer.messages(graph.group, (node.inputs[0].type,)).basis)
    baseline = create_gathered_layer(
        maps, *(FindSubgraphs(model).domains(batch, f) for f in (source, target)), weight
    )

    def call_operator() -> list[Tensor]:
        return [run_operator(operator, [x[None], weight], call.extents, tables, options.backend)[0][0]]

    leaves = [x.requires_grad_(), weight]
    baselines = {"gather": {"": Workload(lambda: [baseline(x)], leaves, [grad_output])}}
    return compare_passes(options, Workload(call_operator, leaves, [grad_output]), baselines)


def run_pipeline_case(molecules: list[Molecule], options: Namespace) -> Iterator[Row]:
    model = commutant.compile("ptensor", options.backend).to(options.device)
    find_subgraphs, device, batch_size = FindSubgraphs(model), options.device.type, options.batch_size
    find_subgraphs(molecules[0])  # loads the compiled search
    start = time.perf_counter()
    prepared = [find_subgraphs(molecule) for molecule in molecules]
    yield Row(f"subgraph search, {len(prepared):,} molecules", Measurement(time.perf_counter() - start))

    starts = range(0, max(len(prepared) - batch_size, 1), batch_size)
    groups = [prepared[start : start + batch_size] for start in starts]
    batches, lists = itertools.cycle([collate(group, device) for group in groups]), itertools.cycle(groups)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run_step() -> list[Tensor]:
        commutant.forget_graphs()
        optimizer.zero_grad()
        model(next(batches)).abs().mean().backward()
        optimizer.step()
        return []

    yield compare(options, "training step", Implementation(run_step), {})
    calls = {"collation": lambda: collate(next(lists), device)}
    if importlib.util.find_spec("torch_geometric"):
        from torch_geometric.data import Batch, Data

        graphs = [Data(**vars(molecule)) for molecule in groups[0]]
        calls["collation with PyG"] = lambda: Batch.from_data_list(graphs).to(device)
    for work, seconds in measure_median_seconds(calls, options.device, options.seconds).items():
        yield Row(work, Measurement(seconds))


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="CSV", help="with a column 'smiles'")
    add("--orders", type=int, nargs="*", choices=range(4), default=[1, 2])
    add("--batch-size", type=parse_positive_integer, default=128)
    add("--channels", type=parse_positive_integer, default=128)
    add("--no-pipeline", action="store_true", help="time only the layers")


def create_cases(options: Namespace) -> Cases:
    tables = [read_named(path, "smiles") for path in options.files]
    strings = [text for table in tables for text in table.cells(table.column("smiles"))]
    parsed = filter(None, map(parse_smiles, strings))
    molecules = list(itertools.islice(parsed, options.batch_size if options.no_pipeline else None))
    if not molecules:
        raise ValueError("the files contain no valid SMILES")
    batch = collate(molecules[: options.batch_size], options.device.type)
    cases: Cases = {
        f"{source} to {target}, order {order}": partial(run_layer_case, batch, source, target, order, options)
        for order, (source, target) in itertools.product(options.orders, FAMILY_PAIRS)
    }
    return (
        cases if options.no_pipeline else cases | {"ptensor": partial(run_pipeline_case, molecules, options)}
    )


if __name__ == "__main__":
    sys.exit(run_suite("ptensors"))
