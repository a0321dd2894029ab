"""Layer and model costs, as sympy expressions in the axis sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import sympy

from commutant_compiler.caching import cache_on_instance
from commutant_compiler.explain.counting import (
    Polynomial,
    count_elements,
    count_flops,
    count_stored_elements,
    sum_polynomials,
)
from commutant_compiler.frontend.layer_groups import LayerGroup, ProgramGroup, group_layers
from commutant_compiler.frontend.model import ModelGraph, Node, Value
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.ir.nodes import BATCH, Program, Tensor
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.passes.contractions import order_contractions
from commutant_compiler.passes.partition import has_extern_call, partition_program
from commutant_compiler.types.groups import Group


@dataclass(frozen=True)
class Cost:
    """One training step, with a gradient for every input and parameter. Memory is counted in elements."""

    forward_flops: sympy.Expr
    backward_flops: sympy.Expr
    forward_memory: sympy.Expr  # the results and intermediate tensors
    saved_memory: sympy.Expr  # the tensors saved for backward, excluding parameters

    def at(self, sizes: Mapping[str, int | sympy.Expr]) -> Cost:
        values = {get_size_symbol(name): sympy.sympify(size, strict=True) for name, size in sizes.items()}
        return Cost(*(cost.xreplace(values) for cost in vars(self).values())) if sizes else self


@dataclass(frozen=True)
class _Counts:
    forward_flops: Polynomial
    backward_flops: Polynomial
    forward_memory: Polynomial
    saved: frozenset[Tensor]


def get_size_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name)


def compute_layer_cost(group: Group, node: Node) -> Cost:
    """Return the cost of `node` without fusion."""
    return _compute_cost(group, group_layers(group, [node], [node.output]))


def compute_model_cost(graph: ModelGraph) -> Cost:
    return _compute_cost(graph.group, graph.steps)


def _compute_cost(group: Group, steps: tuple[LayerGroup, ...]) -> Cost:
    counts = []
    # A value that several steps save is counted once.
    saved: dict[Value | tuple[LayerGroup, Tensor], Polynomial] = {}
    for step in steps:
        if not isinstance(step, ProgramGroup):
            result = count_elements(Builder(group).dims(step.output.type))
            counts.append(_Counts(Polynomial(), Polynomial(), result, frozenset()))
            continue
        program = step.program(training=True)
        counts.append(_count_program(program))
        values = {o.parts[0]: value for o, value in zip(program.inputs, step.operands, strict=False)}
        values[program.outputs[0].parts[0]] = step.output
        for tensor in counts[-1].saved:
            if BATCH in tensor.dims:
                saved[values.get(tensor, (step, tensor))] = count_stored_elements([tensor])
    return Cost(
        convert_to_expression(sum_polynomials(count.forward_flops for count in counts)),
        convert_to_expression(sum_polynomials(count.backward_flops for count in counts)),
        convert_to_expression(sum_polynomials(count.forward_memory for count in counts)),
        convert_to_expression(sum_polynomials(saved.values())),
    )


@cache_on_instance
def _count_program(program: Program) -> _Counts:
    forward, backward = order_contractions(program), Polynomial()
    saved: set[Tensor] = set()
    for stage in partition_program(program):
        if has_extern_call(stage):
            backward += count_flops(stage)  # the adjoint of a transform is another transform
        else:
            split = differentiate_program(stage, (True,) * len(stage.inputs))
            backward += count_flops(order_contractions(split.backward))
            saved.update(part for operand in split.saved for part in operand.parts)
    written = count_stored_elements(statement.tensor for statement in forward.statements)
    return _Counts(count_flops(forward), backward, written, frozenset(saved))


def convert_to_expression(polynomial: Polynomial) -> sympy.Expr:
    """Convert `polynomial`, factoring out the batch size. sympy's `factor` and `collect` are slow."""
    batch = get_size_symbol(BATCH.name)
    terms = [sympy.Mul(count, *map(get_size_symbol, monomial)) for monomial, count in polynomial.items()]
    per_example = sympy.Add(*(term / batch for term in terms if term.has(batch)))
    return sympy.Add(batch * per_example, *(term for term in terms if not term.has(batch)))
