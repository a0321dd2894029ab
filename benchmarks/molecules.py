"""Mini-batches of molecules.

Training steps of `gcn`, `gin`, `gine` and `gat`, each on a new batch of 16 to 256 molecules, against
hand-written eager PyTorch and PyG. A step is the forward pass, the loss, the backward pass and fused Adam.
Collation is not timed. Without `--data`, the molecules are synthetic, with the sizes of ZINC's.

    python -m benchmarks.molecules --data $DATA/zinc12k
"""

from __future__ import annotations

import csv
import importlib
import itertools
import random
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import commutant
from benchmarks.baselines.graph_networks import MODELS, adapted_spec
from benchmarks.compare import (
    OURS,
    Implementation,
    compare,
)
from benchmarks.records import Row
from benchmarks.suite import Cases, parse_positive_integer, run_suite
from examples.molecule_graphs import Molecule, collate, parse_smiles

BASELINES = {"eager": "benchmarks.baselines.graph_networks", "pyg": "benchmarks.baselines.pyg"}
MOLECULE_COUNT = 2000
BATCH_COUNT = 100  # far more than the graph cache holds, so that each step has a new graph
FEATURE_COUNT = 7  # of the models that take an atom's element as a one-hot vector
LABELS_PER_ELEMENT = 12

Forward = Callable[[Any], Tensor]


def read_molecules(data_directory: Path) -> list[Molecule]:
    with (data_directory / "train.csv").open(newline="", encoding="utf-8") as file:
        molecules = filter(None, (parse_smiles(row["smiles"]) for row in csv.DictReader(file)))
        return list(itertools.islice(molecules, MOLECULE_COUNT))


def generate_molecules(count: int = MOLECULE_COUNT) -> list[Molecule]:
    """Branched chains with a few rings, of ZINC's sizes: 23 atoms and 25 bonds on average."""
    generator, molecules = random.Random(0), []
    for _ in range(count):
        atom_count = max(9, round(generator.gauss(23, 4.5)))
        bonds = {(max(0, atom - generator.choice((1, 1, 1, 2, 3))), atom) for atom in range(1, atom_count)}
        bonds |= {(atom, atom + 5) for atom in generator.sample(range(atom_count - 5), 3)}
        endpoints = torch.tensor(sorted(bonds)).T
        kinds = torch.tensor(generator.choices(range(4), k=len(bonds)))
        atoms = torch.tensor(generator.choices(range(FEATURE_COUNT * LABELS_PER_ELEMENT), k=atom_count))
        molecules.append(Molecule(atoms, torch.cat([endpoints, endpoints.flip(0)], 1), kinds.repeat(2)))
    return molecules


def create_batches(
    name: str,
    molecules: list[Molecule],
    size: int,
    device: str,
    container: Callable[..., Any] = SimpleNamespace,
) -> list[Any]:
    """Random batches, with the fields of a PyG `Batch`."""
    generator, batches = random.Random(size), []
    for _ in range(BATCH_COUNT):
        joined = collate(generator.choices(molecules, k=size), device)
        assert joined.ptr is not None
        fields = {
            "edge_index": joined.edge_index,
            "ptr": joined.ptr,
            "batch": torch.repeat_interleave(joined.ptr.diff()),
        }
        y = joined.ptr.diff() % 2
        if name == "gine":
            fields |= {"x": joined.x, "edge_attr": joined.edge_attr, "y": y.float()[:, None]}
        else:
            elements = (joined.x // LABELS_PER_ELEMENT).clamp(max=FEATURE_COUNT - 1)
            fields |= {"x": functional.one_hot(elements, FEATURE_COUNT).float(), "y": y}
        batches.append(container(**fields))
    return batches


def create_models(
    name: str, baselines: Sequence[str], device: str, backend: str = "auto"
) -> dict[str, tuple[nn.Module, Forward]]:
    """Each model with its call on a batch. All have the same weights."""
    torch.manual_seed(0)
    arguments = () if name == "gine" else (FEATURE_COUNT,)
    reference = MODELS[name](*arguments)
    ours = commutant.compile(
        name if name == "gine" else adapted_spec(name, FEATURE_COUNT, per_graph=True), backend
    )
    ours.load_state_dict(reference.weights())
    models: dict[str, tuple[nn.Module, Forward]] = {OURS: (ours.to(device), ours)}
    for baseline in baselines:
        model = importlib.import_module(BASELINES[baseline]).MODELS[name](*arguments)
        model.load_state_dict(reference.state_dict())

        def forward(data: Any, model: nn.Module = model) -> Tensor:
            labels = (data.edge_attr,) if name == "gine" else ()
            return model(data.x, data.edge_index, *labels, data.batch, data.ptr.shape[0] - 1)

        models[baseline] = (model.to(device), forward)
    return models


def compute_loss(output: Tensor, y: Tensor) -> Tensor:
    return functional.l1_loss(output, y) if y.is_floating_point() else functional.cross_entropy(output, y)


def create_step(name: str, model: nn.Module, forward: Forward, batches: list[Any]) -> Implementation:
    optimizer, stream = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True), itertools.cycle(batches)

    def run_step() -> list[Tensor]:
        batch = next(stream)
        optimizer.zero_grad()
        compute_loss(forward(batch), batch.y).backward()
        optimizer.step()
        return []

    def get_results() -> list[Tensor]:
        """Return the outputs before and after a gradient step, which differ if any gradient does."""
        model.train(name == "gine")  # the others have dropout or do not depend on the mode
        batch = batches[-1]
        before = forward(batch)
        gradients = torch.autograd.grad(compute_loss(before, batch.y), list(model.parameters()))
        norm = torch.nn.utils.get_total_norm(gradients)
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= 0.01 * gradient / norm
            results = [before, norm, forward(batch)]
        model.train()
        return results

    return Implementation(run_step, get_results)


def run_case(name: str, molecules: list[Molecule], size: int, options: Namespace) -> Iterator[Row]:
    has_pyg = "pyg" in options.baselines
    container = importlib.import_module("torch_geometric.data").Batch if has_pyg else SimpleNamespace
    batches = create_batches(name, molecules, size, options.device.type, container)
    models = create_models(name, options.baselines, options.device.type, options.backend)
    steps = {label: create_step(name, *model, batches) for label, model in models.items()}
    ours = steps.pop(OURS)
    yield compare(options, "training step", ours, {label: {"": step} for label, step in steps.items()})


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="has train.csv with a column 'smiles'; default: synthetic")
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add("--sizes", nargs="+", type=parse_positive_integer, default=[16, 32, 64, 128, 256], help="batch sizes")
    add("--baselines", nargs="+", choices=list(BASELINES), default=list(BASELINES))


def create_cases(options: Namespace) -> Cases:
    molecules = read_molecules(options.data) if options.data else generate_molecules()
    source = options.data.name if options.data else "synthetic"
    return {
        f"{name}-{source}-{size}": partial(run_case, name, molecules, size, options)
        for name, size in itertools.product(options.models, options.sizes)
    }


if __name__ == "__main__":
    sys.exit(run_suite("molecules"))
