"""Child processes that log to files, and end with their parent."""

import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

# Where it exists, this ends a child even when its parent is killed outright.
_TIED_TO_PARENT = [path, "--pdeathsig", "KILL"] if (path := shutil.which("setpriv")) else []


class ProgramFailed(Exception):
    pass


_handed_out: set[int] = set()


def free_port() -> int:
    """Never the same twice, as a program may be slow to take the one that it was given.

    It is left in TIME_WAIT, so that no other process is given it. To listen on it takes SO_REUSEADDR.
    """
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
            with socket.create_connection(probe.getsockname()):
                probe.accept()[0].close()
        if port not in _handed_out:
            _handed_out.add(port)
            return port


class Program:
    """Start it from a thread that outlives it. Ctrl-C does not reach it, so its parent sets the order."""

    def __init__(
        self, name: str, command: Sequence[str | Path], *, folder: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*_TIED_TO_PARENT, *command],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def check(self) -> None:
        """Raises `ProgramFailed` if it has ended."""
        if (status := self.process.poll()) is not None:
            raise ProgramFailed(f"{self.name} ended with status {status}; {self.log} ends:\n{self.tail()}")

    def tail(self) -> str:
        return "\n".join(self.log.read_text(errors="replace")[-3000:].splitlines()[-10:])

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
