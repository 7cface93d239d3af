"""Let many workers compile at once, and then give them the card in turn, a case at a time."""

import collections
import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Iterator, Sequence

from bench import checking
from bench.case import Job, Suite
from bench.providers import PEERS, PROVIDERS
from bench.results import Result, Run
from bench.workers import PATIENCE, Failure, Worker

RUNNERS = collections.defaultdict(lambda: "bench.torch_runner", jax="bench.jax_runner")
ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
START_SECONDS = 120

# The providers take turns for at least this many rounds, and for at least this long.
ROUNDS, ROUNDS_SECONDS = 4, 0.8
# A turn is a burst of calls, which hides the time that launching takes. On a GPU it has to outlast
# the swings of the card's clock at its power limit.
GPU_TURN_SECONDS, CPU_TURN_SECONDS = 0.2, 0.03
MOST_CALLS = 64


@dataclasses.dataclass(frozen=True)
class Room:
    """How a suite shares the machine. Suites run one after another, or they would overfill it.

    Attributes:
        jax_memory: The share of the card that JAX takes at once. An allocator that grows would
            take most of the card for large arrays, and JAX frees memory only when it ends.
    """

    jax_workers: int
    torch_workers: int
    jax_memory: float | None = None


SUITES: dict[Suite, Room] = {
    "rows": Room(7, 9),
    "heads": Room(1, 2, jax_memory=0.42),
    "experts": Room(10, 5),
    "models": Room(1, 0, jax_memory=0.75),
}


def survey() -> tuple[Run, list[str]]:
    """The card and its ceiling, and the providers that are installed."""
    worker = Worker(RUNNERS["jax"], ENVIRONMENT)
    try:
        return worker.ask("survey", patience=START_SECONDS)
    finally:
        worker.stop()


def failed(reason: Failure | str) -> Result:
    return {"status": "failed", "reason": str(reason)}


def _performed(job: Job) -> Job:
    stand_in = job.case.op.stand_ins.get(job.provider)
    return stand_in(job.case, job.direction) if stand_in else job


def _reference(job: Job) -> Job:
    return Job(job.case, job.case.reference, job.direction)


class Team:
    """The workers of one suite's jobs. A case's JAX jobs share a worker, and so their inputs."""

    def __init__(self, jobs: Sequence[Job], room: Room) -> None:
        self.homes: dict[tuple[str, str], Worker] = {}
        self.jobs: dict[Worker, list[Job]] = collections.defaultdict(list)
        self.names: dict[Worker, str] = {}
        by_process = collections.defaultdict(lambda: collections.defaultdict(dict))
        # Cold cases are dealt first, so that no worker has many of them.
        for job in sorted((*jobs, *map(_reference, jobs)), key=lambda job: not job.case.cold):
            by_process[self._process(job)][job.case.name][job.key] = job
        for process, cases in by_process.items():
            most, environment = room.torch_workers, dict(ENVIRONMENT)
            if process == "jax":
                most = room.jax_workers
            if room.jax_memory:
                environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
                environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(room.jax_memory)
            count = min(most, len(cases), max(1, os.cpu_count() - 2))
            workers = [Worker(RUNNERS[process], environment) for _ in range(count)]
            for index, (name, own) in enumerate(cases.items()):
                worker = self.homes[process, name] = workers[index % count]
                self.jobs[worker] += own.values()
                self.names[worker] = f"{process} {index % count}"

    @staticmethod
    def _process(job: Job) -> str:
        return PROVIDERS[job.provider].process if job.provider in PROVIDERS else "jax"

    def worker(self, job: Job) -> Worker:
        return self.homes[self._process(job), job.case.name]

    def ask(self, method: str, job: Job, *arguments: object) -> object:
        return self.worker(job).ask(method, _performed(job), *arguments)

    def compile(self, seconds: float) -> None:
        for worker, jobs in self.jobs.items():
            worker.send("start", list(map(_performed, jobs)))
        self._await("started", START_SECONDS)
        for worker in self.jobs:
            worker.send("compile_cold")
        self._await("compiled cold cases", START_SECONDS)
        for worker in self.jobs:
            worker.send("compile", seconds)
        self._await("compiled", seconds + PATIENCE)

    def _await(self, done: str, seconds: float) -> None:
        begin = time.perf_counter()
        for worker in filter(lambda worker: worker.alive, self.jobs):
            try:
                worker.receive(max(0, begin + seconds - time.perf_counter()))
            except Failure as failure:
                print(f"Worker {self.names[worker]} has not {done}: {failure}", flush=True)
                worker.stop()
        print(f"{len(self.jobs)} workers {done} in {time.perf_counter() - begin:.0f} s", flush=True)

    def release(self, finished: Job) -> None:
        """Free the memory of a case and direction, and stop the workers that have no more."""
        for worker, jobs in self.jobs.items():
            left = [job for job in jobs if _reference(job).key != _reference(finished).key]
            self.jobs[worker] = left
            if not left:
                worker.stop()
            elif len(left) < len(jobs):
                with contextlib.suppress(Failure):
                    worker.ask("unload")


