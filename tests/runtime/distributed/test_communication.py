"""`explain` predicts the element counts that the processes send."""

import json
import math
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

import commutant
from commutant.cli import app
from commutant_compiler.explain.communication import compute_communication
from commutant_compiler.frontend.build import build_graph
from tests.builtin_specs import list_outputs
from tests.runtime.distributed.sharded import create_model_and_arguments, get_mesh, shard_arguments
from tests.runtime.distributed.test_sharding import PRODUCTS, create_linear_spec

IO_COUNTERS_PATH = Path("/proc/self/io")


@contextmanager
def record_collectives():
    """Count the elements that this rank sends through collectives, assuming a ring all-reduce."""
    log, world_size = Counter(), dist.get_world_size()
    all_reduce, all_to_all = dist.all_reduce, dist.all_to_all_single

    def reduce(tensor, *arguments, **options):
        if tensor.is_floating_point():  # integer tensors belong to the call consistency check
            log["sent"] += 2 * tensor.numel() * (world_size - 1) / world_size
            log["largest reduced"] = max(log["largest reduced"], tensor.numel())
        return all_reduce(tensor, *arguments, **options)

    def exchange(incoming, outgoing, *arguments):
        log["sent"] += outgoing.numel()
        log["largest received"] = max(log["largest received"], incoming.numel())
        return all_to_all(incoming, outgoing, *arguments)

    with mock.patch.multiple(dist, all_reduce=reduce, all_to_all_single=exchange):
        yield log


@contextmanager
def record_socket_writes():
    """Count the bytes that this process writes to its sockets, from `wchar` in /proc/self/io."""

    def read_written_bytes():
        dist.barrier()
        return int(dict(line.split(": ") for line in IO_COUNTERS_PATH.read_text().splitlines())["wchar"])

    log, before = Counter(), read_written_bytes()
    yield log
    log["sent"] = read_written_bytes() - before


def measure_traffic(spec, axis, recorder, **options):
    model, arguments = create_model_and_arguments(spec, dtype=torch.float32, **options)
    sharded = commutant.Sharded(model, get_mesh(), axis)
    shards = shard_arguments(sharded, arguments)
    sharded(**shards)  # the first call writes the generated source
    with recorder() as forward:
        loss = sum(y.to_local().sum() for y in list_outputs(sharded(**shards)))
    with recorder() as backward:
        loss.backward()
    return forward, backward


def predict_traffic(spec, axis, world_size, size, batch):
    graph = build_graph(spec)
    sizes = dict.fromkeys(graph.group.axes, size) | {"batch": batch}
    (communication,) = (
        entry for entry in compute_communication(graph, sizes, world_size) if entry.axis == axis
    )
    return [int(communication.sent(communication.forward)), int(communication.sent(communication.backward))]


CASES = [
    ("ign", "n"),
    ("ign3", "n"),
    ("pelican", "n"),
    ("double_equivariant", "n"),
    ("double_equivariant", "r"),
    ("hierarchy", "class"),
    (create_linear_spec("S_n", "n", "nn"), "n"),
    (PRODUCTS, "n"),
]


@pytest.mark.parametrize(("spec", "axis"), CASES)
def test_explain_counts_the_elements_passed_to_collectives(two_processes, spec, axis):
    for logs in two_processes(measure_traffic, spec, axis, record_collectives, size=4, batch=3):
        assert [log["sent"] for log in logs] == predict_traffic(spec, axis, 2, 4, 3)


@pytest.mark.long
@pytest.mark.parametrize(("spec", "axis"), CASES)
def test_element_counts_match_on_four_processes(four_processes, spec, axis):
    for logs in four_processes(measure_traffic, spec, axis, record_collectives, size=8, batch=3):
        assert [math.ceil(log["sent"]) for log in logs] == predict_traffic(spec, axis, 4, 8, 3)


@pytest.mark.skipif(not IO_COUNTERS_PATH.exists(), reason="only Linux counts the bytes that a process writes")
def test_explain_matches_the_bytes_written_to_sockets(two_processes):
    expected = [4 * element_count for element_count in predict_traffic("ign", "n", 2, 33, 4)]
    first, second = two_processes(measure_traffic, "ign", "n", record_socket_writes, size=33, batch=4)
    average = [
        (first_log["sent"] + second_log["sent"]) / 2
        for first_log, second_log in zip(first, second, strict=True)
    ]
    assert average == pytest.approx(expected, rel=0.02)  # the tolerance covers gloo's headers


def test_no_process_receives_the_large_tensor(two_processes):
    size, channels = 16, 2
    for logs in two_processes(
        measure_traffic, create_linear_spec("S_n", "nn", "nn"), "n", record_collectives, size=size, batch=1
    ):
        for log in logs:
            assert log["largest received"] == (size // 2) ** 2 * channels
            assert log["largest reduced"] == 3 * size * channels


def test_explain_reports_the_cost_or_why_sharding_is_unsupported():
    def run_explain(*arguments):
        return CliRunner().invoke(app, ["explain", *arguments], catch_exceptions=False).stdout

    assert "Sharded along n, over P processes" in run_explain("ign")
    data = json.loads(run_explain("ign", "--json", "--size", "n=10,batch=1", "--processes", "2"))
    # Three layers transpose their inputs; they and the last pool a diagonal, rows and columns, or two sums.
    transposed, pooled = 10 * 10 * (8 + 32 + 32), 3 * 10 * (8 + 32 + 32) + 2 * 32
    assert data["communication"]["n"]["forward"] == {
        "all_reduce": str(pooled),
        "all_to_all": str(transposed),
        "sent": str(pooled + transposed // 4),
    }
    assert "cannot be sharded" in json.loads(run_explain("ppgn", "--json"))["communication"]["n"]["obstacle"]
