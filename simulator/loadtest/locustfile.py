"""Locust's users for gpuplane's webhooks. `gpuplane loadtest --export DIR` gives the commands to run it."""

import logging
import ssl
import sys
import time
import uuid
import zlib
from argparse import ArgumentParser
from itertools import cycle
from pathlib import Path
from typing import Any

import msgspec
from gevent.event import Event
from geventhttpclient.client import HTTPClientPool
from locust import FastHttpUser, events, task
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from simulator.loadtest.cases import Suite, read_suite
from simulator.loadtest.checking import Examiner

# As long as the API server waits for a verdict.
TIMEOUT_SECONDS = 10.0
# After a stall, reviews that are overdue by more than this are not made up for.
MOST_BACKLOG_SECONDS = 1.0

_HEADERS = {"Content-Type": "application/json", "Accept": "application/json", "Accept-Encoding": "gzip"}


class WrongVerdict(Exception):
    pass


class Dispenser:
    """What the users of one process share: the cases, and the times at which they are due."""

    def __init__(self) -> None:
        self.loaded = Event()
        self._due = 0.0

    def load(self, suite: Suite, *, worker: int = 0) -> None:
        self.target = suite.target
        # Shifted by a prime, so that workers do not send the same case at the same time.
        first = worker * 997 % len(suite.cases)
        self.examiners = cycle([Examiner(case) for case in suite.cases[first:] + suite.cases[:first]])
        self.loaded.set()

    def restart(self) -> None:
        self._due = 0.0

    def wait_for_turn(self, rate: float) -> float:
        now = time.monotonic()
        self._due = max(self._due + 1 / rate, now - MOST_BACKLOG_SECONDS) if self._due else now
        return max(0.0, self._due - now)


dispenser = Dispenser()


class Reviewer(FastHttpUser):
    """One connection of an API server: it sends a review, and checks the verdict before it sends the next."""

    def on_start(self) -> None:
        dispenser.loaded.wait()
        self._began = False
        target = dispenser.target
        # Not FastHttpUser's own, which cannot be told a server's name and also trusts the public authorities.
        self.client.client.clientpool = self._pool = HTTPClientPool(
            insecure=False,
            ssl_context_factory=lambda **_: ssl.create_default_context(cadata=target.authority),
            ssl_options={"server_hostname": target.server_name},
            connection_timeout=TIMEOUT_SECONDS,
            network_timeout=TIMEOUT_SECONDS,
        )

    def on_stop(self) -> None:
        if dispenser.loaded.is_set():
            self._pool.close()

    def wait_time(self) -> float:
        rate = self.environment.parsed_options.rate
        return dispenser.wait_for_turn(rate) if rate and rate > 0 else 0.0

    @task
    def review(self) -> None:
        if not self._began:
            # Locust waits only after a task, and a user's first review must wait for its turn too.
            self._began = True
            return
        examiner, uid = next(dispenser.examiners), str(uuid.uuid4())
        case = examiner.case
        with self.client.post(
            case.path,
            data=case.body(uid),  # type: ignore[arg-type]  # It takes bytes as well.
            headers=_HEADERS,
            context={"rule": case.rule},
            allow_redirects=False,
            catch_response=True,
        ) as response:
            if error := response.request_meta["exception"]:
                status = response.status_code
                response.failure(f"HTTP status {status}" if status > 200 else repr(error))
            elif response.status_code != 200:
                response.failure(f"HTTP status {response.status_code}")
            elif fault := examiner.fault(uid, response.content or b""):
                response.failure(WrongVerdict(f"{case.rule}: {fault}"))


def _add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cases",
        metavar="FILE",
        help="From `gpuplane loadtest --export`. Workers get it from the master.",
        include_in_web_ui=False,
    )
    parser.add_argument(
        "--rate", type=float, default=0.0, help="Reviews a second from each worker; 0 is as many as it can."
    )


def _share_cases(environment: Environment, **_: Any) -> None:
    runner, options = environment.runner, environment.parsed_options
    assert runner and options
    if isinstance(runner, WorkerRunner):

        def receive(msg: Any, **_: Any) -> None:
            suite = msgspec.json.decode(zlib.decompress(msg.data["suite"]), type=Suite)
            dispenser.load(suite, worker=runner.worker_index)

        runner.register_message("cases", receive)
        return
    try:
        if not options.cases:
            raise ValueError("give --cases FILE; `gpuplane loadtest --export DIR` writes one")
        suite = read_suite(Path(options.cases))
    except ValueError as error:
        logging.error("%s", error)
        sys.exit(2)
    environment.host = environment.host or suite.target.url
    if isinstance(runner, MasterRunner):
        packed = {"suite": zlib.compress(msgspec.json.encode(suite), 1)}
        runner.register_message(
            "need_cases", lambda msg, **_: runner.send_message("cases", packed, msg.node_id)
        )
    else:
        dispenser.load(suite)


def _begin(environment: Environment, **_: Any) -> None:
    dispenser.restart()
    # Not when it connects, which may be before either side listens for messages of ours.
    if isinstance(environment.runner, WorkerRunner) and not dispenser.loaded.is_set():
        environment.runner.send_message("need_cases")


events.init_command_line_parser.add_listener(_add_options)
events.init.add_listener(_share_cases)
events.test_start.add_listener(_begin)
