"""One storage daemon, known by its folder, so that a driver finds the one that its predecessor started."""

import asyncio
import fcntl
import logging
import os
import signal
import socket
import struct
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from qemu.qmp import ExecuteError, QMPClient, QMPError, Runstate

from agent.storage.host import Host, HostError, ProgramMissing

PROGRAM = "qemu-storage-daemon"
# Generous: most commands wait for the I/O in flight, and a LUN may be failing over.
PATIENCE_SECONDS = 120.0

_FLOCK = struct.Struct("hhqqi4x")

# The library logs each failure that it also raises.
logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)


class DaemonError(HostError):
    """The daemon refused a command, did not answer, or is gone."""


class Daemon:
    """Its working directory is its folder, so sockets have short names however deep that lies."""

    def __init__(self, folder: Path, client: QMPClient) -> None:
        self.folder = folder
        self._client = client

    @classmethod
    async def attach(cls, folder: Path) -> Self | None:
        """None if no daemon runs there."""
        return None if process_of(folder) is None else await cls._connect(folder, starter=None)

    @classmethod
    async def start(cls, host: Host, folder: Path) -> Self:
        """Attach to the daemon of that folder, starting it if need be."""
        if running := await cls.attach(folder):
            return running
        if not await host.has(PROGRAM):
            raise ProgramMissing(PROGRAM)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # noqa: ASYNC240
        # The daemon locks its pid file only after it has replaced the socket, too late to keep a twin out.
        # TMPDIR is where VDUSE logs the requests in flight, for a successor to finish.
        pid = await host.start_daemon(
            *("env", "-C", folder, f"TMPDIR={folder}", "flock", "--nonblock", "--no-fork", "lock", PROGRAM),
            *("--pidfile", folder / "pid", "--chardev", "socket,id=qmp,path=qmp,server=on,wait=off"),
            *("--monitor", "chardev=qmp"),
            log=folder / "log",
        )
        if started := await cls._connect(folder, starter=pid):
            return started
        said = (folder / "log").read_text(errors="replace").strip()[-500:]
        raise DaemonError(f"{PROGRAM} ended as it started: {said}")

    @classmethod
    async def replace(cls, host: Host, folder: Path) -> Self:
        """A new daemon, once any that ran in the folder can write no more."""
        await kill(folder)
        return await cls.start(host, folder)

    @classmethod
    async def _connect(cls, folder: Path, starter: int | None) -> Self | None:
        async with _in_time("greet"):
            while True:
                if process_of(folder) is not None:
                    with suppress(OSError, QMPError):
                        client = QMPClient(folder.name)
                        await client.connect(dial(folder, "qmp"))
                        return cls(folder, client)
                elif starter is None or (_has_ended(starter) and not _is_locked(folder)):
                    return None
                await asyncio.sleep(0.01)

    @property
    def connected(self) -> bool:
        return self._client.runstate is Runstate.RUNNING

    @property
    def version(self) -> tuple[int, int]:
        assert self._client.greeting is not None
        found = self._client.greeting.QMP.version["qemu"]
        assert isinstance(found, Mapping)
        return found["major"], found["minor"]

    async def call(self, command: str, arguments: Mapping[str, object] | None = None) -> Any:
        try:
            async with _in_time(f"answer {command}"):
                return await self._client.execute(command, arguments)
        except ExecuteError as error:
            raise DaemonError(f"{PROGRAM} refused {command}: {error}") from None
        except QMPError:
            raise DaemonError(f"{PROGRAM} went away before it answered {command}") from None

    async def event(self) -> None:
        """Return at the next event, or once the daemon is gone. What happened is for a query to say."""
        if not self.connected:
            return
        waits: list[asyncio.Task[object]] = [
            asyncio.create_task(self._client.events.get()),
            asyncio.create_task(self._client.runstate_changed()),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        self._client.events.clear()

    async def disconnect(self) -> None:
        """The daemon carries on."""
        with suppress(OSError, EOFError, QMPError):
            await self._client.disconnect()


def process_of(folder: Path) -> int | None:
    """Asks who locks the pid file: the number in it may be from before a reboot."""
    try:
        with (folder / "pid").open("rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except FileNotFoundError:
        return None
    kind, _, _, _, pid = _FLOCK.unpack(answer)
    if kind == fcntl.F_UNLCK:
        return None
    if pid <= 0:
        raise DaemonError(
            f"the {PROGRAM} of {folder} is out of sight; the driver needs the node's PID namespace"
        )
    return int(pid)


async def kill(folder: Path) -> None:
    """Return once it can write no more. It flushes nothing, so close first what should be kept."""
    async with _in_time("end"):
        while _is_locked(folder):
            with suppress(ProcessLookupError):
                if (pid := process_of(folder)) is not None:
                    os.kill(pid, signal.SIGKILL)
                    while not _has_ended(pid):  # noqa: ASYNC110
                        await asyncio.sleep(0.005)
            await asyncio.sleep(0.005)


@asynccontextmanager
async def scratch_daemon(host: Host, folder: Path) -> AsyncIterator[Daemon]:
    """A daemon for one piece of work. It replaces any that a killed driver left in the folder."""
    try:
        daemon = await Daemon.replace(host, folder)
        try:
            yield daemon
        finally:
            await daemon.disconnect()
    finally:
        await kill(folder)


@asynccontextmanager
async def _in_time(what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield
    except TimeoutError:
        raise DaemonError(f"{PROGRAM} did not {what} in {PATIENCE_SECONDS:g} s") from None


@contextmanager
def _short_path(folder: Path) -> Iterator[str]:
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def dial(folder: Path, name: str) -> socket.socket:
    """A connection that does not block, to a socket however deep its folder lies."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with _short_path(folder) as short:
            connection.connect(f"{short}/{name}")
    except OSError:
        connection.close()
        raise
    return connection


def _is_locked(folder: Path) -> bool:
    """True from before the daemon has a pid file until its descriptors are closed."""
    try:
        with (folder / "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _has_ended(pid: int) -> bool:
    """A zombie has, once its other threads are gone too."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
    return "\nState:\tZ" in status and "\nThreads:\t1\n" in status
