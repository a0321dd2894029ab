"""`bilinear` against `linear` on the outer product, and `linear`'s maxima and minima against brute force."""

import json

import pytest
import torch
from torch.testing import assert_close

import commutant
from commutant.checking.completeness import check_completeness
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.explain.json_form import to_json
from commutant_compiler.explain.latex_form import to_latex
from tests.integration.products.reference import assert_matches_reference, build_model, generate_operands

NESTED = {"n": "symmetric", "m": {"within": "n"}}
SET_AND_CYCLIC = {"n": "symmetric", "p": {"cyclic": 3}}


def randomize_parameters(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def compute_outer_product(x, z, pairs):
    x = x[(..., *[None] * (z.dim() - 2), slice(None))]
    z = z[(slice(None), *[None] * (x.dim() - z.dim()))]
    return (x[..., None] * z[..., None, :]).flatten(-2) if pairs == "all" else x * z


@pytest.mark.parametrize(
    ("group", "types", "out_axes", "options", "backend"),
    [
        ("S_n", [("nn", 2), ("nn", 2)], "nn", {}, "torch"),
        ("S_n", [("nn", 2), ("n", 3)], "n", {"pairs": "all", "reduce": "sum"}, "torch"),
        ("S_n", [("", 1), ("n", 2)], "nn", {}, "torch"),
        ("S_n", [("n", 3), ("n", 3)], "nn", {}, "numba"),
        (NESTED, [("nm", 2), ("nm", 2)], "nm", {}, "torch"),
        (SET_AND_CYCLIC, [("pn", 2), ("np", 2)], "np", {}, "torch"),
    ],
)
def test_bilinear_equals_linear_on_outer_product(group, types, out_axes, options, backend):
    layer = {"bilinear": {"axes": list(out_axes), "channels": 2, **options}}
    model = randomize_parameters(build_model(layer, types, backend, group))
    weight, bias = model.parameters()
    joint = list(types[0][0] + types[1][0])
    reduce = options.get("reduce", "mean")
    linear = commutant.Linear(
        group, joint, list(out_axes), weight.shape[1], 2, reduce=reduce, backend="torch"
    )
    linear.weight, linear.bias = weight, bias

    def reference(x, z):
        return linear(compute_outer_product(x, z, options.get("pairs")))

    operands = generate_operands(types, 3, {"n": 4, "m": 2, "p": 3})
    assert_matches_reference(model, reference, operands, sizes=[4, 0, 3] if group == "S_n" else None)
    grad_output = torch.randn_like(reference(*operands))
    assert_close(
        *(torch.autograd.grad(f(*operands), [weight, bias], grad_output) for f in (model, reference))
    )


def test_max_cost_excludes_matrix_products_from_explained_basis():
    layers = {}
    for max_cost in (None, 2):
        graph = build_model({"bilinear": {"max_cost": max_cost}}, [("nn", 1)] * 2, "torch").graph
        (layers[max_cost],) = json.loads(to_json(explain_graph(graph, "")))["layers"]
    assert (layers[None]["basis_size"], layers[2]["basis_size"], layers[2]["complete_size"]) == (
        203,
        195,
        203,
    )
    assert layers[2]["basis"] == [term for term in layers[None]["basis"] if not term.endswith("n^3")]
    assert "y[i,j] = mean(k: x[i,k] z[k,j]); cost n^3" in layers[None]["basis"]
    assert "y[i,j] = mean(k,l: x[i,k] z[l,j]); cost n^2" in layers[2]["basis"]
    assert "n**3" in layers[None]["flops"]["forward"]
    assert "n**3" not in layers[2]["flops"]["forward"] + layers[2]["flops"]["backward"]
    assert "z_{" in to_latex(explain_graph(graph, ""))


@pytest.mark.parametrize(
    ("group", "axes", "max_cost", "detail"),
    [
        ("S_n", "nn", None, "rank 203, Burnside's count 203"),
        ("S_n", "nn", 2, "rank 195, capped count 195, Burnside's count 203"),
        (NESTED, "nm", None, "rank 12, Burnside's count 12"),
        (SET_AND_CYCLIC, "np", None, "rank 45, Burnside's count 45"),
    ],
)
def test_completeness(group, axes, max_cost, detail):
    model = build_model({"bilinear": {"max_cost": max_cost}}, [(axes, 2)] * 2, "torch", group)
    (result,) = check_completeness([model.graph])
    assert result.status == "passed"
    assert detail in result.detail


def compute_pooled_maps(x, partitions, reduction):
    """Yield each map's result [batch, *outputs, channels], with input-only indices reduced jointly."""
    for partition in partitions:
        inputs, outputs = (
            "".join("ijklmn"[b] for b in side) for side in (partition.inputs, partition.outputs)
        )
        output_indices = "".join(dict.fromkeys(letter for letter in inputs if letter in outputs))
        reduced_indices = "".join(set(inputs) - set(output_indices))
        values = (
            torch.einsum(f"B{inputs}C->B{output_indices}C{reduced_indices}", x)
            .unsqueeze(-1)
            .flatten(2 + len(output_indices))
        )
        pool = reduction(values, -1) if values.shape[-1] else values.sum(-1)
        y = x.new_zeros(len(x), *[x.shape[1]] * len(outputs), x.shape[-1])
        distinct = "".join(dict.fromkeys(outputs))
        view = torch.einsum(f"B{outputs}C->B{distinct}C", y)
        pool = torch.einsum(
            f"B{output_indices}C->B{''.join(i for i in distinct if i in output_indices)}C", pool
        )
        view.add_(pool[(slice(None), *(slice(None) if i in output_indices else None for i in distinct))])
        yield y, bool(reduced_indices)


@pytest.mark.parametrize(
    ("order", "reduce", "backend"),
    [(2, ["max"], "torch"), (2, ["mean", "max", "min"], "torch"), (1, ["min", "sum"], "numba")],
)
def test_aggregators_in_linear(order, reduce, backend):
    model = randomize_parameters(
        commutant.Linear("S_n", 2, order, 3, 2, bias=False, reduce=reduce, backend=backend)
    )
    partitions = model.double().graph.nodes[0].basis.partitions
    functions = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin}

    def reference(x):
        y = 0
        for name, weight in zip(reduce, model.parameters(), strict=True):
            maps = compute_pooled_maps(x, partitions, functions[name])
            used = [result for result, is_pooled in maps if is_pooled or name == reduce[0]]
            y = y + torch.einsum("k...c,kcd->...d", torch.stack(used), weight)
        return y

    assert_matches_reference(
        model, reference, generate_operands([("nn", 3)], 3, {"n": 4}, integers=True), sizes=[4, 0, 3]
    )


@pytest.mark.parametrize("group", [NESTED, SET_AND_CYCLIC])
def test_aggregators_with_additional_axes(group):
    layer = {"linear": {"reduce": ["max", "min"]}}
    assert commutant.check(
        build_model(layer, [(group, 2)], "torch", group), backends=["torch"], examples=4
    ).passed


@pytest.mark.parametrize(
    ("layer", "types", "message"),
    [
        ({"bilinear": {}}, [("n", 2), ("n", 3)], "pairs: all"),
        ({"bilinear": {}}, [("n", 2)] * 3, "takes two values"),
        ({"bilinear": {}}, [("nnn", 1)] * 2, "past the limit of 5,000"),
        ({"linear": {"reduce": ["max", "max"]}}, [("n", 2)], "twice"),
        ({"linear": {"reduce": "max"}}, [("p", 2)], "with a dynamic size"),
    ],
)
def test_invalid_spec_is_rejected(layer, types, message):
    with pytest.raises(commutant.SpecError, match=message):
        build_model(layer, types, "torch", SET_AND_CYCLIC)
