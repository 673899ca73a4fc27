"""Runs the node's own programs: LVM, the storage daemon, dmsetup, mkfs and the rest."""

import asyncio
import os
import shlex
import signal
import subprocess
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")
Argument = str | int | Path

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What sh, env and nsenter exit with when there is no such program.
_NOT_FOUND = 127
# Stopping a container kills its cgroups, so the process moves to ours in each hierarchy: the one of cgroup
# v2, or the many of v1. There a new cpuset takes no process until it is configured; its root does.
_LEAVE_CGROUPS = """
for top in /sys/fs/cgroup /sys/fs/cgroup/*; do
    [ -e "$top/cgroup.procs" ] || continue
    mkdir -p "$top/gpuplane-storage" && echo $$ 2>/dev/null >"$top/gpuplane-storage/cgroup.procs" ||
        echo $$ >"$top/cgroup.procs" || exit 1
    [ "$top" = /sys/fs/cgroup ] && break
done
echo 0 2>/dev/null >/proc/self/oom_score_adj
exec "$@"
"""
# LVM closes every descriptor that it inherits, so a shell stays beside the program to hold them.
_KEEPER = ("sh", "-c", '"$@"; exit $?', "sh")


class HostError(Exception):
    """A program did not do what it was asked."""


class ProgramMissing(HostError):
    def __init__(self, program: str) -> None:
        super().__init__(f"{program} is not installed on this node")
        self.program = program


class ProgramTimedOut(HostError):
    """It has been killed, and may have done part of its work."""


class ProgramFailed(HostError):
    def __init__(self, command: str, status: int, stdout: str, stderr: str) -> None:
        said = "; ".join(line.strip() for line in (stderr or stdout).splitlines() if line.strip())
        super().__init__(f"`{command}` exited with status {status}: {said[-1000:]}")
        self.status = status
        self.stdout = stdout
        self.stderr = stderr


class Host:
    """The node.

    With `namespaces_of` (1, in a Pod with hostPID) programs are that process's, and see its mounts. The
    driver opens devices and its state folder, so a Pod mounts both at the node's own paths.
    `programs` are folders to search before the usual ones.
    """

    def __init__(self, *, namespaces_of: int | None = None, programs: Sequence[Path] = ()) -> None:
        self._enter: list[str] = []
        if namespaces_of is not None:
            self._enter = ["nsenter", f"--target={namespaces_of}", "--mount", "--ipc", "--cgroup", "--"]
        search = [*map(str, programs), *filter(None, [os.environ.get("PATH")]), _SYSTEM_PATH]
        # Messages are matched, so they must not be translated. LVM warns of each descriptor it inherits.
        self._environment = {"PATH": ":".join(search), "LC_ALL": "C", "LVM_SUPPRESS_FD_WARNINGS": "1"}

    async def run(
        self,
        program: str,
        *arguments: Argument,
        timeout: float | None = 120,
        stdin: int = subprocess.DEVNULL,
        ok: Collection[int] = (0,),
        environment: Mapping[str, str] | None = None,
        keep: Sequence[int] = (),
        lasting: bool = False,
    ) -> str:
        """Its standard output. `stdin` is a descriptor.

        It is killed at the deadline. It also ends with the driver's Pod and when the caller is cancelled,
        unless it is `lasting`. The descriptors in `keep` stay open, with their locks, until it ends.
        """
        command = [program, *map(str, arguments)]
        running = self._run(command, timeout, stdin, ok, environment, keep, lasting)
        return await (to_the_end(running) if lasting else running)

    async def _run(
        self,
        command: list[str],
        timeout: float | None,
        stdin: int,
        ok: Collection[int],
        environment: Mapping[str, str] | None,
        keep: Sequence[int],
        lasting: bool,
    ) -> str:
        program = command[0]
        leave = ["sh", "-c", _LEAVE_CGROUPS, "sh"] if lasting and self._enter else []
        whole = [*self._enter, *leave, *(_KEEPER if keep else ()), *command]
        # Not pipes: a program that outlives the driver would die of SIGPIPE, half way through its work.
        with _memory_file() as output, _memory_file() as errors:
            try:
                process = await asyncio.create_subprocess_exec(
                    *whole,
                    stdin=stdin,
                    stdout=output,
                    stderr=errors,
                    env={**self._environment, **(environment or {})},
                    pass_fds=keep,
                    start_new_session=True,
                )
            except FileNotFoundError:
                raise ProgramMissing(whole[0]) from None
            try:
                async with asyncio.timeout(timeout):
                    status = await process.wait()
            except TimeoutError:
                raise ProgramTimedOut(f"`{shlex.join(command)}` did not finish in {timeout:g} s") from None
            finally:
                if process.returncode is None:
                    await _kill(process)
            stdout, stderr = _text(output), _text(errors)
        if status == _NOT_FOUND and program != "sh" and not await self.has(program):
            raise ProgramMissing(program)
        if status not in ok:
            raise ProgramFailed(shlex.join(command), status, stdout, stderr)
        return stdout

    async def has(self, program: str) -> bool:
        return bool(await self.run("sh", "-c", 'command -v "$0"', program, ok=(0, 1, _NOT_FOUND)))

    async def start_daemon(self, program: str, *arguments: Argument, log: Path) -> int:
        """Start a program that outlives the driver and its Pod, and return its process id at once.

        It must not fork into the background itself. It is not our child. Its output is appended to `log`.
        """
        if not await self.has(program):
            raise ProgramMissing(program)
        detach = 'setsid "$@" </dev/null >>"$0" 2>&1 & echo $!'
        return int(await self.run("sh", "-c", detach, log, program, *arguments, lasting=True))


async def to_the_end(work: Awaitable[T]) -> T:
    """Puts off the caller's cancellation until `work` is over, so that no lock is given up under it."""
    task = asyncio.ensure_future(work)
    cancelled: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from (None if task.cancelled() else task.exception())
    return task.result()


def _memory_file() -> BinaryIO:
    return os.fdopen(os.memfd_create("output"), "rb")


def _text(file: BinaryIO) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


async def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # One that is stuck on a dead LUN cannot die, and must not take its caller with it.
    with suppress(TimeoutError):
        async with asyncio.timeout(5):
            await process.wait()
