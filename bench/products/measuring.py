"""Let processes compile at once, and then take turns on the card, a case at a time."""

import collections
import importlib
import itertools
import os
import statistics
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from bench import checking, tables, workers
from bench.case import GPU_BYTES
from bench.products.cases import IN_PYTORCH, OURS, PROVIDERS, AnyCase
from bench.providers import Job, Result, failure, installed
from bench.results import Run

ROUNDS = 5
# A turn is a burst of calls, which hides the time that launching takes.
TURN_SECONDS = 0.03
MOST_CALLS = 8
# Short cases rotate through copies of their inputs, so that the cache holds none of them.
COPIES = 3
COMPILE_PATIENCE_SECONDS = 150
# Peers sum gradients in bfloat16, and Cut Cross-Entropy drops small probabilities.
PEER_TOLERANCE = 2**-3
# A near tie may route a token elsewhere, and a few projections only estimate a row's error.
WRONG_ROWS = 0.002
# The loss heads share a process, in which XLA tunes one product at a time. An allocator that
# grows would take most of the card for their large arrays, so theirs gets a fixed part.
HEAD_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.42"}
# What a dead worker left undone gets another try, without the providers that matter less.
SECOND_TRY = ("floor", "jaxfused", "xla")


def is_out_of_memory(error: BaseException | None) -> bool:
    return any(words in str(error).lower() for words in ("resource_exhausted", "out of memory"))


def survey() -> tuple[Run, list[str]]:
    """An empty run with the card's ceiling, and the providers that are installed."""
    os.environ.update(workers.ENVIRONMENT)
    from bench import environment, jax_runner

    described = environment.describe()
    ceiling = jax_runner.ceiling(GPU_BYTES if described["platform"] == "gpu" else 2**20)
    return Run(described, ceiling), [name for name in PROVIDERS if installed(PROVIDERS[name])]


def _serve(connection: Connection, framework: str, group: str, jobs: list[Job]) -> None:
    """A worker's life: compile, and then call the runner's methods as it is told."""
    os.environ.update(workers.ENVIRONMENT | (HEAD_MEMORY if group == "head" else {}))
    start = time.perf_counter()
    runner = importlib.import_module(f"bench.products.{framework}_runner").Runner(jobs)
    connection.send(time.perf_counter() - start)
    while True:
        method, *arguments = connection.recv()
        try:
            answer = getattr(runner, method)(*arguments)
        except Exception as error:
            traceback.print_exc(-4)
            connection.send(failure(error))
            runner.check_device()  # A kernel's fault spoils the process, and this then ends it.
        else:
            connection.send(answer)


def _home(job: Job) -> tuple[str, str]:
    """The framework and the group of the process that runs a job."""
    if job.provider not in IN_PYTORCH:
        # Tracing holds the GIL, so a GPU machine's many cores need many processes.
        return (
            "jax",
            job.case.group if job.case.group == "head" or os.cpu_count() > 4 else "experts",
        )
    if job.provider != "torch.compile":
        return "torch", job.provider
    return "torch", job.case.op if job.case.group == "head" else job.case.group


