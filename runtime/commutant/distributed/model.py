"""A dense model on DTensors that are split along a symmetric axis."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from commutant.distributed.collectives import ProcessGroupOps
from commutant.distributed.steps import ShardedSteps
from commutant.execution.binding.arguments import bind_arguments
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.nn.model import Model
from commutant_compiler.passes.sharding.layer_groups import select_sharded_axis
from commutant_compiler.spec.messages import suggest_name
from commutant_compiler.types.tensors import TensorType

SEED_LIMIT = 2**62


class Sharded(nn.Module):
    """`module`, run with one symmetric axis split over the processes of a one-dimensional mesh.

    A value with that axis is a DTensor, sharded on its first index of it. The others are replicated, as are
    the weights, which are broadcast from rank 0. `axis` may be left out if there is only one.
    """

    def __init__(self, module: Model, mesh: DeviceMesh, axis: str | None = None) -> None:
        super().__init__()
        if not isinstance(module, Model):
            raise TypeError(f"Sharded takes a model from commutant.compile, not a {type(module).__name__}")
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, not a {type(mesh).__name__}")
        if mesh.ndim != 1:
            raise ValueError(f"the mesh has {mesh.ndim} dimensions; pass one of them, as in mesh['name']")
        self.module, self.mesh = module, mesh
        self._axis = select_sharded_axis(module.graph, axis)
        self._processes = ProcessGroupOps(mesh.get_group())
        self._steps = ShardedSteps(module, self._axis, self._processes)
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        for name, tensor in state.items():
            if isinstance(tensor, DTensor):
                raise ValueError(
                    f"the model's {name} is a DTensor, but a sharded model has replicated weights"
                )
            if tensor.device.type != mesh.device_type:
                raise ValueError(
                    f"the model's {name} is on {tensor.device}, but the mesh is on {mesh.device_type}; "
                    "move the model with .to(device) first"
                )
        for tensor in state.values():
            dist.broadcast(tensor.detach(), group=self._processes.group, group_src=0)

    @property
    def axis(self) -> str:
        return self._axis.name

    def share(self, size: int) -> slice:
        """The indices that this process holds of an axis of this size."""
        shard = self._processes.get_shard_range(size)
        return slice(shard.start, shard.stop)

    def from_share(self, own: Tensor, size: int, name: str | None = None) -> DTensor:
        """The input `name`, by default the first, from the local shard `own` and the axis's global size."""
        inputs = self.module.graph.inputs
        name = next(iter(inputs)) if name is None else name
        if name not in inputs:
            raise ValueError(f"the model has no input {name!r}. {suggest_name(name, inputs)}")
        if not (dim := self._get_sharded_dim(inputs[name])):
            raise ValueError(f"input {name!r} has no axis {self.axis!r}; pass it whole, as a plain tensor")
        if own.dim() <= dim:
            raise ValueError(f"input {name!r} is split on dimension {dim}, but has shape {list(own.shape)}")
        return self._create_dtensor(own, dim, size)

    @torch.compiler.disable
    def forward(self, /, *inputs: Any, sizes: Mapping[str, Any] | None = None, **named: Any) -> Any:
        """As the model's call. All processes give the same `sizes`, for the whole axis."""
        plan, graph = self.module._plan, self.module.graph
        inputs = bind_arguments(plan.arguments, inputs, named)
        extents: Extents = {}
        for argument, tensor in zip(plan.arguments, inputs, strict=True):
            argument.bind_shape(tensor, extents, plan.arguments)
        local_inputs = [
            self._get_local_tensor(name, tensor) for name, tensor in zip(graph.inputs, inputs, strict=True)
        ]
        tables = {} if sizes is None else plan.read_sizes(sizes, extents, local_inputs[0].device)
        self._require_consistent_call(inputs, local_inputs, extents, tables)

        replicated = {n: x for n, x in enumerate(local_inputs) if self.axis not in plan.arguments[n].axes}
        copies = self._copy_to_parallel_region(replicated | dict(self.module.named_parameters("module")))
        values = {number: copies.pop(number, tensor) for number, tensor in enumerate(local_inputs)}
        mode = self.module._get_mode(local_inputs[0], values, tuple(tables))
        dtype, device = self.module._get_dtype(values), local_inputs[0].device
        if mode.autocast and torch.is_autocast_enabled(device.type) and dtype is not torch.float64:
            dtype = torch.get_autocast_dtype(device.type)
        executor = self._steps.get_executor(mode, dtype is torch.float16)
        call = (
            executor,
            values,
            *self._add_shard_sizes(extents, tables),
            partial(self._steps.seed_generators, device),
        )
        shards = torch.func.functional_call(_Steps(self.module), copies, call)

        outputs = []
        for value, shard in zip(graph.results.values(), shards, strict=True):
            dim = self._get_sharded_dim(value.type)
            outputs.append(
                self._create_dtensor(
                    shard if dim else self._processes.leave_parallel_region(shard), dim, extents[self.axis]
                )
            )
        return plan.pack_outputs(outputs)

    def extra_repr(self) -> str:
        return f"axis={self.axis!r}, processes={self._processes.count}"

    def _get_sharded_dim(self, value_type: TensorType) -> int:
        """Zero for a replicated value."""
        return 1 + value_type.axes.index(self.axis) if self.axis in value_type.axes else 0

    def _create_dtensor(self, shard: Tensor, dim: int, size: int) -> DTensor:
        shape = torch.Size([*shard.shape[:dim], size, *shard.shape[dim + 1 :]]) if dim else shard.shape
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            shard.contiguous(), self.mesh, [_get_placement(dim)], shape=shape, stride=stride
        )

    def _get_local_tensor(self, name: str, tensor: Tensor) -> Tensor:
        dim = self._get_sharded_dim(self.module.graph.inputs[name])
        expected = f"input {name!r} must be a DTensor with placements [{_get_placement(dim)!r}]"
        if not isinstance(tensor, DTensor):
            if dim:
                raise TypeError(f"{expected}, but is a plain tensor; make one with from_share")
            return tensor
        if tensor.device_mesh != self.mesh:
            raise ValueError(f"input {name!r} is on {tensor.device_mesh}, but the model is on {self.mesh}")
        if tensor.placements != (_get_placement(dim),):
            raise ValueError(f"{expected}, but has {list(tensor.placements)}; use its redistribute")
        return tensor.to_local()

    def _require_consistent_call(
        self, inputs: Sequence[Tensor], local_inputs: list[Tensor], extents: Extents, tables: AuxiliaryInputs
    ) -> None:
        """Raise on all processes if the call would deadlock or combine inconsistent data.

        The same all-reduce synchronizes the seed of the call's random numbers.
        """
        model, length = self.module, len(self._processes.get_shard_range(extents[self.axis]))
        dims = map(self._get_sharded_dim, model.graph.inputs.values())
        mismatches = [
            part.shape != (*x.shape[:dim], length if dim else len(x), *x.shape[dim + 1 :])
            for x, part, dim in zip(inputs, local_inputs, dims, strict=True)
        ]
        needs_grad = [
            torch.is_grad_enabled() and x.requires_grad for x in (*local_inputs, *model.parameters())
        ]
        properties = {
            "the inputs' global shapes; for shards of unequal length, use from_share": extents,
            "the inputs' dtypes": [tensor.dtype for tensor in local_inputs],
            "`sizes`": {axis: table.tolist() for axis, table in tables.items()},
            "the mode or the backend": (model.training, model.backend),
            "which tensors need gradients": needs_grad,
        }
        digests = [zlib.crc32(repr(entry).encode()) for entry in properties.values()]
        seed = int(torch.randint(SEED_LIMIT, (), device="cpu")) if self._steps.uses_rng else 0
        message = local_inputs[0].new_tensor(
            [seed, *mismatches, *digests, *(-d for d in digests)], dtype=torch.int64
        )
        dist.all_reduce(message, dist.ReduceOp.MAX, self._processes.group)
        self._steps.seed, *largest = message.tolist()
        mismatches, largest = largest[: len(local_inputs)], largest[len(local_inputs) :]
        for entry, high, negated_low in zip(properties, largest, largest[len(properties) :], strict=False):
            if high != -negated_low:
                raise ValueError(f"the processes disagree on {entry}")
        for name, part, mismatch in zip(model.graph.inputs, local_inputs, mismatches, strict=True):
            if mismatch:
                raise ValueError(
                    f"the shards of input {name!r} must have the lengths "
                    f"{self._processes.get_shard_lengths(extents[self.axis])} along {self.axis!r}, "
                    f"but not all do; this process's has shape {list(part.shape)}"
                )

    def _copy_to_parallel_region(self, tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
        """Of the replicated tensors that need gradients, copies that sum those over the processes."""
        copies: dict[Any, Tensor] = {}
        needs_grad = {key: tensor for key, tensor in tensors.items() if tensor.requires_grad}
        for dtype in dict.fromkeys(tensor.dtype for tensor in needs_grad.values()):
            same_dtype = {key: tensor for key, tensor in needs_grad.items() if tensor.dtype is dtype}
            copies.update(
                zip(
                    same_dtype,
                    self._processes.copy_to_parallel_region(list(same_dtype.values())),
                    strict=True,
                )
            )
        return copies

    def _add_shard_sizes(self, extents: Extents, tables: AuxiliaryInputs) -> tuple[Extents, AuxiliaryInputs]:
        """Add the dimensions of the local shard, and of the axes within it."""
        axis, shard = self._axis, self._processes.get_shard_range(extents[self.axis])
        extents = extents | {axis.get_shard_name(a): size for a, size in extents.items() if a in axis.inner}
        extents[axis.get_shard_name(axis.name)] = len(shard)
        local = dict(tables)
        for name, table in tables.items():
            if name == axis.name:
                local[axis.get_shard_name(name)] = (table - shard.start).clamp(0, len(shard))
            elif name in axis.inner:
                local[axis.get_shard_name(name)] = self._processes.get_local_shard(
                    table, axis.nesting + 1
                ).contiguous()
        return extents, local


def _get_placement(dim: int) -> Placement:
    return Shard(dim) if dim else Replicate()


class _Steps(nn.Module):
    """A model's steps as a forward pass, for `functional_call`."""

    def __init__(self, module: Model) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any) -> list[Tensor]:
        return self.module._run(*arguments)
