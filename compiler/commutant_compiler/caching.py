"""Memoization whose results are freed together with the object that they were computed from.

A global cache would retain the orbit tables, constants and kernels of every model that was ever built.
Two threads may both compute a missing result, but both return the one that was stored first.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, cast

GLOBAL_CACHE_SIZE = 1024


class _ResultCache(dict[Hashable, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner starts with an empty cache."""
        return type(self), ()


def cache_on_owner[F: Callable[..., Any]](get_owner: Callable[[Any], object]) -> Callable[[F], F]:
    """Store a function's results in `get_owner(first_argument)`, or in an LRU cache if that is None."""

    def decorate(function: F) -> F:
        call_with_global_cache = lru_cache(GLOBAL_CACHE_SIZE)(function)

        @wraps(function)
        def call_with_cache(first: Any, /, *arguments: Any, **keywords: Any) -> Any:
            owner = get_owner(first)
            if owner is None:
                return call_with_global_cache(first, *arguments, **keywords)
            results = vars(owner).setdefault("_result_cache", _ResultCache())
            key = (function, None if owner is first else first, arguments, *keywords.items())
            if key not in results:
                results.setdefault(key, function(first, *arguments, **keywords))
            return results[key]

        call_with_cache.cache_clear = call_with_global_cache.cache_clear  # type: ignore[attr-defined]
        return cast(F, call_with_cache)

    return decorate


def cache_on_instance[F: Callable[..., Any]](function: F) -> F:
    """Store a function's results in its first argument."""
    return cache_on_owner(lambda instance: instance)(function)
