"""An explanation as JSON. Nothing is abridged, and costs are strings that sympy can read."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from commutant_compiler.explain.communication import Communication
from commutant_compiler.explain.comparisons import describe_rank_channels
from commutant_compiler.explain.costs import Cost
from commutant_compiler.explain.explanation import Explanation, LayerSummary
from commutant_compiler.explain.finite import FiniteGroupSummary, get_complete_basis_size
from commutant_compiler.explain.formatting import format_large_number
from commutant_compiler.explain.text_form import format_formula
from commutant_compiler.types.orders import compute_order
from commutant_compiler.types.tensors import TensorType

JsonObject = dict[str, Any]
MAX_JSON_INTEGER = 10**300  # JSON readers fail on integers much longer


def to_json(explanation: Explanation) -> str:
    graph, remarks = explanation.graph, explanation.collect_remarks()
    shared = {details: _serialize_layer(details) for details in explanation.distinct_layers}
    layers = [
        {
            "name": node.name,
            "kind": node.kind,
            "from": [explanation.get_value_name(value) for value in node.inputs],
            **({"remark": remarks[node]} if node in remarks else {}),
            **shared[details],
        }
        for node, details in explanation.layers.items()
    ]
    data = {
        "spec": explanation.title,
        "inputs": {name: _serialize_type(value_type) for name, value_type in graph.inputs.items()},
        "outputs": {name: _serialize_type(value_type) for name, value_type in graph.outputs.items()},
        "sizes": dict(explanation.sizes),
        "parameters": explanation.parameter_count,
        **_serialize_cost(explanation.cost),
        "finite_groups": {details.axis: _serialize_group(details) for details in explanation.finite_groups},
        "communication": {each.axis: _serialize_communication(each) for each in explanation.communication},
        "layers": layers,
    }
    return json.dumps(data, indent=2)


def _serialize_layer(details: LayerSummary) -> JsonObject:
    node = details.node
    data = {
        "inputs": [_serialize_type(value.type) for value in node.inputs],
        "output": _serialize_type(node.type),
        "parameters": details.parameter_count,
        "parameter_shapes": details.parameter_shapes,
        **_serialize_cost(details.cost),
    }
    if defined := describe_rank_channels(node):
        data["definitions"] = defined
    if maps := node.basis or details.on_families:
        data |= {
            "basis_size": details.basis_size,
            "complete_size": get_complete_basis_size(node.basis) if node.basis else maps.complete_size,
            "bias_size": details.bias_size,
            "basis": list(map(format_formula, details.get_weight_formulas())),
            "bias": list(map(format_formula, details.get_bias_formulas())),
        }
    return data


def _serialize_group(details: FiniteGroupSummary) -> JsonObject:
    order, spectrum = compute_order(details.factor), details.spectrum
    return {
        "order": order if order < MAX_JSON_INTEGER else format_large_number(order),
        "orbits": details.orbits,
        "eigenvalues": spectrum.eigenvalues if spectrum else None,
        "multiplicities": spectrum.multiplicities if spectrum else None,
        "counts": [asdict(count) for count in details.counts],
    }


def _serialize_communication(details: Communication) -> JsonObject:
    if details.obstacle:
        return {"obstacle": details.obstacle}
    return {
        name: {**{kind: str(size) for kind, size in volumes.items()}, "sent": str(details.sent(volumes))}
        for name, volumes in (("forward", details.forward), ("backward", details.backward))
    }


def _serialize_type(value_type: TensorType) -> JsonObject:
    entries = "categories" if value_type.categories else "channels"
    symmetry = {"values": value_type.values} if value_type.values else {}
    return {"axes": value_type.axes, entries: value_type.categories or value_type.channels, **symmetry}


def _serialize_cost(cost: Cost) -> JsonObject:
    return {
        "flops": {"forward": str(cost.forward_flops), "backward": str(cost.backward_flops)},
        "memory": {"forward": str(cost.forward_memory), "saved": str(cost.saved_memory)},
    }
