"""The private PyTorch APIs that the runtime uses, and queries of PyTorch's tracing and transform state."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch._library import custom_ops
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

# The custom operators' namespace is "commutant" in the library, and distinct in each exported package.
_IMPORT_ROOT = __package__.rpartition(".")[0]
NAMESPACE = re.sub("[^a-z]|^(?!commutant$)", lambda match: f"x_{match[0].encode().hex()}_", _IMPORT_ROOT)
ORDINARY_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])

# These are aliases, not wrappers: they add no Python call, and Dynamo recognizes them by identity.
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
assert_async = torch._assert_async
count_dispatch_modes = torch._C._len_torch_dispatch_stack
disable_dynamo = torch._disable_dynamo
foreach_lerp_ = torch._foreach_lerp_
get_library_allowing_overwrite = custom_ops.get_library_allowing_overwrite
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_legacy_batched_tensor = torch._C._functorch.is_legacy_batchedtensor
is_zero_tensor = torch.Tensor._is_zerotensor
tree_flatten = _pytree.tree_flatten
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten


def is_functorch_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_tracing_or_in_dispatch_mode() -> bool:
    """Whether `torch.compile` or a TorchDispatchMode is active. Inputs may then be fake tensors."""
    return torch.compiler.is_compiling() or count_dispatch_modes() > 0


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """`torch.autocast` takes as long as a small kernel, and raises for the meta device."""
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()


def disable_tracing_modes() -> AbstractContextManager[object]:
    """Tensors created in this context are untraced, so they can be cached for later calls in any mode.

    Their source tensors must not require gradients.
    """
    is_default_mode = not (torch.is_inference_mode_enabled() or torch._C._len_torch_function_stack())
    return (
        nullcontext()
        if is_default_mode and not is_tracing_or_in_dispatch_mode() and not is_functorch_active()
        else _disable_modes()
    )


@contextmanager
def _disable_modes() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),  # first, or an export would record the change of grad mode
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableFuncTorch(),
    ):
        yield
