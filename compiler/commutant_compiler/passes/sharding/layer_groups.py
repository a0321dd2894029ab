"""Sharding of a model's layer groups."""

from __future__ import annotations

from commutant_compiler.caching import cache_on_instance
from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.layer_groups import LayerGroup, ProgramGroup
from commutant_compiler.frontend.model import ModelGraph
from commutant_compiler.passes.sharding.axis import ShardedAxis
from commutant_compiler.passes.sharding.collectives import ShardedProgram
from commutant_compiler.passes.sharding.partition import UnshardableError, shard_program
from commutant_compiler.spec.messages import format_names, suggest_name
from commutant_compiler.types.groups import Axes, Symmetric, Within
from commutant_compiler.types.index_sets import is_sparse

_shard_program_cached = cache_on_instance(shard_program)


def list_shardable_axes(graph: ModelGraph) -> Axes:
    """The symmetric axes of a dense model's inputs."""
    input_axes = {axis for value_type in graph.inputs.values() for axis in value_type.axes}
    factors = () if is_sparse(graph.group) else graph.group.factors
    return tuple(
        axis for axis, factor in factors if axis in input_axes and type(factor) in (Symmetric, Within)
    )


def select_sharded_axis(graph: ModelGraph, name: str | None) -> ShardedAxis:
    """The axis of this name or, with none, the only one that can be split."""
    options = list_shardable_axes(graph)
    if not options:
        kind = "is sparse" if is_sparse(graph.group) else "has no symmetric axis"
        raise ValueError(f"the model {kind}, so it cannot be sharded; split its batch with DDP instead")
    if name is None and len(options) > 1:
        raise ValueError(f"specify the axis to shard: the model has {format_names(options)}")
    if name is not None and name not in options:
        hint = suggest_name(name, options, "The axes that can be sharded are")
        raise ValueError(f"{name!r} is not a symmetric axis of the model's inputs. {hint}")
    return ShardedAxis(graph.group, name or options[0])


def shard_group(
    step: LayerGroup, axis: ShardedAxis, padded: frozenset[str] = frozenset(), training: bool = False
) -> ShardedProgram | None:
    """The sharded program of `step`, or None for a user's module, which runs on each shard unchanged."""
    node = step.nodes[0]
    try:
        if any(value.type.values for value in step.inputs):
            raise UnshardableError("reads a table with a value symmetry, which is sorted as a whole")
        if isinstance(step, ProgramGroup):
            return _shard_program_cached(step.program(padded, training), axis)
    except UnshardableError as reason:
        raise SpecError(
            f"the layer {node.name!r} cannot be sharded along {axis.name!r}: it {reason}",
            "Shard another axis, or split the batch with DDP.",
            node.location,
        ) from None
    return None
