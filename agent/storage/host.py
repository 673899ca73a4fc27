"""Runs the node's own programs: LVM, the storage daemon, dmsetup, mkfs and the rest."""

import asyncio
import os
import shlex
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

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

    With `namespaces_of` (1, in a Pod with hostPID) programs are that process's, and see its mounts. The driver
    itself opens devices and its state folder, so a Pod mounts both at the paths that they have on the node.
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
        timeout: float = 120,
        stdin: str = "",
        ok: Collection[int] = (0,),
        environment: Mapping[str, str] | None = None,
        keep: Sequence[int] = (),
    ) -> str:
        """Its standard output. It is killed at the deadline, and when the caller is cancelled.

        It inherits the descriptors in `keep`: a lock among them lasts until it ends, even if the driver dies.
        """
        command = [program, *map(str, arguments)]
        process = await self._spawn(command, environment, keep)
        try:
            async with asyncio.timeout(timeout):
                output, errors = await process.communicate(stdin.encode())
        except TimeoutError:
            raise ProgramTimedOut(f"`{shlex.join(command)}` did not finish in {timeout:g} s") from None
        finally:
            if process.returncode is None:
                await _kill(process)
        status = await process.wait()
        if status == _NOT_FOUND and program != "sh" and not await self.has(program):
            raise ProgramMissing(program)
        if status not in ok:
            stdout, stderr = output.decode(errors="replace"), errors.decode(errors="replace")
            raise ProgramFailed(shlex.join(command), status, stdout, stderr)
        return output.decode(errors="replace")

    async def has(self, program: str) -> bool:
        return bool(await self.run("sh", "-c", 'command -v "$0"', program, ok=(0, 1, _NOT_FOUND)))

    async def start_daemon(self, program: str, *arguments: Argument, log: Path) -> int:
        """Start a program that outlives the driver and its Pod, and return its process id at once.

        It must not fork into the background itself. It is not our child. Its output is appended to `log`.
        """
        if not await self.has(program):
            raise ProgramMissing(program)
        detach = 'setsid "$@" </dev/null >>"$0" 2>&1 & echo $!'
        return int(await self.run(*self._outside_the_pod(["sh", "-c", detach, str(log), program]), *arguments))

    async def start_companion(
        self, program: str, *arguments: Argument, environment: Mapping[str, str], keep: Sequence[int]
    ) -> asyncio.subprocess.Process:
        """Start a child on pipes that survives the driver's Pod, and so can clean up when its input ends."""
        return await self._spawn(self._outside_the_pod([program, *map(str, arguments)]), environment, keep)

    def _outside_the_pod(self, command: list[str]) -> list[str]:
        return ["sh", "-c", _LEAVE_CGROUPS, "sh", *command] if self._enter else command

    async def _spawn(
        self, command: list[str], environment: Mapping[str, str] | None, keep: Sequence[int]
    ) -> asyncio.subprocess.Process:
        try:
            return await asyncio.create_subprocess_exec(
                *self._enter,
                *command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**self._environment, **(environment or {})},
                pass_fds=keep,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise ProgramMissing([*self._enter, *command][0]) from None


async def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # One that is stuck on a dead LUN cannot die, and must not take its caller with it.
    with suppress(TimeoutError):
        async with asyncio.timeout(5):
            await process.wait()
