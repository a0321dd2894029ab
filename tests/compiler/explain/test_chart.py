"""The rows of a model's flow chart."""

from commutant_compiler.explain.chart import build_chart
from commutant_compiler.explain.plots.layers import MAX_ROWS, draw_layers
from commutant_compiler.explain.plots.picture import save_pictures
from commutant_compiler.frontend.build import build_graph


def build_rows(layers, **overrides):
    spec = {"group": "S_n", "inputs": {"x": {"order": 2, "channels": 4}}, "layers": layers, **overrides}
    return build_chart(build_graph(spec))


def summarize_rows(rows):
    return [(row.label, sorted(row.sources), row.notes) for row in rows]


def test_a_repeat_shows_one_iteration_and_later_layers_read_it():
    body = ["linear", "relu", {"add": "h"}]
    rows = build_rows(
        [{"mlp": {}, "name": "h"}, {"repeat": {"times": 5, "carry": "h", "layers": body}}, {"concat": "x"}]
    )
    assert summarize_rows(rows) == [
        ("x", [], []),
        ("mlp", [0], []),
        ("linear, relu, add", [1], ["15 maps"]),
        ("concat", [0, 2], ["output"]),
    ]
    assert [[position.rounds for position in row.frames] for row in rows] == [[], [], [5], []]


def test_a_block_is_expanded_at_its_first_use_only():
    block = {"inputs": ["a", "b"], "layers": [{"concat": "b"}, {"linear": {"channels": 3}}]}
    use = {"block": {"use": "joined", "with": "x"}}
    rows = build_rows(
        [use | {"name": "first"}, use | {"name": "last"}], blocks={"joined": block}, outputs=["first", "last"]
    )
    assert summarize_rows(rows) == [
        ("x", [], []),
        ("concat", [0], []),
        ("linear", [1], ["15 maps", "output first"]),
        ("joined", [0, 2], ["the block above", "output last"]),
    ]
    assert [row.type.channels for row in rows] == [4, 8, 3, 3]


def test_a_long_chart_is_truncated_and_its_title_gives_the_row_count():
    picture = draw_layers("long", build_rows([{"dropout": 0.1}] * 2 * MAX_ROWS))
    assert picture.title == f"long: the first {MAX_ROWS} of {2 * MAX_ROWS + 1} rows"


def test_names_are_drawn_as_text(tmp_path):
    name = "$\\bad{\n" + "long " * 100
    picture = draw_layers(name[:8], build_rows([{"block": name}], blocks={name: ["relu"]}))
    save_pictures([picture], tmp_path / "chart.svg")
    assert "block $\\bad{\\n" in (tmp_path / "chart.svg").read_text()
    assert picture.size[0] < 6