def _print_costliest(job: Job, launches: Sequence[tuple[str, float]]) -> None:
    by_kernel = collections.defaultdict(list)
    for name, microseconds in launches:
        by_kernel[name].append(microseconds)
    print(f"  {job.provider}, {len(launches)} launches")
    for name, times in sorted(by_kernel.items(), key=lambda item: -sum(item[1]))[:10]:
        print(f"  {sum(times):10.1f} us {len(times):3} x {name[:60]}", flush=True)


def _measure(team: Team, jobs: list[Job], on_gpu: bool, profile: bool) -> dict[str, Result]:
    """The results of one case and direction, by provider.

    A job whose worker has died on another job gets no result.
    """
    case, reference = jobs[0].case, _reference(jobs[0])
    if not team.worker(reference).alive:
        return {}
    try:
        _, expected = team.ask("load", reference)
    except Failure as failure:
        return {job.provider: failed(f"the reference failed: {failure}") for job in jobs}

    results: dict[str, Result] = {}
    bursts: list[tuple[Job, int]] = []
    repeats = []
    for job in (job for job in jobs if team.worker(job).alive):
        try:
            if (loaded := team.ask("load", job)) is None:
                repeats.append(job.provider)
                continue
            result, digests = loaded
            if job.provider in case.op.stand_ins:
                result["status"] = "ok"
            elif "status" not in result:
                result |= checking.verdict(job, digests, expected)
            if case.in_turns or not on_gpu:
                turn = GPU_TURN_SECONDS if on_gpu else CPU_TURN_SECONDS
                fitting = round(turn / team.ask("seconds", job, 1))
                bursts.append((job, min(max(fitting, 1), MOST_CALLS)))
            else:
                launches = team.ask("kernel_times", job)
                result |= {"us": sum(us for _, us in launches), "launches": len(launches)}
            results[job.provider] = result
        except Failure as failure:
            results[job.provider] = failed(failure)

    times = _take_turns(team, bursts, on_gpu)
    for job, _ in bursts:
        results[job.provider] |= times[job.provider]
        if profile and on_gpu and job.provider in ("jaxfused", "triton"):
            with contextlib.suppress(Failure):
                _print_costliest(job, team.ask("kernel_times", job))
    results |= {name: results["jaxfused"] for name in repeats if "jaxfused" in results}
    return {name: result for name, result in results.items() if result.keys() & {"us", "reason"}}


def _take_turns(team: Team, bursts: list[tuple[Job, int]], on_gpu: bool) -> dict[str, Result]:
    """Each provider's median time, or its failure, or nothing if its worker has died."""
    seconds = collections.defaultdict(list)
    results: dict[str, Result] = {job.provider: {} for job, _ in bursts}
    rounds, deadline = 0, time.perf_counter() + ROUNDS_SECONDS
    while bursts and (rounds < ROUNDS or time.perf_counter() < deadline):
        # A provider inherits the heat of the one before it, so every other round runs backwards.
        for job, calls in reversed(bursts) if rounds % 2 else bursts:
            if team.worker(job).alive and not results[job.provider]:
                try:
                    if on_gpu:
                        # An untimed burst lets the card's clock settle under this provider's load.
                        team.ask("seconds", job, (calls + 1) // 2)
                    seconds[job.provider].append(team.ask("seconds", job, calls))
                except Failure as failure:
                    results[job.provider] = failed(failure)
        rounds += 1
    whole = {name: times for name, times in seconds.items() if len(times) == rounds}
    return results | {name: {"us": 1e6 * statistics.median(times)} for name, times in whole.items()}


def _attempt(
    jobs: list[Job], room: Room, on_gpu: bool, compile_seconds: float, profile: bool
) -> Iterator[tuple[Job, Result]]:
    team = Team(jobs, room)
    try:
        team.compile(compile_seconds)
        # One JAX worker's cases follow each other, so that its memory is soon free again.
        order, rivals = list(team.jobs), collections.defaultdict(list)
        for job in sorted(jobs, key=lambda job: order.index(team.worker(_reference(job)))):
            rivals[job.case.name, job.direction].append(job)
        for own in rivals.values():
            results = _measure(team, own, on_gpu, profile)
            yield from ((job, results[job.provider]) for job in own if job.provider in results)
            team.release(own[0])
    finally:
        for worker in team.jobs:
            worker.stop()


def run(
    jobs: Sequence[Job], on_gpu: bool, compile_seconds: float, profile: bool = False
) -> Iterator[tuple[Job, Result]]:
    """Yield every job once, with its result."""
    pending = {job.key: job for job in jobs if job.provider not in job.case.skipped}
    for job in jobs:
        if job.key not in pending:
            yield job, {"status": "skipped", "reason": job.case.skipped[job.provider]}
    # What a dead worker left undone gets a second try, in which no peer can take the rest down.
    for excluded in ((), PEERS):
        for suite, room in SUITES.items():
            own = [job for job in pending.values() if job.case.op.suite == suite]
            if own := [job for job in own if job.provider not in excluded]:
                for job, result in _attempt(own, room, on_gpu, compile_seconds, profile):
                    yield pending.pop(job.key), result
    for job in pending.values():
        yield job, failed("its worker died before reaching it")
