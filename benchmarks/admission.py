"""The webhook's reviews per CPU-second: against empty handlers on granian and kopf, and at two sizes.

All servers run at once and take turns of some 30 ms from one client, so that a slow moment
of the machine falls on them alike. A ratio is the median over the rounds of that round's ratio.
"""

import ctypes
import random
import socket
import ssl
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil

from benchmarks.figure import Figure, conclude
from gpuplane.api import names
from simulator.live.programs import Program, ProgramFailed, free_port
from simulator.loadtest.cases import Case, Target
from simulator.loadtest.checking import Examiner
from simulator.loadtest.launching import LOOPBACK, START_SECONDS, embedded_webhook, issue_certificate
from simulator.loadtest.mix import build_cases

CONNECTIONS = 16
# Each connection's reviews in a turn. kopf gets fewer, so that its turns last about as long.
TURN, KOPF_TURN = 10, 2
ROUNDS = 120
# Two processes of the same server can differ by some 5% for life, so several share each size's turns.
COPIES = 4
UID = "7f0b2c1e-5a43-4d0e-9c11-3b6a8e2f4d57"
# The rule whose cases each path is measured with.
RULES = {"/mutate/pod": "new Pod", "/validate/pod": "good Pod"}

_libc = ctypes.CDLL(None)


def _cpu_clock(pid: int) -> int:
    """It counts nanoseconds, where /proc counts ticks of a third of a turn."""
    clock = ctypes.c_int()
    if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProgramFailed(f"process {pid} has no CPU clock")
    return clock.value


def _connect(program: Program, target: Target) -> ssl.SSLSocket:
    tls = ssl.create_default_context(cadata=target.authority)
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            plain = socket.create_connection((LOOPBACK, urlsplit(target.url).port), timeout=60)
        except ConnectionRefusedError:
            program.check()
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return tls.wrap_socket(plain, server_hostname=target.server_name)


def _request(case: Case) -> bytes:
    """With the headers that the API server sends."""
    body = case.body(UID)
    head = (
        f"POST {case.path}?timeout=10s HTTP/1.1\r\nHost: gpuplane-webhook.gpuplane-system.svc:443\r\n"
        f"User-Agent: kube-apiserver-admission\r\nContent-Length: {len(body)}\r\n"
        "Accept: application/json, */*\r\nContent-Type: application/json\r\nAccept-Encoding: gzip\r\n\r\n"
    )
    return head.encode() + body


def _answer(connection: ssl.SSLSocket) -> bytes:
    data = b""
    while chunk := connection.recv(1 << 16):
        data += chunk
        head, whole, body = data.partition(b"\r\n\r\n")
        if whole and len(body) >= int(head.lower().partition(b"content-length:")[2].split()[0]):
            if head.startswith(b"HTTP/1.1 200"):
                return body
            break
    raise ProgramFailed(f"a review was answered with {data!r}")


class Contender:
    """A server, and the cases that it is timed with."""

    def __init__(
        self,
        stack: ExitStack,
        program: Program,
        target: Target,
        cases: Sequence[Case],
        *,
        empty: bool = False,
        turn: int = TURN,
    ) -> None:
        self._empty, self._turn = empty, turn
        self._connections = [stack.enter_context(_connect(program, target)) for _ in range(CONNECTIONS)]
        self._cases = cycle([(_request(case), Examiner(case)) for case in cases])
        self._send_reviews()
        process = psutil.Process(program.process.pid)
        self._clocks = [_cpu_clock(each.pid) for each in (process, *process.children(recursive=True))]

    def take_turn(self) -> float:
        """Gives its reviews per CPU-second."""
        before = sum(map(time.clock_gettime, self._clocks))
        answers = self._send_reviews()
        used = sum(map(time.clock_gettime, self._clocks)) - before
        # Afterwards, so that the client keeps the same pace with every server.
        for examiner, answer in answers:
            if self._empty:
                if b'"allowed":true' not in answer.replace(b" ", b""):
                    raise ProgramFailed(f"an empty handler answered {answer!r}")
            elif fault := examiner.fault(UID, answer):
                raise ProgramFailed(f"a wrong verdict: {fault}")
        return len(answers) / used

    def _send_reviews(self) -> list[tuple[Examiner, bytes]]:
        answers = []
        for _ in range(self._turn):
            batch = list(zip(self._connections, islice(self._cases, CONNECTIONS), strict=True))
            for connection, (request, _) in batch:
                connection.sendall(request)
            answers += [(examiner, _answer(connection)) for connection, (_, examiner) in batch]
        return answers


