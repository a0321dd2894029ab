"""PyTorch source for scans, and for the masks of `lowering.comparisons`. No shape depends on the data."""

from __future__ import annotations

from commutant_compiler.codegen.text import Source, join_with_commas
from commutant_compiler.codegen.torch.values import TensorCode, format_extent, format_shape
from commutant_compiler.ir.nodes import BATCH, Dim, ExternCall, Statement, Tensor
from commutant_compiler.ir.scans import get_scan_layout

MASKS = ("smaller", "tied", "present", "ones")


def _format_numel(dims: tuple[Dim, ...]) -> str:
    return " * ".join(map(format_extent, dims)) or "1"


def _format_arange(dim: Dim) -> str:
    return f"torch.arange({format_extent(dim)}, device=like.device)"


def emit_scan(source: Source, statement: Statement) -> str:
    """Prefix, suffix and segment sums in float64. None is a difference, in which a large row would cancel."""
    layout, assign = get_scan_layout(statement), source.assign
    axis, rows = layout.axis, "[:, None, :, None, None]"
    lines = [
        format_extent(BATCH),
        _format_numel(layout.outer),
        format_extent(axis),
        _format_numel(layout.inner),
    ]
    shape = assign(f"[{join_with_commas([*lines, layout.width])}]")
    x = assign(f"{layout.operand.name}.reshape({join_with_commas([*lines, layout.sources, layout.width])})")
    x = assign(f'{x}.to(torch.float32 if like.device.type == "mps" else torch.float64)')
    steps = assign(f"{_format_arange(axis)}.expand({lines[0]}, -1)")
    # Each row's ties lie in sorted order from `start` to `stop`, among `count` rows that have a key.
    if layout.key:
        codes = assign(f"{layout.key.name}[:, :, {layout.column}]")
        order = assign(f"{codes}[..., 0]{rows}.expand({shape})")
        start = assign(f"{codes}[..., 1]")
        stop = assign(f"{start} + {codes}[..., 2]")
        count = assign(f"{stop} + {codes}[..., 3]")
    else:
        start, stop = steps, assign(f"{steps} + 1")
        count = assign(
            f"{steps} * 0 + {f'sizes_{axis.name}[:, None]' if axis.ragged else format_extent(axis)}"
        )
    has_key = assign(f"({start} < {count}){rows}")
    values = [assign(f"torch.where({has_key}, {x}[..., {slot}, :], 0)") for slot in range(layout.sources)]

    def sum_related(slot: int, relation: str) -> str:
        value = values[slot]
        if relation == "=" and not layout.key:
            return value
        index = assign(f"{stop if relation == '>' else start}{rows}.expand({shape})")
        if relation == "=":
            return assign(f"torch.zeros_like({value}).scatter_add(2, {index}, {value}).gather(2, {index})")
        value = f"{value}.gather(2, {order})" if layout.key else value
        if relation == "<":
            sums = f"torch.nn.functional.pad({value}.cumsum(2), (0, 0, 0, 0, 1, 0))"
        else:
            sums = f"torch.nn.functional.pad({value}.flip(2).cumsum(2).flip(2), (0, 0, 0, 0, 0, 1))"
        return assign(f"{sums}.gather(2, {index})")

    divisor = f" / {assign(f'{count}{rows}.clamp(min=1)')}" if layout.mean else ""
    totals = [" + ".join(sum_related(*read) for read in layout.reads(t)) for t in range(layout.targets)]
    results = (f"torch.where({has_key}, ({total}){divisor}, 0).to(like.dtype)" for total in totals)
    return f"torch.stack([{join_with_commas(results)}], -2).reshape({format_shape(statement.tensor.dims)})"


def emit_mask(operation: ExternCall, result: Tensor) -> str:
    """Ones and zeros, and zeros in the padding. The operands give the dtype, and optionally the codes."""
    shape = format_shape(result.dims)
    sign = "<" if operation.operation == "smaller" else "=="
    if operation.operation == "ones":
        tests = [f"like.new_ones({shape}, dtype=torch.bool)"]
    elif operation.operands[1:]:
        codes = f"{operation.operands[1].tensor.name}[:, :, {operation.options[0]}]"
        present, below = f"({codes}[..., 2] > 0)", f"{codes}[..., 1]"
        compared = f"({below}[:, :, None] {sign} {below}[:, None])"
        both = [f"{present}[:, :, None]", f"{present}[:, None]", compared]
        tests = [present] if operation.operation == "present" else both
    else:
        tests = [f"({_format_arange(result.dims[1])}[:, None] {sign} {_format_arange(result.dims[1])})"]
    ragged = (index for index in result.indices if index.dim.ragged)
    tests += [TensorCode(f"valid_{i.dim.name}", (*i.bounded_by, i)).align(result.indices) for i in ragged]
    return f"({' & '.join(tests)}).expand({shape}).to(like.dtype)"
