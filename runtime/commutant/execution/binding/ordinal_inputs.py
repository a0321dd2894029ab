"""Binding ordinal inputs: tables whose values a model only compares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from commutant.execution.binding.arguments import is_floating_or_complex, require_range
from commutant.execution.execution_plan import ExecutionPlan
from commutant_compiler.spec.messages import suggest_name
from commutant_compiler.types.index_sets import get_argument_name, get_edge_inputs
from commutant_compiler.types.tensors import COLUMN_KINDS, find_kinds_inputs

DTYPE_REFERENCE = -1  # the value ID of a scalar that has the model's floating-point dtype


class OrdinalInputReader:
    """Accepts a table without its channel dimension of size 1, and one list of kind names for a batch."""

    def __init__(self, execution_plan: ExecutionPlan) -> None:
        argument_names = {name: name for name in execution_plan.inputs}
        argument_names |= {
            name: get_argument_name(execution_plan.group, name, "attr")
            for name in get_edge_inputs(execution_plan.group)
        }
        self.types = {
            argument_names[name]: value_type
            for name, value_type in execution_plan.inputs.items()
            if value_type.values
        }
        self._kinds = find_kinds_inputs(execution_plan.inputs)
        self._float_ids = [
            n for n, value_type in enumerate(execution_plan.inputs.values()) if not value_type.exact
        ]
        self._table_ids = [
            n for n, value_type in enumerate(execution_plan.inputs.values()) if value_type.values
        ]

    def expand_arguments(self, given: Mapping[str, Any], batched: bool) -> dict[str, Any]:
        """The arguments in their full shapes. Later checks reject malformed ones."""
        expanded = dict(given)
        for name, value_type in self.types.items():
            table = expanded.get(name)
            if not isinstance(table, torch.Tensor):
                continue
            if value_type.channels == 1 and table.dim() == batched + len(value_type.axes):
                expanded[name] = table.unsqueeze(-1)
            if (argument := self._kinds.get(name)) and argument in expanded:
                kinds, order = expanded[argument], len(value_type.axes) - 1
                if not isinstance(kinds, torch.Tensor):
                    if not isinstance(kinds, list | tuple):
                        raise _create_kinds_error(kinds, argument)
                    kinds = _encode_kinds(kinds, argument)
                    kinds = kinds if batched else _uncollate_kinds(kinds, order, argument)
                    kinds = torch.tensor(kinds, dtype=torch.int64, device=table.device)
                elif kinds.dtype is not torch.bool and not is_floating_or_complex(kinds):
                    require_range(kinds, 1, f"input {argument!r}", "0 is ordered and 1 is categorical")
                if batched and table.dim() and kinds.dim() == order:
                    kinds = kinds.expand(table.shape[0], *kinds.shape)
                expanded[argument] = kinds
        return expanded

    def create_dtype_reference(
        self, weights: Iterable[torch.Tensor], values: Mapping[int, torch.Tensor]
    ) -> torch.Tensor:
        """A scalar in the first floating-point dtype among `weights`, the other inputs and the tables."""
        inputs = [values[value_id] for value_id in (*self._float_ids, *self._table_ids) if value_id in values]
        dtypes = [tensor.dtype for tensor in (*weights, *inputs) if tensor.is_floating_point()]
        return torch.zeros((), dtype=dtypes[0] if dtypes else None, device=next(iter(values.values())).device)


def _uncollate_kinds(kinds: Any, order: int, name: str) -> Any:
    """The kinds common to all graphs. PyG collates the graphs' lists of kinds into a nested list."""
    entry = kinds
    for _ in range(order):
        entry = entry[0] if isinstance(entry, list) and entry else None
    if not isinstance(entry, list):
        return kinds
    if any(other != kinds[0] for other in kinds):
        raise ValueError(f"the graphs of a batch must have the same {name!r}; pass the others on their own")
    return kinds[0]


def _encode_kinds(given: Any, name: str) -> Any:
    if isinstance(given, list | tuple):
        return [_encode_kinds(entry, name) for entry in given]
    if not isinstance(given, str):
        raise _create_kinds_error(given, name)
    if given not in COLUMN_KINDS:
        raise ValueError(
            f"input {name!r} has the kind {given!r}. {suggest_name(given, COLUMN_KINDS, 'The kinds are')}"
        )
    return COLUMN_KINDS.index(given)


def _create_kinds_error(given: Any, name: str) -> TypeError:
    return TypeError(
        f"input {name!r} must be a list of 'ordered' and 'categorical', or a tensor that is true for the "
        f"categorical columns, but has a {type(given).__name__}"
    )
