import math

import pytest
import torch

from commutant.benchmark.timing import compute_relative_error, measure_median_seconds, measure_workspace_bytes

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
def test_workspace_is_the_peak_beyond_the_results(device):
    def call():
        result = torch.empty(1024, device=device)
        for numel in (2048, 4096, 512):
            torch.empty(numel, device=device)
        return [result]

    assert measure_workspace_bytes(call, torch.device(device)) == 4096 * 4


def test_the_error_is_relative_to_each_tensor():
    large, small = torch.tensor([1e6, 0.0]), torch.tensor([2.0, 1.0])
    assert compute_relative_error([large, small + 0.5], [large, small]) == 0.25
    assert compute_relative_error([torch.empty(0)], [torch.empty(0)]) == 0


@pytest.mark.parametrize("invalid", [torch.tensor([1.0, math.nan]), torch.ones(1)])
def test_nan_and_a_wrong_shape_never_agree(invalid):
    assert compute_relative_error([torch.ones(2), invalid], [torch.ones(2)] * 2) == math.inf
    assert compute_relative_error([torch.ones(2)], [invalid]) == math.inf


def test_the_median_ignores_a_slow_round(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("commutant.benchmark.timing.time.perf_counter", lambda: clock[0])

    def create_call(durations):
        remaining = iter(durations)
        return lambda: clock.__setitem__(0, clock[0] + next(remaining))

    calls = {
        "constant": create_call([9, 9, 2, 2, 2, 2, 2, 2]),
        "outlier": create_call([9, 9, 1, 1, 50, 1, 1, 1]),
    }
    assert measure_median_seconds(calls, torch.device("cpu"), seconds=0) == {"constant": 2, "outlier": 1}
