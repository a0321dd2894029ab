"""Train `triplet_gmpnn` on single steps of two shortest-path algorithms, and test it on larger graphs.

The nodes learn a step of Bellman-Ford, d[j] <- min over i of d[i] + w[i, j]. The pairs learn a step of
repeated squaring, D[j, k] <- min over i of D[i, j] + D[i, k]. The same spec is trained twice: unmodified,
with maxima, and with sums instead.
"""

import argparse
from typing import NamedTuple

import torch
from data_parallel import get_local_shard, use_process_group, wrap_in_ddp
from option_types import positive, random_seed
from torch import Tensor, nn

import commutant

MAX_DISTANCE = 1.0  # distances are clamped to this, which also represents a missing edge
TOLERANCE = 0.05
TRAINING_SIZES = range(4, 17)
BATCH_SIZE, TEST_GRAPHS = 16, 64


class Steps(NamedTuple):
    """A batch of graphs, with each algorithm's state before and after a step."""

    weights: Tensor
    distances: Tensor
    all_pairs: Tensor
    next_distances: Tensor
    next_all_pairs: Tensor


def min_plus(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) + right.unsqueeze(-3)).amin(-2).clamp(max=MAX_DISTANCE)


def generate_steps(count: int, nodes: int, generator: torch.Generator) -> Steps:
    """Undirected graphs with about four edges at a node, each some way into both algorithms."""
    lengths, draws = torch.rand(2, count, nodes, nodes, generator=generator)
    upper = torch.where(draws < 4 / nodes, 0.05 + 0.35 * lengths, MAX_DISTANCE).triu(1)
    weights = upper + upper.mT
    distances, all_pairs = weights[:, :1], weights
    for _ in range(2):
        advances = torch.rand(count, 1, 1, generator=generator) < 0.5
        distances = torch.where(advances, min_plus(distances, weights), distances)
    all_pairs = torch.where(advances, min_plus(all_pairs, all_pairs), all_pairs)
    following = min_plus(distances, weights)[:, 0], min_plus(all_pairs, all_pairs)
    return Steps(weights, distances[:, 0], all_pairs, *following)


class Reasoner(nn.Module):
    """Linear encoders and decoders around one step of the processor."""

    def __init__(self, aggregation: str) -> None:
        super().__init__()
        spec = commutant.compile("triplet_gmpnn").graph.spec
        for layer in spec["layers"]:
            if "contract" in layer:
                layer["contract"]["reduce"] = aggregation
        self.processor = commutant.compile(spec)
        width = spec["inputs"]["x"]["channels"]
        self.encode_nodes, self.encode_pairs = nn.Linear(1, width), nn.Linear(2, width)
        self.decode_nodes, self.decode_pairs = nn.Linear(width, 1), nn.Linear(width, 1)

    def forward(self, steps: Steps) -> tuple[Tensor, Tensor]:
        x = self.encode_nodes(steps.distances.unsqueeze(-1))
        e = self.encode_pairs(torch.stack([steps.weights, steps.all_pairs], -1))
        result = self.processor(x=x, e=e, g=torch.zeros_like(x[:, 0]), s=torch.zeros_like(x))
        return self.decode_nodes(result["state"])[..., 0], self.decode_pairs(result["pairs"])[..., 0]


def train(aggregation: str, iterations: int, seed: int) -> Reasoner:
    torch.manual_seed(seed)
    model, generator = Reasoner(aggregation), torch.Generator().manual_seed(seed)
    optimizer, replica = torch.optim.Adam(model.parameters(), fused=True), wrap_in_ddp(model)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=iterations)
    for iteration in range(iterations):
        steps = generate_steps(BATCH_SIZE, TRAINING_SIZES[iteration % len(TRAINING_SIZES)], generator)
        shard, weight = get_local_shard(torch.arange(BATCH_SIZE))
        steps = Steps(*(tensor[shard] for tensor in steps))
        distances, all_pairs = replica(steps)
        loss = (distances - steps.next_distances).abs().mean() + (
            all_pairs - steps.next_all_pairs
        ).abs().mean()
        optimizer.zero_grad()
        (weight * loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model


def compute_accuracies(predictions: tuple[Tensor, Tensor], steps: Steps) -> list[float]:
    targets = steps.next_distances, steps.next_all_pairs
    pairs = zip(predictions, targets, strict=True)
    return [((predicted - expected).abs() < TOLERANCE).float().mean().item() for predicted, expected in pairs]


def print_accuracies(models: dict[str, Reasoner], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    print(f"Distances within {TOLERANCE} of the truth after one step; trained on at most 16 nodes")
    print(f"{'nodes':>5}  {'algorithm':<14}{'max':>8}{'sum':>8}{'no change':>12}")
    for nodes in (16, 64):
        steps = generate_steps(TEST_GRAPHS, nodes, generator)
        with torch.no_grad():
            columns = [compute_accuracies(model(steps), steps) for model in models.values()]
        columns.append(compute_accuracies((steps.distances, steps.all_pairs), steps))
        for name, with_max, with_sum, unchanged in zip(("Bellman-Ford", "all pairs"), *columns, strict=True):
            print(f"{nodes:>5}  {name:<14}{with_max:>8.1%}{with_sum:>8.1%}{unchanged:>12.1%}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--iterations", type=positive(int), default=4000, help="for each model (default: 4000)"
    )
    parser.add_argument("--seed", type=random_seed, default=0)
    options = parser.parse_args(arguments)
    with use_process_group():
        models = {name: train(name, options.iterations, options.seed) for name in ("max", "sum")}
        print_accuracies(models, options.seed + 1)


if __name__ == "__main__":
    main()
