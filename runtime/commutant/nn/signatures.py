"""Giving `forward` the parameters of one spec.

torch.export matches dynamic shapes and names to `inspect.signature(model.forward)`, and fails on `**named`.
Dynamo needs `forward` to be a plain function of the class, so each list of parameters gets a subclass.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable
from functools import lru_cache, update_wrapper
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any

Names = tuple[str, ...]


def copy_with_signature(forward: Any, positional: Names, keywords: Names) -> Callable[..., Any]:
    """A copy of the function, which still checks its arguments itself."""
    copy: Any = update_wrapper(FunctionType(forward.__code__, forward.__globals__), forward)
    copy.__kwdefaults__ = forward.__kwdefaults__
    copy.__signature__ = Signature(
        [
            Parameter("self", Parameter.POSITIONAL_OR_KEYWORD),
            *(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in positional),
            *(Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in keywords),
        ]
    )
    return copy


@lru_cache(maxsize=256)
def get_class_with_signature(base: Any, positional: Names, keywords: Names) -> type:
    """A subclass of `base` whose `forward` has these parameters, or `base` if a name is no identifier."""
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in (*positional, *keywords)):
        return base

    def reduce(self: Any, protocol: int) -> Any:
        """No module holds this class, so a pickle records how to create it."""
        if type(self) is not subclass:
            return base.__reduce_ex__(self, protocol)
        return _create_instance, (base, positional, keywords), self.__getstate__()

    members = {"forward": copy_with_signature(base.forward, positional, keywords), "__reduce_ex__": reduce}
    subclass = type(
        base.__name__, (base,), members | {"__module__": base.__module__, "__doc__": base.__doc__}
    )
    return subclass


def _create_instance(base: type, positional: Names, keywords: Names) -> Any:
    return object.__new__(get_class_with_signature(base, positional, keywords))
