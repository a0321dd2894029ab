"""PyTorch source for the external calls of `lowering.rank_statistics`.

Each calls a kernel on tables [batch, rows, columns]. No shape in a kernel depends on the data.
"""

from __future__ import annotations

from collections.abc import Callable

from commutant_compiler.codegen.text import join_with_commas
from commutant_compiler.codegen.torch.values import TensorCode, format_extent, format_shape
from commutant_compiler.ir.nodes import ExternCall, Tensor


def _format_graph_ids(graphs: list[Tensor]) -> str:
    return f"{graphs[0].name}[1]" if graphs else "None"


def _emit_sort(result: Tensor, operands: list[Tensor], options: tuple[int, ...]) -> str:
    table, *graphs = operands
    masks = [TensorCode(f"valid_{i.dim.name}", (*i.bounded_by, i)) for i in table.indices if i.dim.ragged]
    valid_mask = " & ".join(mask.align(table.indices) for mask in masks)
    present = f"({valid_mask}).expand({format_shape(table.dims)}).flatten(2)" if masks else "None"
    return f"sort_columns({table.name}.flatten(2), {present}, {_format_graph_ids(graphs)})"


def _emit_endpoint_sort(result: Tensor, operands: list[Tensor], options: tuple[int, ...]) -> str:
    codes, rows, *graphs = operands
    ends = f"{rows.name}[1:3].T"
    values, present = f"{codes.name}[..., 1][:, {ends}]", f"({codes.name}[..., 2] > 0)[:, {ends}]"
    return f"sort_columns({values}.flatten(2), {present}.flatten(2), {_format_graph_ids(graphs)})"


def _format_categorical_mask(codes: Tensor, kinds: list[Tensor], kind: int) -> str:
    """Whether each column is categorical, as [batch, columns]. Both ends of an edge are alike."""
    columns = (codes.dims[0], *codes.dims[2:-1])
    if kind >= 0:
        return f"like.new_full({format_shape(columns)}, {kind}, dtype=torch.bool).flatten(1)"
    ends = ".unsqueeze(1)" * (len(columns) - len(kinds[0].dims) - 1)
    return f"({kinds[0].name} != 0){ends}.unsqueeze(-1).expand({format_shape(columns)}).flatten(1)"


def _emit_rank_fractions(result: Tensor, operands: list[Tensor], options: tuple[int, ...]) -> str:
    (codes, *kinds), (kind, *slots) = operands, options
    categorical, spans = (
        _format_categorical_mask(codes, kinds, kind),
        list(zip(slots[::2], slots[1::2], strict=True)),
    )
    return f"column_shares({codes.name}.flatten(2, -2), {categorical}, {spans}, like.dtype)"


def _emit_pair_frequencies(result: Tensor, operands: list[Tensor], options: tuple[int, ...]) -> str:
    """The kernel gives (axes, channel) of one column and then of the other. A result has its axes first."""
    (codes, *others), (kind, *conditional) = operands, options
    kinds, graphs = others[: kind < 0], others[kind < 0 :]
    categorical = _format_categorical_mask(codes, kinds, kind)
    table = f"{codes.name}.flatten(2, -2), {categorical}, {_format_graph_ids(graphs)}"
    call = f"pair_frequencies({table}, {list(map(bool, conditional))}, like.dtype)"
    column = codes.dims[2:-1]
    shape = join_with_commas([*map(format_extent, (*codes.dims[:2], *column, *column)), len(conditional)])
    return f"{call}.reshape([{shape}]).movedim({1 + len(column)}, -3)"


RANK_EMITTERS: dict[str, Callable[[Tensor, list[Tensor], tuple[int, ...]], str]] = {
    "sort": _emit_sort,
    "sort_ends": _emit_endpoint_sort,
    "shares": _emit_rank_fractions,
    "pairs": _emit_pair_frequencies,
}


def emit_rank_operation(operation: ExternCall, result: Tensor) -> str:
    call = RANK_EMITTERS[operation.operation]
    operands = [load.tensor for load in operation.operands[1:]]
    return f"{call(result, operands, operation.options)}.reshape({format_shape(result.dims)})"
