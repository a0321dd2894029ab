"""Run one suite in this process.

A suite is a module of this package with:

- a docstring, which is its section of the performance page: a title, the method and an indented command;
- `add_arguments(parser)`, which adds its options to the common ones;
- `create_cases(options)`, which maps each case's name to a function that yields its rows.
"""

from __future__ import annotations

import argparse
import importlib
import platform
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.compare import PASSES
from benchmarks.records import Results, Row, get_results_path, write_results
from benchmarks.tables import format_results, plot_speedups

PACKAGES = ("torch", "numba", "triton", "torch-geometric", "pelican-lite")

Cases = dict[str, Callable[[], Iterable[Row]]]


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--backend", choices=("auto", "torch", "numba", "triton"), default="auto")
    add("--cases", type=re.compile, default="", metavar="PATTERN", help="a regex to search case names for")
    add("--passes", nargs="+", choices=PASSES, default=PASSES, help="in suites of layers (default: both)")
    add("--seconds", type=float, default=0.3, help="to time each implementation (default: %(default)s)")
    add("--warmup-only", action="store_true", help="build kernels and verify results; measure nothing")
    add("--out", type=Path, default=Path("benchmark-results"), metavar="DIR", help="for JSON and plots")


def create_parser(suite: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"benchmarks.{suite}")
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{suite}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_common_arguments(parser)
    module.add_arguments(parser)
    return parser


def run_suite(suite: str, arguments: Sequence[str] | None = None) -> int:
    """Run the selected cases, and return 1 if any failed. The JSON file is rewritten after each case."""
    parser = create_parser(suite)
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no CUDA device")
    options.device = torch.device(options.device)
    try:
        cases = importlib.import_module(f"benchmarks.{suite}").create_cases(options)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        parser.error(str(error))
    names = [name for name in cases if options.cases.search(name)]
    if not names:
        parser.error(f"--cases {options.cases.pattern!r} matches none of {', '.join(cases)}")

    common_fields = {"suite": suite, "machine": describe_machine(options.device), "versions": list_versions()}
    path, results = get_results_path(options.out, suite, options.device.type), Results()
    # These entries remain in the file if the process is killed.
    results.errors = dict.fromkeys(names, "the run ended before this case finished")

    def save_results() -> None:
        if not options.warmup_only:
            write_results(path, results)

    for number, name in enumerate(names, start=1):
        save_results()
        print(f"{suite} {number}/{len(names)}: {name}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", category=FutureWarning, module="torch._inductor")
                warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")
                results.rows.extend(replace(row, case=name, **common_fields) for row in cases[name]())
        except Exception as error:
            traceback.print_exc()
            results.errors[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            del results.errors[name]
    save_results()
    if not options.warmup_only:
        print(format_results(results), end="\n\n", flush=True)
        plot_speedups(results.rows, path.with_suffix(".png"))
    return int(bool(results.errors))


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capabilities = torch.cpu.get_capabilities()
    name = capabilities.get("cpu_name") or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"


def list_versions() -> str:
    installed = (package for name in PACKAGES for package in metadata.distributions(name=name))
    versions = dict.fromkeys(f"{package.name} {package.version}" for package in installed)
    return ", ".join([f"Python {platform.python_version()}", *versions])
