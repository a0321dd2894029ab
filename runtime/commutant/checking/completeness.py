"""Whether a linear layer spans every equivariant map: its numerical rank against Burnside's count."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from commutant.checking import subgraphs
from commutant.checking.burnside import CheckTooLargeError, count_equivariant_maps
from commutant.checking.keys import enumerate_tie_patterns
from commutant.checking.layout import Layout
from commutant.checking.report import Result, Status
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.ir.nodes import Program
from commutant_compiler.layers.dense.bilinear import Bilinear
from commutant_compiler.layers.dense.linear import Linear
from commutant_compiler.layers.ordered.linear import OrderedLinear
from commutant_compiler.layers.subgraph.linear import MessageLinear, TemplateLinear
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.linear import get_finite_reduction
from commutant_compiler.lowering.ptensors import Messages
from commutant_compiler.types.groups import Axes, Group, Positional
from commutant_compiler.types.tensors import TensorType

# The cost of a rank is cubic in the size of the basis. This admits 4->4 and `cyclic: 4096`.
MAX_RANK = 5000
MAX_ENTRIES = 2**25
MAX_PASSES = 8
EXTRA_PROBE_COUNT = 8
RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class _Maps:
    """A linear layer without its channels, on which completeness does not depend."""

    group: Group
    operands: tuple[Axes, ...]
    out_axes: Axes
    layer: Linear | Bilinear
    keys: tuple[TensorType, ...] = ()

    @property
    def in_axes(self) -> Axes:
        """A bilinear map is a linear map from the outer product."""
        return sum(self.operands, ())

    def types(self, channels: int) -> tuple[TensorType, ...]:
        return (*(TensorType(axes, channels) for axes in self.operands), *self.keys)

    @property
    def compared(self) -> dict[str, str]:
        """The axes whose indices compare, with what they are compared by."""
        positional = (axis for axis in self.lengths if isinstance(self.group[axis], Positional))
        return dict.fromkeys(positional, "position") | {key.axes[0]: str(key.values) for key in self.keys}

    @property
    def subset(self) -> str | None:
        """The kind of basis, if it is deliberately incomplete."""
        if isinstance(self.layer, Bilinear):
            return None if self.layer.max_cost is None else "capped"
        return "spectral" if self.layer.basis == "spectral" else None

    @property
    def lengths(self) -> dict[str, int]:
        """The minimum lengths at which all indices can differ, so that no two maps coincide."""
        axes = self.group.select_dynamic_axes(self.in_axes + self.out_axes)
        return {axis: axes.count(axis) for axis in axes}


def check_completeness(graphs: Iterable[ModelGraph]) -> Iterator[Result]:
    """One result for each distinct linear layer."""
    names: dict[_Maps, str] = {}
    message_layers: dict[Messages, str] = {}
    for graph in graphs:
        for node in graph.nodes:
            # Its subclasses are the forms for sparse graphs, whose group is more than its factors.
            if type(node.layer) is Linear or isinstance(node.layer, OrderedLinear | Bilinear):
                options: dict[str, object] = {"axes": node.type.axes, "order": None, "channels": None}
                if isinstance(node.layer, Bilinear):
                    options["pairs"] = "matching"
                else:  # a maximum is not linear, so its maps are counted with a mean instead
                    options["reduce"] = (get_finite_reduction(node.layer.reduce[0]),)
                    options |= {"mean_over": "axis", "column": None}  # a mean over matches rescales each row
                layer = node.layer.strip_names().model_copy(update=options)
                operands = tuple(value.type.axes for value in node.inputs if not value.type.coded)
                keys = tuple(replace(value.type, channels=1) for value in node.inputs if value.type.coded)
                names.setdefault(_Maps(graph.group, operands, node.type.axes, layer, keys), node.name)
            inputs = tuple(value.type for value in node.inputs)
            if isinstance(node.layer, MessageLinear):
                message_layers.setdefault(node.layer.messages(graph.group, inputs), node.name)
            elif isinstance(node.layer, TemplateLinear):
                for template in node.layer.build_templates(graph.group, inputs):
                    axes = template.basis.in_axes, template.basis.out_axes
                    options = {"axes": axes[1], "basis": template.kind, "bias": node.layer.bias}
                    maps = _Maps(template.group, axes[:1], axes[1], Linear.model_validate(options))
                    names.setdefault(maps, f"{node.name} on {template.size} nodes")
    yield from (_check_message_layer(messages, name) for messages, name in message_layers.items())
    if not names and not message_layers:
        yield Result("completeness", "skipped", "there is no dense linear layer")
    for maps, name in names.items():
        basis = maps.layer.get_linear_basis(maps.group, maps.types(1))
        results = {"maps": _check_operand(maps, "weight", basis.size)}
        if maps.layer.bias:
            results["bias"] = _check_operand(maps, "bias", basis.bias_size)
        statuses = {status for status, _ in results.values()}
        by_severity: tuple[Status, ...] = ("failed", "partial", "passed")
        detail = "; ".join(f"{part}: {text}" for part, (_, text) in results.items())
        layer_type = " x ".join(f"[{', '.join(axes)}]" for axes in maps.operands)
        layer_type += f" -> [{', '.join(maps.out_axes)}]"
        status = next(status for status in by_severity if status in statuses)
        yield Result("completeness", status, f"{name}, {layer_type}: {detail}")


def _check_message_layer(messages: Messages, name: str) -> Result:
    """The maps span all those of each probing pair, and on those pairs together they are independent."""
    size, shapes = messages.basis.size, subgraphs.list_probe_shapes(messages)

    def rank(selected: list[subgraphs.Shape]) -> int:
        return _probe_rank(
            *subgraphs.build_probe_program(messages, selected, size + EXTRA_PROBE_COUNT), "weight", size
        )

    ranks = [rank([shape]) for shape in shapes]
    counts = [subgraphs.count_orbits(messages, shape) for shape in shapes]
    detail = "; ".join(f"rank {r:,}, Burnside's count {c:,}" for r, c in zip(ranks, counts, strict=True))
    joint = rank(shapes) if shapes[1:] else ranks[0]
    if shapes[1:]:
        detail += f"; rank {joint:,} on these sizes together"
    layer_type = (
        f"[{messages.source.axis(messages.in_order)}] -> [{messages.target.axis(messages.out_order)}]"
    )
    status: Status = "passed" if ranks == counts and joint == size else "failed"
    return Result("completeness", status, f"{name}, {layer_type}: maps: {detail}")


def _check_operand(maps: _Maps, operand: str, size: int) -> tuple[Status, str]:
    count = rank = None
    try:
        in_axes = maps.in_axes if operand == "weight" else ()
        count = count_equivariant_maps(maps.group, in_axes, maps.out_axes, maps.lengths, maps.compared)
        counted = f"count of patterns {count:,}" if maps.compared else f"Burnside's count {count:,}"
    except CheckTooLargeError:
        counted = "the group is too large to count its orbits"
    try:
        rank = _compute_rank(maps, operand, size)
        measured = f"rank {rank:,}"
    except CheckTooLargeError:
        measured = f"{size:,} elements (too large to measure their rank)"

    actual = size if rank is None else rank
    if maps.subset and operand == "weight":
        passed = actual == size and (count is None or actual <= count)
        text = f"{measured}, {maps.subset} count {size:,}, {counted}"
        text += " (deliberately incomplete)" if actual != count else ""
    else:
        passed = actual == (size if count is None else count)
        text = f"{measured}, {counted}"
    return "failed" if not passed else "partial" if None in (rank, count) else "passed", text


def _compute_rank(maps: _Maps, operand: str, size: int) -> int:
    """The rank of the maps that the operand's rows multiply, as the layer's own program computes them.

    With random inputs x and cotangents u, the gradient of weight[k, c, d] is <u_d, M_k x_c>. So one backward
    pass probes all the maps M_k once for each pair of channels, and no map is ever stored as a matrix.
    """
    tables = enumerate_tie_patterns([maps.lengths[key.axes[0]] for key in maps.keys])
    layout = Layout(maps.group, len(tables[0]) if tables else 1, maps.lengths, {})
    in_shape, out_shape = layout.shape(maps.in_axes), layout.shape(maps.out_axes)
    in_entries, out_entries, probes = math.prod(in_shape), math.prod(out_shape), size + EXTRA_PROBE_COUNT
    # The side with more entries gets more channels, as it has more independent probes to give.
    in_channels = (
        min(probes, math.ceil((probes * in_entries / out_entries) ** 0.5)) if operand == "weight" else 1
    )
    out_channels = math.ceil(probes / in_channels)
    if size > MAX_RANK or max(in_entries * in_channels, out_entries * out_channels) > MAX_ENTRIES:
        raise CheckTooLargeError

    builder, types = Builder(maps.group), maps.types(in_channels)
    operands = [builder.input("x", builder.dims(in_type)) for in_type in types if not in_type.coded]
    codes = [builder.tensor("codes", builder.dims(key), exact=True) for key in maps.keys]
    layer = maps.layer.model_copy(update={"channels": out_channels})
    program = builder.finish(layer.lower(builder, operands + codes, types))
    auxiliary_inputs = {tensor.name: table for tensor, table in zip(codes, tables, strict=True)}
    return _probe_rank(
        program, {"batch": layout.batch, **maps.lengths}, auxiliary_inputs, operand, size, len(operands)
    )


def _probe_rank(
    program: Program, extents: Extents, tables: AuxiliaryInputs, operand: str, size: int, inputs: int = 1
) -> int:
    shapes = [entry.shape(extents) for entry in program.inputs]
    if max(map(math.prod, shapes)) > MAX_ENTRIES:
        raise CheckTooLargeError
    weights = [torch.zeros(shape, dtype=torch.float64) for shape in shapes[inputs:]]
    probed = weights[0 if operand == "weight" else 1].requires_grad_()
    generator = torch.Generator().manual_seed(0)

    # A further random probe that does not increase the rank shows that the rank is final.
    columns, rank = torch.empty(size, 0, dtype=torch.float64), -1
    for _ in range(MAX_PASSES):
        values = [torch.randn(s, dtype=torch.float64, generator=generator) for s in shapes[:inputs]]
        (y,) = run_operator(get_operator(program), [*values, *weights], extents, tables, "torch")
        (gradient,) = torch.autograd.grad(y, probed, torch.randn(y.shape, dtype=y.dtype, generator=generator))
        columns = torch.cat([columns, gradient.flatten(1)], dim=1)
        previous, rank = rank, _count_independent_rows(columns)
        if rank in (size, previous):
            return rank
    raise CheckTooLargeError


def _count_independent_rows(matrix: torch.Tensor) -> int:
    """The rank of a wide matrix. QR's diagonal is each row's distance from the span of those before it."""
    distances = torch.geqrf(matrix.T).a.diagonal().abs()
    return int((distances > RANK_TOLERANCE * distances.max()).sum())
