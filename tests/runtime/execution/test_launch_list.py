"""Segments of linked kernels, and the buffers that their temporaries share."""

import random

import pytest
import torch

from commutant.backends.linking import KernelCall, SizeFormula, assign_buffers
from commutant.backends.numba.linker import LinkedKernels
from commutant.execution import launch_list
from commutant_compiler.ir.nodes import Dim, DimKind, Operand, Tensor
from tests.runtime.execution.models import BRANCHED, assert_same_step, create_input, create_models


def create_operand(*lengths):
    return Operand.of(Tensor("value", tuple(Dim(DimKind.CHANNEL, n) for n in lengths)))


def test_a_chain_alternates_between_two_buffers():
    calls = [KernelCall(None, (value,), (value + 1,), {}) for value in range(6)]
    buffers, sizes = assign_buffers(calls, [6], dict.fromkeys(range(7), create_operand(2, 3)))
    assert (buffers, sizes) == ({1: 0, 2: 1, 3: 0, 4: 1, 5: 0}, [SizeFormula(6, ())] * 2)


@pytest.mark.parametrize("seed", range(10))
def test_values_that_share_a_buffer_have_disjoint_lifetimes_and_its_size(seed):
    generator, calls, lengths = random.Random(seed), [], [2]
    for _ in range(40):
        first, count = len(lengths), generator.randint(1, 2)
        inputs = tuple(generator.choices(range(max(first - 6, 0), first), k=3))
        lengths += generator.choices([2, 3], k=count)
        calls.append(KernelCall(None, inputs, tuple(range(first, first + count)), {}))
    outputs = generator.sample(range(1, len(lengths)), 3)
    buffers, sizes = assign_buffers(calls, outputs, dict(enumerate(map(create_operand, lengths))))
    assert buffers.keys() == set(range(1, len(lengths))) - set(outputs)
    assert len(sizes) < len(buffers) / 2
    contents = {}
    for call in calls:
        contents |= {buffers[value]: value for value in call.outputs if value in buffers}
        for value in buffers.keys() & {*call.inputs, *call.outputs}:
            assert (contents[buffers[value]], sizes[buffers[value]].coefficient) == (value, lengths[value])


@pytest.fixture
def native_calls(monkeypatch):
    """The segments that have run."""
    segments, run = [], LinkedKernels.__call__
    monkeypatch.setattr(LinkedKernels, "__call__", lambda *call: segments.append(call[0]) or run(*call))
    return segments


def test_large_values_cut_segments_without_changing_the_result(native_calls, monkeypatch):
    monkeypatch.setattr(launch_list, "MAX_SEGMENT_ELEMENTS", 1 << 12)
    models, counts = create_models(BRANCHED), []
    for size in (3, 128, 1024, 3):
        native_calls.clear()
        assert_same_step(models, [create_input(2, size, 4)])
        counts.append(len(native_calls))
    assert counts[0] == counts[3] == 2  # forward and backward
    assert counts[0] < counts[1] < counts[2]


@torch.no_grad()
def test_a_later_call_does_not_overwrite_an_earlier_result():
    model, reference = create_models(BRANCHED)
    inputs = create_input(3, 2, 5, 4)
    torch.testing.assert_close(list(map(model, inputs)), list(map(reference, inputs)))
