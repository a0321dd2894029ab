"""Train the `ign` spec on random graphs to answer: is some node of label 0 joined to a node of label 1?"""

from __future__ import annotations

import torch
from rich.progress import track
from torch import Tensor

import commutant

LABELS = 7
NODES = (6, 16)


def generate_graphs(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """A padded batch, its sizes and the answers. Yes and no are equally common."""
    candidates, n = 8 * count, NODES[1]
    sizes = torch.randint(NODES[0], n + 1, (candidates,))
    valid_mask = torch.arange(n) < sizes[:, None]
    upper = (torch.rand(candidates, n, n) < 2.5 / sizes[:, None, None]).triu(1)
    edges = (upper | upper.mT) & valid_mask[:, :, None] & valid_mask[:, None]
    labels = torch.randint(LABELS, (candidates, n))
    answers = (edges & (labels == 0)[:, :, None] & (labels == 1)[:, None]).any(dim=(1, 2)).long()

    selected = torch.cat([(answers == answer).nonzero()[: count // 2, 0] for answer in (0, 1)])
    diagonal = torch.nn.functional.one_hot(labels[selected], LABELS).mT.diag_embed(dim1=1, dim2=2)
    return (
        torch.cat([edges[selected, :, :, None], diagonal], dim=-1).float(),
        sizes[selected],
        answers[selected],
    )


@torch.no_grad()
def compute_accuracy(model: commutant.Model, x: Tensor, sizes: Tensor, answers: Tensor) -> float:
    return (model(x, sizes={"n": sizes}).argmax(-1) == answers).float().mean().item()


def main(steps: int = 400) -> float:
    torch.manual_seed(0)
    model = commutant.compile("ign")
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    held_out = generate_graphs(500)
    print(__doc__)
    accuracy = compute_accuracy(model, *held_out)
    print(f"Before training: {accuracy:.0%} right on unseen graphs (guessing gets 50%)")

    for step in track(range(1, steps + 1), description="Training"):
        x, sizes, answers = generate_graphs(32)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x, sizes={"n": sizes}), answers)
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"Step {step}: loss {loss.item():.3f}, {compute_accuracy(model, *held_out):.0%} right")

    x, order = generate_graphs(2)[0], torch.randperm(NODES[1])
    change = (model(x[:, order][:, :, order]) - model(x)).abs().max().item()
    print(f"Renumbering a graph's nodes changes its logits by {change:.0e}, which is rounding")
    return compute_accuracy(model, *held_out)


if __name__ == "__main__":
    main()
