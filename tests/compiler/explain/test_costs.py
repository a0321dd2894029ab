"""FLOPs and memory, against closed-form counts and PyTorch's own counter."""

import pytest
import sympy
import torch
from torch.utils.flop_counter import FlopCounterMode

import commutant
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.frontend.build import build_graph

batch, n = sympy.symbols("batch n")
IN_CHANNELS, OUT_CHANNELS = 5, 7


def create_spec(*layers, order=1, channels=IN_CHANNELS):
    return {"group": "S_n", "inputs": {"x": {"order": order, "channels": channels}}, "layers": list(layers)}


def compute_cost(spec):
    return explain_graph(build_graph(spec), "spec").cost


def are_equal(left, right):
    return sympy.expand(left - right) == 0


def test_a_deep_sets_layer_matches_closed_form_costs():
    cost = compute_cost(create_spec({"linear": {"channels": OUT_CHANNELS, "reduce": "sum"}}))
    mix = 2 * IN_CHANNELS * OUT_CHANNELS
    # Pool; mix the pool and add the bias; mix each element and add the broadcast.
    assert are_equal(
        cost.forward_flops, batch * (n * IN_CHANNELS + mix + OUT_CHANNELS + n * (mix + OUT_CHANNELS))
    )
    # Pool grad_output; two products for each weight and for x; the broadcast to x; the bias.
    assert are_equal(
        cost.backward_flops, batch * (n * OUT_CHANNELS + 2 * (n + 1) * mix + n * IN_CHANNELS + OUT_CHANNELS)
    )
    assert are_equal(cost.forward_memory, batch * (IN_CHANNELS + OUT_CHANNELS + n * OUT_CHANNELS))
    assert are_equal(cost.saved_memory, batch * (n * IN_CHANNELS + IN_CHANNELS))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_only_the_index_permutations_are_mixed_at_full_size(order):
    def compute_leading_coefficient(channels):
        cost = compute_cost(create_spec({"linear": {"channels": channels}}, order=order, channels=channels))
        return sympy.Poly(cost.forward_flops, batch, n).coeff_monomial(batch * n**order)

    assert compute_leading_coefficient(4) - 2 * compute_leading_coefficient(3) + compute_leading_coefficient(
        2
    ) == 2 * 2 * sympy.factorial(order)


def test_a_diagonal_costs_n_and_not_n_squared():
    cost = compute_cost(create_spec({"linear": {"order": 2, "channels": OUT_CHANNELS}}))
    # The rows and the columns are broadcast to every entry, and added once.
    assert sympy.Poly(cost.forward_flops, batch, n).coeff_monomial(batch * n**2) == OUT_CHANNELS


@pytest.mark.parametrize("name", ["deepsets", "ign", "exchangeable"])
def test_flops_are_within_15_percent_above_pytorchs_matmul_count(name):
    model = commutant.compile(name, backend="torch")
    ((_, value_type),) = model.graph.inputs.items()
    x = torch.randn(2, *[9] * len(value_type.axes), value_type.channels, requires_grad=True)
    sizes = {"batch": 2} | dict.fromkeys(value_type.axes, 9)
    cost = explain_graph(model.graph, name, sizes).cost
    with FlopCounterMode(display=False) as forward:
        y = model(x)
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    assert 1 <= cost.forward_flops / forward.get_total_flops() < 1.15
    assert 1 <= cost.backward_flops / backward.get_total_flops() < 1.15


def test_a_value_that_two_steps_need_is_saved_once():
    dense = {"mlp": {"hidden": [], "channels": OUT_CHANNELS}}
    # relu saves its result, and the next layer saves the same tensor as its input.
    assert are_equal(
        compute_cost(create_spec(dense, "relu", dense)).saved_memory, batch * n * (IN_CHANNELS + OUT_CHANNELS)
    )


def test_totals_exclude_unused_layers_and_count_shared_weights_once():
    layers = [
        {"linear": {"channels": 99}, "name": "unused"},
        {"repeat": {"times": 3, "share": True, "layers": ["linear"]}, "from": "x"},
    ]
    explanation = explain_graph(build_graph(create_spec(*layers)), "spec")
    assert are_equal(explanation.cost.forward_flops, 3 * compute_cost(create_spec("linear")).forward_flops)
    model = commutant.compile(create_spec(*layers))
    assert explanation.parameter_count == sum(parameter.numel() for parameter in model.parameters())
    remarks = list(explanation.collect_remarks().values())
    assert [remark.split()[0] for remark in remarks] == ["left", "shares", "shares"]


def test_a_long_cyclic_layer_costs_n_log_n():
    size = 4096
    spec = create_spec("linear", channels=1) | {"group": {"t": {"cyclic": size}}}
    explanation = explain_graph(build_graph(spec), "spec")
    two_transforms = 2 * 2.5 * size * 12
    assert 1 <= explanation.cost.forward_flops.expand().coeff(batch) / two_transforms < 1.5
    assert explanation.collect_remarks() == {}
