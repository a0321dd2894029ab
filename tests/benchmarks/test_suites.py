"""The suites run at small sizes, agree with their baselines and write their results."""

import pytest

import commutant
from benchmarks import cases, dense, run
from benchmarks.cases import Case
from benchmarks.records import read_results
from benchmarks.roofline import Roofline
from benchmarks.spec_inputs import SHAPES
from benchmarks.suite import run_suite
from tests.builtin_specs import SPECS

FAST_OPTIONS = ["--device", "cpu", "--backend", "torch", "--seconds", "0"]


@pytest.fixture
def run_small_suite(monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "GRID", [Case("2to1", 2, 5, 3), Case(cases.NETWORK, 5, 7, ragged=True)])
    monkeypatch.setattr(dense, "measure_roofline", lambda device, dtype: Roofline({"mm": 1e9}, 1e9))
    monkeypatch.setattr("commutant.benchmark.timing.MIN_SAMPLE_SECONDS", 1e-9)

    def run_small(suite, *arguments):
        status = run_suite(suite, [*arguments, *FAST_OPTIONS, "--out", str(tmp_path)])
        return status, read_results(tmp_path / f"{suite}-cpu.json")

    return run_small


@pytest.mark.parametrize(
    ("command", "row_count", "baseline_count"),
    [
        ("dense --baselines stacked eager", 4, 8),
        ("groups --cases ^6-cycle --batches 2", 4, 4),
        ("molecules --sizes 4 --baselines eager --models gine", 1, 1),
        ("sparse --no-compile --scale 0.002", 7, 7),
        ("transfer --scale 0.02 --passes forward+backward", 2, 2),
        ("products --sizes 5 --baselines eager --passes forward+backward", 3, 3),
        ("ordered --rows 50 --channels 2 --growth 20", 6, 4),
        ("ranks --rows 64 --edges 20", 9, 8),
    ],
)
def test_a_suite_agrees_with_its_baselines(run_small_suite, request, command, row_count, baseline_count):
    if command.startswith("sparse"):
        request.getfixturevalue("require_pyg_message_passing")
    status, results = run_small_suite(*command.split())
    assert (status, results.errors, len(results.rows)) == (0, {}, row_count)
    errors = [baseline.error for row in results.rows for baseline in row.baselines.values()]
    assert len(errors) == baseline_count and max(errors) < 1e-4
    assert not any(row.skipped for row in results.rows)


def test_the_subgraph_suite_agrees_with_its_baseline(run_small_suite, tmp_path):
    pytest.importorskip("rdkit")
    path = tmp_path / "data.csv"
    path.write_text("smiles\nc1ccc2ccccc2c1\nCC1CCCC1\nCCO\n")
    status, results = run_small_suite("ptensors", str(path), "--channels", "2", "--no-pipeline")
    assert (status, [list(row.baselines) for row in results.rows]) == (0, [["gather"]] * 12)


def test_an_incorrect_case_is_not_timed_and_the_others_run(run_small_suite, monkeypatch, tmp_path, capsys):
    call = commutant.Linear.__call__
    monkeypatch.setattr(commutant.Linear, "__call__", lambda *args, **kwargs: 1.01 * call(*args, **kwargs))
    status, results = run_small_suite("dense", "--baselines", "eager")
    assert (status, {row.case for row in results.rows}) == (1, {"ign-ragged-5x7"})
    assert "No result for 2to1-2x5x3: MismatchError" in capsys.readouterr().out
    assert (tmp_path / "dense-cpu.png").read_bytes().startswith(b"\x89PNG")


def test_warmup_writes_no_results(tmp_path):
    arguments = ["--cases", "^6-cycle,", "--warmup-only", *FAST_OPTIONS, "--out", str(tmp_path)]
    assert (run_suite("groups", arguments), list(tmp_path.iterdir())) == (0, [])


def test_a_pattern_that_matches_nothing_lists_the_cases(capsys):
    with pytest.raises(SystemExit):
        run_suite("transfer", ["--cases", "gcn"])
    assert "matches none of graphany, holognn" in capsys.readouterr().err


def test_the_runner_continues_after_a_failing_suite(monkeypatch, pytestconfig, tmp_path, capsys):
    monkeypatch.chdir(pytestconfig.rootpath)
    arguments = ["--suites", "knowledge", "transfer", "groups", "--cases", "^6-cycle,", *FAST_OPTIONS]
    assert run.main([*arguments, "--out", str(tmp_path)]) == 1
    output = capsys.readouterr().out
    assert "knowledge: skipped" in output and "transfer: exit status 2" in output
    assert output.count("| groups ") == 2


def test_every_builtin_spec_has_shapes():
    assert sorted(SHAPES) == sorted(SPECS)
