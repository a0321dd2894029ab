"""Marking the fused reductions that can run in cache-sized blocks, on vectors along their channels."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from commutant_compiler.ir.algebra import create_fresh_indices, rename_subscripts
from commutant_compiler.ir.fused_reductions import is_fused_reduction, select_dynamic_indices
from commutant_compiler.ir.kernels import Kernel, Store
from commutant_compiler.ir.nodes import BATCH_INDEX, Call, DimKind, Index, Load, Max, Reduce, Size, Sum, Where
from commutant_compiler.ir.printing import format_assignment

# A vector holds entire heads, or all the channels if they are summed.
MAX_GROUP_CHANNELS = 128


def block_fused_reductions(kernels: list[Kernel]) -> list[Kernel]:
    """Takes kernels whose sums are hoisted, and not yet merged."""
    writers = Counter(store.target.tensor for kernel in kernels for store in kernel.stores)
    return [_block_kernel(kernel, writers[kernel.writes[0]] == 1) for kernel in kernels]


def _block_kernel(kernel: Kernel, is_only_writer: bool) -> Kernel:
    if len(kernel.stores) > 1 or kernel.ascending:
        return kernel
    (store,), domain = kernel.stores, kernel.domain
    if isinstance(store.value, Max) and len(store.value.indices) == 1:
        domain += store.value.indices
        store = Store(store.target, store.value.body, largest=True)
    reduced = tuple(index for index in domain if index not in store.target.free)
    if not is_fused_reduction(Sum(reduced, store.value)) or not _is_regular(domain, store):
        return kernel

    nodes = list(store.value.walk())
    spanning = (n for n in nodes if isinstance(n, Call) and n.free >= set(domain[1:]))
    exponential = next((node for node in spanning if node.function == "exp"), None)
    if exponential is None or store.largest:
        store = replace(store, accumulate=store.accumulate and not (is_only_writer and len(reduced) == 1))
        return Kernel(domain, (store,), blocked=format_assignment(store.target, "=", store.value))
    # Kernels with the same exponentials must name their axes alike, to be merged and share them.
    uses = (
        s for node in exponential.walk() if isinstance(node, Load) for s in node.subscripts if s in domain
    )
    order = [index for index in dict.fromkeys((BATCH_INDEX, *uses)) if isinstance(index, Index)]
    renaming = create_fresh_indices(order, set(), {})
    renamed = tuple(index for index in rename_subscripts(order, renaming) if isinstance(index, Index))
    lanes = sorted({i.dim.size or 0 for node in nodes for i in node.free if i.dim.kind == DimKind.CHANNEL})
    shared = f"over {', '.join(tensor.name for tensor in exponential.reads)} with {lanes} channels"
    return Kernel(renamed, (store.renamed(renaming),), blocked=shared)


def _is_regular(domain: tuple[Index, ...], store: Store) -> bool:
    """Whether its indices are independent axes, and at most a head and a channel, which comes last."""
    nodes = [store.target, *store.value.walk()]
    fixed = {index for node in nodes for index in node.free} - set(domain)
    channels = {index for index in fixed if index.dim.kind == DimKind.CHANNEL}
    heads = fixed - channels
    sums = [node for node in nodes if isinstance(node, Reduce)]
    widths = {index.dim.extent({}) for index in channels}
    return (
        domain[0] == BATCH_INDEX
        and select_dynamic_indices(domain) == set(domain[1:])
        and BATCH_INDEX in store.target.free
        and not any(index.owner for index in (*domain, *(n.index for n in nodes if isinstance(n, Size))))
        and not any(isinstance(node, Where) for node in nodes)
        and len(widths) == 1
        and len(heads) <= 1
        and all(head.dim.kind == DimKind.STACK and head in store.target.free for head in heads)
        and all(len(node.free & channels) <= 1 for node in nodes)
        and all(isinstance(n, Sum) and set(n.indices) <= channels and not n.free & channels for n in sums)
        and all(channels.isdisjoint(node.subscripts[:-1]) for node in nodes if isinstance(node, Load))
        and (max(widths) <= MAX_GROUP_CHANNELS or not (heads or sums))
    )
