"""Pre-train `holognn` on a graph's links, then classify its nodes by training a new head alone.

python examples/link_pretraining.py pretrain nodes.csv edges.csv links.safetensors
python examples/link_pretraining.py adapt nodes.csv edges.csv links.safetensors classes.safetensors
python examples/link_pretraining.py predict nodes.csv edges.csv classes.safetensors --node ann bo
python examples/link_pretraining.py compare nodes.csv edges.csv
"""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import node_commands as commands
import torch
from column_features import Encoding
from csv_table import DataError
from data_parallel import get_local_shard, wrap_in_ddp
from node_commands import Options, compute_accuracy
from node_graph import Graph
from option_types import positive
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.nn import functional

import commutant

NOTE = "link_pretraining"
HELD_OUT_FRACTION = 0.05  # of the links, to choose the best step by
TARGET_FRACTION = 0.7  # of the other links, which each step predicts from the rest
MAX_LINKS = 2048  # that one step scores
LINK_STEPS_PER_SCORE = 10
ADAM_OPTIONS = {
    "links": {"lr": 0.003, "weight_decay": 5e-3},
    "all weights": {"lr": 0.01, "weight_decay": 5e-4},
    "head": {"lr": 0.01, "weight_decay": 2e-2},
    # With no layer norm, the decays above would shrink the plain GCN's embeddings to nothing.
    "GCN links": {"lr": 0.01, "weight_decay": 0.0},
    "GCN head": {"lr": 0.01, "weight_decay": 5e-4},
}

Split = dict[str, Tensor]


def create_spec(features: int, outputs: int, use_gcn: bool, hub_limit: int | None) -> dict[str, Any]:
    """`holognn` at these sizes. With `use_gcn`, only its encoder, product and head, with no views."""
    spec = copy.deepcopy(commutant.compile("holognn").graph.spec)
    spec["inputs"]["x"]["channels"] = features
    *body, product, _, head = spec["layers"]
    head["mlp"]["channels"] = outputs
    expansion = next(index for index, layer in enumerate(body) if "hubs" in layer)
    if hub_limit:
        body[expansion]["hubs"] = {"count": body[expansion]["hubs"], "limit": hub_limit}
    if use_gcn:
        spec["layers"] = [*body[:expansion], product | {"name": "sets"}, head]
    return spec


