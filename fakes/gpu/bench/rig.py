"""Runs the fake GPU, the sample job and the checkpoint commands as a user would, and leaves none behind."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from agent.checkpoint.errors import CheckpointError
from agent.checkpoint.processes import adopt_orphans, tree
from fakes.gpu.wire import VARIABLE

COMMAND = sys.executable, "-m", "gpuplane", "checkpoint"


class Rig:
    """It has one job at a time, which waits before its last step until `finish`."""

    def __init__(self, folder: Path, criu: Path, socket: Path | None = None) -> None:
        self.folder = folder
        self.log, self.hold = folder / "job.log", folder / "hold"
        self.socket = socket or folder / "gpu.sock"
        self.environment = {**os.environ, VARIABLE: str(self.socket), "GPUPLANE_CRIU": str(criu)}
        # A keeper that we kill cannot remove its own folder.
        self.environment["TMPDIR"] = str(folder)

    def __enter__(self) -> Self:
        # A restored job is an orphan, and its ids are free again only once it has been waited for.
        adopt_orphans(True)
        self._others = set(tree(os.getpid()))
        return self

    def __exit__(self, *_: object) -> None:
        while left := self.descendants():
            for pid in left:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for pid in left:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)
        adopt_orphans(False)

    def descendants(self) -> list[int]:
        """Those that were started through it, and theirs."""
        ours = list(tree(os.getpid()))
        others = {pid for other in ours[1:] if other in self._others for pid in tree(other)}
        return [pid for pid in ours[1:] if pid not in others]

    def start_gpu(self, *options: str) -> int:
        return self.start(self.folder / "gpu.log", *COMMAND, "fake-gpu", *options)

    def start_job(self, *options: str, launcher: Sequence[str] = COMMAND) -> int:
        self.hold.touch()
        return self.start(self.log, *launcher, "sample-job", "--hold", str(self.hold), *options)

    def start(self, log: Path, *command: str) -> int:
        """In a session of its own. Returns once it has printed `ready`."""
        log.write_bytes(b"")
        pid = os.posix_spawnp(
            command[0],
            command,
            self.environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
                # Whatever our own caller left open is not for CRIU to dump.
                *((os.POSIX_SPAWN_CLOSE, number) for number in _open_descriptors() if number > 2),
            ],
            setsid=True,
        )
        while "ready" not in log.read_text():
            if os.waitpid(pid, os.WNOHANG)[0]:
                raise CheckpointError(f"`{shlex.join(command)}` did not start: {log.read_text().strip()}")
            time.sleep(0.01)
        return pid

    def run(self, *arguments: str | Path) -> str:
        """The command's output."""
        done = subprocess.run([*COMMAND, *arguments], env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise CheckpointError(done.stderr.strip().removeprefix("error: "))
        return done.stdout

    def finish(self, pid: int) -> str:
        """Lets the job run to its end, and returns its result. The next restore is held again."""
        start = self.log.stat().st_size
        self.hold.unlink()
        os.waitpid(pid, 0)
        self.hold.touch()
        output = self.log.read_bytes()[start:].decode()
        if "result " not in output:
            raise CheckpointError(f"the sample job gave no result: {output.strip()}")
        return output.split()[-1]


def _open_descriptors() -> list[int]:
    return [int(link.name) for link in Path("/proc/self/fd").iterdir()]
