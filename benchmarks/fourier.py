"""The time of CPU kernels with the S_k Fourier rewrite, against the same kernels without it."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.cases import GRID, Case
from benchmarks.compare import (
    Implementation,
    compare,
)
from benchmarks.offline import build_programs
from benchmarks.records import Row
from benchmarks.suite import Cases, run_suite
from commutant.backends.numba import build
from commutant_compiler.codegen.numba import CPU_SCHEDULE_OPTIONS


def run_case(case: Case, options: Namespace) -> Iterator[Row]:
    lengths = {"batch": case.batch, "n": case.n, "r": case.r}
    for work, program in build_programs(case).items():
        tensors = [torch.randn(operand.shape(lengths)) for operand in program.inputs]
        ours, baseline = (
            Implementation(
                partial(build(program, replace(CPU_SCHEDULE_OPTIONS, fourier=fourier)), tensors, lengths, {})
            )
            for fourier in (True, False)
        )
        yield compare(options, work, ours, {"no rewrite": {"": baseline}})


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(device="cpu")


def create_cases(options: Namespace) -> Cases:
    if options.device.type != "cpu":
        raise ValueError("this benchmark supports only --device cpu")
    cases = [case for case in GRID if case.kind in ("2to2", "3to3", "nnr") and not case.ragged]
    return {case.name: partial(run_case, case, options) for case in cases}


if __name__ == "__main__":
    sys.exit(run_suite("fourier"))
