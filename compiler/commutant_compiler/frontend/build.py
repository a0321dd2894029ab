"""Building the type-checked graph of a spec."""

from __future__ import annotations

import math
from typing import Any

from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.expansion import Expansion
from commutant_compiler.frontend.inputs import read_inputs
from commutant_compiler.frontend.layer_groups import group_layers
from commutant_compiler.frontend.model import ModelGraph, Value
from commutant_compiler.spec.document import Source, SpecPath, read_document
from commutant_compiler.spec.families import read_families
from commutant_compiler.spec.groups import parse_group
from commutant_compiler.spec.limits import MAX_PARAMETERS
from commutant_compiler.spec.messages import suggest_name
from commutant_compiler.spec.model import Spec

DEFAULT_OUTPUT = "output"


def build_graph(source: Source, *, self_contained: bool = False) -> ModelGraph:
    """Read and check a spec, given as a path, a dict or a built-in spec's name. Nothing is lowered yet.

    A `self_contained` spec, such as a checkpoint's, may name no other file.
    """
    data, root = read_document(source)
    spec = Spec.read(data, root, "the spec")
    with root.at("group").attach_location():
        group, serialized_group = parse_group(spec.group, None if self_contained else root.directory)
        serialized = _inline_group(data, serialized_group)
    group, inputs = read_inputs(group, spec.inputs, root)
    group = read_families(group, inputs, spec.families, root)

    expansion = Expansion(group, inputs, spec, root)
    last, named = expansion.run()
    if spec.outputs is None:
        results = {next((name for name, value in named.items() if value == last), DEFAULT_OUTPUT): last}
    else:
        results = _resolve_outputs(spec.outputs, named, root.at("outputs"))
    for name, value in results.items():
        if value.number < len(inputs):
            raise root.at("outputs" if spec.outputs else "layers").error(
                f"the output {name!r} is an input of the model", "Return the result of a layer."
            )

    group, nodes = expansion.group, tuple(expansion.nodes)
    steps = group_layers(group, nodes, results.values())
    graph = ModelGraph(serialized, group, inputs, results, nodes, steps)
    size = sum(math.prod(parameter.shape) for parameter in graph.parameters)
    if size > MAX_PARAMETERS:
        raise root.at("layers").error(
            f"the model has {size:,} parameters, past the limit of {MAX_PARAMETERS:,}",
            "Use fewer channels or lower orders.",
        )
    return graph


def _inline_group(data: dict[str, Any], serialized_group: Any) -> dict[str, Any]:
    """Return the spec as a checkpoint stores it, validated so that a saved model can be loaded."""
    try:
        return read_document({**data, "group": serialized_group})[0]
    except SpecError as error:
        raise SpecError(
            f"with its graphs inlined, {error.cause}", "Use fewer graphs, or smaller ones."
        ) from None


def _resolve_outputs(
    names: tuple[str, ...], named: dict[str, Value], spec_path: SpecPath
) -> dict[str, Value]:
    for position, name in enumerate(names):
        if name not in named:
            raise spec_path.at(position).error(
                f"no layer is named {name!r}", suggest_name(name, named, "The names are")
            )
        if name in names[:position]:
            raise spec_path.at(position).error(f"the output {name!r} is listed twice", "Remove one.")
    return {name: named[name] for name in names}
