"""The modules that hold a model's parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from commutant_compiler.frontend.model import Parameter


class ParameterContainer(nn.Module):
    """The parameters and running statistics of one layer, or the layers of one block or round."""

    def __init__(self) -> None:
        super().__init__()
        self._declared: dict[str, Parameter] = {}

    def __init_subclass__(cls) -> None:
        # `fully_shard` creates this subclass, and gathers the weights in forward hooks that never run.
        if cls.__name__ == f"FSDP{ParameterContainer.__name__}":
            raise TypeError(
                "a model's layers are never called on their own; give fully_shard the whole model"
            )
        super().__init_subclass__()

    def _declare(self, modules: tuple[str, ...], name: str, parameter: Parameter) -> None:
        if modules:
            if modules[0] not in self._modules:
                self.add_module(modules[0], ParameterContainer())
            getattr(self, modules[0])._declare(modules[1:], name, parameter)
            return
        self._declared[name] = parameter
        if parameter.trainable:
            self.register_parameter(name, nn.Parameter(torch.empty(parameter.shape)))
        else:
            self.register_buffer(name, torch.empty(parameter.shape))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Reinitialize the parameters and running statistics, except those of the user's modules."""
        for name, parameter in self._declared.items():
            tensor = getattr(self, name)
            if tensor.is_meta:
                continue
            if any(parameter.variances):
                variances = torch.tensor(parameter.variances, device=tensor.device)
                sample = torch.randn(parameter.shape, dtype=tensor.dtype, device=tensor.device)
                sample.mul_(variances.sqrt().view(-1, *[1] * (tensor.dim() - 1))).add_(parameter.mean)
                tensor.copy_(_distribute_like(tensor, sample))
            else:
                tensor.fill_(parameter.mean)
        for child in self.children():
            if type(child) is ParameterContainer:
                child.reset_parameters()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(parameter.shape)}" for name, parameter in self._declared.items())


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, as a parameter is under FSDP. That class is slow to import."""
    return hasattr(tensor, "device_mesh")


def _distribute_like(parameter: Any, full_tensor: torch.Tensor) -> torch.Tensor:
    if not is_distributed(parameter):
        return full_tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full_tensor, parameter.device_mesh, parameter.placements)
