"""`linear` between families of subgraphs, and within one family."""

from __future__ import annotations

from functools import lru_cache

from commutant_compiler.basis.ptensors import build_domain_basis, build_message_basis
from commutant_compiler.caching import cache_on_instance
from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import BATCH, Tensor
from commutant_compiler.layers.base import NewAxes, Types
from commutant_compiler.layers.dense.linear import AtLeast, Linear
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.lowering.ptensors import (
    MessageLowering,
    Messages,
    create_index_set_dim,
    select_matmul_placement,
)
from commutant_compiler.lowering.templates import TemplateMaps, lower_templates
from commutant_compiler.spec.families import parse_size_range
from commutant_compiler.spec.messages import format_names, suggest_name
from commutant_compiler.types.families import MAX_FAMILY_ORDER, Family, Pairs, Tuples, get_tuple_family
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import is_sparse
from commutant_compiler.types.tensors import TensorType

MESSAGE_OPTIONS = ("overlap", "aggregate", "mix")
KEY_OPTIONS = ("key", "column", "mean_over")
PER_SUBGRAPH = ("partitions", "automorphisms", "spectral")


class FamilyLinear(Linear):
    """`match_family_linear` always sets its `family` and `order`."""

    def get_families(self, group: Group, inputs: Types) -> tuple[Family, int, Family, int]:
        assert self.family and self.order is not None
        source, target = get_tuple_family(group, inputs[0].axes[0]), get_tuple_family(group, self.family)
        assert source and target
        return (*source, target[0], self.order)

    def result(self, group: Group, inputs: Types) -> TensorType:
        _, _, target, order = self.get_families(group, inputs)
        return TensorType((target.axis(order),), self.channels or inputs[0].channels)

    def get_linear_basis(self, group: Group, inputs: Types) -> None:  # type: ignore[override]
        return None

    def _create_weights(
        self, inputs: Types, variances: list[float], bias: int, prefix: str = ""
    ) -> list[Parameter]:
        fan_in, channels = inputs[0].channels, self.channels or inputs[0].channels
        scaled = tuple(variance / fan_in for variance in variances)
        weight = Parameter(f"{prefix}weight", (len(scaled), fan_in, channels), scaled)
        return [weight, Parameter(f"{prefix}bias", (bias, channels))] if self.bias else [weight]


class MessageLinear(FamilyLinear):
    """The P-tensor maps between overlapping domains, or the partitions within each domain."""

    def messages(self, group: Group, inputs: Types) -> Messages:
        source, in_order, target, out_order = self.get_families(group, inputs)
        if self.basis == "partitions":
            pairs, basis = None, build_domain_basis(source, in_order, out_order)
        else:
            least = self.overlap.at_least if isinstance(self.overlap, AtLeast) else 1
            if least > (greatest := min(source.greatest, target.greatest)):
                raise SpecError(
                    f"{source.name!r} and {target.name!r} cannot share {least} vertices",
                    f"Lower `at_least` to {greatest} or less.",
                )
            pairs = Pairs.of(source, target, least, self.overlap == "inside")
            basis = build_message_basis(pairs, source, target, in_order, out_order)
            if not basis.size:
                raise SpecError(
                    f"no subgraph of {source.name!r} or {target.name!r} lies inside one of the other",
                    "Use `overlap: any`.",
                )
        sites = tuple(
            select_matmul_placement(source, target, self.aggregate, block) if self.mix == "auto" else self.mix
            for block in basis.basis_blocks
        )
        return Messages(
            source,
            in_order,
            target,
            out_order,
            pairs,
            basis,
            self.get_linear_reduction(),
            self.aggregate,
            sites,
            self.bias,
        )

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        return _collect_message_axes(self.messages(group, inputs))

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        basis = self.messages(group, inputs).basis
        return tuple(self._create_weights(inputs, basis.compute_initial_variances(), len(basis.bias)))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        lowering = MessageLowering(builder, self.messages(builder.group, inputs))
        return lowering.lower(tensors[0], self.channels or inputs[0].channels)


@lru_cache(maxsize=256)
def _collect_message_axes(messages: Messages) -> NewAxes:
    builder = Builder(Group(()))
    x = builder.input(
        "x", (BATCH, create_index_set_dim(messages.source.axis(messages.in_order)), create_channel_dim(1))
    )
    lowering = MessageLowering(builder, messages)
    lowering.lower(x, 1)
    return lowering.axes


