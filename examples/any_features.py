"""Train `graphany` on one graph, and classify the nodes of another with other features and classes.

python examples/any_features.py train nodes.csv edges.csv model.safetensors
python examples/any_features.py evaluate other_nodes.csv other_edges.csv model.safetensors
python examples/any_features.py predict other_nodes.csv other_edges.csv model.safetensors --node ann bo
"""

from __future__ import annotations

from pathlib import Path

import node_commands as commands
import torch
from csv_table import DataError
from data_parallel import get_local_shard, wrap_in_ddp
from node_commands import Options, compute_accuracy
from node_graph import UNLABELLED, Graph
from option_types import positive
from table_columns import ORDERED
from torch import Tensor
from torch.nn import functional

import commutant

NOTE = "any_features"
FITS = ("X", "PX", "P^2 X", "(I-P)X", "(I-P)^2 X")
EXAMPLES_PER_CLASS = 5


class Classifier:
    """The model on one graph."""

    def __init__(self, model: torch.nn.Module, graph: Graph, device: str) -> None:
        x = graph.features()
        if not x.shape[1]:
            raise DataError(f"{graph.path} has no attribute to learn from")
        if len(graph.classes) < 2:
            raise DataError(f"{graph.path} needs labelled nodes of two classes or more; see --label-column")
        if ORDERED in graph.kinds:  # these are centered, so a fit needs an intercept
            x = functional.pad(x, (0, 1), value=1)
        self._model, self._graph = model, graph
        self._x, self._edges = x[..., None].to(device), graph.undirected_edges().to(device)

    def __call__(self, known: Tensor) -> tuple[Tensor, Tensor]:
        """From the `known` nodes' labels alone: scores [nodes, classes], and fits [nodes, classes, 5]."""
        labels = torch.stack([known, self._graph.labels[known]]).to(self._x.device)
        result = self._model(self._x, self._edges, labels, sizes={"c": len(self._graph.classes)})
        return result["scores"][..., 0], result["fits"]


def train(graph: Graph, options: Options) -> None:
    """Learn which fits to trust, from the training nodes."""
    model = commutant.compile("graphany", options.backend).to(options.device)
    classify, split = (
        Classifier(wrap_in_ddp(model), graph, options.device),
        commands.get_split(graph, options.seed, "train"),
    )
    nodes = split["train"]
    if len(nodes) < 2:
        raise DataError(f"{graph.path} needs two training nodes or more")
    size = min(options.batch_size, len(nodes) // 2)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
    for _ in commands.track_steps(options.steps, "training"):
        batch, rest = nodes[torch.randperm(len(nodes))].tensor_split([size])
        known = [
            rest[graph.labels[rest] == label][:EXAMPLES_PER_CLASS] for label in range(len(graph.classes))
        ]
        scores, _ = classify(torch.cat(known))
        shard, weight = get_local_shard(batch)
        optimizer.zero_grad()
        (weight * functional.cross_entropy(scores[shard], graph.labels[shard].to(options.device))).backward()
        optimizer.step()
    commands.save(model.eval(), options.output, NOTE, {"trained_on": graph.path.name})
    if len(split["val"]):
        print_accuracies(graph, classify, split, "val")


def evaluate(graph: Graph, options: Options) -> None:
    """Score the test nodes, given the labels of the training nodes. No weight changes."""
    classify = Classifier(commands.load(options, NOTE)[0], graph, options.device)
    print_accuracies(graph, classify, commands.get_split(graph, options.seed, "train", "test"), "test")


@torch.no_grad()
def print_accuracies(graph: Graph, classify: Classifier, split: dict[str, Tensor], role: str) -> None:
    scores, fits = classify(split["train"])
    counts = graph.labels[split["train"]].bincount()
    rows = {"graphany": scores, "plain mean of the first three fits": fits[..., :3].mean(-1)}
    rows |= {f"fit to {name}": fit for name, fit in zip(FITS, fits.unbind(-1), strict=True)}
    rows["majority class"] = counts.expand(len(scores), -1)
    print(f"accuracy on {len(split[role]):,} {role} nodes, given the labels of {len(split['train']):,}")
    for name, row in rows.items():
        print(f"  {name:36}{compute_accuracy(graph, row, split[role]):5.1f}%")


@torch.no_grad()
def predict(graph: Graph, options: Options) -> None:
    """Print a class for each chosen node, given the labels of the others."""
    classify = Classifier(commands.load(options, NOTE)[0], graph, options.device)
    nodes, known = commands.select_nodes(graph, options.node), graph.labels != UNLABELLED
    known[nodes] = False
    if not known.any():
        raise DataError("no label is left to learn from; leave some cells of labels empty, or pass --node")
    scores, _ = classify(known.nonzero()[:, 0])
    commands.write_predictions(graph, nodes, scores, graph.classes, "score")


def main(arguments: list[str] | None = None) -> None:
    parser = commands.Commands(__doc__)
    add = parser.add(train)
    add("output", type=Path, help="the checkpoint to write")
    add("--steps", type=positive(int), default=1000)
    add("--batch-size", type=positive(int), default=128, help="at most half of the training nodes")
    add("--learning-rate", type=positive(float), default=2e-4)
    parser.add(evaluate)("model", type=Path)
    add = parser.add(predict)
    add("model", type=Path)
    commands.add_node_option(add)
    parser.run(arguments)


if __name__ == "__main__":
    main()
