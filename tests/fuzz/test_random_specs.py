"""Random specs on every backend, against the reference layers: values, statistics and derivatives."""

import math

import pytest
import torch

from commutant import backends
from commutant.jit.operators import _OPERATORS
from commutant_compiler.codegen import numba as numba_source
from commutant_compiler.codegen import triton as triton_source
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.ir.verify import verify_program
from tests.fuzz.cases import (
    assert_matches_reference,
    assert_matches_torch_backend_at_large_sizes,
    random_trial,
)
from tests.fuzz.sweeps import RANDOMS, counts, sweep

CASES = RANDOMS.map(random_trial)


@counts(120, 2000)
def test_torch_backend(count):
    sweep(count, CASES, lambda case: assert_matches_reference(case, "torch"))


@counts(15, 2000)
def test_derived_programs_are_correct_and_emit_valid_source(count, monkeypatch):
    """The kernels' path with no kernel built: the derivatives are the compiler's, and PyTorch runs them."""
    build = backends.build_program

    def print_and_build(name, program):
        if name != "torch":
            verify_program(program)
            for emitter in (numba_source, triton_source):
                compile(emitter.emit_module(program), "kernels", "exec")
        return build("torch", program)

    monkeypatch.setattr(backends, "build_program", print_and_build)
    try:
        sweep(count, CASES, lambda case: assert_matches_reference(case, "numba"))
    finally:
        for operator in _OPERATORS.values():  # or later tests would use these callables as kernels
            operator._callables.pop("numba", None)


@counts(2, 200)
def test_numba(count):
    def check_case(case):
        assert_matches_reference(case, "numba")
        assert_matches_torch_backend_at_large_sizes(case, "numba")

    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        sweep(count, CASES, check_case)
    finally:
        torch.set_num_threads(thread_count)


def has_short_tables(case):
    """The interpreter runs one Python iteration for each row of a finite group's table."""
    bases = [node.basis for node in build_graph(case.spec).nodes if node.basis]
    return all(math.prod(part.inputs * part.outputs for part in basis.finite) <= 32 for basis in bases)


@counts(2, 200)
def test_tritons_interpreter(count):
    if "triton" not in backends.list_available_backends("cpu"):
        pytest.skip("Triton's interpreter is not enabled")
    cases = CASES.filter(has_short_tables)
    sweep(count, cases, lambda case: assert_matches_reference(case, "triton"))
