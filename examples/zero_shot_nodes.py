"""Train `stage` on one graph's node labels, and run it unchanged on a graph with other columns.

    python examples/zero_shot_nodes.py nodes.csv edges.csv other_nodes.csv other_edges.csv

Each run keeps the epoch with the lowest loss on the first graph's validation nodes. The second graph's labels
only score the result, so it needs none. Classes are matched by name.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from csv_table import DataError, format_names
from data_parallel import get_local_shard, is_rank_zero, use_process_group, wrap_in_ddp
from graph_layout import Layout
from graph_tables import read_graph
from node_commands import get_split, require_writable, write_predictions
from node_graph import UNLABELLED, Graph
from option_types import add_backend_and_device, positive, random_seed
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

import commutant

WIDTH = 32
Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Experiment:
    spec: dict[str, Any]
    source: Arguments
    target: Arguments


def create_stage_experiment(source: Graph, target: Graph) -> Experiment:
    spec = commutant.compile("stage").graph.spec
    spec["layers"][-1]["mlp"]["channels"] = len(source.classes)
    return Experiment(
        spec, *((graph.values(), graph.undirected_edges(), graph.kinds) for graph in (source, target))
    )


def create_gin_experiment(source: Graph, target: Graph, features: Callable[[Graph], Tensor]) -> Experiment:
    """The outer network of `stage`, on node features that are padded with zeros to one width."""
    tables = [features(source), features(target)]
    width = max(x.shape[1] for x in tables)
    round_ = [{"propagate": "sum"}, {"add": "h"}, "mlp", "instance_norm", "relu"]
    spec = {
        "group": "S_n",
        "inputs": {"x": {"axes": ["n"], "channels": width}, "edges": {"axes": ["n", "n"], "sparse": True}},
        "layers": [
            {"mlp": {"hidden": [], "channels": WIDTH}, "name": "h"},
            {"repeat": {"times": 2, "carry": ["h"], "layers": round_}},
            {"mlp": {"hidden": [], "channels": len(source.classes)}},
        ],
    }
    padded = (pad(x, (0, width - x.shape[1])) for x in tables)
    return Experiment(spec, *zip(padded, (source.undirected_edges(), target.undirected_edges()), strict=True))


EXPERIMENTS: dict[str, Callable[[Graph, Graph], Experiment]] = {
    "GIN, structure only": lambda *graphs: create_gin_experiment(
        *graphs, lambda graph: torch.ones(len(graph.ids), 1)
    ),
    "GIN, padded raw features": lambda *graphs: create_gin_experiment(*graphs, Graph.features),
    "stage": create_stage_experiment,
}


def move_to_device(device: str, arguments: Arguments) -> Arguments:
    return tuple(x.to(device) if isinstance(x, Tensor) else x for x in arguments)


def train_model(
    experiment: Experiment, source: Graph, seed: int, options: argparse.Namespace
) -> commutant.Model:
    torch.manual_seed(seed)
    model = commutant.compile(experiment.spec, backend=options.backend).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate, fused=True)
    arguments, labels = move_to_device(options.device, experiment.source), source.labels.to(options.device)
    train, val = (source.split(seed)[role] for role in ("train", "val"))
    replica, (shard, weight) = wrap_in_ddp(model), get_local_shard(train)
    best_loss, best = torch.inf, copy.deepcopy(model.state_dict())
    for _ in range(options.epochs):
        logits = replica(*arguments)
        if (loss := cross_entropy(logits[val], labels[val]).item()) < best_loss:
            best_loss, best = loss, copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        (weight * cross_entropy(logits[shard], labels[shard])).backward()
        optimizer.step()
    model.load_state_dict(best)
    return model.eval()


@torch.no_grad()
def predict_probabilities(model: commutant.Model, arguments: Arguments, device: str) -> Tensor:
    """The probability of each class at each node."""
    return model(*move_to_device(device, arguments)).softmax(-1).cpu()


def match_labels(source: Graph, target: Graph) -> Tensor:
    """The second graph's labels, numbered as the first graph's classes are."""
    class_indices = {
        normalize(name): index
        for normalize in (str.casefold, str)
        for index, name in enumerate(source.classes)
    }
    names = [name if name in class_indices else name.casefold() for name in target.classes]
    if unknown := [
        shown for shown, name in zip(target.classes, names, strict=True) if name not in class_indices
    ]:
        raise DataError(
            f"{target.path} has the classes {format_names(unknown)}, but {source.path} has only "
            f"{format_names(source.classes)}; give both files the same names for the classes"
        )
    return torch.tensor([*(class_indices[name] for name in names), UNLABELLED])[target.labels]


def require_usable(source: Graph, target: Graph) -> None:
    for graph in (source, target):
        if not graph.columns:
            raise DataError(f"{graph.path} has no column of attributes")
        if not graph.undirected_edges().numel():
            raise DataError(f"no edge joins two nodes of {graph.path}, and `stage` sees only edges")
    get_split(source, 0, "train", "val")


def compute_accuracy(classes: Tensor, labels: Tensor) -> float:
    return (classes == labels)[labels != UNLABELLED].double().mean().item()


def format_scores(scores: list[float]) -> str:
    spread = f" ± {statistics.stdev(scores):.1%}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1%}{spread}"


def compare(source: Graph, target: Graph, options: argparse.Namespace) -> dict[str, list[float]]:
    """Print a row for each model, and give its accuracy on the second graph for each seed."""
    labels, seeds = match_labels(source, target), range(options.seed, options.seed + options.seeds)
    scored = bool(target.classes) and not options.validate
    results: dict[str, list[float]] = {}

    def report(name: str, classes: list[tuple[Tensor, Tensor]]) -> None:
        val = (source.split(seed)["val"] for seed in seeds)
        val_scores = [
            compute_accuracy(first[index], source.labels[index])
            for (first, _), index in zip(classes, val, strict=True)
        ]
        results[name] = [compute_accuracy(second, labels) for _, second in classes if scored]
        print(
            f"{name:26}{format_scores(val_scores):>18}{format_scores(results[name]) if scored else '':>18}",
            flush=True,
        )

    print(f"\n{f'Accuracy, {len(seeds)} seeds':26}{'validation nodes':>18}{'second graph' * scored:>18}")
    majority_classes = [source.labels[source.split(seed)["train"]].bincount().argmax() for seed in seeds]
    report(
        "majority class",
        [(label.expand(len(source.ids)), label.expand(len(labels))) for label in majority_classes],
    )
    for name, create_experiment in EXPERIMENTS.items():
        experiment = create_experiment(source, target)
        models = [train_model(experiment, source, seed, options) for seed in seeds]
        pairs = [
            [predict_probabilities(m, x, options.device) for x in (experiment.source, experiment.target)]
            for m in models
        ]
        report(name, [(first.argmax(-1), second.argmax(-1)) for first, second in pairs])
    if scored:
        fraction = labels[labels != UNLABELLED].bincount().max() / (labels != UNLABELLED).sum()
        print(f"The second graph's own commonest class has {fraction:.1%} of its labelled nodes.")
    if options.predictions and is_rank_zero():
        nodes, probabilities = list(range(len(labels))), torch.stack([y for _, y in pairs]).mean(0)
        with options.predictions.open("w", encoding="utf-8", newline="") as stream:
            write_predictions(target, nodes, probabilities, source.classes, "probability", stream)
    if options.save and is_rank_zero():
        commutant.save(models[0], options.save)
    return results


def main(arguments: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for name in ("nodes", "edges", "test_nodes", "test_edges"):
        add(name, type=Path)
    add("--epochs", type=positive(int), default=50)
    add("--learning-rate", type=positive(float), default=3e-3)
    add("--seeds", type=positive(int), default=5, help="the number of runs")
    add("--seed", type=random_seed, default=0, help="that of the first run")
    add("--validate", action="store_true", help="for tuning: do not score the second graph")
    add(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="write the second graph's classes, from all runs of `stage`",
    )
    add("--save", type=Path, metavar="FILE", help="write a checkpoint of the first run of `stage`")
    add_backend_and_device(parser)
    Layout.add_options(parser)
    Layout.add_options(parser, "test-")
    options = parser.parse_args(arguments)
    require_writable(parser, options, "predictions", "save")
    try:
        source = read_graph(options.nodes, options.edges, Layout.of(options))
        target = read_graph(options.test_nodes, options.test_edges, Layout.of(options, "test-"))
        with use_process_group(options.device):
            print(source.describe(), target.describe(), sep="\n")
            require_usable(source, target)
            return compare(source, target, options)
    except (DataError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
