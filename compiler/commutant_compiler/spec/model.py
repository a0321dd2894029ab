"""The typed model of a spec. Each kind of layer has its own options, in `layers`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictInt, StrictStr

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.document import SpecPath
from commutant_compiler.spec.limits import MAX_CATEGORIES, MAX_LAYERS
from commutant_compiler.spec.messages import format_names, suggest_name
from commutant_compiler.spec.options import Channels, EntryOptions, Names, Options, Position
from commutant_compiler.types.groups import Axes, Group
from commutant_compiler.types.index_sets import get_declared_group
from commutant_compiler.types.tensors import ValueSymmetry

LayerList = Annotated[list[Any], Field(min_length=1, description="The layers, which run in sequence.")]


class Spec(Options):
    """An equivariant model."""

    group: Any = Field(description="A product such as `S_n x S_r`, or a mapping from axis name to factor.")
    inputs: dict[StrictStr, Any] = Field(
        min_length=1, description="The inputs by name, such as `x: {axes: [n, n], channels: 4}`."
    )
    families: dict[StrictStr, Any] = Field(
        {}, description="Families of subgraphs by name, such as `rings: {cycles: [3, 8]}`."
    )
    blocks: dict[StrictStr, Any] = Field({}, description="Reusable lists of layers, by name.")
    layers: LayerList
    outputs: Names | None = Field(
        None, min_length=1, description="The names of the layers to return. Default: the last layer."
    )


class Shaped(Options):
    axes: tuple[StrictStr, ...] | None = Field(None, description="The tensor's axes, such as `[n, n, r]`.")
    order: Position | None = Field(None, description="With one axis n, `order: 2` means `axes: [n, n]`.")

    def resolve_axes(self, group: Group, max_order: int) -> Axes | None:
        """Return the axes that `axes` or `order` specifies, or None if both are unset."""
        if self.axes is not None and self.order is not None:
            raise SpecError("both 'axes' and 'order' are given", "Keep one of them.")
        order = self.order or len(self.axes or ())
        if order > max_order:
            raise SpecError(
                f"a tensor of order {order:,} is past the limit of {max_order}", "Use fewer axes."
            )
        declared_axes = get_declared_group(group).axes
        if self.order and len(declared_axes) != 1:
            raise SpecError(
                f"'order' is ambiguous, since the group has the axes {format_names(declared_axes)}",
                f"List the axes, as in `axes: [{', '.join(declared_axes)}]`.",
            )
        axes = self.axes if self.order is None else declared_axes * self.order
        for axis in axes or ():
            if axis not in group.axes:
                raise SpecError(
                    f"the group has no axis {axis!r}", suggest_name(axis, group.axes, "Its axes are")
                )
        group.owners(axes or ())
        return axes


class Input(Shaped):
    """A tensor [batch, *axes, channels], or integer labels [batch, *axes]."""

    channels: Channels | None = Field(None, description="The size of the last dimension.")
    categories: Annotated[StrictInt, Field(ge=1, le=MAX_CATEGORIES)] | None = Field(
        None, description="Instead of `channels`: the input contains integer labels below this number."
    )
    values: ValueSymmetry | None = Field(
        None,
        description="Along the first axis, each column is known only up to an increasing map (`ordered`), a "
        "renaming (`categorical`), or either, as specified per call (`mixed`).",
    )
    sparse: StrictBool = Field(
        False,
        description="Whether it is a list of edges over [n, n] or [n, n, r], whose features are optional.",
    )
    weighted: StrictBool = Field(
        False,
        description="For a sparse input with no features: whether a call may pass `edge_weight` as the "
        "values of its edges, which are otherwise 1.",
    )


class Block(Options):
    """A reusable list of layers. It can read its own inputs and the model's."""

    inputs: Names = Field(("input",), min_length=1, description="Names for the values that it is given.")
    layers: LayerList


class UseBlock(EntryOptions):
    """Runs one of the spec's `blocks`."""

    kind = "block"
    shorthand = "use"

    use: StrictStr = Field(description="The block's name.")
    others: Names = Field((), alias="with", description="The values for its inputs after the first.")
    share: StrictBool = Field(
        False, description="Whether to share weights with its other uses that set `share`."
    )


class Repeat(EntryOptions):
    """Runs a list of layers several times. Each iteration starts from the previous one's result."""

    kind = "repeat"

    times: Annotated[StrictInt, Field(ge=0, le=MAX_LAYERS)] = Field(description="The number of iterations.")
    carry: Names = Field((), description="The names whose values pass from each iteration to the next.")
    share: StrictBool = Field(False, description="Whether all iterations share their weights.")
    layers: LayerList


class Wiring(Options):
    """The keys of a layer entry other than its kind."""

    name: StrictStr | None = Field(None, min_length=1, description="A name for the layer's result.")
    sources: Names | None = Field(
        None, alias="from", min_length=1, description="The name of its input. Default: the previous result."
    )


@dataclass(frozen=True)
class Entry:
    """One item in a list of layers."""

    options: EntryOptions
    wiring: Wiring
    spec_path: SpecPath


def read_entry(data: Any, spec_path: SpecPath, kinds: Mapping[str, type[EntryOptions]]) -> Entry:
    if isinstance(data, str):
        data = {data: None}
    if not isinstance(data, dict):
        raise spec_path.error(
            f"a layer must be a string or a mapping, but is {'empty' if data is None else repr(data)[:40]}",
            "Write it as `- relu` or `- linear: {channels: 16}`.",
        )
    kind_keys = [key for key in data if key in kinds]
    if len(kind_keys) > 1:
        raise spec_path.at(kind_keys[1]).error(
            f"one entry has the layers {format_names(kind_keys)}", "Start each layer with its own `-`."
        )
    for key in (key for key in data if key not in kind_keys and key not in Wiring.list_keys()):
        if not kind_keys:
            raise spec_path.at(key).error(
                f"unknown layer {key!r}", suggest_name(key, kinds, "The layers are")
            )
        remedy = suggest_name(key, Wiring.list_keys(), "Beside a layer there can be")
        if key in kinds[kind_keys[0]].list_keys():
            remedy = f"Indent it under {kind_keys[0]!r}, as in `{kind_keys[0]}: {{{key}: ...}}`."
        raise spec_path.at(key).error(f"unknown key {key!r} beside {kind_keys[0]!r}", remedy)
    if not kind_keys:
        raise spec_path.error("this entry has no layer", f"Add one of {format_names(kinds)}.")
    (kind,) = kind_keys
    for key in Wiring.list_keys():
        if isinstance(data[kind], dict) and key in data[kind]:
            raise spec_path.at(kind, key).error(
                f"{key!r} is among the options of {kind!r}",
                f"Put it beside the layer, as in `- {{{kind}: {{...}}, {key}: h}}`.",
            )
    wiring = Wiring.read({key: data[key] for key in data if key != kind}, spec_path, "a layer")
    return Entry(kinds[kind].read_entry(data[kind], spec_path.at(kind)), wiring, spec_path)
