"""The kernel cache under races, SIGXFSZ termination, corruption and unwritable directories.

Kernels are built in forked children, so that each opens the cache as a new process does. Writes are made to
fail by a limit on the size of files, which also applies to root.
"""

import importlib.machinery
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import commutant
from commutant import backends, cache
from commutant.backends import machine_code
from commutant.backends.numba import object_code, units

resource = pytest.importorskip("resource")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
LOOP_SOURCE = """
from commutant.backends.machine_code import compile_function

@compile_function
def triple(x):
    return 3 * x
"""


def create_spec(factor):
    """No other test has its kernel."""
    layers = [{"scale": {"initial": factor, "learned": False}}]
    return {"group": "S_n", "inputs": {"x": {"order": 1, "channels": 3}}, "layers": layers}


def is_scaling_correct(factor, backend="numba"):
    x = torch.arange(24.0).view(2, 4, 3)
    return torch.equal(commutant.compile(create_spec(factor), backend)(x), factor * x)


def are_kernels_and_loops_correct():
    return is_scaling_correct(1.25) and cache.load_module(LOOP_SOURCE).triple(2) == 6


class ChildProcess:
    """Calls a function in a new process. `get_result` returns its result and the build count."""

    def __init__(self, function=are_kernels_and_loops_correct):
        context = multiprocessing.get_context("fork")
        self._reader, writer = context.Pipe(duplex=False)

        def main():
            builds, save = [], cache.write_verified_entry
            cache.write_verified_entry = machine_code.write_verified_entry = lambda *entry: builds.append(
                save(*entry)
            )
            torch.set_num_threads(1)
            writer.send((function(), len(builds)))

        self.process = context.Process(target=main, daemon=True)
        self.process.start()

    def get_result(self):
        self.process.join(600)
        return self._reader.recv() if self.process.exitcode == 0 else self.process.exitcode


@pytest.fixture(scope="module", autouse=True)
def loaded_compiler():
    assert is_scaling_correct(1.5)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COMMUTANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", "")  # so there is no C compiler
    return tmp_path / "cache"


def limit_file_size(size, function, killed=False):
    def call_with_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        return function()

    return call_with_limit


def list_entries(cache_directory):
    return [path for path in cache_directory.rglob("*") if path.is_file()]


def test_processes_and_their_threads_fill_one_cache_concurrently():
    def run_in_threads():
        with ThreadPoolExecutor(3) as pool:
            return all(pool.map(lambda _: are_kernels_and_loops_correct(), range(3)))

    children = [ChildProcess(run_in_threads) for _ in range(3)]
    assert [child.get_result()[0] for child in children] == [True] * 3
    assert ChildProcess().get_result() == (True, 0)


@pytest.mark.parametrize("size", [100, 3000], ids=["source", "machine code"])
def test_termination_during_a_write_does_not_affect_later_processes(cache_directory, size):
    assert (
        ChildProcess(limit_file_size(size, are_kernels_and_loops_correct, killed=True)).get_result()
        == -signal.SIGXFSZ
    )
    assert size in [path.stat().st_size for path in list_entries(cache_directory)]
    assert ChildProcess().get_result()[0]
    assert ChildProcess().get_result() == (True, 0)


def test_corrupted_entries_are_never_run_and_are_rebuilt(cache_directory):
    _, builds = ChildProcess().get_result()
    sources = {path: path.read_bytes() for path in cache_directory.glob("*.py")}
    corruptions = [
        lambda content: content[: len(content) // 2],
        # A crash of the machine can leave a block of zeros, here inside the machine code.
        lambda content: (
            content[: (offset := content.find(b"\x7fELF") + 64)] + bytes(200) + content[offset + 200 :]
        ),
    ]
    for corrupt in corruptions:
        for path in list_entries(cache_directory):
            path.write_bytes(corrupt(path.read_bytes()))
        assert ChildProcess().get_result() == (True, builds)
        assert {path: path.read_bytes() for path in sources} == sources
    assert ChildProcess().get_result() == (True, 0)


def test_a_full_cache_that_cannot_be_written_is_still_read():
    assert ChildProcess().get_result()[1] > 0
    assert ChildProcess(limit_file_size(0, are_kernels_and_loops_correct)).get_result() == (True, 0)


@pytest.mark.parametrize("failure", ["path is a file", "a full disk"])
def test_every_backend_runs_with_no_cache(cache_directory, failure):
    def run_on_every_backend():
        return are_kernels_and_loops_correct() and all(
            is_scaling_correct(1.75, name) for name in backends.list_available_backends("cpu")
        )

    if failure == "path is a file":
        cache_directory.touch()
    else:
        run_on_every_backend = limit_file_size(0, run_on_every_backend)
    assert ChildProcess(run_on_every_backend).get_result()[0]
    assert not any(path.stat().st_size for path in list_entries(cache_directory.parent))


def test_the_directory_may_be_deleted_between_a_module_and_its_first_call(cache_directory):
    def call_after_deletion():
        loops = cache.load_module(LOOP_SOURCE)
        shutil.rmtree(cache_directory)
        return loops.triple(2)

    assert ChildProcess(call_after_deletion).get_result() == (6, 1)


def test_a_fork_while_another_thread_builds_does_not_hang_the_child(monkeypatch):
    """As when a DataLoader starts its workers."""
    building = threading.Event()
    monkeypatch.setattr(os, "building", building, raising=False)
    slow_source = "import os, time\nos.building.set()\ntime.sleep(0.3)\n"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.load_module, slow_source)
        building.wait()
        assert ChildProcess(lambda: cache.load_module("value = 1").value).get_result() == (1, 0)


