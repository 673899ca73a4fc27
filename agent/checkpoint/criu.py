"""Drives CRIU over its RPC socket.

CRIU asks us at each hook whether to go on, and takes a closed socket for a no. So if we fail or die, a dump
lets the job go, and a restore kills what it has made.
"""

import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from agent.checkpoint import criu_pb2 as wire
from agent.checkpoint.errors import BadInput, CheckpointError
from agent.checkpoint.keeper import Keeper, keeping

OLDEST = 4, 0
_ERRORS_ONLY = 1
# Deleted files that are still open, such as shared memory, are saved up to the most that CRIU can be told.
_DELETED_FILE_BYTES = 2**32 - 1
# Registers and instructions. A job has chosen its code for the old CPU, and would crash on a lesser one.
_CPU_CHECKS = 0b101
_ERROR = re.compile(r"Error \([^)]*\): (.*)")
# Logged in most containers, where it stops nothing.
_HARMLESS = "Can't setup RLIMIT_NOFILE for self"
_REMEDIES = {
    "Can't get rlimit": "To save another user's job, CRIU needs CAP_SYS_RESOURCE",
    "Connected TCP socket": "The job must close its TCP connections before it is saved",
    "link remap": "The job must close the file whose name is gone, such as a named semaphore",
    "Can't get 1:16 opt": "On Linux 6.16 or later, a job with network sockets needs CRIU 4.2",
    "nested pid namespace": "Save that process instead, the first one inside the namespace",
    "outside of its pid namespace": "Start the job with `setsid`, inside that namespace",
    "Can't lookup mount": "The job holds a file from another mount namespace; run this command in the job's",
    "CPU ": "This machine's CPU must have the old one's instructions and registers",
    "has bad size": "A file of the job's has changed. If it is a log, truncate it to the expected size",
    "has bad build-ID": "The job's programs and libraries must be the same as at the save",
    "Can't open file": "The job's files must be at the same paths as at the save",
    "with specified index": "The job made a terminal of its own, and needs that number in /dev/pts free",
    "Can't fork for": "One of the job's process ids was taken meanwhile",
}


def find_program(given: Path | None) -> Path:
    if given is not None:
        if not (found := shutil.which(given)):
            raise BadInput(f"--criu: {given} is not a program")
    elif not (found := shutil.which("criu")):
        raise CheckpointError("criu is not on PATH; install CRIU 4.0 or later, or name it with --criu")
    if os.geteuid() != 0:
        raise CheckpointError("CRIU needs root")
    return Path(found).absolute()


class Criu:
    """One run of it: `start`, then `dump` or `restore`."""

    def __init__(
        self, program: Path, keeper: Keeper, rpc: socket.socket, far: socket.socket, log: int
    ) -> None:
        self.keeper = keeper
        self._program, self._rpc, self._far, self._log = program, rpc, far, log

    def start(self, plugin: Path | None) -> str:
        """Returns its version."""
        # CRIU loads all that it finds there, and its CUDA plugin would undo the engine's work.
        plugins = self.keeper.scratch / "plugins"
        plugins.mkdir()
        if plugin:
            (plugins / plugin.name).symlink_to(plugin.absolute())
        # A machine's settings could add hooks, or make a restore change the images.
        variables = {"CRIU_LIBS_DIR": str(plugins), "CRIU_CONFIG_FILE": None}
        command = [str(self._program), "--no-default-config", "swrk", str(self._far.fileno())]
        with self._far:
            self.keeper.spawn(command, variables, self._far.fileno(), self._log)
        found = self._ask(wire.Request(kind=wire.VERSION, keep_open=True), "start").version
        version = f"{found.major}.{found.minor}" + (f".{found.sublevel}" if found.sublevel else "")
        if (found.major, found.minor) < OLDEST:
            raise CheckpointError(
                f"{self._program} is CRIU {version}, and 4.0 or later is needed; name another with --criu"
            )
        return version

    def dump(
        self,
        pid: int,
        images: Path,
        *,
        shell_job: bool,
        external: Sequence[str],
        leave_running: bool,
        timeout: int,
        while_frozen: Callable[[], None],
    ) -> None:
        """`while_frozen` runs once the images are written. If it raises, the job carries on."""
        options = wire.Options(
            pid=pid, shell_job=shell_job, external=external, leave_running=leave_running, timeout=timeout
        )
        options.ghost_limit = _DELETED_FILE_BYTES
        self._run(wire.DUMP, "dump the job", options, images, "post-dump", lambda _: while_frozen())

    def restore(
        self, images: Path, *, shell_job: bool, inherited: Mapping[str, int], barrier: Callable[[int], None]
    ) -> None:
        """`barrier` gets the root's id, when host memory is whole and nothing has run. It may raise."""
        options = wire.Options(
            shell_job=shell_job, inherit_fd=[wire.Inherited(key=key, fd=fd) for key, fd in inherited.items()]
        )
        self._run(wire.RESTORE, "restore the job", options, images, "post-restore", barrier)

    def log(self) -> str:
        return os.pread(self._log, 2**20, 0).decode(errors="replace")

    def abandon(self) -> None:
        """From any thread: `dump` or `restore` fails now, and CRIU at its next hook."""
        with suppress(OSError):
            self._rpc.shutdown(socket.SHUT_RDWR)

    def _run(
        self,
        kind: wire.Kind,
        task: str,
        options: wire.Options,
        images: Path,
        hook: str,
        at_hook: Callable[[int], None],
    ) -> None:
        with ExitStack() as stack:
            options.images_dir_fd, options.work_dir_fd = folders = [
                os.open(folder, os.O_RDONLY | os.O_DIRECTORY) for folder in (images, self.keeper.scratch)
            ]
            for folder in folders:
                stack.callback(os.close, folder)
            options.notify_scripts = options.file_locks = options.log_to_stderr = True
            options.log_level, options.cpu_cap = _ERRORS_ONLY, _CPU_CHECKS
            # The job joins our cgroup. Its old one may be another machine's, or an ended service's.
            options.manage_cgroups = False
            response = self._ask(wire.Request(kind=kind, options=options), task)
            while response.kind == wire.NOTIFY:
                if response.notice.script == hook:
                    at_hook(response.notice.pid)
                response = self._ask(wire.Request(kind=wire.NOTIFY, notify_success=True), task)

    def _ask(self, request: wire.Request, task: str) -> wire.Response:
        data = b""
        with suppress(ConnectionError):
            self._rpc.send(request.SerializeToString())
            data = self._rpc.recv(2**16)
        if data and (response := wire.Response.FromString(data)).success:
            return response
        raise CheckpointError(f"CRIU could not {task}: {self._reason()}")

    def _reason(self) -> str:
        log = "\n".join(line for line in self.log().splitlines() if _HARMLESS not in line)
        # The first ones have the cause, and the rest its consequences.
        reason = "; ".join(list(dict.fromkeys(_ERROR.findall(log)))[:3])
        if not reason:
            return log.strip()[-300:] or f"{self._program} ended without an answer"
        return ". ".join([reason, *(remedy for sign, remedy in _REMEDIES.items() if sign in reason)])


@contextmanager
def criu_session(program: Path) -> Iterator[Criu]:
    """It forks a keeper, so enter it before any thread or GPU driver is started."""
    rpc, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # In memory, so that a full disk cannot hide the reason.
    log = os.memfd_create("criu.log")
    try:
        with rpc, far, keeping(ours=[rpc]) as keeper:
            yield Criu(program, keeper, rpc, far, log)
    finally:
        os.close(log)