class TemplateLinear(FamilyLinear):
    """The maps that commute with each template's automorphisms, or those of its eigenspaces."""

    def build_templates(self, group: Group, inputs: Types) -> tuple[TemplateMaps, ...]:
        family, in_order, _, out_order = self.get_families(group, inputs)
        if not family.is_searched:
            raise SpecError(
                f"the {self.basis} basis needs a template, but {self.family!r} has none",
                "Use `basis: partitions`.",
            )
        sizes = parse_size_range(self.sizes, "'sizes'") if self.sizes else family.sizes
        if sizes[0] < family.least or sizes[-1] > family.greatest:
            raise SpecError(
                f"'sizes' goes beyond the {family.least} to {family.greatest} nodes of {family.name!r}",
                "Restrict 'sizes', or extend the family's size range.",
            )
        if self.basis == "spectral" and not in_order == out_order in (1, 2):
            raise SpecError(
                f"the spectral basis maps order 1 to 1 or 2 to 2, not {in_order} to {out_order}",
                "Use `basis: automorphisms` for this layer.",
            )
        kind = "spectral" if self.basis == "spectral" else "complete"
        return _build_templates(family, sizes, in_order, out_order, kind)

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        return {
            axis: factor for maps in self.build_templates(group, inputs) for axis, factor in maps.axes.items()
        }

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        return tuple(
            parameter
            for maps in self.build_templates(group, inputs)
            for parameter in self._create_weights(
                inputs, maps.basis.compute_initial_variances(), maps.basis.bias_size, f"size{maps.size}."
            )
        )

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        templates, channels = self.build_templates(builder.group, inputs), self.channels or inputs[0].channels
        return lower_templates(
            builder, tensors[0], templates, channels, self.get_linear_reduction(), self.bias
        )


@cache_on_instance
def _build_templates(
    family: Family, sizes: range, in_order: int, out_order: int, kind: str
) -> tuple[TemplateMaps, ...]:
    templates = tuple(TemplateMaps(family, size, in_order, out_order, kind) for size in sizes)
    _ = templates[-1].basis  # raise any size limit error before the smaller bases are computed
    return templates


def match_family_linear(layer: Linear, group: Group, inputs: Types) -> Linear | None:
    """Return the specialized layer, or None if neither its input nor its output is on a family."""
    source = inputs[0]
    axes = [axis for axis in (*source.axes, *(layer.axes or ())) if axis in group.axes]
    if layer.family is None and not any(isinstance(group[axis], Tuples) for axis in axes):
        _reject_options(layer, (*MESSAGE_OPTIONS, "sizes"), "is for maps between subgraphs", "Add `family`")
        if layer.basis in ("partitions", "automorphisms"):
            raise SpecError(f"the {layer.basis} basis is for subgraphs", "Add `family`, or remove `basis`.")
        return None
    _reject_options(
        layer, KEY_OPTIONS, "compares indices only on dense tensors", "Move the values to the nodes"
    )
    family, order = _resolve_target(layer, group, source)
    layer_class: type[FamilyLinear] = TemplateLinear if layer.basis in PER_SUBGRAPH[1:] else MessageLinear
    if layer_class is MessageLinear:
        _reject_options(
            layer, ("sizes",), "chooses among templates", "Use the spectral or automorphisms basis"
        )
    updated = layer.model_copy(update={"family": family, "order": order, "axes": None})
    specialized = layer_class.model_construct(**dict(updated))
    if layer.basis in PER_SUBGRAPH:
        _reject_options(layer, MESSAGE_OPTIONS, "is for messages between subgraphs", "Use `basis: complete`")
        start, _, end, _ = specialized.get_families(group, (source,))
        if start != end:
            raise SpecError(
                f"the {layer.basis} basis stays within each subgraph, so it cannot go from "
                f"{start.name!r} to {end.name!r}",
                "Move to the family with another `linear` layer first.",
            )
    return specialized


def _reject_options(layer: Linear, keys: tuple[str, ...], reason: str, remedy: str) -> None:
    if given := [key for key in keys if key in layer.model_fields_set]:
        raise SpecError(f"{given[0]!r} {reason}", f"{remedy}, or remove {format_names(given)}.")


def _resolve_target(layer: Linear, group: Group, source: TensorType) -> tuple[str, int]:
    """Return an axis of the target family, and the order. Within a family, it defaults to the input's."""
    start = get_tuple_family(group, source.axes[0]) if is_sparse(group) and len(source.axes) == 1 else None
    if start is None:
        raise SpecError(
            f"maps between families need a value on nodes, edges or subgraphs, but are given {source}",
            "Choose another input with `from`. The graph must be a sparse input.",
        )
    choices = {axis: specialized for axis in group.axes if (specialized := get_tuple_family(group, axis))}
    if layer.axes is not None:
        if layer.family is not None or layer.order is not None or len(layer.axes) != 1:
            raise SpecError(
                f"'linear' cannot go from [{source.axes[0]}] to `axes: [{', '.join(layer.axes)}]` here",
                "Give `family` and `order` instead of `axes`, or reach the graphs with `pool`.",
            )
        (name,) = layer.axes
    else:
        name = source.axes[0] if layer.family is None else layer.family
    if name not in choices:
        known = [axis for axis, (_, order) in choices.items() if not order]
        raise SpecError(f"no family is named {name!r}", suggest_name(name, known, "The families are"))
    family, order = choices[name]
    if layer.order is not None:
        order = layer.order
    elif layer.axes is None and family == start[0]:
        order = start[1]
    if order > MAX_FAMILY_ORDER:
        raise SpecError(
            f"a P-tensor of order {order:,} is past the limit of {MAX_FAMILY_ORDER}", "Lower `order`."
        )
    return name, order