def _start_peers(stack: ExitStack, folder: Path) -> dict[str, tuple[Program, Target]]:
    authority = issue_certificate(folder)
    ports = {"granian": free_port(), "kopf": free_port()}
    commands = {
        "granian": "granian --interface rsgi --http 1 --no-ws --loop uvloop --runtime-mode st "
        f"--ssl-certificate tls.crt --ssl-keyfile tls.key --host {LOOPBACK} --port {ports['granian']} "
        "benchmarks.admission_peers.on_granian:app",
        "kopf": f"benchmarks.admission_peers.on_kopf {ports['kopf']} .",
    }
    peers = {}
    for name, command in commands.items():
        environment = {"PYTHONPATH": str(Path(__file__).parents[1])}
        program = Program(name, [sys.executable, "-m", *command.split()], folder=folder, env=environment)
        stack.callback(_end, program)
        peers[name] = program, Target(f"https://{LOOPBACK}:{ports[name]}", authority, LOOPBACK)
    return peers


def _end(program: Program) -> None:
    """With granian's worker, which would outlive it."""
    workers = psutil.Process(program.process.pid).children() if program.process.poll() is None else []
    program.kill()
    for worker in workers:
        worker.kill()


def _measure() -> dict[str, list[float]]:
    """Each round's rate, by peer, and by path and size."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuplane-bench-")))
        peers = _start_peers(stack, folder)
        contenders: dict[str, list[Contender]] = defaultdict(list)
        for pools in (10, 1000):
            mix: list[Case] = []
            for copy in range(COPIES):
                program, target, snapshot, _ = stack.enter_context(
                    embedded_webhook(
                        folder / f"{pools}-{copy}", pools=pools, taint_key=names.DEFAULT_TAINT_KEY
                    )
                )
                mix = mix or build_cases(snapshot, seed=0, taint_key=names.DEFAULT_TAINT_KEY)
                for path, rule in RULES.items():
                    cases = [case for case in mix if case.rule == rule]
                    contenders[f"{path} {pools}"].append(Contender(stack, program, target, cases))
        for name, peer in peers.items():
            turn = KOPF_TURN if name == "kopf" else TURN
            contenders[name].append(Contender(stack, *peer, cases, empty=True, turn=turn))
        # The two sizes differ least, so their turns come back to back.
        pairs = [*([f"{path} 10", f"{path} 1000"] for path in RULES), list(peers)]
        rates: dict[str, list[float]] = defaultdict(list)
        rng = random.Random(0)
        for _ in range(ROUNDS):
            for pair in rng.sample(pairs, len(pairs)):
                for name in rng.sample(pair, 2):
                    rates[name].append(rng.choice(contenders[name]).take_turn())
    return rates


def figures() -> list[Figure]:
    print("measuring the webhook, granian and kopf", file=sys.stderr)
    rates = _measure()

    def ratio(one: str, other: str) -> float:
        return median(own / theirs for own, theirs in zip(rates[one], rates[other], strict=True))

    found = [
        Figure(f"Empty {name} handler: reviews per CPU-second", round(median(rates[name])))
        for name in ("granian", "kopf")
    ]
    for path in RULES:
        small, large = f"{path} 10", f"{path} 1000"
        found += [
            Figure(f"{path}: reviews per CPU-second", round(median(rates[large]))),
            Figure(f"{path}: % of granian", 100 * ratio(large, "granian"), at_least=40),
            Figure(f"{path}: times kopf", ratio(large, "kopf"), at_least=3.5),
            Figure(f"{path}: cost at 1,000 pools over that at 10", ratio(small, large), at_most=1.1),
        ]
    return found


if __name__ == "__main__":
    conclude(figures())
