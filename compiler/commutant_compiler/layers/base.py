"""The base classes of layers. `layers.KINDS` is the registry."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Self

from commutant_compiler.basis.linear import LinearBasis
from commutant_compiler.frontend.model import Parameter
from commutant_compiler.ir.nodes import Tensor
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.spec.options import EntryOptions
from commutant_compiler.types.groups import Factor, Group
from commutant_compiler.types.index_sets import select_per_graph_axes
from commutant_compiler.types.tensors import TensorType

Types = tuple[TensorType, ...]
NewAxes = dict[str, Factor]


class Layer(EntryOptions):
    """A layer kind. Its fields are its options, and its docstring describes it in the JSON Schema."""

    joins: ClassVar[bool] = False  # takes two or more values, not one
    allows_single_input: ClassVar[bool] = False  # joins, but can take a single value too
    takes_iterations: ClassVar[bool] = False  # given the result of a `repeat`, takes that of every iteration
    takes_input: ClassVar[bool] = True  # false if it makes its result from its parameters alone
    takes_labels: ClassVar[bool] = False  # takes integer labels, not numbers
    full_precision: ClassVar[bool] = False  # half precision in any layer before it would corrupt its result

    @property
    def is_random(self) -> bool:
        """Whether it reads `RANDOM_SEED` in training."""
        return False

    def get_references(self) -> tuple[str, ...]:
        """Return the names of its inputs after the first."""
        return ()

    def compares_input(self, position: int) -> bool:
        """Whether input `position` is a table with `values`. The layer then receives its rank statistics.

        The kinds of a mixed table follow the layer's other inputs.
        """
        return False

    def resolve_options(self, group: Group, inputs: Types, type_of: Callable[[str], TensorType]) -> Layer:
        """Return the layer with its options resolved for `inputs`. `type_of` gives a named value's type."""
        return self

    def new_axes(self, group: Group, inputs: Types) -> NewAxes:
        """Return the index sets that it derives. They are added to the group before `result` is called."""
        return {}

    def reduces_across_graphs(self, group: Group, inputs: Types) -> bool:
        """Whether the graphs of one sparse batch would affect each other. Such a batch is then rejected."""
        if not any(select_per_graph_axes(group, value_type.axes) for value_type in inputs):
            return False
        return bool(self.get_linear_basis(group, inputs)) or not select_per_graph_axes(
            group, self.result(group, inputs).axes
        )

    def result(self, group: Group, inputs: Types) -> TensorType:
        """The type rule. It raises a `SpecError` for inputs that the layer cannot take."""
        return inputs[0]

    def parameters(self, group: Group, inputs: Types) -> tuple[Parameter, ...]:
        """Return its parameters, with unprefixed names, in the order in which `lower` declares them."""
        return ()

    def get_linear_basis(self, group: Group, inputs: Types) -> LinearBasis | None:
        return None

    def strip_names(self) -> Self:
        """Return the layer without value names, so that equivalent layers compare equal."""
        return self


class LoweredLayer(Layer):
    """A layer that becomes IR statements."""

    commutes_with_concat: ClassVar[bool] = False  # it reduces each channel of its first input alone
    elementwise: ClassVar[bool] = False  # may be fused with the preceding layer

    def inlines_lookup(self, position: int) -> bool:
        """Whether it reads an embedding's table directly, if that layer's result is input `position`."""
        return False

    def lower(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> Tensor:
        raise NotImplementedError

    def lower_training(self, builder: Builder, tensors: list[Tensor], inputs: Types) -> tuple[Tensor, ...]:
        """Return the training result, then the batch value and update rate of each running statistic."""
        return (self.lower(builder, tensors, inputs),)
