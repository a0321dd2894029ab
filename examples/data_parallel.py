"""Data parallelism for the training examples. Without `torchrun`, none of this has any effect.

    torchrun --standalone --nproc-per-node 2 examples/shortest_paths.py

The processes split each batch, so a step is the one that a single process would take.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

import torch
import torch.distributed as dist
from torch import Tensor, nn


@contextmanager
def use_process_group(device: str = "cpu") -> Iterator[None]:
    """Initialize the process group, with one GPU per rank. Within this context, only rank 0 prints."""
    with ExitStack() as stack:
        if "LOCAL_RANK" in os.environ and not dist.is_initialized():
            if device == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        if not is_rank_zero():
            null_stream = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(null_stream))
            stack.enter_context(redirect_stderr(null_stream))
        yield


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_rank_zero() -> bool:
    return get_world_size() == 1 or dist.get_rank() == 0


def wrap_in_ddp(model: nn.Module) -> nn.Module:
    """The module to call in training. It averages the gradients over the processes."""
    return nn.parallel.DistributedDataParallel(model) if get_world_size() > 1 else model


def get_local_shard(batch: Tensor) -> tuple[Tensor, float]:
    """Return this rank's shard of rank 0's `batch` of indices, and the weight of the shard's mean loss."""
    if get_world_size() == 1:
        return batch, 1.0
    batch = batch.clone()
    dist.broadcast(batch, 0)
    shard = batch[dist.get_rank() :: get_world_size()]
    # A rank with an empty shard must still run the step, so it gets one index with weight 0.
    return shard if len(shard) else batch[:1], len(shard) * get_world_size() / len(batch)


def all_reduce_mean(value: float) -> float:
    if get_world_size() == 1:
        return value
    summed = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(summed)
    return summed.item() / get_world_size()


def broadcast_from_rank_zero[Value](value: Value) -> Value:
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values, 0)
    return values[0]