def test_a_tilde_expands_to_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("COMMUTANT_CACHE", "~/kernels")
    assert cache.get_cache_directory() == tmp_path / "kernels"


@pytest.mark.parametrize(
    ("target", "attribute", "value"),
    [
        (importlib.machinery, "EXTENSION_SUFFIXES", [".cpython-314t-other-abi.so"]),
        (machine_code.np, "__version__", "0.0"),
        (machine_code.numba.config, "BOUNDSCHECK", 1),
    ],
    ids=["Python ABI", "NumPy version", "Numba setting"],
)
def test_machine_code_is_not_shared_between_toolchains(monkeypatch, target, attribute, value):
    def call_loop():
        return cache.load_module(LOOP_SOURCE).triple(2)

    assert ChildProcess(call_loop).get_result() == (6, 1)
    with monkeypatch.context() as patch:
        patch.setattr(target, attribute, value)
        assert ChildProcess(call_loop).get_result() == (6, 1)
    assert ChildProcess(call_loop).get_result() == (6, 0)


@pytest.mark.parametrize(
    ("target", "attribute", "value"),
    [
        (units.llvm, "llvm_version_info", (0, 0, 0)),
        (object_code, "TARGET", (*object_code.TARGET[:2], "")),
        (units, "_digest_toolchain_source", lambda: "other"),
    ],
    ids=["LLVM version", "CPU features", "language"],
)
def test_kernels_are_not_shared_between_toolchains(monkeypatch, target, attribute, value):
    def load_unit():
        return bool(units.SourceModule("def run(out: Pointer):\n    out[0] = 7\n")().run.address)

    assert ChildProcess(load_unit).get_result() == (True, 1)
    with monkeypatch.context() as patch:
        patch.setattr(target, attribute, value)
        assert ChildProcess(load_unit).get_result() == (True, 1)
    assert ChildProcess(load_unit).get_result() == (True, 0)


def get_entry_path(directory, index):
    name = cache.compute_digest(str(index))
    paths = (f"commutant_{name}.py", f"__pycache__/commutant_{name}.kernel.{name}.bin", f"tuning_{name}.json")
    return directory / paths[index % 3]


def test_the_least_recently_used_entries_are_evicted_at_the_size_limit(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 10_500)
    paths = [get_entry_path(cache_directory, index) for index in range(15)]
    for index, path in enumerate(paths):
        cache.write_entry(path, bytes(1000))
        os.utime(path, (index, index))
        assert cache.read_entry(paths[0])
        assert sum(entry.stat().st_size for entry in list_entries(cache_directory)) <= cache.MAX_CACHE_BYTES
    assert set(list_entries(cache_directory)) == {paths[0], *paths[6:]}


def test_eviction_deletes_every_file_that_a_build_writes_and_no_other(cache_directory, monkeypatch):
    assert (
        ChildProcess(limit_file_size(100, are_kernels_and_loops_correct, killed=True)).get_result()
        == -signal.SIGXFSZ
    )
    assert ChildProcess(lambda: cache.load_module(LOOP_SOURCE).triple(2)).get_result() == (6, 1)
    (abandoned,) = cache_directory.glob(".*.partial")
    os.utime(abandoned, (0, 0))
    in_progress = f".{'0' * 32}.partial"
    nested_entry = get_entry_path(cache_directory / "project", 0)
    names = ("commutant_notes.py", "tuning_1.json", "__pycache__/model.bin", ".hidden", in_progress)
    foreign_paths = [nested_entry, *(cache_directory / name for name in names)]
    nested_entry.parent.mkdir()
    for path in foreign_paths:
        path.write_text("user data")
    link, newest = get_entry_path(cache_directory, 3), get_entry_path(cache_directory, 1)
    link.symlink_to(nested_entry)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    cache.write_entry(newest, b"1")
    assert set(list_entries(cache_directory)) == {*foreign_paths, link, newest}


def test_processes_that_evict_each_others_entries_get_correct_results(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1000)

    def load_modules():
        return all(cache.load_module(f"value = {index}\n" * 20).value == index for index in range(100))

    children = [ChildProcess(load_modules) for _ in range(3)]
    assert [child.get_result() for child in children] == [(True, 0)] * 3
