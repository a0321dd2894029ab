"""The steps that call a user's module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from commutant.execution.binding.padding import AuxiliaryInputs, Extents, ValidMask
from commutant.execution.execution_plan import ExecutionPlan, FusionGroup
from commutant.execution.operators import Operator, create_boundary_operator
from commutant.execution.torch_compat import is_functorch_active


def create_module_operator(execution_plan: ExecutionPlan, step: FusionGroup) -> Operator:
    """An operator whose inputs are a tensor and the user's module."""
    return create_boundary_operator("module", _ModuleCall(execution_plan, step))


class _ModuleCall:
    """Programs never read padding. This call masks it, in values and in gradients."""

    def __init__(self, execution_plan: ExecutionPlan, step: FusionGroup) -> None:
        self._mask = ValidMask(execution_plan.group, step.type.axes)
        self._name, self._channels = step.options["name"], step.type.channels

    def __call__(self, inputs: Sequence[Any], extents: Extents, sizes: AuxiliaryInputs) -> torch.Tensor:
        (x, module), valid_mask = inputs, self._mask(extents, sizes)
        # The module always gets a new tensor: it may mutate its input, and other layers may read `x`.
        if valid_mask is None or x.is_meta:
            return self._call_module(module, x.clone())
        if _is_vmapped(valid_mask):
            return torch.where(
                valid_mask.unsqueeze(-1), self._call_module(module, _fill_padding(valid_mask, x)), 0
            )
        # Each valid entry becomes a batch element of its own, so the module sees the usual rank.
        rows = x.flatten(0, -2)
        index = valid_mask.expand(x.shape[:-1]).flatten().nonzero()[:, 0]
        packed = rows.index_select(0, index).view(index.shape[0], *[1] * (x.dim() - 2), x.shape[-1])
        y = self._call_module(module, packed).flatten(0, -2)
        padded = y.new_zeros(rows.shape[0], self._channels).index_copy(0, index, y)
        return padded.view(*x.shape[:-1], self._channels)

    def _call_module(self, module: Callable[[torch.Tensor], Any], x: torch.Tensor) -> torch.Tensor:
        y = module(x)
        shape = [*x.shape[:-1], self._channels]
        if not isinstance(y, torch.Tensor) or list(y.shape) != shape:
            actual = f"shape {list(y.shape)}" if isinstance(y, torch.Tensor) else f"a {type(y).__name__}"
            raise ValueError(
                f"module {self._name!r} returned {actual}, but the spec needs shape {shape}; "
                "it must act on the last dimension alone, and declare another width with `channels`"
            )
        return y


def _is_vmapped(mask: torch.Tensor) -> bool:
    """Whether `vmap` maps over `sizes`, so that the number of valid entries varies."""
    if torch.compiler.is_compiling():
        return is_functorch_active()
    return torch.func.debug_unwrap(mask).dim() > mask.dim()


def _fill_padding(valid_mask: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Copy a valid entry into the padding.

    With zeros, a module that returns NaN for them would get zero times NaN in its weights' gradients.
    """
    if x.numel() == 0:
        return x.clone()
    flags = valid_mask.expand(x.shape[:-1]).flatten()
    first = x.detach().flatten(0, -2).index_select(0, flags.byte().argmax().unsqueeze(0))
    return torch.where(valid_mask.unsqueeze(-1), x, torch.where(flags.any(), first, 1))
