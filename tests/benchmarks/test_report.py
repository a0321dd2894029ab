import pytest

from benchmarks import report, run
from benchmarks.descriptions import SUITES
from benchmarks.records import Measurement, Results, Row, write_results
from benchmarks.suite import create_parser
from benchmarks.tables import format_ranking

ROWS = [
    Row("forward", Measurement(0.001, 2**20), {"eager": Measurement(0.008, 2**22)}, case="small"),
    Row(
        "forward", Measurement(0.5), {"eager": Measurement(1.0), "compiled": Measurement(0.25)}, case="large"
    ),
]


def parse_cells(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


def test_the_performance_page_is_up_to_date():
    actual = report.PAGE_PATH.read_text(encoding="utf-8")
    assert actual == report.render_page(), "run `python -m benchmarks.report`"


def test_the_page_has_speedups_means_and_failed_cases(tmp_path):
    write_results(tmp_path / "dense-cuda.json", Results(ROWS, {"huge": "OutOfMemoryError"}))
    page = report.render_page(tmp_path)
    cells = parse_cells(page)
    assert ["[Dense layers](#dense-layers)", "GPU", "2", "2x", "0.5x", "8x"] in cells
    assert ["small", "forward", "1", "8x", "", "1.0", "4.0"] in cells
    assert ["Geometric mean", "forward", "", "4x", "0.5x", "", ""] in cells
    assert "No result for huge: OutOfMemoryError" in page
    assert page.count("No results are recorded") == len(SUITES) - 1


def test_the_ranking_starts_with_the_lowest_speedup():
    assert [cells[0] for cells in parse_cells(format_ranking(ROWS))[2:]] == ["large", "small"]


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_accepts_its_documented_command(suite):
    _, _, module, *arguments = run.build_command(suite, {"DATA": "data", "CHECKPOINT": "model.pth"})
    assert module == ("benchmarks" if suite == "dense" else f"benchmarks.{suite}")
    assert create_parser(suite).parse_known_args(arguments)[1] == []
