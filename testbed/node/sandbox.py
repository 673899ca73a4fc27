"""The test's handle on a node's namespaces: it runs programs in them, and can step into their network."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simulator.live.binaries import Unavailable
from testbed.node import syscalls

RUN_SECONDS = 180


class Sandbox:
    def __init__(self, warden: subprocess.Popen[str]) -> None:
        self._warden = warden
        self._turn = threading.Lock()
        greeting = self._answer()
        if "error" in greeting:
            raise Unavailable(f"cannot make namespaces and cgroups for a kubelet: {greeting['error']}")
        self.folder = Path(greeting["folder"])
        # Of the node's first process, as the machine numbers it.
        self.pid: int = greeting["pid"]
        self.environment: Mapping[str, str] = {}

    def path(self, inside: str) -> Path:
        """Where the test finds a file of the node's."""
        return Path(f"/proc/{self.pid}/root", inside.lstrip("/"))

    def log(self, program: str) -> Path:
        return self.folder / "log" / f"{program}.log"

    def start(self, program: Path, *arguments: str | Path) -> int:
        """Returns its id in the node's PID namespace."""
        command = [str(word) for word in (program, *arguments)]
        return int(self._ask("start", command, dict(self.environment), str(self.log(program.name))))

    def status(self, pid: int) -> int | None:
        """None while it runs."""
        status: int | None = self._ask("status", pid)
        return status

    def kill(self, pid: int) -> None:
        self._ask("kill", pid)
        self._wait(pid)

    def run(self, program: Path, *arguments: str | Path) -> None:
        if status := self._wait(self.start(program, *arguments)):
            said = self.log(program.name).read_text()[-2000:]
            raise RuntimeError(f"{program.name} {arguments} ended with {status}: {said}")

    @contextmanager
    def network(self) -> Iterator[None]:
        """Meanwhile this thread is in the node's network, as are the threads and processes that it starts."""
        with (
            Path("/proc/thread-self/ns/net").open() as outside,
            Path(f"/proc/{self.pid}/ns/net").open() as node,
        ):
            syscalls.setns(node.fileno(), syscalls.NEW_NET)
            try:
                yield
            finally:
                syscalls.setns(outside.fileno(), syscalls.NEW_NET)

    def _wait(self, pid: int) -> int:
        deadline = time.monotonic() + RUN_SECONDS
        while (status := self.status(pid)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the node's process {pid} did not end")
            time.sleep(0.02)
        return status

    def _ask(self, *request: object) -> Any:
        with self._turn:
            print(json.dumps(request), file=self._warden.stdin, flush=True)
            return self._answer()

    def _answer(self) -> Any:
        assert self._warden.stdout
        if line := self._warden.stdout.readline():
            return json.loads(line)
        raise RuntimeError("the node's warden has ended; its reason is on standard error")


@contextmanager
def sandbox(hostname: str) -> Iterator[Sandbox]:
    """Raises `Unavailable` without root or namespaces."""
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Unavailable("a real kubelet needs root on Linux")
    with subprocess.Popen(
        [sys.executable, "-m", "testbed.node.warden", hostname],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as warden:
        yield Sandbox(warden)
    if warden.returncode:
        raise RuntimeError("the node's warden could not clean up; its reason is on standard error")
