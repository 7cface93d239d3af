"""Spread jobs over processes that compile together and then take turns on the device.

Tracing holds the GIL, a process has room for one profiler, and a kernel's fault spoils its
process. Separate processes answer all three.
"""

import contextlib
import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait

from tqdm import tqdm

from bench.providers import PEERS, PROVIDERS, Job, Result, failure

# JAX's workers also compile on threads, and each keeps the device memory that it once used.
MAX_WORKERS = {"jax": 7, "torch": 14}
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# A worker that is silent for this long has hung.
COMPILE_PATIENCE_SECONDS = 120
MEASURE_PATIENCE_SECONDS = 30
# What a dead worker left undone gets another round, in which a peer cannot take the rest down.
ROUNDS = (set(PROVIDERS), set(PROVIDERS) - set(PEERS), set(PEERS))


def _serve(connection: Connection, runner_module: str, jobs: list[Job]) -> None:
    """A worker's life. It waits for a word before each stage, and sends None after it."""
    runner = importlib.import_module(runner_module).Runner(jobs)
    connection.send(None)
    connection.recv()
    runner.start()
    connection.send(None)
    connection.recv()
    for _ in runner.prepare():
        connection.send("prepared")
    connection.send(None)
    while True:
        connection.send(runner.measure(jobs[connection.recv()]))


class Worker:
    """A process that runs `serve(connection, *arguments)`."""

    def __init__(self, serve: Callable[..., None], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *arguments))
        self.process.start()
        theirs.close()

    @property
    def stopped(self) -> bool:
        return self.connection.closed

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def send(self, message: object) -> None:
        try:
            self.connection.send(message)
        except OSError:
            self.stop()

    def receive(self, patience: float) -> object:
        """The next message. If none comes, the worker is stopped."""
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll(patience):
                return self.connection.recv()
        self.stop()
        return None


def _await_stage(workers: list[Worker], progress: tqdm) -> None:
    busy = {worker.connection: worker for worker in workers if not worker.stopped}
    while busy:
        ready = wait(list(busy), COMPILE_PATIENCE_SECONDS)
        for connection in [each for each in busy if each in ready or not ready]:
            if busy[connection].receive(0) is None:
                del busy[connection]
            else:
                progress.update()


def _shards(jobs: list[Job], count: int) -> list[list[Job]]:
    """Deal out whole cases, whose jobs share a reference. The slowest kinds go first."""
    cases = {job.case.name: job.case for job in jobs}
    names = sorted(cases, key=lambda name: (not cases[name].cold, not cases[name].triton))
    count = min(count, len(names))
    return [[job for job in jobs if job.case.name in names[i::count]] for i in range(count)]


def _round(runner_module: str, jobs: list[Job], count: int) -> Iterator[tuple[Job, Result]]:
    shards = _shards(jobs, count)
    workers = [Worker(_serve, runner_module, shard) for shard in shards]
    try:
        with tqdm(total=len(jobs), desc="compiling", mininterval=2) as progress:
            _await_stage(workers, progress)
            for stage in ("start", "prepare"):
                for worker in workers:
                    worker.send(stage)
                _await_stage(workers, progress)
        with tqdm(total=len(jobs), desc="timing", mininterval=2) as progress:
            for worker, shard in zip(workers, shards, strict=True):
                for index, job in enumerate(shard):
                    worker.send(index)
                    if worker.stopped:
                        break
                    result = worker.receive(MEASURE_PATIENCE_SECONDS)
                    progress.update()
                    yield job, result if isinstance(result, dict) else failure("crashed or hung")
                worker.stop()  # Its memory is free before the next one starts.
    finally:
        for worker in workers:
            worker.stop()


def run(runner_module: str, jobs: list[Job], max_workers: int) -> Iterator[tuple[Job, Result]]:
    """Yield every job once, with its result, from the `Runner` of the named module."""
    pending = {job.key: job for job in jobs}
    count = min(max_workers, max(1, (os.cpu_count() or 1) - 2))
    for admitted in ROUNDS:
        if left := [job for job in pending.values() if job.provider in admitted]:
            for job, result in _round(runner_module, left, count):
                del pending[job.key]
                yield job, result
    for job in pending.values():
        yield job, failure("its worker died before reaching it")
