"""The generated pages and charts match the layer registry and the built-in specs."""

import pytest

from commutant_compiler.explain.chart import build_chart
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.layers import KINDS
from commutant_compiler.spec.builtin import list_builtin_specs
from docs import generate_layers, generate_models
from tests.docs.pages import read_page

MODELS_REMEDY = "run `python docs/generate_models.py`"


@pytest.fixture(scope="module")
def graphs():
    return {name: build_graph(path) for name, path in list_builtin_specs().items()}


def test_layer_reference_is_current():
    expected = generate_layers.render_page()
    assert read_page(generate_layers.PAGE) == expected, "run `python docs/generate_layers.py`"


def test_every_layer_and_option_has_a_description():
    assert [kind for kind, layer in KINDS.items() if not layer.__doc__] == []
    fields = {(kind, name): field for kind in KINDS for name, field in KINDS[kind].model_fields.items()}
    assert [key for key, field in fields.items() if not field.description] == []


@pytest.mark.parametrize(
    ("kind", "expected_row"),
    [
        ("dropout", "| **`p`** | `0.5` |"),
        ("distance", "| **`limit`** | required |"),
        ("frequencies", "| **`of`** | `[joint, conditional]` |"),
        ("mlp", "| `bias` | `true` |"),
        ("pool", "Values: `sum`, `mean`, `max`, `min`, `product`. |"),
    ],
)
def test_option_table_has_shorthands_defaults_and_choices(kind, expected_row):
    assert expected_row in generate_layers.render_options(KINDS[kind])


def test_model_catalog_is_current(graphs):
    assert read_page(generate_models.PAGE) == generate_models.render_page(graphs), MODELS_REMEDY


def test_charts_are_current_and_small(graphs):
    files = {name: generate_models.CHART_DIRECTORY / f"{name}.png" for name in graphs}
    stale = [
        n for n, file in files.items() if not generate_models.is_chart_current(file, build_chart(graphs[n]))
    ]
    assert stale == [], MODELS_REMEDY
    assert sum(file.stat().st_size for file in files.values()) < 1_500_000


def test_chart_is_stale_for_another_spec(graphs, tmp_path):
    generate_models.draw_chart(tmp_path / "ign.png", build_chart(graphs["ign"]))
    assert generate_models.is_chart_current(tmp_path / "ign.png", build_chart(graphs["ign"]))
    assert not generate_models.is_chart_current(tmp_path / "ign.png", build_chart(graphs["ign3"]))
