"""Differentiable collectives.

Inside a model, each process's copy of a replicated tensor is a variable of its own, whose gradient is only
that process's partial sum. So every collective's gradient is its adjoint, at any order. In the user's view
all copies have the full gradient: `copy_to_parallel_region` and `leave_parallel_region` convert.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

Shapes = Sequence[Sequence[int]]


class ProcessGroupOps:
    """A process group, and how it splits an axis: as `torch.chunk` does, so the last shards can be empty."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.count = group, group.rank(), group.size()

    def get_shard_range(self, size: int, rank: int | None = None) -> range:
        length = -(-size // self.count)
        return range(size)[(self.rank if rank is None else rank) * length :][:length]

    def get_shard_lengths(self, size: int) -> list[int]:
        return [len(self.get_shard_range(size, rank)) for rank in range(self.count)]

    def get_local_shard(self, full_tensor: Tensor, dim: int) -> Tensor:
        shard = self.get_shard_range(full_tensor.shape[dim])
        return full_tensor.narrow(dim, shard.start, len(shard))

    def pad_shard(self, local: Tensor, dim: int, size: int) -> Tensor:
        """The local shard at its offset in a zero tensor of length `size` along `dim`."""
        shard = self.get_shard_range(size)
        return functional.pad(local, [0, 0] * (local.dim() - 1 - dim) + [shard.start, size - shard.stop])

    def all_gather(self, local: Tensor, dim: int, size: int) -> Tensor:
        return self._exchange_blocks([local] * self.count, dim, size)

    def all_to_all(self, local: Tensor, old: int, new: int, size: int) -> Tensor:
        return self._exchange_blocks(local.split(self.get_shard_lengths(size), new), old, size)

    def all_reduce(self, part: Tensor) -> Tensor:
        return _AllReduce.apply(self, part)

    def all_reduce_max(self, local_max: Tensor, ties: Tensor) -> Tensor:
        """The largest of all maxima, with the gradient divided among all ties. No ties mean no candidates."""
        value = local_max.detach()
        largest = torch.where((ties > 0) & ~value.isnan(), value, -math.inf)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        # A collective's maximum may drop a NaN, but its sum keeps it.
        local = torch.where(value.isnan(), value, torch.where(value == largest, ties.detach(), 0))
        total = self.all_reduce(local)
        has_ties = total > 0
        return _ReplicatedResult.apply(
            self, local_max, torch.where(has_ties, largest, total), torch.where(has_ties, local / total, 0)
        )

    def copy_to_parallel_region(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Replicated tensors of one dtype, whose gradients are summed in one all-reduce."""
        return _CopyToParallelRegion.apply(self, *tensors)

    def leave_parallel_region(self, tensor: Tensor) -> Tensor:
        return _LeaveParallelRegion.apply(self, tensor)

    def _exchange_blocks(self, blocks: Sequence[Tensor], dim: int, size: int) -> Tensor:
        """Send each process its block, and concatenate the received blocks along `dim`."""
        shape = blocks[self.rank].shape
        shapes = [(*shape[:dim], length, *shape[dim + 1 :]) for length in self.get_shard_lengths(size)]
        return torch.cat(_Exchange.apply(self, shapes, *blocks), dim)


class _Exchange(torch.autograd.Function):
    """An all-to-all of blocks of any shapes, unlike gloo's all-gather. The local block is not sent."""

    @staticmethod
    def forward(ctx: Any, processes: ProcessGroupOps, shapes: Shapes, *blocks: Tensor) -> Any:
        ctx.processes, ctx.shapes = processes, [block.shape for block in blocks]
        rank, local_block = processes.rank, blocks[processes.rank]
        sent, received = (
            [0 if other == rank else math.prod(shape) for other, shape in enumerate(side)]
            for side in (ctx.shapes, shapes)
        )
        outgoing, incoming = local_block.new_empty(sum(sent)), local_block.new_empty(sum(received))
        for other, (piece, block) in enumerate(zip(outgoing.split(sent), blocks, strict=True)):
            if other != rank:
                piece.view(block.shape).copy_(block)
        dist.all_to_all_single(incoming, outgoing, received, sent, processes.group)
        pieces = enumerate(zip(incoming.split(received), shapes, strict=True))
        return tuple(local_block if other == rank else piece.view(shape) for other, (piece, shape) in pieces)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return None, None, *_Exchange.apply(ctx.processes, ctx.shapes, *cotangents)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: ProcessGroupOps, part: Tensor) -> Tensor:
        ctx.processes = processes
        summed = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed, group=processes.group)
        return summed

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, ctx.processes.all_reduce(cotangent)


class _ReplicatedResult(torch.autograd.Function):
    """A replicated result, of whose gradient this process's operand gets a fraction."""

    @staticmethod
    def forward(
        ctx: Any, processes: ProcessGroupOps, operand: Tensor, result: Tensor, fraction: Tensor
    ) -> Tensor:
        ctx.processes = processes
        ctx.save_for_backward(fraction)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, ctx.processes.all_reduce(cotangent) * ctx.saved_tensors[0], None, None


class _CopyToParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: ProcessGroupOps, *tensors: Tensor) -> Any:
        ctx.processes = processes
        ctx.set_materialize_grads(False)  # an unused parameter keeps having no gradient
        return tensors

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        flat = ctx.processes.leave_parallel_region(
            ctx.processes.all_reduce(torch.cat([part.flatten() for part in given]))
        )
        sums = map(Tensor.view_as, flat.split([part.numel() for part in given]), given)
        return None, *(None if cotangent is None else next(sums) for cotangent in cotangents)


class _LeaveParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: ProcessGroupOps, tensor: Tensor) -> Tensor:
        ctx.processes = processes
        return tensor.clone()  # not a view, so that the user may change it in place

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, ctx.processes.copy_to_parallel_region([cotangent])[0] / ctx.processes.count