class Learner:
    """Trains and runs models on one graph."""

    def __init__(self, graph: Graph, options: Options, encodings: list[Encoding] | None = None) -> None:
        self.graph, self._options, self._device = graph, options, options.device
        x = graph.features(encodings)
        self._x = (x if x.shape[1] else torch.ones(len(x), 1)).to(self._device)
        self._edges = graph.undirected_edges().to(self._device)
        self._labels = graph.labels.to(self._device)

    def _compile(self, spec: dict[str, Any]) -> commutant.Model:
        return commutant.compile(spec, self._options.backend).to(self._device)

    def _create_model(self, outputs: int, use_gcn: bool) -> commutant.Model:
        return self._compile(create_spec(self._x.shape[1], outputs, use_gcn, self._options.hub_limit))

    def _run(self, model: nn.Module, sets: Tensor, edges: Tensor) -> dict[str, Tensor]:
        """`sets` is [size, sets]."""
        set_indices = torch.arange(sets.shape[1], device=self._device).repeat(len(sets))
        members = torch.stack([sets.flatten().to(self._device), set_indices])
        return model(self._x, edges, members, sizes={"s": sets.shape[1]})

    @torch.no_grad()
    def run_on_nodes(self, model: commutant.Model) -> dict[str, Tensor]:
        return self._run(model, torch.arange(len(self._x))[None], self._edges)

    def train_on_links(self, use_gcn: bool = False) -> tuple[commutant.Model, float]:
        """A model that has seen no label, and its ROC AUC on the links that chose its best step."""
        links = self._edges[:, self._edges[0] < self._edges[1]]
        if links.shape[1] < 2:
            raise DataError("pre-training needs two links or more")
        count = min(max(round(HELD_OUT_FRACTION * links.shape[1]), 1), MAX_LINKS)
        held_out, links = _split_links(links, count)
        model, pairs = self._create_model(1, use_gcn), self._append_random_pairs(held_out)
        self.run_on_nodes(model.eval())  # too many hubs in the whole graph are rejected before any training

        def scores(model: nn.Module, pairs: Tensor, visible: Tensor) -> Tensor:
            """[2, links]: those of the links, and of as many random pairs."""
            return self._run(model, pairs, torch.cat([visible, visible.flip(0)], 1))["head"].view(2, -1)

        def loss(replica: nn.Module) -> Tensor:
            hidden, visible = _split_links(links, max(round(TARGET_FRACTION * links.shape[1]), 1))
            both = self._append_random_pairs(hidden[:, :MAX_LINKS]).view(2, 2, -1)
            shard, weight = get_local_shard(torch.arange(both.shape[-1]))
            positive_logits, negative_logits = scores(replica, both[..., shard].flatten(1), visible)
            return (
                weight
                * (functional.softplus(-positive_logits) + functional.softplus(negative_logits)).mean()
                / 2
            )

        def compute_auc() -> float:
            ranks = rankdata(scores(model, pairs, links).flatten().cpu().numpy())[:count]
            return 100 * (ranks.mean() - (count + 1) / 2) / count

        phase = "GCN links" if use_gcn else "links"
        return model, _fit(model, loss, compute_auc, self._options.link_steps, phase, LINK_STEPS_PER_SCORE)

    def _append_random_pairs(self, links: Tensor) -> Tensor:
        return torch.cat([links, torch.randint_like(links, len(self._x))], 1)

    def train_on_labels(self, split: Split, use_gcn: bool = False) -> commutant.Model:
        model = self._create_model(len(self.graph.classes), use_gcn)
        self._fit_classes(
            model,
            lambda run, nodes: self._run(run, nodes[None], self._edges)["head"],
            split,
            "all weights",
        )
        return model

    def train_new_head(
        self, pretrained: commutant.Model, split: Split, use_gcn: bool = False
    ) -> commutant.Model:
        """The frozen layers run once, and the head trains on their result."""
        spec, sets = copy.deepcopy(pretrained.graph.spec), self.run_on_nodes(pretrained.eval())["sets"]
        spec["layers"][-1]["mlp"]["channels"] = len(self.graph.classes)
        inputs = {"sets": {"axes": [], "channels": sets.shape[1]}}
        head = self._compile({"group": "S_n", "inputs": inputs, "layers": spec["layers"][-1:]})
        phase = "GCN head" if use_gcn else "head"
        self._fit_classes(head, lambda run, nodes: run(sets[nodes]), split, phase)
        model = self._compile(spec)
        model.load_state_dict(pretrained.state_dict() | head.state_dict())
        return model.eval()

    def _fit_classes(
        self,
        model: commutant.Model,
        scores: Callable[[nn.Module, Tensor], Tensor],
        split: Split,
        phase: str,
    ) -> None:
        (shard, weight), val = get_local_shard(split["train"]), split["val"]
        _fit(
            model,
            lambda replica: weight * functional.cross_entropy(scores(replica, shard), self._labels[shard]),
            lambda: (scores(model, val).argmax(1) == self._labels[val]).double().mean().item(),
            self._options.steps,
            phase,
        )


