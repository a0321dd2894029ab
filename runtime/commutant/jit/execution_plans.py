"""Builds the execution plan of a spec's graph. Nothing is lowered until a step runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from commutant.execution.execution_plan import Batching, ExecutionPlan, FusionGroup, NestedWeights
from commutant.execution.operators import Operator
from commutant.jit.operators import get_operator
from commutant_compiler.basis.nested import NestedBasis
from commutant_compiler.basis.orbits import compute_orbits
from commutant_compiler.frontend import layer_groups as steps
from commutant_compiler.frontend.chunkable_regions import find_chunkable_regions
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.ir.nodes import ConstantArray
from commutant_compiler.layers.dense.dropout import Dropout
from commutant_compiler.layers.dense.embedding import Embedding
from commutant_compiler.layers.dense.module import Module
from commutant_compiler.layers.sparse.edge_values import SelfLoops
from commutant_compiler.lowering.builder import RANDOM_SEED
from commutant_compiler.types.index_sets import format_membership_key, is_sparse


def build_execution_plan(graph: ModelGraph) -> ExecutionPlan:
    modules = dict.fromkeys(node.layer.use for node in graph.nodes if isinstance(node.layer, Module))
    return ExecutionPlan(
        graph.group,
        graph.inputs,
        tuple(_create_fusion_group(step) for step in graph.steps),
        {name: value.number for name, value in graph.results.items()},
        graph.parameters,
        {
            name: f"module_{name if name.isascii() and name.isidentifier() else number}"
            for number, name in enumerate(modules)
        },
        cache(partial(_create_batching, graph)) if is_sparse(graph.group) else Batching,
        cache(lambda: tuple(_iterate_nested_weights(graph))),
        next((node.name for step in graph.steps for node in step.nodes if node.layer.full_precision), ""),
    )


def _create_fusion_group(step: steps.LayerGroup) -> FusionGroup:
    parameters = [parameter for node in step.nodes for parameter in node.parameters]
    exact = step.exact_inputs if isinstance(step, steps.ProgramGroup) else {}
    return FusionGroup(
        step.nodes[0].kind,
        tuple(node.name for node in step.nodes),
        tuple(value.number for value in step.inputs),
        step.output.number,
        step.output.type,
        tuple(parameter.name for parameter in parameters),
        tuple(parameter.name for parameter in parameters if not parameter.trainable),
        _get_step_options(step),
        cache(partial(_get_step_operator, step)) if isinstance(step, steps.ProgramGroup) else None,
        {name: value.number for name, value in exact.items()},
        step.label_inputs if isinstance(step, steps.ProgramGroup) else (),
        RANDOM_SEED.name if any(node.layer.is_random for node in step.nodes) else "",
    )


def _get_step_operator(step: steps.ProgramGroup, padded: frozenset[str], training: bool) -> Operator:
    return get_operator(step.program(padded, training))


def _get_step_options(step: steps.LayerGroup) -> dict[str, Any]:
    """The properties of `step`, other than its types, that the executor reads."""
    node = step.nodes[-1]
    match node.layer:
        case Dropout() if len(step.nodes) == 1:
            return {"keeps_dtype": True, "is_identity": True}  # unless it draws a seed or clears padding
        case Embedding():
            return {"keeps_dtype": True}
        case Module(use=name):
            return {"name": name}
        case SelfLoops(fill=1):
            return {"keeps_ones": True}
    return {}


def _create_batching(graph: ModelGraph) -> Batching:
    programs = (step.program() for step in graph.steps if isinstance(step, steps.ProgramGroup))
    used = {name for program in programs for name in program.auxiliary_input_names}
    members = (axis for axis in graph.group.axes if format_membership_key(axis) in used)
    mixing = graph.mixing
    regions = tuple(tuple(step.output.number for step in region) for region in find_chunkable_regions(graph))
    return Batching(tuple(members), f"layer {mixing.name!r} ({mixing.location})" if mixing else "", regions)


def _iterate_nested_weights(graph: ModelGraph) -> Iterator[NestedWeights]:
    for parameters, node in {node.parameters: node for node in graph.nodes if node.basis}.items():
        assert node.basis
        reduces = ("sum" if node.layer.model_dump().get("reduce") in ("sum", ("sum",)) else "mean", "mean")
        for basis, parameter, reduce in zip((node.basis, node.basis.bias), parameters, reduces, strict=False):
            for position, part in enumerate(basis.finite, start=1):
                if isinstance(part, NestedBasis):
                    yield _create_nested_weights(parameter.name, basis.shape, position, part, reduce)


def _create_nested_weights(
    parameter: str, shape: tuple[int, ...], position: int, part: NestedBasis, reduce: str
) -> NestedWeights:
    order = part.in_order + part.out_order
    return NestedWeights(
        parameter,
        part.axis,
        shape,
        position,
        tuple(len(block.vectors) for block in part.blocks),
        tuple(len(list(level)) for _, level in itertools.groupby(len(block.kept) for block in part.blocks)),
        ConstantArray(
            f"nested {part.factor.key} {part.in_order} {order} {reduce}", partial(part.matrices, reduce)
        ),
        {
            name: ConstantArray(f"orbits {candidate.key} {order}", compute_orbits(candidate, order).labels)
            for name, candidate in part.factor.candidates
        },
    )
