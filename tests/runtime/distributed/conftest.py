"""Worker processes in one gloo group on loopback. They start once and run functions from the test modules."""

import importlib
import multiprocessing.connection
import os
import traceback
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 600  # only expires on a deadlock


def serve_jobs(rank, world_size, store, connection):
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch.distributed as dist

    dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
    while job := connection.recv():
        module, name, arguments, options = job
        try:
            connection.send((None, getattr(importlib.import_module(module), name)(*arguments, **options)))
        except BaseException:
            connection.send((f"on rank {rank}:\n{traceback.format_exc()}", None))
    dist.destroy_process_group()
    os._exit(0)  # interpreter teardown takes seconds with PyTorch loaded


class WorkerPool:
    """A call runs `function` on every worker and returns the results in rank order."""

    def __init__(self, world_size, tmp_path_factory):
        self._world_size, self._tmp_path_factory, self._workers = world_size, tmp_path_factory, []

    def __call__(self, function, *arguments, **options):
        if not self._workers:
            self._start()
        module = f"tests.runtime.distributed.{Path(function.__code__.co_filename).stem}"
        pending_ranks = {connection: rank for rank, (_, connection) in enumerate(self._workers)}
        for connection in pending_ranks:
            connection.send((module, function.__name__, arguments, options))
        results = {}
        try:
            while pending_ranks:
                ready = multiprocessing.connection.wait(pending_ranks, TIMEOUT_SECONDS)
                assert ready, f"deadlock: no worker responded within {TIMEOUT_SECONDS} seconds"
                error, results[pending_ranks.pop(ready[0])] = ready[0].recv()
                if error:
                    pytest.fail(error, pytrace=False)
        except BaseException:
            self.stop(graceful=False)  # other workers may be blocked in a collective
            raise
        return [results[rank] for rank in range(self._world_size)]

    def _start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self._tmp_path_factory.mktemp("group") / "store",
        )
        # A spawned process imports `serve_jobs` by this path, whatever pytest names this module.
        target = importlib.import_module("tests.runtime.distributed.conftest").serve_jobs
        for rank in range(self._world_size):
            parent_connection, child_connection = context.Pipe()
            process = context.Process(
                target=target, args=(rank, self._world_size, store.as_uri(), child_connection)
            )
            process.start()
            child_connection.close()
            self._workers.append((process, parent_connection))

    def stop(self, graceful=True):
        for process, connection in self._workers:
            connection.send(None) if graceful else process.kill()
        for process, _ in self._workers:
            process.join()
        self._workers = []


@pytest.fixture(scope="session")
def two_processes(tmp_path_factory):
    pool = WorkerPool(2, tmp_path_factory)
    yield pool
    pool.stop()


@pytest.fixture(scope="module")
def four_processes(tmp_path_factory):
    pool = WorkerPool(4, tmp_path_factory)
    yield pool
    pool.stop()
