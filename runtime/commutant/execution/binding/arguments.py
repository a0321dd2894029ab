"""Checking a call's tensors against the spec. The messages are built only when a check fails."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from commutant.execution.execution_plan import ExecutionPlan
from commutant.execution.torch_compat import assert_async, is_functorch_active
from commutant_compiler.spec.messages import format_names, suggest_name
from commutant_compiler.types.groups import Finite, Group
from commutant_compiler.types.tensors import TensorType


class Argument:
    """One input of a model. An input of a sparse model may have no batch dimension."""

    def __init__(self, name: str, value_type: TensorType, group: Group, batched: bool = True) -> None:
        self.name, self.labels = name, value_type.categories is not None
        self._is_ordinal = value_type.values is not None
        factors = [(axis, group[axis]) for axis in value_type.axes]
        leading = ("batch",) if batched else ()
        # Each dimension's fixed size, or else the name of its dynamic size in `extents`.
        self.dims: tuple[str | int, ...] = (
            *leading,
            *(factor.size if isinstance(factor, Finite) else axis for axis, factor in factors),
            *(() if self.labels else (value_type.channels,)),
        )
        self.axes = (*leading, *value_type.axes)

    def bind_shape(self, tensor: Any, extents: dict[str, int], arguments: Sequence[Argument]) -> None:
        """Check the tensor, and add its dynamic sizes to `extents`."""
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.layout is not torch.strided
            or not self._accepts_dtype(tensor)
        ):
            raise self._create_type_error(tensor)
        shape = tensor.shape
        if len(shape) != len(self.dims):
            raise ValueError(
                f"input {self.name!r} has {len(shape)} dimensions {list(shape)}, "
                f"but needs {len(self.dims)}: {self._format_dims()}{self._suggest_remedy(shape)}"
            )
        for position, dim in enumerate(self.dims):
            size = shape[position]
            if size != (extents.setdefault(dim, size) if isinstance(dim, str) else dim):
                raise self._create_size_error(shape, position, extents, arguments)

    def _accepts_dtype(self, tensor: torch.Tensor) -> bool:
        if self._is_ordinal:
            return not tensor.is_complex()
        return not is_floating_or_complex(tensor) if self.labels else tensor.is_floating_point()

    def _format_dims(self) -> str:
        return f"[{', '.join(map(str, self.dims))}]"

    def _create_type_error(self, given: Any) -> TypeError:
        if not isinstance(given, torch.Tensor):
            return TypeError(f"input {self.name!r} must be a torch.Tensor, but is a {type(given).__name__}")
        if given.layout is not torch.strided:
            return TypeError(f"input {self.name!r} must be dense, but is {given.layout}; use .to_dense()")
        expected = (
            "integer labels" if self.labels else f"{'real' if self._is_ordinal else 'floating-point'} numbers"
        )
        return TypeError(f"input {self.name!r} must hold {expected}, but has dtype {given.dtype}")

    def _create_size_error(
        self, shape: torch.Size, position: int, extents: dict[str, int], arguments: Sequence[Argument]
    ) -> ValueError:
        dim, size = self.dims[position], shape[position]
        if position == len(self.axes):
            cause = f"has {size} channels, but needs {dim}"
        elif isinstance(dim, int):
            cause = f"has size {size} on axis {self.axes[position]!r}, which the group fixes at {dim}"
        else:
            first = next(argument for argument in arguments if dim in argument.dims)
            cause = f"has size {size} on axis {dim!r} (dimension {position}), but "
            if first is self and self.dims.index(dim) == position:
                cause += f"there are {extents[dim]} edges"
            else:
                cause += f"dimension {first.dims.index(dim)} of input {first.name!r} has size {extents[dim]}"
        shapes = f"its shape is {list(shape)}, for {self._format_dims()}"
        return ValueError(f"input {self.name!r} {cause}: {shapes}{self._suggest_remedy(shape)}")

    def _suggest_remedy(self, shape: torch.Size) -> str:
        """The remedy, if correcting a common mistake would make `shape` valid."""
        sizes = list(shape)
        corrections = {}
        if self.axes[:1] == ("batch",):
            corrections["for one example, add a batch dimension with .unsqueeze(0)"] = [1, *sizes]
            if not self.labels:
                corrections["channels come last, so use .movedim(1, -1)"] = [
                    *sizes[:1],
                    *sizes[2:],
                    *sizes[1:2],
                ]
        if not self.labels:
            corrections["for one channel, add a last dimension with .unsqueeze(-1)"] = [*sizes, 1]
        return "".join(
            f"; {remedy}" for remedy, corrected in corrections.items() if self._matches_shape(corrected)
        )

    def _matches_shape(self, sizes: list[int]) -> bool:
        extents: dict[str, int] = {}
        return len(sizes) == len(self.dims) and all(
            size == (extents.setdefault(dim, size) if isinstance(dim, str) else dim)
            for dim, size in zip(self.dims, sizes, strict=True)
        )


def create_arguments(execution_plan: ExecutionPlan) -> tuple[Argument, ...]:
    return tuple(
        Argument(name, value_type, execution_plan.group) for name, value_type in execution_plan.inputs.items()
    )


def bind_arguments(
    arguments: Sequence[Argument], positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    """The inputs in the order of the spec."""
    names = [argument.name for argument in arguments]
    if len(positional) > len(names):
        raise TypeError(
            f"the model has the inputs {format_names(names)}, but is given {len(positional)}; "
            "pass the sizes of a padded batch as sizes={...}"
        )
    for name in named:
        if name not in names:
            raise TypeError(f"the model has no input {name!r}. {suggest_name(name, [*names, 'sizes'])}")
        if name in names[: len(positional)]:
            raise TypeError(f"input {name!r} is given both by position and by name")
    rest = names[len(positional) :]
    if missing := [name for name in rest if name not in named]:
        raise TypeError(f"the model is not given its input {format_names(missing)}")
    return (*positional, *[named[name] for name in rest])


def is_floating_or_complex(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def require_range(
    values: torch.Tensor, largest: int, subject: str, reason: str, synchronous: bool = False
) -> None:
    """Reject integers below zero or above `largest`. On a GPU that is a device-side assertion by default."""
    if torch.compiler.is_compiling() or (values.is_cuda and not (synchronous or is_functorch_active())):
        # A traced graph cannot branch on data, and the host must not wait for a GPU.
        assert_async(values.clamp(0, largest).eq(values).all(), f"a value is out of range for {reason}")
    elif values.numel() and not values.is_meta:
        low, high = map(int, torch.func.debug_unwrap(values).aminmax())
        if low < 0 or high > largest:
            raise ValueError(f"{subject} holds {low if low < 0 else high}, outside 0 to {largest}: {reason}")


def require_alike(tensors: Sequence[torch.Tensor], names: Sequence[str], float_count: int) -> None:
    """Reject operands on different devices, or different dtypes among the first `float_count`."""
    dtype, device = tensors[0].dtype, tensors[0].device
    for position, tensor in enumerate(tensors):
        if tensor.device != device:
            raise ValueError(
                f"{names[0]} is on {device}, but {names[position]} is on {tensor.device}; "
                "move one with .to(device)"
            )
        if tensor.dtype is not dtype and position < float_count:
            raise TypeError(
                f"{names[0]} has dtype {dtype}, but {names[position]} has dtype {tensor.dtype}; "
                "convert one with .to(dtype)"
            )
