"""Classify the graphs of a TU data set with the `ign` spec, and score it by stratified cross-validation.

Each fold trains for a fixed number of epochs and is tested once, after the last.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from data_parallel import get_local_shard, use_process_group, wrap_in_ddp
from option_types import add_backend_and_device, random_seed
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from tu_format import DataError, Graphs, read_graphs

import commutant


def create_spec(graphs: Graphs) -> dict[str, Any]:
    """The built-in spec, with this data set's numbers of channels and classes."""
    spec = commutant.compile("ign").graph.spec
    spec["inputs"]["x"]["channels"] = graphs.channels
    spec["layers"][-1]["mlp"]["channels"] = graphs.classes
    return spec


def assign_stratified_folds(labels: Tensor, count: int, seed: int) -> Tensor:
    """Each graph's fold: shuffle the graphs, sort them by class, and assign them round-robin."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    return shuffled[labels[shuffled].argsort(stable=True)].argsort() % count


def predict(model: torch.nn.Module, graphs: Graphs, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The logits of these graphs, and their true labels."""
    x, sizes, labels = graphs.batch(indices.tolist())
    device = next(model.parameters()).device
    return model(x.to(device), sizes={"n": sizes.to(device)}), labels.to(device)


def train(
    model: commutant.Model,
    graphs: Graphs,
    indices: Tensor,
    options: argparse.Namespace,
    after_epoch: Callable[[], None],
) -> None:
    optimizer, replica = torch.optim.Adam(model.parameters(), fused=True), wrap_in_ddp(model)
    steps = options.epochs * math.ceil(len(indices) / options.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.learning_rate, total_steps=steps)
    for _ in range(options.epochs):
        for batch in indices[torch.randperm(len(indices))].split(options.batch_size):
            shard, weight = get_local_shard(batch)
            optimizer.zero_grad()
            (weight * torch.nn.functional.cross_entropy(*predict(replica, graphs, shard))).backward()
            optimizer.step()
            schedule.step()
        after_epoch()


@torch.no_grad()
def compute_accuracy(model: commutant.Model, graphs: Graphs, indices: Tensor, batch_size: int) -> float:
    model.eval()
    batches = (predict(model, graphs, batch) for batch in indices.split(batch_size))
    return sum(int((logits.argmax(-1) == labels).sum()) for logits, labels in batches) / len(indices)


def cross_validate(graphs: Graphs, options: argparse.Namespace) -> list[float]:
    spec, folds = create_spec(graphs), assign_stratified_folds(graphs.labels, options.folds, options.seed)
    scores = []
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Training", total=options.folds * options.epochs)
        for fold in range(options.folds):
            scored = (fold + 1) % options.folds if options.validate else fold
            training = ((folds != fold) & (folds != scored)).nonzero()[:, 0]
            torch.manual_seed(options.seed + fold)
            model = commutant.compile(spec, backend=options.backend).to(options.device)
            train(model, graphs, training, options, lambda: progress.advance(task))
            scores.append(
                compute_accuracy(model, graphs, (folds == scored).nonzero()[:, 0], options.batch_size)
            )
            print(f"Fold {fold + 1}: {scores[-1]:.1%}", flush=True)
    return scores


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="a directory in the TU format, such as MUTAG")
    add("--folds", type=int, default=10)
    add("--epochs", type=int, default=50)
    add("--batch-size", type=int, default=16)
    add("--learning-rate", type=float, default=3e-3, help="the peak of a one-cycle schedule")
    add("--seed", type=random_seed, default=0)
    add(
        "--validate",
        action="store_true",
        help="for tuning: score a training fold and leave the test fold out",
    )
    add_backend_and_device(parser)
    options = parser.parse_args(arguments)
    if not (options.epochs > 0 and options.batch_size > 0 and options.learning_rate > 0):
        parser.error("--epochs, --batch-size and --learning-rate must be positive")
    try:
        graphs = read_graphs(options.data)
    except DataError as error:
        parser.exit(2, f"{error}\n")
    count, min_folds = len(graphs.labels), 3 if options.validate else 2
    if not min_folds <= options.folds <= count:
        parser.error(f"--folds must be at least {min_folds}, and at most the number of graphs, {count}")

    with use_process_group(options.device):
        print(f"{count} graphs of up to {graphs.sizes.max()} nodes, in {graphs.classes} classes")
        scores = cross_validate(graphs, options)
        print(
            f"{'Validation' if options.validate else 'Test'} accuracy over {options.folds} folds: "
            f"{statistics.mean(scores):.1%} (standard deviation {statistics.stdev(scores):.1%}). "
            f"Majority class: {graphs.labels.bincount().max() / count:.1%}."
        )


if __name__ == "__main__":
    main()
