"""A process that runs the locustfile with no user interface. Its one argument is a `Load`, as JSON."""

# First, so that gevent patches the standard library before anything else takes a part of it.
import locust  # isort: skip

import gc
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import gevent
import msgspec
import psutil
from locust.env import Environment

from simulator.loadtest.locustfile import TIMEOUT_SECONDS, Reviewer, WrongVerdict
from simulator.loadtest.tally import Load, PathTally, Problem, Tally


class _Counter:
    def __init__(self) -> None:
        self.tally = Tally()
        self._problems: dict[tuple[str, str | None], Problem] = {}

    def count(
        self, name: str, response_time: float, exception: Exception | None, context: dict[str, str], **_: Any
    ) -> None:
        tally, rule = self.tally, context["rule"]
        path = tally.paths.get(name) or tally.paths.setdefault(name, PathTally())
        wrong = isinstance(exception, WrongVerdict)
        if wrong or exception is None:
            path.time(response_time)
            tally.rules[rule] = tally.rules.get(rule, 0) + 1
        if exception is None:
            return
        path.wrong += wrong
        path.errors += not wrong
        key = name, rule if wrong else None
        if key not in self._problems:
            self._problems[key] = Problem(*key, 0, str(exception).removeprefix(f"{rule}: ")[:1000])
            tally.problems.append(self._problems[key])
        self._problems[key].count += 1


def _queued_seconds() -> float:
    """Only Linux tells."""
    try:
        return int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def _clocks(server_pid: int | None) -> tuple[float, ...]:
    server = sum(psutil.Process(server_pid).cpu_times()[:2]) if server_pid else 0.0
    return time.monotonic(), time.process_time(), _queued_seconds(), server


def generate(load: Load) -> Tally:
    options = Namespace(cases=load.cases_file, rate=load.rate, tags=None, exclude_tags=None, headless=True)
    # Reviews in flight at the end get their answer or their time-out, so that none goes unchecked.
    environment = Environment(
        user_classes=[Reviewer],
        events=locust.events,
        parsed_options=options,
        stop_timeout=3 * TIMEOUT_SECONDS,
        catch_exceptions=False,
    )
    runner, counter = environment.create_local_runner(), _Counter()
    environment.events.init.fire(environment=environment, runner=runner, web_ui=None)
    environment.events.request.add_listener(counter.count)
    # Or a collection would stop every user while it scans the cases, and show as latency.
    gc.freeze()
    before = _clocks(load.server_pid)
    runner.start(load.users, spawn_rate=load.users)
    gevent.sleep(load.seconds)
    users_left = runner.user_count
    runner.quit()
    if users_left < load.users:
        sys.exit(f"only {users_left} of {load.users} users ran to the end")
    tally = counter.tally
    tally.seconds, tally.generator_cpu_seconds, tally.generator_queued_seconds, server = (
        after - began for began, after in zip(before, _clocks(load.server_pid), strict=True)
    )
    tally.server_cpu_seconds = server if load.server_pid else None
    return tally


if __name__ == "__main__":
    wanted = msgspec.json.decode(sys.argv[1], type=Load)
    Path(wanted.tally_file).write_bytes(msgspec.json.encode(generate(wanted)))
