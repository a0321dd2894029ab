"""`check` on value symmetries: it accepts equivariant models and detects injected bugs."""

import hypothesis
import numpy as np
import pytest
import torch

import commutant
from commutant.checking import Example
from commutant.checking.tables import sample_increasing_values
from tests.integration.values.reference import build_table_spec


def build_signature(values):
    inputs = build_table_spec(values)["inputs"]
    return {"group": "S_n x S_f", "inputs": inputs, "outputs": {"y": {"axes": ["n", "f"], "channels": 1}}}


def count_smaller(x, compare=torch.lt):
    return compare(x[:, None], x[:, :, None]).sum(2).to(x.dtype)


def count_equal(x):
    return count_smaller(x, torch.eq)


def count_by_kind(x, kinds):
    return torch.where(kinds[:, None, :, None] == 1, count_equal(x), count_smaller(x))


def reject_missing(x):
    if x.isnan().any():
        raise ValueError("NaN")
    return count_smaller(x)


class Scorer(torch.nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.head = counts, torch.nn.Linear(1, 1)

    def forward(self, x):
        return self.head(self.counts(x)).tanh()


EQUIVARIANT_MODELS = {
    "smaller values": ("ordered", count_smaller),
    "equal values": ("categorical", count_equal),
    "each by its kind": ("mixed", count_by_kind),
    "a module": ("ordered", Scorer(count_smaller)),
    "a float32 module": ("ordered", lambda x: count_smaller(x.float())),
}
NON_EQUIVARIANT_MODELS = {
    "raw values": ("ordered", lambda x: x.nan_to_num()),
    "a trace of raw values": ("ordered", lambda x: count_smaller(x) + 1e-6 * x.nan_to_num().tanh()),
    "standardized values": (
        "ordered",
        lambda x: torch.nn.functional.normalize(x - x.nanmean(1, True), dim=1).nan_to_num(),
    ),
    "signs": ("ordered", lambda x: count_smaller(x) * (x > 0)),
    "ties broken by position": ("ordered", lambda x: x.argsort(dim=1, stable=True).argsort(1).to(x.dtype)),
    "missing as zero": ("ordered", lambda x: count_smaller(x.nan_to_num())),
    "rounded to float32": ("ordered", lambda x: count_smaller(x.float()).double()),
    "ties within a tolerance": ("ordered", lambda x: count_smaller(x, lambda a, b: a < b - 1e-13)),
    "columns ranked together": ("ordered", lambda x: count_smaller(x.flatten(1, 2)).view_as(x)),
    "a special first column": ("ordered", lambda x: count_smaller(x) + count_smaller(x)[:, :, :1]),
    "ordered categories": ("categorical", count_smaller),
    "kinds ignored": ("mixed", lambda x, kinds: count_smaller(x)),
    "kinds swapped": ("mixed", lambda x, kinds: count_by_kind(x, 1 - kinds)),
    "a module on raw values": ("ordered", Scorer(torch.nan_to_num)),
}
SLOW_CASES = (
    "signs",
    "ties within a tolerance",
    "a special first column",
    "kinds swapped",
    "standardized values",
)
ONLY_EQUIVARIANCE = {"skip": ["batch", "gradients"], "lengths": {"n": (1, 6), "f": (1, 3)}}


@pytest.mark.parametrize("name", EQUIVARIANT_MODELS)
def test_equivariant_models_pass(name):
    values, model = EQUIVARIANT_MODELS[name]
    assert commutant.check(model, build_signature(values), examples=20)["equivariance"].status == "passed"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n in SLOW_CASES)) for n in NON_EQUIVARIANT_MODELS]
)
def test_injected_bugs_are_detected(name, monkeypatch):
    monkeypatch.setattr("commutant.checking.search.SHRINK_RUNS", 12)
    values, model = NON_EQUIVARIANT_MODELS[name]
    with pytest.raises(commutant.CheckFailed) as exc_info:
        commutant.check(model, build_signature(values), **ONLY_EQUIVARIANCE)
    failure = exc_info.value
    assert failure.failure.name == "equivariance"
    assert failure.example.maps == (name not in ("ties broken by position", "a special first column"))
    assert ("maps each column's values" in failure.failure.detail) == failure.example.maps
    with pytest.raises(commutant.CheckFailed):
        commutant.check(
            model, build_signature(values), replay=eval(repr(failure.example), {"Example": Example})
        )


def test_model_that_rejects_missing_values_is_reported():
    report = commutant.check(reject_missing, build_signature("ordered"), examples=20)
    assert "did not take missing values" in report["equivariance"].detail


def test_sparse_function_comparing_across_columns_fails(monkeypatch):
    monkeypatch.setattr("commutant.checking.search.SHRINK_RUNS", 0)

    def compare_across_columns(x, edge_index):
        source, target = x[edge_index]
        return (source < target.flip(1)).sum(1).to(x.dtype)

    spec = build_table_spec("ordered", sparse=True) | {"outputs": {"y": {"axes": ["edges"], "channels": 1}}}
    del spec["layers"]
    commutant.check(lambda x, e: (x[e[0]] < x[e[1]]).sum(1).to(x.dtype), spec, examples=15)
    with pytest.raises(commutant.CheckFailed, match="equivariance"):
        commutant.check(compare_across_columns, spec, examples=15)


@pytest.mark.parametrize("values", ["ordered", "mixed"])
def test_compiled_models_pass(values):
    layers = [{"ranks": {}, "name": "r"}, {"frequencies": {}, "from": "x"}, {"contract": "ifg->if"}]
    model = commutant.compile(build_table_spec(values, *layers, {"mlp": {"with": "r", "activation": "tanh"}}))
    report = commutant.check(model, examples=10, backends=["torch"])
    assert {report[name].status for name in ("batch", "equivariance", "padding", "gradients")} == {"passed"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_maps_increase_strictly_in_floating_point(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        values = sample_increasing_values(rng, 40, dtype)
        assert values.dtype == dtype and values.isfinite().all() and (values[1:] > values[:-1]).all()


@hypothesis.settings(max_examples=30)
@hypothesis.given(commutant.strategies.cases(build_signature("ordered"), ties=True, dtype=torch.float32))
def test_public_cases_preserve_column_order(case):
    x, transformed = case.inputs["x"], case.moved_inputs["x"]
    assert torch.equal(count_smaller(transformed), case.move_output(count_smaller(x)))
    assert torch.equal(transformed.isnan(), case.move_output(x.isnan()))
