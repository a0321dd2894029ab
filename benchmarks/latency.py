"""Startup latency of layers.

Each time is a single measurement in a new process, after `torch` and `commutant` are imported. *Spec to
module* constructs a `Linear` of 16 channels; for a finite group that includes finding its orbits. The first
forward and backward pass builds its kernels with a cold cache, and loads them with a warm one.

    python -m benchmarks.latency
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.groups import create_graph_factor, create_paley_factor, create_symmetric_factor
from benchmarks.records import Measurement, Row
from benchmarks.suite import Cases, run_suite

# The group factor, the input order and the output order.
MODULES = {
    "S_n, 3->3": ("symmetric", 3, 3),
    "S_n, 4->4": ("symmetric", 4, 4),
    "C60, 2->1": (create_graph_factor("c60"), 2, 1),
    "torus 32x32, 1->1": (create_graph_factor("torus", size=[32, 32]), 1, 1),
    "Paley 25, 2->2": (create_paley_factor(), 2, 2),
    "S_12, 2->2": (create_symmetric_factor(12), 2, 2),
    "cyclic 4096, 1->1": ({"cyclic": 4096}, 1, 1),
}

_SCRIPT = """
import time, torch
from commutant import Linear
{setup}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""
# PyTorch imports sympy on its first backward pass, whatever the layer, so the setup runs one.
_LAYER_SETUP = """
torch.ones(1, requires_grad=True).backward(torch.ones(1))
layer = Linear("S_n", 2, 2, 64, 64, backend="{backend}").to("{device}")
x = torch.randn(8, 128, 128, 64, device="{device}", requires_grad=True)
grad_output = torch.randn_like(x)
"""


def measure_in_subprocess(setup: str, statement: str, cache_directory: str) -> Measurement:
    command = [sys.executable, "-c", _SCRIPT.format(setup=setup, statement=statement)]
    environment = os.environ | {
        "COMMUTANT_CACHE": cache_directory,
        "TRITON_CACHE_DIR": os.path.join(cache_directory, "triton-cache"),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    return Measurement(float(subprocess.check_output(command, env=environment)))


def run_module_case(factor: Any, in_order: int, out_order: int) -> Iterator[Row]:
    statement = f"Linear({{'p': {factor!r}}}, {in_order}, {out_order}, 16, 16)"
    with tempfile.TemporaryDirectory() as cache_directory:
        yield Row("spec to module", measure_in_subprocess("", statement, cache_directory))


def run_first_call_case(options: Namespace) -> Iterator[Row]:
    setup = _LAYER_SETUP.format(backend=options.backend, device=options.device)
    statement = "layer(x).backward(grad_output); torch.get_device_module(x.device).synchronize()"
    with tempfile.TemporaryDirectory() as cache_directory:
        for state in ("cold", "warm"):
            measurement = measure_in_subprocess(setup, statement, cache_directory)
            yield Row(f"first forward+backward, {state} cache", measurement)


def add_arguments(parser: ArgumentParser) -> None:
    """This suite has only the common options."""


def create_cases(options: Namespace) -> Cases:
    cases: Cases = {name: partial(run_module_case, *module) for name, module in MODULES.items()}
    cases["2to2-8x128x64"] = partial(run_first_call_case, options)
    # Every case uses an empty cache, so there is nothing to warm up.
    return dict.fromkeys(cases, list) if options.warmup_only else cases


if __name__ == "__main__":
    sys.exit(run_suite("latency"))
