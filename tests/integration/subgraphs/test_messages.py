import types

import pytest
import torch

from commutant import backends
from commutant.subgraphs import FindSubgraphs
from tests.integration.subgraphs import reference
from tests.integration.subgraphs.reference import (
    MOLECULE,
    build_edge_index,
    build_randomized_model,
    build_spec,
    split,
)

FAMILIES = {"atoms": "nodes", "bonds": "edges", "rings": {"cycles": [3, 5]}, "small": {"cycles": [3, 4]}}


def run_layer_and_reference(source, in_order, target, out_order, backend="torch", **options):
    """Run a layer on an input with distinct entries. Return (model, graph, actual, expected)."""
    layers = [
        {"linear": {"family": source, "order": in_order, "channels": 3}},
        {"tanh": {}, "name": "start"},
        {"linear": {"family": target, "order": out_order, "channels": 2, **options}, "name": "y"},
    ]
    model = build_randomized_model(build_spec(FAMILIES, *layers, outputs=["start", "y"]), backend)
    graph = types.SimpleNamespace(
        x=torch.randn(10, 2, dtype=torch.float64), edge_index=build_edge_index(MOLECULE)
    )
    values = model(graph)
    sources, targets = (FindSubgraphs(model).domains(graph, family) for family in (source, target))
    node = model.graph.nodes[-1]
    basis = node.layer.messages(model.graph.group, (node.inputs[0].type,)).basis
    options.pop("mix", None)
    if options.pop("basis", None):
        options["overlap"] = None
    xs = split(values["start"].detach(), sources, in_order)
    weight, bias = model.linear_y.weight.detach(), model.linear_y.bias.detach()
    return model, graph, values["y"], reference.layer(basis, weight, bias, xs, sources, targets, **options)


@pytest.mark.parametrize(
    ("source", "in_order", "target", "out_order", "options"),
    [
        ("atoms", 0, "bonds", 0, {}),
        ("rings", 2, "atoms", 1, {}),
        ("bonds", 0, "rings", 1, {"overlap": "inside"}),
        ("bonds", 1, "rings", 1, {"reduce": "sum"}),
        ("rings", 1, "bonds", 2, {"overlap": "inside"}),
        ("bonds", 2, "small", 2, {"overlap": "inside"}),
        ("rings", 2, "rings", 0, {}),
        ("rings", 1, "rings", 2, {"overlap": {"at_least": 2}}),
        ("rings", 2, "small", 2, {}),
        ("small", 3, "bonds", 1, {"reduce": "sum"}),
        ("rings", 1, "bonds", 1, {"aggregate": "mean"}),
        ("bonds", 1, "rings", 0, {"aggregate": "mean"}),
        ("rings", 1, "bonds", 2, {"aggregate": "max"}),
        ("bonds", 1, "rings", 0, {"aggregate": "min"}),
        ("rings", 2, "rings", 2, {"basis": "partitions"}),
        ("small", 3, "small", 3, {"basis": "partitions", "reduce": "sum"}),
    ],
)
def test_layer_matches_reference(source, in_order, target, out_order, options):
    *_, actual, expected = run_layer_and_reference(source, in_order, target, out_order, **options)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("mix", ["source", "overlap", "target"])
def test_output_is_independent_of_matmul_placement(mix):
    *_, actual, expected = run_layer_and_reference("small", 2, "small", 2, mix=mix)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_kernels_match_reference_values_and_gradients(backend):
    if backend not in backends.list_available_backends(torch.device("cpu")):
        pytest.skip(f"{backend} cannot run on this CPU")
    model, graph, actual, expected = run_layer_and_reference("small", 2, "bonds", 1, backend, mix="overlap")
    torch.testing.assert_close(actual, expected)
    gradients = torch.autograd.grad(actual.sin().sum(), list(model.parameters()))
    model.backend = "torch"
    expected_gradients = torch.autograd.grad(model(graph)["y"].sin().sum(), list(model.parameters()))
    torch.testing.assert_close(gradients, expected_gradients)
