"""The equivariant linear layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt, StrictStr

from commutant_compiler.basis.finite import POOLED_VARIANCE
from commutant_compiler.basis.linear import LinearBasis, build_linear_basis
from commutant_compiler.basis.partitions import MAX_ORDER
from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.layers.base import LoweredLayer, Types
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.contract import Reduction
from commutant_compiler.lowering.linear import Reduce, get_finite_reduction, lower_linear
from commutant_compiler.lowering.mixing_strategies import require_feasible_strategy
from commutant_compiler.lowering.ordered import MeanOver
from commutant_compiler.lowering.tables import Aggregate
from commutant_compiler.spec.families import Sizes
from commutant_compiler.spec.model import Shaped
from commutant_compiler.spec.options import Channels, Names, Options, allow_single_item
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType


class AtLeast(Options):
    at_least: StrictInt = Field(ge=1, description="The number of vertices that two subgraphs must share.")


class Linear(LoweredLayer, Shaped):
    """Every equivariant linear map from the input's type to the given type, with one channel matrix per map.

    The axes default to the input's. With fewer axes it pools: `axes: []` is an invariant readout.
    """

    kind = "linear"

    channels: Channels | None = Field(None, description="The output channel count. Default: the input's.")
    bias: StrictBool = Field(True, description="Whether to add a bias from the full equivariant bias space.")
    reduce: Annotated[tuple[Reduction, ...], Field(min_length=1), allow_single_item(Reduction)] = Field(
        ("mean",),
        description="How a map pools. In a list, each later entry adds a parameter such as `weight_max`, "
        "with a row for each map that pools. `max` and `min` pool over dynamic axes only; finite axes are "
        "summed if the first entry is `sum`, else averaged.",
    )
    basis: Literal["complete", "spectral", "partitions", "automorphisms"] = Field(
        "complete",
        description="`complete` has all maps, and `spectral` the projectors on a graph's Laplacian "
        "eigenspaces. On a family, every choice but `complete` acts within each subgraph.",
    )
    key: Names = Field(
        (),
        description="An input with one symmetric axis and ordered or categorical `values`, or one for each "
        "of several axes. The maps may then depend on how the indices' keys compare.",
    )
    column: StrictInt | None = Field(None, ge=0, description="The channel of the key to compare.")
    mean_over: MeanOver = Field(
        "axis",
        description="Along an ordered or keyed axis, whether a mean divides by the number of rows that have "
        "a key, or by the number of its own terms.",
    )
    family: StrictStr | None = Field(None, description="The result's subgraph family. Default: the input's.")
    overlap: Literal["any", "inside"] | AtLeast = Field(
        "any",
        description="Which pairs of subgraphs exchange messages: `any`, `inside` (either contains the "
        "other) or `{at_least: k}` shared vertices.",
    )
    aggregate: Aggregate = Field(
        "sum", description="How a subgraph aggregates its messages, before the bias."
    )
    mix: Literal["auto", "source", "overlap", "target"] = Field(
        "auto", description="Where subgraph messages are multiplied by the weights. It affects only the cost."
    )
    sizes: Sizes | None = Field(
        None, description="The template sizes that get maps, as [min, max]; others give zero. Default: all."
    )

    def get_references(self) -> tuple[str, ...]:
        return self.key

    def compares_input(self, position: int) -> bool:
        return position > 0

    def result(self, group: Group, inputs: Types) -> TensorType:
        axes = self.resolve_axes(group, MAX_ORDER)
        return TensorType(inputs[0].axes if axes is None else axes, self.channels or inputs[0].channels)

    def get_linear_basis(self, group: Group, inputs: Types) -> LinearBasis:
        return build_linear_basis(group, inputs[0].axes, self.result(group, inputs).axes, self.basis)

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        basis = self.get_linear_basis(group, inputs)
        fan_in, channels = inputs[0].channels, self.result(group, inputs).channels
        require_feasible_strategy(basis.finite, get_finite_reduction(self.reduce[0]), fan_in, channels)
        parameters = create_basis_parameters(basis, fan_in, channels, self.bias)
        for reduction in self._get_extra_reductions(basis):
            shape = (replace(basis, partitions=basis.partitions.pooling).size, fan_in, channels)
            parameters += (Parameter(f"weight_{reduction}", shape, (POOLED_VARIANCE / shape[0] / fan_in,)),)
        return parameters

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        basis = self.get_linear_basis(builder.group, inputs)
        channels = self.result(builder.group, inputs).channels
        return lower_linear(
            builder, tensors[0], basis, channels, self.reduce[0], self.bias, self._get_extra_reductions(basis)
        )

    def _get_extra_reductions(self, basis: LinearBasis) -> tuple[Reduction, ...]:
        """Return the reductions after the first, or () if no map pools."""
        if len(set(self.reduce)) < len(self.reduce):
            raise SpecError("'reduce' lists a reduction twice", "Remove one.")
        if any(part.factor.candidates for part in basis.finite) and len(self.reduce) > 1:
            raise SpecError(
                "an axis with candidate symmetries takes only one reduction", "Keep one in 'reduce'."
            )
        if basis.partitions.pooling.size:
            return self.reduce[1:]
        if basis.in_axes:
            self.get_linear_reduction()
        return ()

    def get_linear_reduction(self) -> Reduce:
        """Return the reduction, for the specializations that support only `mean` and `sum`."""
        if self.reduce not in (("mean",), ("sum",)):
            raise SpecError(
                f"'reduce: [{', '.join(self.reduce)}]' needs a dense axis with a dynamic size",
                'Use `mean` or `sum` here. For a maximum, use `pool` or a `contract` such as "i->".',
            )
        return get_finite_reduction(self.reduce[0])


def create_basis_parameters(
    basis: LinearBasis, fan_in: int, channels: int, bias: bool
) -> tuple[Parameter, ...]:
    variances = tuple(variance / fan_in for variance in basis.compute_initial_variances())
    weight = Parameter("weight", (basis.size, fan_in, channels), variances)
    return (weight, Parameter("bias", (basis.bias_size, channels))) if bias else (weight,)
