"""Selecting the backend of a call. The choice depends on no earlier call and on no size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from commutant import backends
from commutant.execution.call_graph import CallGraphBuilder
from commutant.execution.executor import ATEN, Executor
from commutant.execution.operators import Operator
from commutant.execution.torch_compat import ORDINARY_TENSORS, is_functorch_active

if TYPE_CHECKING:
    from commutant.backends import AuxiliaryInputs, Extents


def select_backend(requested: str, first_input: torch.Tensor) -> str:
    """The backend that runs a call, from the one that the user requested."""
    if is_functorch_active() or first_input.is_meta or torch.compiler.is_exporting():
        return ATEN  # an exported graph must run without this library
    if torch.compiler.is_compiling():
        from commutant.execution.custom_operators import get_default_backend  # it loads PyTorch's compiler

        backend = get_default_backend(first_input.device.type) if requested == "auto" else requested
        return ATEN if backend == "torch" else backend
    if requested != "auto":
        return requested
    is_base_tensor = type(first_input) in ORDINARY_TENSORS
    return backends.get_default_backend(first_input.device.type) if is_base_tensor else "torch"


def run_operator(
    operator: Operator,
    tensors: Sequence[torch.Tensor],
    extents: Extents,
    sizes: AuxiliaryInputs,
    backend: str = "auto",
) -> list[torch.Tensor]:
    """One operator as a differentiable function, outside any model."""
    backend = select_backend(backend, tensors[0])
    if backend not in operator.executors:
        builder = CallGraphBuilder(backend, len(tensors))
        integer_inputs = {tensor.name: builder.create_value() for tensor in operator.signature.exact_inputs}
        outputs = operator.add_calls(builder, range(len(tensors)), integer_inputs)
        operator.executors[backend] = Executor(builder.calls, outputs, backend, {})
    executor = operator.executors[backend]
    values = dict(enumerate([*tensors, *(sizes[tensor.name] for tensor in operator.signature.exact_inputs)]))
    executor(values, extents, sizes)
    return [values[value] for value in executor.outputs]
