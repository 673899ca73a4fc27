"""Runs one scenario under many seeds, each in a process of its own, so that none can affect another."""

import gc
import math
import multiprocessing
import os
import shlex
import signal
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from itertools import islice
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec

from simulator.expect import misses
from simulator.faults.schedule import NOTHING
from simulator.report import Report
from simulator.run import run_plan
from simulator.scenario.document import Document
from simulator.scenario.plan import make_plan
from simulator.scenario.source import ScenarioError

MOST_VIOLATIONS = 20
_STOPS = (signal.SIGINT, signal.SIGTERM)
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Failure(msgspec.Struct):
    seed: int
    violations: list[str]
    missed: list[str]
    # "" if the run made no report.
    digest: str
    replay: str


class FaultSummary(msgspec.Struct, rename="camel"):
    count: int = 0
    longest_recovery_seconds: float = 0
    # The seed that took that long.
    slowest_seed: int | None = None


class Search(msgspec.Struct, rename="camel"):
    """Its JSON form is a public format: add fields, and rename or drop none."""

    scenario: str
    first_seed: int
    seeds: int
    workers: int
    ok: bool = True
    passed: int = 0
    failures: list[Failure] = []
    faults: dict[str, FaultSummary] = {}
    wall_seconds: float = 0

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def usable_cores() -> int:
    """A container may see more cores than it is given time on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def search(
    document: Document,
    seeds: range,
    *,
    argument: str,
    limit_seconds: int,
    on_seed: Callable[[Search, Failure | None], None],
) -> Search:
    """`argument` is how the user named the scenario. Raises `ScenarioError`."""
    started = time.perf_counter()
    result = Search(document.name, seeds.start, len(seeds), min(usable_cores(), len(seeds)))
    named = f"./{argument}" if argument.startswith("-") else argument
    with closing(_outcomes(document, seeds, result.workers, limit_seconds)) as outcomes:
        for seed, outcome in outcomes:
            replay, failure = shlex.join(["gpuplane", "sim", "run", named, "--seed", str(seed)]), None
            if isinstance(outcome, str):
                failure = Failure(seed, [outcome], [], "", replay)
            else:
                _count_faults(result, outcome)
                if not outcome.ok:
                    violations = outcome.violations[:MOST_VIOLATIONS]
                    failure = Failure(seed, violations, list(misses(outcome)), outcome.digest, replay)
            if failure:
                result.failures.append(failure)
            else:
                result.passed += 1
            on_seed(result, failure)
    result.failures.sort(key=lambda failure: failure.seed)
    result.faults = dict(sorted(result.faults.items()))
    result.ok, result.wall_seconds = not result.failures, round(time.perf_counter() - started, 3)
    return result


def end_workers() -> None:
    """Safe in a signal handler."""
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()


def _count_faults(result: Search, report: Report) -> None:
    for fault in report.faults:
        summary = result.faults.setdefault(fault.kind, FaultSummary())
        if fault.target == NOTHING:
            continue
        summary.count += 1
        # Of equals the lowest seed, whichever ended first.
        known = summary.longest_recovery_seconds, -(summary.slowest_seed or 0)
        if fault.recovery_seconds is not None and (
            summary.slowest_seed is None or (fault.recovery_seconds, -report.seed) > known
        ):
            summary.longest_recovery_seconds, summary.slowest_seed = fault.recovery_seconds, report.seed


def _outcomes(
    document: Document, seeds: range, workers: int, limit_seconds: int
) -> Generator[tuple[int, Report | str], None, None]:
    """Each seed's report as it ends, or why it has none."""
    waiting = iter(seeds)
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    gc.freeze()  # Or each worker's collector would copy all that it shares with us.
    try:
        while True:
            for seed in islice(waiting, workers - len(running)):
                reader, worker = _start(document, seed, limit_seconds)
                running[reader] = seed, worker
            if not running:
                return
            ready = wait(running)
            for reader in [reader for reader in running if reader in ready]:
                seed, worker = running.pop(reader)
                yield seed, _collect(reader, worker, limit_seconds)
    finally:
        for _, worker in running.values():
            worker.kill()
            worker.join()


def _start(document: Document, seed: int, limit_seconds: int) -> tuple[Connection, BaseProcess]:
    forking = multiprocessing.get_context("fork")
    reader, writer = forking.Pipe(duplex=False)
    worker = forking.Process(target=_work, args=(document, seed, limit_seconds, reader, writer))
    # Until we know of the worker, and it has handlers of its own.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        worker.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    writer.close()
    return reader, worker


def _work(document: Document, seed: int, limit_seconds: int, reader: Connection, writer: Connection) -> None:
    reader.close()
    # The kernel enforces the limit, so it holds in any endless loop, and if the search has been killed.
    for number in (*_STOPS, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    signal.alarm(limit_seconds)
    outcome: Report | ScenarioError | str
    try:
        outcome = run_plan(make_plan(document, seed))
    except ScenarioError as error:
        outcome = error
    except Exception:
        outcome = f"the simulator crashed:\n{traceback.format_exc()}"
    with suppress(BrokenPipeError):
        writer.send(outcome)


def _collect(reader: Connection, worker: BaseProcess, limit_seconds: int) -> Report | str:
    outcome: Report | ScenarioError | None = None
    with reader, suppress(EOFError, OSError):
        outcome = reader.recv()
    worker.join()
    status = worker.exitcode or 0
    worker.close()
    if isinstance(outcome, ScenarioError):
        raise outcome
    if outcome is not None:
        return outcome
    if status == -signal.SIGALRM:
        return f"the run had not ended after {limit_seconds:,} s; --seed-timeout gives it longer"
    how = f"was ended by the signal {-status}" if status < 0 else f"exited with the status {status}"
    return f"the run's process {how}"
