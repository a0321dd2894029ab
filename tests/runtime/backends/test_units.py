"""Kernel source: its semantics against Python's, its identity, and its parallel builds."""

import array
import itertools
import logging
import signal
import subprocess
import sys

import pytest

from commutant.backends.numba import object_code, units
from commutant.backends.numba.units import SourceModule, load_units

INTEGER_SOURCE = """
def run(out: Pointer, a, b):
    out[0], out[1] = a // b, a % b
    out[2] = min(a, b) - max(a, -2) * -b
    low, high = (a, b) if a < b else (b, a)
    total = count = 0
    for index in range(low, high, 2):
        low = index
        if index % 3 == 0 and index or index == -4:
            continue
        total += index
    for step in range(high, -3, -1):
        out[3] += step
    while True:
        count += 1
        if not -3 < a + count <= 4:
            break
    out[4], out[5], out[6] = total, count, low
"""


def call_unit(unit, *arguments):
    out = array.array("q", [0] * 7)
    unit().run.ctypes(out.buffer_info()[0], *arguments)
    return list(out)


def test_integer_source_computes_what_python_does():
    namespace = {"Pointer": list}
    exec(INTEGER_SOURCE, namespace)
    for a, b in itertools.product(range(-7, 8), (-5, -1, 1, 3, 8)):
        expected = [0] * 7
        namespace["run"](expected, a, b)
        assert call_unit(SourceModule(INTEGER_SOURCE), a, b) == expected


def test_unsupported_syntax_is_named():
    with pytest.raises(SyntaxError, match=r"does not support: a \*\* 2"):
        SourceModule("def run(out: Pointer, a):\n    out[0] = a**2\n")()


def test_only_local_names_are_left_out_of_a_units_identity():
    template = "def run(out: Pointer, a):\n    {0}, {1} = a, 1\n    out[0] = {2}({3} - {4}, 0)\n"
    first = SourceModule(template.format("x", "y", "max", "x", "y"))
    assert SourceModule(template.format("size_n", "x", "max", "size_n", "x"))() is first()
    others = [
        SourceModule(template.format("x", "y", *rest)) for rest in (("max", "y", "x"), ("min", "x", "y"))
    ]
    assert [call_unit(unit, -3)[0] for unit in (first, *others)] == [0, 4, -4]


@pytest.fixture
def new_units(tmp_path, monkeypatch):
    """Enough units for two workers. Unit k writes its argument plus k."""
    monkeypatch.setenv("COMMUTANT_CACHE", str(tmp_path))
    monkeypatch.setattr(units, "get_thread_count", lambda: 2)
    source = f"# {tmp_path.name}\ndef run(out: Pointer, a):\n    out[0] = a + {{}}\n"
    return [SourceModule(source.format(number)) for number in range(2 * units.MIN_UNITS_PER_WORKER)]


@pytest.fixture
def workers(monkeypatch):
    processes, start_process = [], subprocess.Popen

    def record_process(*arguments, **options):
        processes.append(start_process(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", record_process)
    return processes


def assert_correct(new_units):
    assert [call_unit(unit, 10)[0] for unit in new_units] == list(range(10, 10 + len(new_units)))


def test_workers_build_every_unit_and_exit(new_units, workers, monkeypatch, caplog):
    monkeypatch.delattr(object_code, "compile_object")
    with caplog.at_level(logging.INFO, "commutant"):
        load_units(new_units)
    assert_correct(new_units)
    assert [process.returncode is not None for process in workers] == [True, True]
    assert caplog.messages[0] == f"Building CPU kernels: {len(new_units)} to do"


@pytest.mark.parametrize(
    ("target", "attribute"), [(sys, "executable"), (object_code, "__file__")], ids=["no start", "early exit"]
)
def test_units_are_built_in_process_if_workers_fail(new_units, tmp_path, monkeypatch, target, attribute):
    monkeypatch.setattr(target, attribute, str(tmp_path / "missing"))
    load_units(new_units)
    assert_correct(new_units)


def test_ctrl_c_stops_the_workers_and_a_later_build_succeeds(new_units, workers, monkeypatch):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(units.logger, "debug", lambda *_: signal.raise_signal(signal.SIGINT))
        load_units(new_units)
    signal.signal(signal.SIGINT, previous)
    assert [process.returncode is not None for process in workers] == [True, True]
    assert_correct(new_units)
