"""One equivariant linear layer, for use inside other modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from commutant.execution.model_executor import Path, parse_path
from commutant.nn.model import Model
from commutant.nn.signatures import copy_with_signature, get_class_with_signature
from commutant_compiler.frontend.build import build_graph


class Linear(Model):
    """Every equivariant linear map between two types, each given by an order or by a list of axes.

    With `key`, "ordered" or "categorical", it also takes a column [batch, n] along its first axis.
    """

    weight: nn.Parameter  # [basis, in channels, out channels]
    bias: nn.Parameter | None  # [bias basis, out channels]

    def __init__(
        self,
        group: str | Mapping[str, Any],
        in_axes: int | Sequence[str],
        out_axes: int | Sequence[str],
        in_channels: int,
        out_channels: int,
        *,
        bias: bool = True,
        reduce: str | Sequence[str] = "mean",
        basis: str = "complete",
        key: str | None = None,
        mean_over: str = "axis",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        reductions = list(reduce) if isinstance(reduce, tuple) else reduce
        options = {"channels": out_channels, "bias": bias, "reduce": reductions, "basis": basis}
        inputs = {"x": {**_get_shape_options(in_axes), "channels": in_channels}}
        if key is not None:
            axes = in_axes or out_axes
            inputs["key"] = {
                **_get_shape_options(axes[:1] if isinstance(axes, Sequence) else 1),
                "values": key,
            }
            options["key"] = "key"
        if mean_over != "axis":
            options["mean_over"] = mean_over
        spec = {
            "group": group,
            "inputs": inputs,
            "layers": [{"linear": {**_get_shape_options(out_axes), **options}}],
        }
        super().__init__(build_graph(spec), backend)
        self.to(device=device, dtype=dtype)

    forward = copy_with_signature(Model.forward, ("x",), ("sizes",))

    @property
    def in_channels(self) -> int:
        return self.graph.inputs["x"].channels

    @property
    def out_channels(self) -> int:
        return self.graph.nodes[-1].type.channels

    def _set_forward_signature(self) -> None:
        if type(self) is Linear and "key" in self.graph.inputs:
            self.__class__ = get_class_with_signature(Linear, *self._plan.parameter_names)

    def _get_parameter_path(self, parameter: str) -> Path:
        return (), parse_path(parameter)[1]

    def _declare_parameters(self) -> None:
        super()._declare_parameters()
        if "bias" not in self._declared:
            self.register_parameter("bias", None)

    def _get_tensors(self, paths: tuple[Path, ...]) -> list[torch.Tensor]:
        return [getattr(self, name) for _, name in paths]

    def __repr__(self) -> str:
        node = self.graph.nodes[-1]
        return (
            f"{type(self).__name__}({node.inputs[0].type} -> {node.type}, "
            f"{node.parameters[0].shape[0]} maps, bias={'bias' in self._declared})"
        )


def _get_shape_options(axes: int | Sequence[str]) -> dict[str, Any]:
    return {"axes" if isinstance(axes, Sequence) else "order": axes}