def verdict(job: Job, actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> Result:
    tolerance = job.case.tolerance if job.provider in OURS else PEER_TOLERANCE
    compared = {
        name: checking.compare(actual[name], x, -1, tolerance) for name, x in expected.items()
    }
    error = float(np.max([error for error, _ in compared.values()]))
    if np.isfinite(error) and all(share <= WRONG_ROWS for _, share in compared.values()):
        return {"status": "ok", "error": error}
    shares = ", ".join(f"{name} {share:.2g}" for name, (_, share) in compared.items())
    reason = f"share of wrong rows: {shares}"
    return {"status": "wrong", "error": error if np.isfinite(error) else None, "reason": reason}


class _Failed(Exception):
    """Carries a job's result."""


class _Team:
    """The workers of some jobs, and the references of their cases."""

    def __init__(self, jobs: list[Job]) -> None:
        self.by_case: dict[AnyCase, list[Job]] = collections.defaultdict(list)
        for job in jobs:
            self.by_case[job.case].append(job)
        references = [Job(case, "reference", case.direction) for case in self.by_case]
        self.left: dict[tuple[str, str], list[Job]] = collections.defaultdict(list)
        for job in (*jobs, *references):
            self.left[_home(job)].append(job)
        self.workers = {home: workers.Worker(_serve, *home, own) for home, own in self.left.items()}

    def await_compiling(self) -> None:
        deadline = time.perf_counter() + COMPILE_PATIENCE_SECONDS
        for home, worker in self.workers.items():
            seconds = worker.receive(max(0, deadline - time.perf_counter()))
            outcome = "died or hung" if seconds is None else f"compiled in {seconds:.0f} s"
            print(f"{' '.join(home)}: {outcome}", flush=True)

    def alive(self, job: Job) -> bool:
        return not self.workers[_home(job)].stopped

    def ask(self, method: str, job: Job, *arguments: Any) -> Any:
        worker = self.workers[_home(job)]
        worker.send((method, job, *arguments))
        answer = worker.receive(workers.MEASURE_PATIENCE_SECONDS)
        if worker.stopped:
            raise _Failed(failure("crashed or hung"))
        if isinstance(answer, dict) and answer.get("status") == "failed":
            worker.send(("check_device",))
            worker.receive(workers.MEASURE_PATIENCE_SECONDS)
            raise _Failed(answer)
        return answer

    def release(self, case: AnyCase) -> None:
        """Free the case's memory. JAX returns its own only when the process ends."""
        for home, worker in self.workers.items():
            before = self.left[home]
            self.left[home] = [job for job in before if job.case != case]
            if not self.left[home]:
                worker.stop()
            elif self.left[home] != before:
                worker.send(("unload",))
                worker.receive(workers.MEASURE_PATIENCE_SECONDS)


def _measure(team: _Team, case: AnyCase, profile: bool) -> Iterator[tuple[Job, Result]]:
    """Yields nothing for a job whose worker another job has killed."""
    reference = Job(case, "reference", case.direction)
    if not team.alive(reference):
        return
    try:
        expected = team.ask("load", reference)["digests"]
    except _Failed as failed:
        reason = f"the reference failed: {failed.args[0]['reason']}"
        yield from ((job, failure(reason)) for job in team.by_case[case])
        return

    loaded: dict[Job, Result] = {}
    calls: dict[Job, int] = {}
    for job in filter(team.alive, team.by_case[case]):
        try:
            result = team.ask("load", job)
            if "digests" in result:
                result |= verdict(job, result.pop("digests"), expected)
            result = {"status": "ok"} | result
            if result["status"] == "same":
                yield job, result
            elif case.short:
                launches = team.ask("kernel_times", job)
                yield job, result | {"us": sum(us for _, us in launches), "launches": len(launches)}
            else:
                fitting = round(TURN_SECONDS / team.ask("seconds", job, 1))
                loaded[job], calls[job] = result, min(max(fitting, 1), MOST_CALLS)
            if profile and job.provider in OURS and result["status"] != "same":
                print(tables.costliest(job.provider, team.ask("kernel_times", job)), flush=True)
        except _Failed as failed:
            yield job, failed.args[0]

    times = collections.defaultdict(list)
    for index in range(ROUNDS):
        # Each follows a different rival in every other round, whose heat it inherits.
        for job in filter(team.alive, list(loaded)[:: -1 if index % 2 else 1]):
            try:
                times[job].append(team.ask("seconds", job, calls[job]))
            except _Failed as failed:
                del loaded[job]
                yield job, failed.args[0]
    for job, result in loaded.items():
        if len(times[job]) == ROUNDS:
            yield job, result | {"us": 1e6 * statistics.median(times[job])}


def run(jobs: list[Job], profile: bool = False) -> Iterator[tuple[Job, Result]]:
    """Yield every job with its result."""
    pending = dict.fromkeys(jobs)
    for job in jobs:
        if reason := job.case.why_not(job.provider):
            del pending[job]
            yield job, {"status": "skipped", "reason": reason}
    # The heads and the experts go one after the other, since together they overfill the card.
    for admitted, heads in itertools.product((PROVIDERS, SECOND_TRY), (True, False)):
        own = (job for job in pending if (job.case.group == "head") == heads)
        team = _Team([job for job in own if job.provider in admitted])
        try:
            team.await_compiling()
            for case in team.by_case:
                print(case.name, flush=True)
                for job, result in _measure(team, case, profile):
                    pending.pop(job, None)
                    yield job, result
                team.release(case)
        finally:
            for worker in team.workers.values():
                worker.stop()
    for job in pending:
        yield job, failure("its worker died before reaching it")
