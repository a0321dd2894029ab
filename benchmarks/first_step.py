"""First training step.

The first forward and backward pass of a built-in spec in a new process, with an empty kernel cache and with a
warm one. The timer starts after `commutant.compile`, so it includes importing the backend. *CPU time*
includes the build workers. *Later builds* counts the cache entries that a larger step then adds.

    python -m benchmarks.first_step gine schurnet
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import commutant
from benchmarks.records import Measurement, Row
from benchmarks.spec_inputs import SHAPES, create_arguments
from benchmarks.suite import Cases, run_suite
from commutant import cache
from commutant.benchmark.timing import (
    measure_mean_seconds,
)
from commutant.cli.placeholder_modules import create_model_with_placeholders
from commutant_compiler.frontend.build import build_graph

_SCRIPT = """
import json, sys
from benchmarks.first_step import time_first_step
print(json.dumps(time_first_step(*sys.argv[1:])))
"""


def run_step(model: commutant.Model, arguments: dict[str, Any]) -> None:
    result = model(**arguments)
    loss = sum(y.square().mean() for y in (result.values() if isinstance(result, dict) else [result]))
    torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)


def time_first_step(spec: str, device_name: str, backend: str) -> tuple[float, dict[str, float]]:
    torch.manual_seed(0)
    device = torch.device(device_name)
    model = create_model_with_placeholders(build_graph(spec)).to(device)
    model.backend = backend
    small, large = (create_arguments(model, shape, device) for shape in SHAPES[spec])
    cpu_start = sum(os.times()[:4])
    seconds = measure_mean_seconds(partial(run_step, model, small), device)
    cpu_seconds = sum(os.times()[:4]) - cpu_start
    entries = set(cache.get_cache_directory().rglob("*"))
    run_step(model, large)
    later_entries = set(cache.get_cache_directory().rglob("*")) - entries
    return seconds, {"CPU time, s": cpu_seconds, "Later builds": len(later_entries)}


def run_case(spec: str, options: Namespace) -> Iterator[Row]:
    if options.warmup_only:  # the case uses its own cache
        return
    with tempfile.TemporaryDirectory() as cache_directory:
        caches = {"COMMUTANT_CACHE": cache_directory, "TRITON_CACHE_DIR": f"{cache_directory}/triton"}
        command = [sys.executable, "-c", _SCRIPT, spec, options.device.type, options.backend]
        for state in ("cold", "warm"):
            seconds, metrics = json.loads(subprocess.check_output(command, env=os.environ | caches))
            yield Row(f"{state} cache", Measurement(seconds), metrics=metrics)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("specs", nargs="*", choices=SHAPES, metavar="SPEC", help="default: gine schurnet")


def create_cases(options: Namespace) -> Cases:
    return {spec: partial(run_case, spec, options) for spec in options.specs or ("gine", "schurnet")}


if __name__ == "__main__":
    sys.exit(run_suite("first_step"))
