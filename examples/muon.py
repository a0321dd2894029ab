"""Muon (Jordan et al. 2024) for stacks of small matrices. PyTorch's own takes no stacks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
ADAM_STEP_RMS = 0.2  # the root mean square of a typical Adam step, so that both take one learning rate


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix [..., in, out] of the step made nearly orthogonal."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        def shape(parameter: Tensor) -> torch.Size:
            return parameter.shape[-2:]

        groups = [
            {"params": list(same_shape)}
            for _, same_shape in itertools.groupby(sorted(parameters, key=shape), shape)
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            shape, state = parameters[0].shape[-2:], self.state[parameters[0]]
            stacks = [parameter.view(-1, *shape) for parameter in parameters]
            gradient = torch.cat([parameter.grad.view(-1, *shape) for parameter in parameters])
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
            momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
            steps = orthogonalize(gradient.lerp_(momentum, MOMENTUM))
            torch._foreach_mul_(stacks, 1 - group["lr"] * group["weight_decay"])
            rate = group["lr"] * ADAM_STEP_RMS * max(shape) ** 0.5
            torch._foreach_add_(stacks, steps.split([len(stack) for stack in stacks]), alpha=-rate)


def orthogonalize(matrices: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
