"""Validating the labels that index an embedding table."""

from __future__ import annotations

import torch

from commutant.execution.binding.arguments import require_range
from commutant.execution.binding.padding import AuxiliaryInputs, Extents, ValidMask
from commutant.execution.execution_plan import ExecutionPlan


class LabelReader:
    """Converts the model's input `input_index` to int64, and checks its range outside the padding."""

    def __init__(self, execution_plan: ExecutionPlan, input_index: int) -> None:
        label_type = list(execution_plan.inputs.values())[input_index]
        assert label_type.categories
        self._mask = ValidMask(execution_plan.group, label_type.axes)
        self._max_label = label_type.categories - 1
        self._subject = execution_plan.value_descriptions[input_index]
        self._reason = f"its {label_type.categories} categories"

    def __call__(self, labels: torch.Tensor, extents: Extents, sizes: AuxiliaryInputs) -> torch.Tensor:
        labels, mask = labels.long(), self._mask(extents, sizes)
        checked = labels if mask is None else torch.where(mask, labels, 0)
        self.validate(checked)
        return labels

    def validate(self, labels: torch.Tensor, synchronous: bool = False) -> None:
        require_range(labels, self._max_label, self._subject, self._reason, synchronous)
