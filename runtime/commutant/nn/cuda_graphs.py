"""Capturing a training step as a CUDA graph, and replaying it on new batches."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from commutant.execution.sparse.prepared import PreparedGraph
from commutant.execution.torch_compat import tree_flatten, tree_map_only, tree_unflatten
from commutant.nn.base import CompiledModuleBase

MAX_CAPTURES = 32  # the least recently used one is freed


def capture(
    step: Callable[..., Any], model: CompiledModuleBase, optimizer: torch.optim.Optimizer | None = None
) -> Callable[..., Any]:
    """`step` as a function that replays a CUDA graph. With `model` on another device, it calls `step`.

    `step` takes tensors, graphs and hashable values, runs `model` and `optimizer`, and returns tensors. It
    must not read a tensor's values on the host. Each call clears the gradients and moves the arguments to the
    model's device. A `Data` or `Batch` becomes a `PreparedGraph`, which is padded so that batches of many
    sizes share one capture. Other shapes, the model's mode and the optimizer's numeric options each select a
    capture: the first call with them runs eagerly, and the second is captured.
    """
    if not isinstance(model, CompiledModuleBase):
        raise TypeError(f"capture takes a model from commutant.compile, not a {type(model).__name__}")
    return _CapturedStep(step, model, optimizer)


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    outputs: Any
    gradients: list[torch.Tensor | None]


class _CapturedStep:
    def __init__(
        self, step: Callable[..., Any], model: CompiledModuleBase, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self._step, self._model, self._optimizer = step, model, optimizer
        optimized = (p for group in optimizer.param_groups for p in group["params"]) if optimizer else ()
        self._parameters = list(dict.fromkeys([*model.parameters(), *optimized]))
        self._padders: dict[bool, Callable[[PreparedGraph], PreparedGraph]] = {}
        self._captures: OrderedDict[Hashable, _Capture | None] = OrderedDict()
        self._stream: torch.cuda.Stream | None = None
        self._pool: Any = None
        self._modules, self._optimizer_state = list(model.modules()), optimizer and optimizer.state

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        leaves, structure = tree_flatten((arguments, keywords), is_leaf=_is_graph)
        leaves = [
            self._model.prepare(x) if _is_graph(x) and type(x) is not PreparedGraph else x for x in leaves
        ]
        device = self._parameters[0].device if self._parameters else torch.get_default_device()
        if device.type != "cuda":
            return self._run_eagerly(tree_unflatten([_move_leaf(x, device) for x in leaves], structure))
        with torch.cuda.device(device):
            return self._run_on_gpu([self._pad(x) for x in leaves], structure, device)

    def _run_eagerly(self, call: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
        for parameter in self._parameters:
            parameter.grad = None
        return tree_map_only(torch.Tensor, torch.Tensor.detach, self._step(*call[0], **call[1]))

    def _pad(self, leaf: Any) -> Any:
        sparse = self._model._plan.sparse
        if not isinstance(leaf, PreparedGraph) or not sparse or not self._uses_kernels():
            return leaf
        weighted = leaf._origin.weighted
        if weighted not in self._padders:
            self._padders[weighted] = sparse.create_padder(weighted)
        return self._padders[weighted](leaf)

    def _uses_kernels(self) -> bool:
        return (
            self._model._get_mode(self._parameters[0] if self._parameters else torch.empty(0), {}).backend
            == "triton"
        )

    def _get_key(self, leaves: list[Any], structure: Hashable) -> Hashable:
        """Everything that a capture holds as a constant, except the addresses of the optimizer's state."""
        groups = self._optimizer.param_groups if self._optimizer else []
        options = [(k, _describe_option(v)) for g in groups for k, v in g.items() if k != "params"]
        weights = [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters]
        modes = (
            *[module.training for module in self._modules],
            self._model.backend,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.backends.cuda.matmul.fp32_precision,
            torch.are_deterministic_algorithms_enabled(),
        )
        return (structure, *map(_describe_leaf, leaves), *options, *weights, modes)

    def _run_on_gpu(self, leaves: list[Any], structure: Any, device: torch.device) -> Any:
        if self._optimizer and self._optimizer.state is not self._optimizer_state:
            # `load_state_dict` has freed the tensors whose addresses the captures hold.
            self._optimizer_state = self._optimizer.state
            self._captures.clear()
        key = self._get_key(leaves, structure)
        if key not in self._captures:
            # If this raises, the next call warms up again: a capture must not initialize optimizer state.
            outputs = self._warm_up(tree_unflatten([_move_leaf(x, device) for x in leaves], structure))
            self._captures[key] = None
            if len(self._captures) > MAX_CAPTURES:
                self._captures.popitem(last=False)
            return outputs
        self._captures.move_to_end(key)
        captured = self._captures[key] = self._captures[key] or self._capture(leaves, structure, device)
        for static, tensor in zip(captured.inputs, _list_tensors(leaves), strict=True):
            # The caller may overwrite its own pinned memory while an asynchronous copy still reads it.
            staged = tensor if tensor.is_cuda else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            static.copy_(staged, non_blocking=True)
        captured.graph.replay()
        for parameter, gradient in zip(self._parameters, captured.gradients, strict=True):
            parameter.grad = gradient
        return tree_map_only(torch.Tensor, torch.Tensor.clone, captured.outputs)

    def _warm_up(self, call: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
        """Build the kernels and the optimizer's state, on the stream of later captures."""
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._run_eagerly(call)
        finally:
            self._stream.synchronize()

    def _capture(self, leaves: list[Any], structure: Any, device: torch.device) -> _Capture:
        static = [_move_leaf(x, device, copy=True) for x in leaves]
        # Captures share their memory: outputs are cloned, and gradients are valid until the next call.
        graph = torch.cuda.CUDAGraph()
        has_live_pool = any(self._captures.values())
        self._pool = self._pool if has_live_pool else torch.cuda.graph_pool_handle()
        torch.clear_autocast_cache()  # or the capture would read weight copies that it does not own
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = self._run_eagerly(tree_unflatten(static, structure))
        return _Capture(graph, _list_tensors(static), outputs, [p.grad for p in self._parameters])


def _is_graph(value: Any) -> bool:
    return isinstance(value, PreparedGraph) or (not torch.is_tensor(value) and hasattr(value, "edge_index"))


def _move_leaf(leaf: Any, device: torch.device, copy: bool = False) -> Any:
    def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(device, copy=copy)

    if isinstance(leaf, PreparedGraph):
        return leaf._map_tensors(move_tensor)
    return move_tensor(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _list_tensors(leaves: list[Any]) -> list[torch.Tensor]:
    tensors: list[Any] = []
    for leaf in leaves:
        is_graph = isinstance(leaf, PreparedGraph)
        tensors += [leaf._storage, *leaf._get_unpacked_fields().values()] if is_graph else [leaf]
    return [tensor.detach() for tensor in tensors if isinstance(tensor, torch.Tensor)]


def _describe_option(option: Any) -> Hashable:
    """A capture reads a CUDA tensor through its address, and holds any other value as a constant."""
    if not isinstance(option, torch.Tensor):
        return repr(option)
    return option.data_ptr() if option.is_cuda else repr(option.tolist())


def _describe_leaf(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, PreparedGraph):
        fields = [
            (name, _describe_leaf(x) if torch.is_tensor(x) else repr(x)) for name, x in leaf._fields.items()
        ]
        return (*leaf._layout, *leaf._extents.items(), *fields, leaf._origin)
    return (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else (type(leaf), leaf)
