"""Validation of specs with `values`, their models' call arguments, and `commutant.table`."""

import datetime
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import commutant
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.explain.json_form import to_json
from commutant_compiler.frontend.build import build_graph
from tests.integration.values.reference import build_table_spec, generate_table

RAW_VALUE_LAYERS = ["linear", "mlp", "relu", "dropout", "layer_norm", "propagate", "pool", {"embedding": 4}]
RAW_VALUE_LAYERS += [{"module": "own"}, {"contract": "if->i"}, {"gather": "source"}]
RAW_VALUE_LAYERS += [{join: "x", "from": "r"} for join in ("add", "multiply", "concat")]


@pytest.mark.parametrize("layer", RAW_VALUE_LAYERS, ids=str)
def test_layer_reading_raw_values_is_rejected(layer):
    layer = {"from": "x"} | ({layer: {}} if isinstance(layer, str) else layer)
    with pytest.raises(commutant.SpecError, match="raw values") as exc_info:
        build_graph(build_table_spec("ordered", {"ranks": {}, "name": "r"}, layer, sparse=True))
    assert "`ranks`" in exc_info.value.remedy


def build_spec_with_inputs(group="S_n x S_f", **inputs):
    return {"group": group, "inputs": inputs, "layers": ["ranks"]}


INVALID_SPECS = {
    "compares the values of a table": build_table_spec("ordered", "ranks", "ranks"),
    "'values' in input 'x' must be": build_table_spec("sorted", "ranks"),
    "both 'values' and 'categories'": build_table_spec("ordered", "ranks", categories=3),
    "must lie along an axis": build_table_spec("mixed", "ranks", channels=3),
    "no axis to compare": build_spec_with_inputs(x={"axes": [], "values": "ordered"}),
    "has no columns": build_spec_with_inputs(
        {"n": "symmetric", "m": {"within": "n"}}, x={"axes": ["n", "m"], "values": "ordered"}
    ),
    "argument for the column kinds": build_spec_with_inputs(
        x={"axes": ["n", "f"], "values": "mixed"}, kinds={"axes": ["n"], "channels": 1}
    ),
    "is an input of the model": build_table_spec("ordered", "ranks") | {"outputs": ["x"]},
    "needs a sparse graph": build_table_spec("ordered", {"ranks": {"over": "x"}}),
    "rows are the nodes": build_table_spec(
        "ordered", {"ranks": {"over": "edges"}}, sparse=True, axes=["f", "n"]
    ),
    "'of' cannot be": build_table_spec("ordered", {"frequencies": ["marginal", "joint"]}),
    "past the limit": build_table_spec("ordered", "frequencies", axes=["n", "f", "f", "f"]),
}


@pytest.mark.parametrize("message", INVALID_SPECS)
def test_invalid_spec_is_rejected(message):
    with pytest.raises(commutant.SpecError, match=message):
        build_graph(INVALID_SPECS[message])


def test_kinds_accept_names_or_flags_per_batch_or_element():
    model = commutant.compile(build_table_spec("mixed", "ranks"))
    x, kind_names = generate_table(18, 2, 3).view(2, 9, 2), ["ordered", "categorical"]
    expected = model(x, kind_names)
    for kinds in (
        tuple(kind_names),
        [kind_names, kind_names],
        torch.tensor([False, True]),
        torch.tensor([[0, 1], [0, 1]]),
    ):
        assert torch.equal(model(x.unsqueeze(-1), kinds=kinds), expected)
    assert torch.equal(model(x, [kind_names, kind_names[::-1]])[1], model(x[1:], kind_names[::-1])[0])


@pytest.mark.parametrize(
    ("kinds", "error", "message"),
    [
        (["ordered", "Categorical"], ValueError, "Did you mean 'categorical'"),
        (["ordered"], ValueError, "size 1 on axis 'f'"),
        ("ordered", TypeError, "must be a list"),
        ([0, 1], TypeError, "must be a list"),
        (torch.tensor([0, 2]), ValueError, "1 is categorical"),
        (torch.ones(2), TypeError, "integer labels"),
    ],
)
def test_invalid_kinds_are_rejected(kinds, error, message):
    with pytest.raises(error, match=message):
        commutant.compile(build_table_spec("mixed", "ranks"))(torch.ones(1, 3, 2), kinds)


def test_complex_table_is_rejected():
    model = commutant.compile(build_table_spec("ordered", "ranks"))
    with pytest.raises(TypeError, match="real numbers"):
        model(torch.ones(1, 3, 2, dtype=torch.complex64))


def test_ranks_use_dtype_of_other_inputs():
    spec = build_table_spec("ordered", "ranks", {"add": "z"})
    spec["inputs"]["z"] = {"axes": ["n"], "channels": 3}
    y = commutant.compile(spec)(generate_table(4, 2)[None], torch.ones(1, 4, 3))
    assert y.dtype == torch.float32


def test_table_is_sorted_once_and_explained():
    spec = build_table_spec(
        "mixed", {"ranks": {}, "name": "a"}, {"frequencies": {}, "from": "x", "name": "b"}
    )
    data = json.loads(to_json(explain_graph(build_graph(spec | {"outputs": ["a", "b"]}), "table")))
    assert data["inputs"]["x"]["values"] == "mixed"
    assert [layer["kind"] for layer in data["layers"]] == ["sort", "ranks", "frequencies"]
    assert list(data["layers"][1]["definitions"])[:3] == ["below", "equal", "above"]
    assert data["layers"][2]["definitions"]["time"] == "n log n for each pair of columns"


def test_columns_of_any_type_convert_to_exact_table():
    day = datetime.date(2024, 1, 1)
    columns = {
        "id": [2**62 + 1, 2**62, float("nan"), 2**62 + 1],
        "time": np.array(
            ["2024-01-01T00:00:00.000000002", "2024-01-01T00:00:00.000000001", "NaT"] * 2, "M8[ns]"
        )[:4],
        "day": [day, day.replace(year=1), None, day],
        "size": torch.tensor([0.5, -1, torch.nan, 0.5], dtype=torch.bfloat16),
        "masked": np.ma.array([7, 1, 3, 7], mask=[0, 0, 1, 0]),
        "city": ["Oslo", "Lima", None, "Oslo"],
        "flag": [True, False, None, True],
    }
    x, kinds = commutant.table(columns)
    torch.testing.assert_close(x, x.new_tensor([[1], [0], [torch.nan], [1]]).expand(4, 7), equal_nan=True)
    assert kinds == ["ordered"] * 5 + ["categorical"] * 2
    with pytest.raises(ValueError, match="'b' has 1 rows, but column 'a' has 2"):
        commutant.table({"a": [1, 2], "b": [1]})
    with pytest.raises(TypeError, match="'a' holds values that cannot be compared"):
        commutant.table({"a": [1, "two"]})
    with pytest.raises(TypeError, match="'a' must be a list of values, not a str"):
        commutant.table({"a": "Oslo"})
    with pytest.raises(ValueError, match="'a' has several values in a row"):
        commutant.table({"a": [np.ones(2), np.zeros(2)]})


def test_data_frame_categories_preserve_kind_and_order():
    def build_series(ordered):  # stub of the `cat` accessor of a pandas Series
        return SimpleNamespace(cat=SimpleNamespace(codes=np.int8([2, -1, 0]), ordered=ordered))

    x, kinds = commutant.table({"zip": build_series(False), "size": build_series(True)})
    assert kinds == ["categorical", "ordered"] and x.nan_to_num(9).T.tolist() == [[2, 9, 0]] * 2
