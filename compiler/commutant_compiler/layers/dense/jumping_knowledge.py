"""Jumping knowledge."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from pydantic import Field

from commutant_compiler.layers.base import Layer, Types
from commutant_compiler.layers.dense.joins import Add, Concat, Maximum
from commutant_compiler.spec.options import Names
from commutant_compiler.types.groups import Group
from commutant_compiler.types.tensors import TensorType


class JumpingKnowledge(Layer):
    """Joins the results of all iterations of the preceding `repeat`, or else the values in `with`."""

    kind = "jumping_knowledge"
    shorthand = "mode"
    joins = True
    takes_iterations = True

    mode: Literal["concat", "max", "sum"] = Field("concat", description="How to join the values.")
    others: Names = Field((), alias="with", description="The names of the other values.")

    def get_references(self) -> tuple[str, ...]:
        return self.others

    def resolve_options(self, group: Group, inputs: Types, type_of: Callable[[str], TensorType]) -> Layer:
        return {"concat": Concat, "max": Maximum, "sum": Add}[
            self.mode if inputs[1:] else "concat"
        ].model_construct()
