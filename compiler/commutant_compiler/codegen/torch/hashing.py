"""A `Bernoulli` node as PyTorch calls."""

from __future__ import annotations

from commutant_compiler.codegen.hashing import FINAL_SHIFT, MIX_ROUNDS, compute_threshold
from commutant_compiler.codegen.text import Source, join_with_commas
from commutant_compiler.codegen.torch.values import TensorCode, format_extent
from commutant_compiler.ir.nodes import Bernoulli


def emit_bernoulli(source: Source, expr: Bernoulli) -> TensorCode:
    """The row and column keys are mixed together, in int64."""
    seed = expr.seed.tensor.name
    *row_shape, column_count = map(format_extent, expr.dims)
    row_count = source.assign(" * ".join(row_shape))
    rows = f"torch.arange({row_count}, device=like.device) + ({seed} & 0xFFFFFFFF)"
    columns = f"torch.arange({column_count}, device=like.device) + ({seed} >> 32)"
    keys = source.assign(f"torch.cat([{columns}, {rows}]) & 0xFFFFFFFF")
    for shift, multiplier in MIX_ROUNDS:
        source.line(f"{keys} = ({keys} ^ ({keys} >> {shift})) * {multiplier:#x} & 0xFFFFFFFF")
    source.line(f"{keys} = ({keys} ^ ({keys} >> {FINAL_SHIFT})).int()")
    hashed = (
        f"{keys}[{column_count}:].view({join_with_commas([*row_shape, 1])}) * ({keys}[:{column_count}] | 1)"
    )
    mask = source.assign(f"({hashed} < {compute_threshold(expr.probability)}).to(like.dtype)")
    return TensorCode.at(mask, expr.subscripts, frozenset([seed]))
