"""Maps along ordered axes are independent and span exactly the patterns of equalities and comparisons."""

import itertools
import json
import math

import pytest
import torch

import commutant
from commutant.checking.completeness import check_completeness
from commutant_compiler.basis import linear as bases
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.explain.json_form import to_json
from commutant_compiler.explain.latex_form import to_latex
from tests.integration.ordered.reference import KINDS, build_layer, call_layer, generate_tied_keys

PATTERN_COUNTS = {"ordered": (4, 23, 175), "categorical": (3, 12, 60), "position": (3, 13, 75)}
NO_TIES = torch.tensor([[[[0, 0, 1, 1]], [[1, 1, 1, 0]]]])  # rank statistics of two distinct keys
AXIS_PAIRS = [("n", "n"), ("n", "nn"), ("nn", "nn")]


def compute_pattern(indices, keys, kind):
    compare = (lambda a, b: a == b) if kind == "categorical" else (lambda a, b: (a > b) - (a < b))
    return tuple((i == j, compare(keys[i], keys[j])) for i, j in itertools.combinations(indices, 2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("source", "target"), [*AXIS_PAIRS, ("nn", "n")])
def test_layer_spans_exactly_the_comparison_patterns(kind, source, target):
    order = len(source + target)
    increments = itertools.product((1,) if kind == "position" else (0, 1), repeat=order - 1)
    keys = torch.tensor([(0, *steps) for steps in increments]).cumsum(1)
    tuples = list(itertools.product(range(order), repeat=order))
    patterns = [compute_pattern(indices, key_row, kind) for key_row in keys.tolist() for indices in tuples]
    pattern_indices = {pattern: index for index, pattern in enumerate(dict.fromkeys(patterns))}
    assert len(pattern_indices) == PATTERN_COUNTS[kind][order - 2]

    # Channel m of the output is map m, and each batch element is one unit input under one key.
    layer = build_layer(kind, source, target, (1, len(pattern_indices)), bias=False)
    (weight,) = layer.parameters()
    weight.data.copy_(torch.eye(len(pattern_indices)).unsqueeze(1))
    units = torch.eye(order ** len(source), dtype=torch.float64).view(-1, *[order] * len(source), 1)
    y = call_layer(layer, torch.cat([units] * len(keys)), keys.repeat_interleave(len(units), 0))
    entries, labels = (
        y.detach().flatten(0, -2),
        torch.tensor([pattern_indices[pattern] for pattern in patterns]),
    )
    coefficients = torch.zeros(len(pattern_indices), len(pattern_indices), dtype=torch.float64).index_put(
        (labels,), entries
    )
    torch.testing.assert_close(entries, coefficients[labels])
    assert torch.linalg.matrix_rank(coefficients) == len(pattern_indices)


@pytest.mark.parametrize(
    ("kind", "source", "target", "group", "map_count", "bias_count"),
    [
        ("ordered", "nn", "nn", {}, 175, 4),
        ("categorical", "n", "nn", {}, 12, 3),
        ("position", "nr", "rnn", {"r": "symmetric"}, 26, 3),
        ("ordered", "nt", "nt", {"t": "ordered"}, 12, 1),
        ("ordered", "nm", "nm", {"m": {"within": "n"}}, 5, 1),
        ("categorical", "nmn", "nm", {"m": {"within": "n"}}, 15, 1),
        ("position", "nm", "nmnm", {"m": {"within": "n"}}, 23, 4),
        ("ordered", "pn", "np", {"p": {"cyclic": 3}}, 12, 1),
        pytest.param("ordered", "nn", "nnn", {}, 1662, 23, marks=pytest.mark.long),
        pytest.param("categorical", "nnn", "nnn", {}, 2471, 12, marks=pytest.mark.long),
    ],
)
def test_completeness_check_compares_rank_with_pattern_count(
    kind, source, target, group, map_count, bias_count
):
    (result,) = check_completeness([build_layer(kind, source, target, group=group).graph])
    assert result.status == "passed"
    assert (
        f"maps: rank {map_count:,}, count of patterns {map_count:,}; bias: rank {bias_count},"
        in result.detail
    )


def test_completeness_check_fails_without_tie_patterns(monkeypatch):
    layer = build_layer("ordered", "n", "n")
    monkeypatch.setattr("commutant.checking.completeness.enumerate_tie_patterns", lambda lengths: [NO_TIES])
    (result,) = check_completeness([layer.graph])
    assert result.status == "failed"
    assert "rank 3, count of patterns 4" in result.detail


@pytest.mark.parametrize(
    ("kind", "source", "target", "group"),
    [
        pytest.param("categorical", "nm", "nmn", {"m": {"within": "n"}}, marks=pytest.mark.long),
        ("position", "nr", "rn", {"r": "symmetric"}),
        pytest.param("ordered", "pnn", "np", {"p": {"cyclic": 3}}, marks=pytest.mark.long),
    ],
)
def test_check_passes_with_additional_axes(kind, source, target, group):
    layer = build_layer(kind, source, target, group=group, mean_over="matches")
    report = commutant.check(layer, examples=6, backends=(), skip=("completeness",))
    statuses = {result.name: result.status for result in report.results}
    assert [statuses[name] for name in ("equivariance", "padding", "gradients")] == ["passed"] * 3


@pytest.mark.filterwarnings("error")
def test_check_skips_equivariance_for_positional_axis():
    report = commutant.check(build_layer("position", "n", "n"), examples=4, backends=())
    statuses = {result.name: result.status for result in report.results}
    assert [statuses[name] for name in ("equivariance", "padding", "completeness")] == [
        "skipped",
        "passed",
        "passed",
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("source", "target"), AXIS_PAIRS)
def test_initialization_preserves_variance(kind, source, target):
    torch.manual_seed(0)
    layer = build_layer(kind, source, target, (48, 48))
    layer.reset_parameters()
    y = call_layer(
        layer, torch.randn(2, *[12] * len(source), 48, dtype=torch.float64), generate_tied_keys(2, 12)
    )
    assert 0.8 < y.var() < 1.25


def test_explain_lists_maps_and_cost_is_linear_in_tensor_size():
    def explain_layer(kind, source, target):
        return explain_graph(build_layer(kind, source, target).graph, "layer")

    explanation = explain_layer("ordered", "n", "n")
    layer = json.loads(to_json(explanation))["layers"][-1]
    conditions = [formula.partition(" for ")[2] for formula in layer["basis"]]
    assert conditions == ["", "key[j] = key[i]", "key[j] < key[i]", "key[j] > key[i]"]
    assert r"\mathrm{key}_{j} < \mathrm{key}_{i}" in to_latex(explanation)
    assert "y[i] = mean(j: x[j]) for j < i" in to_json(explain_layer("position", "n", "n"))
    for source, target in (("n", "n"), ("nn", "n"), ("nn", "nn")):
        for cost in vars(explain_layer("ordered", source, target).cost).values():
            (n,) = (symbol for symbol in cost.free_symbols if symbol.name == "n")
            assert cost.as_poly(n).degree() == len(source)


def test_basis_size_at_maximum_order():
    group = build_layer("ordered", "n", "n").graph.group
    stirling = (1, 31, 90, 65, 15, 1)
    weak_orders = [
        sum(math.factorial(k) * _compute_stirling_number(m, k) for k in range(m + 1)) for m in range(1, 7)
    ]
    size = bases.build_linear_basis(group, ("n",) * 3, ("n",) * 3, keys=(("n", "ordered"),)).size
    assert size == sum(map(math.prod, zip(stirling, weak_orders, strict=True)))


def _compute_stirling_number(n, k):
    return (
        int(n == k)
        if not n or not k
        else k * _compute_stirling_number(n - 1, k) + _compute_stirling_number(n - 1, k - 1)
    )


INPUTS = {
    "x": {"axes": ["n"], "channels": 2},
    "time": {"axes": ["n"], "values": "ordered"},
    "both": {"axes": ["n"], "channels": 2, "values": "categorical"},
    "table": {"axes": ["n", "r"], "values": "ordered"},
    "other": {"axes": ["r"], "values": "ordered"},
    "sequence": {"axes": ["t"], "channels": 2},
    "stamp": {"axes": ["t"], "values": "ordered"},
}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"linear": {"key": "x"}}, "compares the values of a table"),
        ({"linear": {"key": "table"}}, "must be an ordered or categorical column"),
        ({"linear": {"key": "tim"}}, "Did you mean 'time'"),
        ({"linear": {"key": "other"}}, "neither the layer's input nor its output"),
        ({"linear": {"key": "both"}}, "`column` does not choose one"),
        ({"linear": {"key": "both", "column": 2}}, "has no column 2"),
        ({"linear": {"key": ["time", "both"], "column": 0}}, "both key the axis 'n'"),
        ({"linear": {"key": "stamp"}, "from": "sequence"}, "not a symmetric axis"),
        ({"linear": {"key": "time"}, "from": "time"}, "raw values"),
        ({"linear": {}, "from": ["x", "time"]}, "takes one value"),
        ({"linear": {"key": "time", "reduce": "max"}}, "cannot pool along an ordered or keyed axis"),
        ({"linear": {"key": "time", "reduce": "sum", "mean_over": "matches"}}, "needs `reduce: mean`"),
        ({"linear": {"key": "time", "axes": ["n"] * 4}}, "past the limit of 3"),
        ({"linear": {"key": "time", "basis": "partitions"}}, "is for subgraphs"),
        ({"linear": {"key": "time", "overlap": "inside"}}, "between subgraphs"),
        ({"linear": {"mean_over": "matches"}}, "is for an ordered or keyed axis"),
        ({"linear": {"column": 0}}, "channels of a key"),
        ({"bilinear": {"with": "sequence"}, "from": "sequence"}, "no basis along the ordered axis"),
    ],
)
def test_invalid_spec_is_rejected(layer, message):
    group = {"n": "symmetric", "r": "symmetric", "t": "ordered"}
    with pytest.raises(commutant.SpecError, match=message):
        commutant.compile({"group": group, "inputs": INPUTS, "layers": [layer]})