def _split_links(links: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return `count` random links, and the remaining links."""
    return links[:, torch.randperm(links.shape[1])].tensor_split([count], dim=1)


def _fit(
    model: commutant.Model,
    loss: Callable[[nn.Module], Tensor],
    score: Callable[[], float],
    steps: int,
    phase: str,
    score_interval: int = 1,
) -> float:
    """Train `model`, restore the weights with the best `score`, and return that score."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True, **ADAM_OPTIONS[phase])
    best, weights, replica = -1.0, model.state_dict(), wrap_in_ddp(model)
    for step in commands.track_steps(steps, phase):
        model.train().zero_grad()
        loss(replica).backward()
        optimizer.step()
        if step % score_interval == 0 or step == steps:
            model.eval()
            with torch.no_grad():
                if (current := score()) >= best:
                    best, weights = current, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return best


def pretrain(graph: Graph, options: Options) -> None:
    """Learn to tell links from random pairs of nodes. No label is used."""
    model, auc = Learner(graph, options).train_on_links()
    print(f"ROC AUC on the links that chose the best step: {auc:.1f}%")
    commands.save(model, options.output, NOTE, {"encodings": graph.encodings()})


def adapt(graph: Graph, options: Options) -> None:
    """Train a new head on the nodes' labels, with all other weights frozen."""
    pretrained, metadata = commands.load(options, NOTE)
    learner = Learner(graph, options, metadata["encodings"])
    split = commands.get_split(graph, options.seed, "train", "val")
    model = learner.train_new_head(pretrained, split)
    scores = learner.run_on_nodes(model)["head"]
    for role in (role for role in ("val", "test") if len(split[role])):
        accuracy = compute_accuracy(graph, scores, split[role])
        print(f"accuracy on {len(split[role]):,} {role} nodes: {accuracy:.1f}%")
    commands.save(model, options.output, NOTE, metadata | {"classes": graph.classes})


def predict(graph: Graph, options: Options) -> None:
    """Print a class for each chosen node."""
    model, metadata = commands.load(options, NOTE)
    if "classes" not in metadata:
        raise DataError(f"{options.model} scores links; give it a head for nodes with the command adapt")
    nodes = commands.select_nodes(graph, options.node)
    scores = Learner(graph, options, metadata["encodings"]).run_on_nodes(model)["head"]
    commands.write_predictions(graph, nodes, scores.softmax(1), metadata["classes"], "probability")


def compare(graph: Graph, options: Options) -> None:
    """Score a new head against training all weights on the labels, for holognn and for a plain GCN."""
    learner, role = Learner(graph, options), "val" if options.validate else "test"
    print(f"{role} accuracy, mean and standard deviation over {options.seeds} seeds")
    print(f"{'':9}{'all weights, labels':>21}{'links, then a head':>21}{'change':>8}{'link AUC':>10}")
    for name, use_gcn in (("holognn", False), ("GCN", True)):
        runs = []
        for seed in range(options.seed, options.seed + options.seeds):
            torch.manual_seed(seed)
            split = commands.get_split(graph, seed, "train", "val", role)
            pretrained, auc = learner.train_on_links(use_gcn)
            with_head = learner.train_new_head(pretrained, split, use_gcn)
            torch.manual_seed(seed)
            models = learner.train_on_labels(split, use_gcn), with_head
            runs.append(
                [
                    *(compute_accuracy(graph, learner.run_on_nodes(m)["head"], split[role]) for m in models),
                    auc,
                ]
            )
        direct, adapted, aucs = zip(*runs, strict=True)
        change = statistics.mean(adapted) - statistics.mean(direct)
        print(
            f"{name:9}{_format_mean_and_std(direct):>21}{_format_mean_and_std(adapted):>21}{change:+8.1f}{statistics.mean(aucs):9.1f}%"
        )


def _format_mean_and_std(values: tuple[float, ...]) -> str:
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}%{deviation}"


def main(arguments: list[str] | None = None) -> None:
    parser = commands.Commands(__doc__)
    adders = {run: parser.add(run) for run in (pretrain, adapt, predict, compare)}
    for run, add in adders.items():
        if run in (adapt, predict):
            add("model", type=Path, help="a checkpoint of this script")
        if run in (pretrain, adapt):
            add("output", type=Path, help="the checkpoint to write")
        if run in (pretrain, compare):
            add("--link-steps", type=positive(int), default=60)
            add("--hub-limit", type=positive(int), help="the `limit` of the layer hubs: hubs times nodes")
        if run in (adapt, compare):
            add("--steps", type=positive(int), default=200, help="on the labels")
    commands.add_node_option(adders[predict])
    adders[compare]("--seeds", type=positive(int), default=5)
    adders[compare]("--validate", action="store_true", help="for tuning: leave the test nodes unscored")
    parser.run(arguments)


if __name__ == "__main__":
    main()
