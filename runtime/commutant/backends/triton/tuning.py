"""Autotuning: times a program's Triton configs, and caches the fastest on disk."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from commutant import cache
from commutant_compiler.codegen.triton.interface import KernelConfig
from commutant_compiler.schedule.gpu.tiles import TILINGS

# A config must be faster by more than the timing noise.
MAX_TIME_RATIO = 0.97
# The tilings to try instead of the default for the shape. Small launches are not tuned.
ALTERNATIVES = {"large": ("medium", "wide"), "medium": ("large",)}


def select_fastest_config(
    initial_configs: Sequence[KernelConfig], measure_seconds: Callable[[KernelConfig], float]
) -> KernelConfig:
    """The best of `initial_configs`, improved one launch at a time. Ties go to the first."""
    best, best_seconds = initial_configs[0], measure_seconds(initial_configs[0])

    def iterate_candidates() -> Iterator[KernelConfig]:
        yield from initial_configs[1:]
        for launch, tiling in enumerate(best.tilings):
            for other in ALTERNATIVES.get(tiling, ()):
                yield replace(best, tilings=(*best.tilings[:launch], other, *best.tilings[launch + 1 :]))

    for candidate in iterate_candidates():
        elapsed = measure_seconds(candidate)
        if elapsed < MAX_TIME_RATIO * best_seconds:
            best, best_seconds = candidate, elapsed
    return best


def get_tuned_config(
    key: str, initial_configs: Sequence[KernelConfig], measure_seconds: Callable[[KernelConfig], float] | None
) -> KernelConfig | None:
    """The config stored under `key`. If there is none it is measured, unless there is no timer."""
    path = cache.get_cache_directory() / f"tuning_{cache.compute_digest(key)}.json"
    try:
        stored = json.loads(cache.read_entry(path))
        config = KernelConfig(stored["fourier"], tuple(stored["tilings"]))
        if any(_is_variant(config, initial) for initial in initial_configs):
            return config
    except (ValueError, KeyError, TypeError):
        pass  # a missing or corrupt entry is measured again
    if measure_seconds is None:
        return None
    config = select_fastest_config(initial_configs, measure_seconds)
    cache.write_entry(path, json.dumps({"fourier": config.fourier, "tilings": config.tilings}).encode())
    return config


def _is_variant(config: KernelConfig, initial: KernelConfig) -> bool:
    same_launches = config.fourier is initial.fourier and len(config.tilings) == len(initial.tilings)
    return same_launches and all(tiling in TILINGS for tiling in config.tilings)
