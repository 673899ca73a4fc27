"""A process that outlives us, to put things right if we are killed.

It is CRIU's parent, in a session of its own, so a signal to our process group reaches neither. It clears up
when its socket closes. A failure, an interrupt and a SIGKILL therefore all take the same path.
"""

import fcntl
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import tempfile
import termios
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from agent.checkpoint.errors import CheckpointError, Untrusted
from agent.checkpoint.processes import adopt_orphans, tree
from agent.checkpoint.trust import resolve

_MESSAGE_BYTES = 2**17
# For CRIU to see that its job was killed, and to remove its mounts and network locks.
_GRACE_SECONDS = 5
# If the destination goes away, the job must not die of SIGPIPE.
_RELAY = "cat || exec cat >/dev/null"
# It ends with an error when no child is left. A new interpreter has a fraction of our memory.
_WAIT_FOR_JOB = "from posix import wait\nwhile wait(): 'gpuplane-keeper'"


class Keeper:
    """Our side of it."""

    def __init__(self, pid: int, channel: socket.socket, scratch: Path) -> None:
        self.scratch = scratch
        self._pid, self._channel = pid, channel
        self._duties: list[Callable[[], None]] = []
        self._stays = False
        self._criu_pidfd: int | None = None

    def open_relay(self, destination: int, *, terminal: bool, reserved: Sequence[int]) -> int:
        """The descriptor that the restored job is to write to, as the keeper and CRIU number it.

        A terminal gets none of the `reserved` numbers.
        """
        descriptor: int = self._call("open_relay", destination, terminal, reserved)
        return descriptor

    def spawn(self, command: Sequence[str], variables: Mapping[str, str | None], rpc: int, log: int) -> None:
        """The descriptors are older than the keeper, so that it has them too.

        `variables` are set, or unset by None. The whole environment need not fit in a message.
        """
        self._criu_pidfd = os.pidfd_open(self._call("spawn", command, variables, rpc, log))

    def defer(self, duty: Callable[[], None]) -> None:
        """To be done once CRIU has ended, whatever becomes of us. The last comes first."""
        self._duties.append(duty)
        self._call("defer", duty)

    def hold_job(self) -> None:
        """Until `release_job`, whatever CRIU has made is killed at the end."""
        self._call("hold_job")

    def release_job(self, *, shell_job: bool) -> None:
        self._stays = self._call("release_job", shell_job)

    def _call(self, name: str, *arguments: object) -> Any:
        try:
            self._channel.send(pickle.dumps((name, arguments)))
            problem, result = pickle.loads(self._channel.recv(_MESSAGE_BYTES))
        except (ConnectionError, EOFError):
            raise CheckpointError(f"the keeper process {self._pid} was killed") from None
        if problem:
            raise CheckpointError(problem)
        return result

    def _finish(self) -> list[str]:
        """Waits for the clearing up, and returns what went wrong with it."""
        problems: list[str] | None = None
        with self._channel, suppress(ConnectionError):
            self._channel.shutdown(socket.SHUT_WR)
            # An interrupt may have left a call's answer unread.
            while message := self._channel.recv(_MESSAGE_BYTES):
                if isinstance(answer := pickle.loads(message), list):
                    problems = answer
        if self._criu_pidfd is not None:
            # It outlives a keeper that was killed, and would write into what we remove.
            select.select([self._criu_pidfd], [], [], _GRACE_SECONDS)
            os.close(self._criu_pidfd)
        if not self._stays:
            # There is none to wait for if our caller has us ignore SIGCHLD.
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
        return _perform(self._duties, self.scratch) if problems is None else problems


@contextmanager
def keeping(*, ours: Sequence[socket.socket]) -> Iterator[Keeper]:
    """Enter it before any thread or GPU driver is started, since it forks. It closes its copies of `ours`."""
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    scratch = Path(tempfile.mkdtemp(prefix="gpuplane-criu-", dir=_temporary_folder()))
    if not (pid := os.fork()):
        for each in (near, *ours):
            each.close()
        _Service(far, scratch).run()
    far.close()
    keeper = Keeper(pid, near, scratch)
    failure: list[str] = []
    try:
        yield keeper
    except CheckpointError as error:
        failure = [str(error)]
        raise
    finally:
        for each in ours:
            each.close()
        if problems := keeper._finish():
            raise CheckpointError("; and ".join(failure + problems))


def _temporary_folder() -> Path:
    """CRIU loads its plugins from there as root, and under `sudo -E` $TMPDIR is a user's own."""
    try:
        return resolve(Path(tempfile.gettempdir()))
    except Untrusted:
        return resolve(Path("/tmp"))


