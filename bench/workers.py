"""The worker protocol: a process holds a `Runner`, and calls its methods as it is told.

Tracing holds the GIL, a process has room for one profiler, and a kernel's fault spoils its
process. Separate processes answer all three.
"""

import contextlib
import importlib
import multiprocessing
import os
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Protocol

import numpy as np

from bench.case import Job
from bench.results import Result

# A worker that takes this many seconds to answer has hung.
PATIENCE = 45


class Runner(Protocol):
    """What `bench.jax_runner` and `bench.torch_runner` offer, in the order of the calls."""

    def start(self, jobs: Sequence[Job]) -> None:
        """Take the jobs, and pay for the slow first use of the compiler and the profiler."""

    def compile_cold(self) -> None:
        """Time the compiler on the jobs that ask for it, while no other compile is running."""

    def compile(self, seconds: float) -> None:
        """Compile the other jobs. Those that are not done in time fail when they are loaded."""

    def load(self, job: Job) -> tuple[Result, list[np.ndarray]] | None:
        """Run a job once, and return what is known without a timer, and its digests.

        Returns None for a back end that is the very one that jaxfused chose by itself.
        """

    def seconds(self, job: Job, calls: int) -> float:
        """The wall-clock time of one call in a burst."""

    def kernel_times(self, job: Job) -> list[tuple[str, float]]:
        """The name and microseconds of each launch."""

    def unload(self) -> None:
        """Free the inputs of the loaded jobs."""

    def check_device(self) -> None:
        """Raise if a kernel's fault has spoilt the process."""


class Failure(Exception):
    """Says why a worker could not do as it was told."""


def _serve(connection: Connection, module: str, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    runner: Runner = importlib.import_module(module).Runner()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(runner, method)(*arguments), True))
        except Exception as error:
            traceback.print_exc(-4)
            healthy = False
            with contextlib.suppress(Exception):
                runner.check_device()
                healthy = True
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
            connection.send((Failure(reason), healthy))


class Worker:
    """A process with the `Runner` of the named module. It is stopped when it dies or hangs."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, module, environment))
        self.process.start()
        theirs.close()

    @property
    def alive(self) -> bool:
        return not self.connection.closed

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(OSError):  # `receive` will find that it is dead.
            self.connection.send((method, arguments))

    def receive(self, patience: float = PATIENCE) -> object:
        answer, healthy = Failure("crashed or hung"), False
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll(patience):
                answer, healthy = self.connection.recv()
        if not healthy:
            self.stop()
        if isinstance(answer, Failure):
            raise answer
        return answer

    def ask(self, method: str, *arguments: object, patience: float = PATIENCE) -> object:
        self.send(method, *arguments)
        return self.receive(patience)
