"""Two guests, `a` and `b`, that share a LUN and a private link.

Each sees this machine's files, read-only under a layer of memory, with Debian 13's packages on top. The
checkout and its Python are at their usual paths. These objects hold no connection, so any event loop or
process can use them.
"""

import asyncio
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qemu.qmp import QMPClient

from simulator.live.binaries import Unavailable
from testbed.guests.channel import COMMANDS
from testbed.guests.image import CHECKOUT, Image, compile_checkout
from testbed.guests.machine import NAMES, address_of

Argument = str | int | Path


class GuestDown(Exception):
    pass


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str


class Guest:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.address = address_of(name)
        # Both guests and this machine can write here, at the same path. It outlives a guest.
        self.exchange = folder / "exchange"
        self._folder = folder

    async def boot(self) -> None:
        """Start afresh, as after a loss of power."""
        if not await self._ask("boot"):
            raise GuestDown(f"guest {self.name} did not boot:\n{self.console()[-3000:]}")

    async def kill(self) -> None:
        await self._ask("kill")

    async def ending(self) -> str | None:
        """None while it runs; else "watchdog", "shutdown" (a panic too), "killed" or "never booted"."""
        ending: str | None = await self._ask("ending")
        return ending

    def console(self) -> str:
        return (self._folder / self.name / "console.log").read_text(errors="replace")

    async def attempt(self, *command: Argument) -> Outcome:
        """Run a command to its end. If the caller is cancelled, its process group is killed."""
        answer = await _exchange(await self.forward(COMMANDS), [*map(str, command)])
        if not answer:
            raise GuestDown(f"guest {self.name} is down:\n{self.console()[-3000:]}")
        return Outcome(*json.loads(answer))

    async def run(self, *command: Argument) -> str:
        """The standard output of a command that must succeed."""
        done = await self.attempt(*command)
        if done.status:
            said = (done.stdout[-2000:] + done.stderr[-2000:]).strip()
            raise CommandFailed(f"{self.name}: `{shlex.join(map(str, command))}` gave {done.status}: {said}")
        return done.stdout

    async def shell(self, script: str) -> str:
        return await self.run("sh", "-ec", script)

    async def start(self, *command: Argument, log: str) -> int:
        """Leave a command running in a session of its own, and return its process id."""
        detach = 'setsid "$@" >>"$0" 2>&1 & echo $!'
        return int(await self.run("sh", "-c", detach, self.log(log), *command))

    def log(self, name: str) -> Path:
        return self.exchange / f"{self.name}-{name}.log"

    async def forward(self, path: str | Path) -> Path:
        """A Unix socket here that leads to the one at `path` in the guest, across its reboots too."""
        return Path(await self._ask("forward", str(path)))

    async def monitor(self, command: str, arguments: Mapping[str, object] | None = None) -> Any:
        """A QMP command to the emulator, such as `stop`, or `set_link` for the name `link`."""
        client = QMPClient(self.name)
        await client.connect(str(self._folder / self.name / "monitor.sock"))
        try:
            return await client.execute(command, arguments)
        finally:
            await client.disconnect()

    async def _ask(self, *request: str) -> Any:
        return json.loads(await _exchange(self._folder / "warden.sock", [self.name, *request]))


class Pair:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lun_file = folder / "lun"
        self.a, self.b = (Guest(folder, name) for name in NAMES)

    def __iter__(self) -> Iterator[Guest]:
        return iter((self.a, self.b))


@contextmanager
def guest_pair(layers: Sequence[Path], *, lun_bytes: int = 8 << 30, memory_mib: int = 1536) -> Iterator[Pair]:
    """Neither is booted yet. `layers` are roots of Debian packages, and the last is on top."""
    Image()  # Fetched here, so that the caller learns why it cannot be.
    compile_checkout()
    plan = {"layers": [*map(str, layers)], "lun_bytes": lun_bytes, "memory_mib": memory_mib}
    command = [sys.executable, "-m", "testbed.guests.warden", json.dumps(plan)]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=CHECKOUT,
        start_new_session=True,
    ) as warden:
        assert warden.stdout
        if not (folder := warden.stdout.readline().strip()):
            raise Unavailable("could not prepare the guests; the reason is on standard error")
        yield Pair(Path(folder))


async def _exchange(socket: Path, request: list[str]) -> bytes:
    """The answer's line, or nothing if the other end went away."""
    reader, writer = await asyncio.open_unix_connection(socket, limit=1 << 28)
    with closing(writer):
        writer.write(json.dumps(request).encode() + b"\n")
        try:
            return await reader.readline()
        except ConnectionError:
            return b""