def _open_terminal(reserved: Sequence[int]) -> tuple[int, int]:
    """The kernel gives the lowest free number, so those to be avoided are held meanwhile."""
    with ExitStack() as held:
        while True:
            master, slave = os.openpty()
            if os.minor(os.fstat(slave).st_rdev) not in reserved:
                return master, slave
            held.callback(os.close, master)
            os.close(slave)


def _perform(duties: Sequence[Callable[[], None]], scratch: Path) -> list[str]:
    problems = []
    for duty in reversed(duties):
        try:
            duty()
        except Exception as error:
            # The other duties must still be done.
            problems.append(str(error))
    shutil.rmtree(scratch, ignore_errors=True)
    return problems


class _Service:
    """The keeper's side."""

    def __init__(self, channel: socket.socket, scratch: Path) -> None:
        self._channel, self._scratch = channel, scratch
        self._duties: list[Callable[[], None]] = []
        self._criu: int | None = None
        self._holds_job = self._stays = False
        self._relay: tuple[int, int] | None = None

    def run(self) -> NoReturn:
        try:
            self._stand_apart()
            self._serve()
            self._end_criu()
            problems = _perform(self._duties, self._scratch)
            try:
                self._channel.send(pickle.dumps(problems))
            except ConnectionError:
                for problem in problems:
                    print(f"error: {problem}", file=sys.stderr, flush=True)
            if self._stays:
                self._stay_with_job()
        finally:
            # Never back into the frames of the process that it was forked from.
            os._exit(0)

    def _stand_apart(self) -> None:
        os.setsid()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            # Unlike SIG_IGN, a handler is not passed on to CRIU.
            signal.signal(number, lambda *_: None)
        # A caller may have passed on SIG_IGN, with which neither we nor CRIU could wait for a child.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # So that a job's processes come to us, and can be found, when CRIU dies.
        adopt_orphans(True)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)

    def _serve(self) -> None:
        with suppress(ConnectionError):
            while message := self._channel.recv(_MESSAGE_BYTES):
                name, arguments = pickle.loads(message)
                answer: tuple[str | None, object]
                try:
                    answer = None, getattr(self, name)(*arguments)
                except OSError as error:
                    answer = f"{error.filename or 'could not start CRIU'}: {error.strerror}", None
                self._channel.send(pickle.dumps(answer))

    def open_relay(self, destination: int, terminal: bool, reserved: Sequence[int]) -> int:
        source, job_end = _open_terminal(reserved) if terminal else os.pipe()
        if terminal:
            # CRIU gives a shell's job the terminal of its own standard input and session.
            fcntl.ioctl(job_end, termios.TIOCSCTTY, 0)
            os.dup2(job_end, 0)
        os.set_inheritable(job_end, True)
        self._relay = source, destination
        return job_end

    def spawn(self, command: Sequence[str], variables: Mapping[str, str | None], rpc: int, log: int) -> int:
        environment = {name: text for name, text in {**os.environ, **variables}.items() if text is not None}
        os.set_inheritable(rpc, True)
        actions = [(os.POSIX_SPAWN_DUP2, log, 1), (os.POSIX_SPAWN_DUP2, log, 2)]
        try:
            self._criu = os.posix_spawn(command[0], list(command), environment, file_actions=actions)
        finally:
            os.close(rpc)
        return self._criu

    def defer(self, duty: Callable[[], None]) -> None:
        self._duties.append(duty)

    def hold_job(self) -> None:
        self._holds_job = True

    def release_job(self, shell_job: bool) -> bool:
        self._holds_job = False
        self._stays = shell_job or self._relay is not None
        return self._stays

    def _end_criu(self) -> None:
        if self._criu is None:
            return
        if not self._holds_job:
            # It ends by itself once its socket is closed. Killing a dump could harm the job.
            os.waitpid(self._criu, 0)
            return
        ended = os.pidfd_open(self._criu)
        self._kill_descendants(but=self._criu)
        select.select([ended], [], [], _GRACE_SECONDS)
        with suppress(ChildProcessError):
            while True:
                self._kill_descendants()
                os.wait()

    def _kill_descendants(self, but: int | None = None) -> None:
        for pid in list(tree(os.getpid()))[1:]:
            if pid != but:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _stay_with_job(self) -> NoReturn:
        """A shell's job is in our session. If we ended first, the kernel would hang up on it."""
        if self._relay:
            source, destination = self._relay
            os.dup2(source, 0)
            os.dup2(destination, 1)
        # The end of a terminal reads as an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.chdir("/")
        if self._relay:
            os.posix_spawn("/bin/sh", ["gpuplane-relay", "-c", _RELAY], os.environ)
            # The source stays open, since to close a terminal is to hang up too.
            os.dup2(2, 1)
        os.execv(sys.executable, [sys.executable, "-ISc", _WAIT_FOR_JOB])
