"""A lower bound on the time of a layer computed as pool, mix and broadcast, without rewrites."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import torch

from benchmarks.baselines.handwritten import mix
from benchmarks.cases import Case
from commutant.benchmark.timing import measure_median_seconds
from commutant_compiler.basis.partitions import PartitionBasis
from commutant_compiler.types.groups import Axes

# The side of the matrices, and the bytes of a copy that exceeds every cache.
_PROBES = {"cpu": (1536, 2**28), "cuda": (8192, 2**30)}


@dataclass(frozen=True)
class Roofline:
    product_rates: dict[str, float]  # FLOP/s by PyTorch operator; the bound uses the highest
    bytes_per_second: float  # read plus written

    def compute_min_seconds(self, case: Case, basis: PartitionBasis, itemsize: int, backward: bool) -> float:
        """Return the time of the matrix products or of the minimum memory traffic, whichever is longer."""
        flops = (
            2
            * case.channels**2
            * sum(level.size * _count_valid_rows(case, level.axes) for level in basis.levels)
        )
        row_count = _count_valid_rows(case, basis.in_axes) + _count_padded_rows(case, basis.out_axes)
        if backward:
            flops *= 3
            row_count += _count_valid_rows(case, basis.out_axes) + _count_padded_rows(case, basis.in_axes)
            # The weight's gradient needs the largest pools again: the input, if it is mixed unpooled.
            row_count += _count_valid_rows(case, basis.levels[0].axes) * len(basis.levels[0].pools)
        return max(
            flops / max(self.product_rates.values()),
            row_count * case.channels * itemsize / self.bytes_per_second,
        )


@cache
def measure_roofline(device: torch.device, dtype: torch.dtype) -> Roofline:
    side, size = _PROBES[device.type]
    left, right, product = torch.randn(3, side, side, device=device, dtype=dtype)
    source, target = torch.ones(2, size // 4, device=device)
    calls = {"mm": lambda: torch.mm(left, right, out=product), "copy": lambda: target.copy_(source)}
    if device.type == "cpu":
        calls["convolution"] = lambda: mix(left[None], right[..., None, None])
    times = measure_median_seconds(calls, device, seconds=0.5)
    bandwidth = 2 * size / times.pop("copy")
    return Roofline({name: 2 * side**3 / seconds for name, seconds in times.items()}, bandwidth)


def _count_padded_rows(case: Case, axes: Axes) -> int:
    return case.batch * math.prod(case.get_lengths(axes))


def _count_valid_rows(case: Case, axes: Axes) -> int:
    return sum(n ** axes.count("n") * case.r ** axes.count("r") for n in case.draw_sizes())
