"""Rank statistics of tables [batch, rows, columns]. No shape depends on the data."""

from __future__ import annotations

import torch
from torch import Tensor


def sort_columns(values: Tensor, present: Tensor | None, sets: Tensor | None) -> Tensor:
    """Codes [batch, rows, columns, 4]. `present` marks the entries to count, and `sets` the graphs."""

    def find_runs(*keys: Tensor) -> tuple[Tensor, Tensor]:
        """Where each entry's run of equal keys starts and stops."""
        new = torch.stack([key != key.roll(1, -1) for key in keys]).any(0)
        runs = (new & (torch.arange(new.shape[-1], device=new.device) > 0)).cumsum(-1)
        lengths = torch.zeros_like(runs).scatter_add(-1, runs, torch.ones_like(runs))
        stops = lengths.cumsum(-1).gather(-1, runs)
        return stops - lengths.gather(-1, runs), stops

    values = values.detach().transpose(1, 2).contiguous()
    if values.dtype == torch.uint64:
        values = values.view(torch.int64) ^ -(2**63)
    elif not values.is_floating_point():
        values = values.long()
    absent = values != values if present is None else (values != values) | ~present.transpose(1, 2)
    blocks = absent.long() if sets is None else absent + 2 * sets
    if torch.compiler.is_exporting():  # ONNX has no stable sort, and does not order NaN
        order, positions = values.masked_fill(absent, 0).argsort(-1), torch.ones_like(blocks).cumsum(-1)
        order = order.gather(-1, (blocks.gather(-1, order) * order.shape[-1] + positions).argsort(-1))
    else:
        order = values.argsort(dim=-1, stable=True)
        if present is not None or sets is not None:
            order = order.gather(-1, blocks.gather(-1, order).argsort(dim=-1, stable=True))
    blocks = blocks.gather(-1, order)
    (first, last), (start, stop) = find_runs(blocks), find_runs(blocks, values.gather(-1, order))
    counts = [order.scatter(-1, order, count) for count in (start - first, stop - start, last - stop)]
    return torch.stack([order, *[torch.where(absent, 0, count) for count in counts]], -1).transpose(1, 2)


def column_shares(
    codes: Tensor, categorical: Tensor, spans: list[tuple[int, int]], dtype: torch.dtype
) -> Tensor:
    """[batch, rows, columns, spans]: for each span of slots, the fraction of the column that they count."""
    sum_dtype = torch.promote_types(dtype, torch.float32)
    unordered = categorical[:, None, :, None] & (torch.arange(4, device=codes.device) != 2)
    counts = torch.where(unordered, 0, codes)
    counts = torch.stack([counts[..., start:stop].sum(-1) for start, stop in spans], -1)
    return (counts.to(sum_dtype) / codes[..., 1:].sum(-1, keepdim=True).clamp(min=1).to(sum_dtype)).to(dtype)


def pair_frequencies(
    codes: Tensor, categorical: Tensor, sets: Tensor | None, conditional: list[bool], dtype: torch.dtype
) -> Tensor:
    """[batch, rows, columns, columns, conditional]. An event is a range of its sorted column."""
    (batch, rows, columns, _), device = codes.shape, codes.device
    traced = torch.compiler.is_compiling()
    bits = 31 if traced else rows.bit_length()
    if traced:
        is_static_true = torch.fx.experimental.symbolic_shapes.statically_known_true
        bits = min([bits, *[bit for bit in range(bits) if is_static_true(rows < 2**bit)]])

    def count_prefixes(flags: Tensor) -> Tensor:
        return torch.nn.functional.pad(flags.cumsum(-1), (1, 0))

    def count_smaller(values: Tensor, starts: Tensor, stops: Tensor, bounds: Tensor) -> Tensor:
        """How many of values[start:stop] are below each bound. Each round splits them by one bit."""
        count, positions = torch.zeros_like(bounds), torch.arange(rows, device=device)
        for bit in range(bits - 1, -1, -1):
            high, is_bound_high = (values & 2**bit) != 0, (bounds & 2**bit) != 0
            zeros = count_prefixes(~high)
            left, right, lows = zeros.gather(-1, starts), zeros.gather(-1, stops), zeros[..., -1:]
            count = count + is_bound_high * (right - left)
            starts = torch.where(is_bound_high, lows + starts - left, left)
            stops = torch.where(is_bound_high, lows + stops - right, right)
            zeros_before = zeros[..., :-1]
            values = values.scatter(
                -1, torch.where(high, lows + positions - zeros_before, zeros_before), values
            )
        return count

    order, below, equal, above = codes.permute(3, 0, 2, 1).contiguous().unbind()
    first = 0 if sets is None else torch.searchsorted(sets.sort().values, sets.contiguous())
    low, high, present = below * categorical.unsqueeze(-1), below + equal, equal > 0
    values, sum_dtype, parts = (
        torch.where(present, below, rows),
        torch.promote_types(dtype, torch.float32),
        [],
    )
    pairs = torch.arange(columns * columns, device=device)
    for chunk in [pairs] if traced else pairs.split(2**20 // max(batch * rows, 1) + 1):
        i, j = chunk // columns, chunk % columns
        # Column i, in the order of column j.
        reordered, starts, stops = values[:, i].gather(-1, order[:, j]), first + low[:, j], first + high[:, j]
        bounds = torch.cat([high[:, i], low[:, i]], -1)
        counts = count_smaller(reordered, starts.repeat(1, 1, 2), stops.repeat(1, 1, 2), bounds)
        both, valid_counts = (
            counts.narrow(-1, 0, rows) - counts.narrow(-1, rows, rows),
            count_prefixes(reordered < rows),
        )
        full_range = torch.zeros_like(starts) + first, stops + above[:, j]
        ranges = [(starts, stops) if given else full_range for given in conditional]
        totals = torch.stack(
            [valid_counts.gather(-1, stop) - valid_counts.gather(-1, start) for start, stop in ranges], -1
        )
        parts.append(
            (both.unsqueeze(-1).to(sum_dtype) / totals.clamp(min=1).to(sum_dtype)).to(dtype).transpose(1, 2)
        )
    return torch.cat(parts, 2).reshape(batch, rows, columns, columns, len(conditional))
