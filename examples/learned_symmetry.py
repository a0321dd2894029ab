"""Learn which symmetries hold from data that cannot show them (Mouli and Ribeiro, 2021).

Every training sequence is sorted, so nothing in it says whether order matters. The penalty keeps each
symmetry that the data does not contradict: the sum comes out right on shuffled sequences, and a task that
needs order breaks the one swap that it must. No symmetry leads from that task's sorted sequences to shuffled
ones, so it is not expected to get those right.
"""

import argparse

import torch
from data_parallel import get_local_shard, use_process_group, wrap_in_ddp
from option_types import positive, random_seed

import commutant

LENGTH, MAX_VALUE = 10, 99
ERROR_SCALE = 3  # an error of this size counts as 1 in the loss, which sets it against the penalty
TASKS = {
    "sum": lambda numbers: numbers.sum(dim=1),
    "first half less second half": lambda numbers: numbers[:, :5].sum(dim=1) - numbers[:, 5:].sum(dim=1),
}


def generate_sequences(count, generator):
    return torch.randint(1, MAX_VALUE + 1, (count, LENGTH), generator=generator).float()


def predict(model, numbers):
    center = (MAX_VALUE + 1) / 2
    return model((numbers.unsqueeze(-1) - center) / center).squeeze(-1) * MAX_VALUE


def train(task, strength, steps, generator):
    model = commutant.compile("learned_symmetry")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    replica = wrap_in_ddp(model)
    for _ in range(steps):
        shard, weight = get_local_shard(torch.arange(128))
        numbers = generate_sequences(128, generator).sort(dim=1).values[shard]
        errors = (predict(replica, numbers) - task(numbers)) / ERROR_SCALE
        loss = weight * errors.square().mean() + strength * model.penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def compute_accuracy(model, task, numbers):
    return (predict(model, numbers).round() == task(numbers)).float().mean().item()


def run(name, strength=10.0, steps=2000, seed=0):
    """Return the exact-match accuracy on sorted and on shuffled sequences, and the broken swaps."""
    torch.manual_seed(seed)
    generator, task = torch.Generator().manual_seed(seed), TASKS[name]
    model = train(task, strength, steps, generator)
    shuffled = generate_sequences(2000, generator)
    broken = [swap for swap, kept in model.symmetries()["position"].items() if not kept]
    return (
        compute_accuracy(model, task, shuffled.sort(dim=1).values),
        compute_accuracy(model, task, shuffled),
        broken,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive(int), default=2000)
    parser.add_argument("--seed", type=random_seed, default=0)
    options = parser.parse_args()
    with use_process_group():
        for name, strength in (("sum", 0), ("sum", 10), ("first half less second half", 10)):
            in_order, shuffled, broken = run(name, strength, options.steps, options.seed)
            print(f"{name}, {'with' if strength else 'without'} the penalty")
            print(f"  exactly right: {in_order:.1%} of sorted sequences, {shuffled:.1%} of shuffled ones")
            print(f"  symmetries broken: {', '.join(broken) or 'none'}")


if __name__ == "__main__":
    main()
