from argparse import Namespace

import pytest
import torch

from benchmarks.compare import Implementation, MismatchError, compare

OPTIONS = Namespace(device=torch.device("cpu"), seconds=0, warmup_only=False)


@pytest.fixture
def create_implementation(monkeypatch):
    """Return a factory of implementations that advance a mock clock by `seconds` and return `value`."""
    clock = [0.0]
    monkeypatch.setattr("commutant.benchmark.timing.time.perf_counter", lambda: clock[0])

    def create(seconds, value=1.0):
        def call():
            clock[0] += seconds
            return [torch.tensor([value])]

        return Implementation(call)

    return create


@pytest.mark.parametrize("interleave", [True, False])
def test_each_baseline_is_its_fastest_variant(create_implementation, interleave):
    baselines = {
        "first": {name: create_implementation(seconds) for name, seconds in {"a": 9, "b": 6, "c": 7}.items()},
        "second": {"a": create_implementation(8), "b": create_implementation(4)},
    }
    row = compare(OPTIONS, "forward", create_implementation(2), baselines, interleave=interleave)
    assert [(each.variant, each.seconds) for each in row.baselines.values()] == [("b", 6), ("b", 4)]
    assert (row.compute_speedup("first"), row.compute_speedup()) == (3, 2)


def test_a_mismatch_without_a_reference_is_an_error(create_implementation):
    with pytest.raises(MismatchError, match=r"eager \(a\) differs"):
        compare(OPTIONS, "forward", create_implementation(1), {"eager": {"a": create_implementation(1, 2.0)}})


def test_a_variant_that_differs_from_the_reference_is_reported(create_implementation):
    baselines = {"eager": {"a": create_implementation(1, 2.0), "b": create_implementation(3)}}
    row = compare(OPTIONS, "forward", create_implementation(1), baselines, [torch.ones(1)])
    assert (row.baselines["eager"].variant, list(row.skipped)) == ("b", ["eager (a)"])
