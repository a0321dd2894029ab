"""Size limits of a spec."""

from __future__ import annotations

from commutant_compiler.errors import SpecError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_AXES = 32
MAX_LAYERS = 10_000
MAX_JOINED = 128  # the maximum input count of a compiled layer
MAX_CHANNELS = 2**20
MAX_CATEGORIES = 2**31
MAX_PARAMETERS = 2**34


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise SpecError(
            f"the nesting is {depth} levels deep or more, past the limit of {MAX_DEPTH}",
            "Move the inner layers into `blocks`.",
        )


def check_values(count: int) -> None:
    if count > MAX_VALUES:
        raise SpecError(
            f"the spec expands to {count:,} values or more, past the limit of {MAX_VALUES:,}",
            "Use `repeat` and `blocks` instead of nested aliases, and put large graphs in files.",
        )
