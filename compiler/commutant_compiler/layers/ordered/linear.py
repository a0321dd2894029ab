"""`linear` along an axis that is ordered by position, or that a key column orders or groups."""

from __future__ import annotations

from typing import Self

from commutant_compiler.basis.linear import LinearBasis, build_linear_basis
from commutant_compiler.basis.ordered import Keys, Ordering, find_ordered_axes
from commutant_compiler.errors import SpecError
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import Types
from commutant_compiler.layers.dense.linear import Linear
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.comparisons import Key
from commutant_compiler.lowering.ordered import lower_ordered
from commutant_compiler.types.groups import Axes, Group, Symmetric
from commutant_compiler.types.index_sets import IndexSet
from commutant_compiler.types.tensors import TensorType


class OrderedLinear(Linear):
    """Its inputs after the first are the rank statistics of its keys."""

    def strip_names(self) -> Self:
        return self.model_copy(update={"key": ()})

    def get_linear_basis(self, group: Group, inputs: Types) -> LinearBasis:
        out_axes = self.result(group, inputs).axes
        return build_linear_basis(group, inputs[0].axes, out_axes, self.basis, _get_keys(inputs[1:]))

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        keys = {
            key.axes[0]: Key(codes, self.column or 0)
            for key, codes in zip(inputs[1:], tensors[1:], strict=True)
        }
        basis, channels = (
            self.get_linear_basis(builder.group, inputs),
            self.result(builder.group, inputs).channels,
        )
        reduce = self.get_linear_reduction()
        return lower_ordered(builder, tensors[0], keys, basis, channels, reduce, self.mean_over, self.bias)


def _get_keys(types: Types) -> Keys:
    kinds: dict[object, Ordering] = {"ordered": "ordered", "categorical": "categorical"}
    return tuple((key.axes[0], kinds[key.values]) for key in types)


def match_ordered_linear(layer: Linear, group: Group, inputs: Types) -> OrderedLinear | None:
    """Return the specialized layer, or None if no axis is ordered or keyed."""
    if layer.column is not None and not layer.key:
        raise SpecError("'column' chooses among the channels of a key", "Add `key`, or remove `column`.")
    axes = inputs[0].axes + layer.result(group, inputs).axes
    if not layer.key and not find_ordered_axes(group, axes, ()):
        if layer.mean_over != "axis":
            raise SpecError(
                "'mean_over' is for an ordered or keyed axis", "Add `key`, or remove `mean_over`."
            )
        return None
    if any(isinstance(group[axis], IndexSet) for axis in axes):
        raise SpecError(
            "'linear' compares indices only on dense tensors, not on edges, graphs or subgraphs",
            "Move the values to the nodes first, or mix channels with `mlp`.",
        )
    if layer.reduce not in (("mean",), ("sum",)):
        raise SpecError(
            f"'reduce: [{', '.join(layer.reduce)}]' cannot pool along an ordered or keyed axis",
            "Use `mean` or `sum` here, and join several layers with `concat` or `add`.",
        )
    if layer.reduce == ("sum",) and layer.mean_over != "axis":
        raise SpecError("'mean_over' needs `reduce: mean`", "Remove one of the two.")
    keyed: dict[str, str] = {}
    for name, key in zip(layer.key, inputs[1:], strict=False):
        _require_key(name, key, group, axes, layer.column)
        if key.axes[0] in keyed:
            raise SpecError(
                f"{keyed[key.axes[0]]!r} and {name!r} both key the axis {key.axes[0]!r}",
                "Use a layer for each key, and join them with `add`.",
            )
        keyed[key.axes[0]] = name
    return OrderedLinear.model_construct(**dict(layer))


def _require_key(name: str, key: TensorType, group: Group, axes: Axes, column: int | None) -> None:
    if key.values not in ("ordered", "categorical") or len(key.axes) != 1:
        raise SpecError(
            f"the key {name!r} must be an ordered or categorical column, but is {key}",
            "Declare it as an input with one axis, as in `{axes: [n], values: ordered}`.",
        )
    (axis,) = key.axes
    if axis not in axes:
        raise SpecError(
            f"the key {name!r} lies along {axis!r}, which neither the layer's input nor its output has",
            "Remove the key.",
        )
    if type(group[axis]) is not Symmetric:
        raise SpecError(
            f"the key {name!r} lies along {axis!r}, which is not a symmetric axis",
            f"Declare `{axis}: symmetric`. An `ordered` axis is compared by position, and takes no key.",
        )
    if (key.channels > 1 and column is None) or (column or 0) >= key.channels:
        raise SpecError(
            f"the key {name!r} has {key.channels} channel{'s' * (key.channels > 1)}, "
            + ("and `column` does not choose one" if column is None else f"so it has no column {column}"),
            f"Give a `column` from 0 to {key.channels - 1}.",
        )
