"""Runs `gpuplane` processes that can be killed at a chosen point.

A step is a program, a QMP command or a commit of the catalog that may change something. There is a point
before each and one after. While a process's fuse is armed, its points are counted, and it dies at one.

`python -m testbed.storage.mortal` loads the driver once and forks it for each line of its input, since a
sweep starts thousands. They end with that input.
"""

import functools
import json
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NoReturn

from agent.options import quiet_grpc

_READING_PROGRAMS = frozenset(("stat", "blkid", "findmnt", "dumpe2fs", "cat"))
_READING_VERBS = frozenset(
    ("lvs", "vgs", "pvs", "fullreport", "config", "map", "check", "info", "status", "table", "--list")
)


class Fuse:
    """The test and the process each have one, on the same files."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._points = file.with_name(f"{file.name}.points")
        self._blown = file.with_name(f"{file.name}.blown")

    def arm(self, number: int) -> None:
        """Die at that point from now, counted from 1. With 0 the points are only listed."""
        self._points.write_text("")
        draft = self.file.with_name(f"{self.file.name}.draft")
        draft.write_text(str(number))
        draft.replace(self.file)

    def disarm(self) -> list[str]:
        """The points that were reached while it was armed."""
        self.file.unlink(missing_ok=True)
        return self._points.read_text().splitlines()

    def replace(self) -> bool:
        """Whether it had blown."""
        blown = self._blown.exists()
        self._blown.unlink(missing_ok=True)
        return blown

    def reach(self, point: str) -> None:
        try:
            fatal = int(self.file.read_text())
        except FileNotFoundError:
            return
        with self._points.open("a") as points:
            print(point, file=points)
        if len(self._points.read_text().splitlines()) == fatal:
            self.disarm()
            self._blown.touch()
            print(f"killed {point}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)


def _wrap(fuse: Fuse, owner: type, method: str, describe: Callable[..., str | None]) -> None:
    original: Callable[..., Awaitable[Any]] = getattr(owner, method)

    @functools.wraps(original)
    async def wrapped(self: object, *arguments: Any, **keywords: Any) -> Any:
        if (step := describe(*arguments)) is None:
            return await original(self, *arguments, **keywords)
        fuse.reach(f"before {step}")
        result = await original(self, *arguments, **keywords)
        fuse.reach(f"after {step}")
        return result

    setattr(owner, method, wrapped)


def _program(program: str, *arguments: object) -> str | None:
    words = [" ".join(str(argument).split()) for argument in arguments]
    looks = program in _READING_PROGRAMS or _READING_VERBS.intersection(words[:2])
    if looks or (program == "sh" and words[1].startswith("command -v")):
        return None
    return " ".join(["run", program, *words])[:200]


def _command(command: str, *_: object) -> str | None:
    return None if command.startswith("query-") else f"qmp {command}"


def wire(fuse: Fuse) -> None:
    from agent.storage.host import Host
    from agent.storage.lun.device_store import _Transaction
    from agent.storage.qsd.daemon import Daemon

    _wrap(fuse, Host, "run", _program)
    _wrap(fuse, Daemon, "call", _command)
    _wrap(fuse, _Transaction, "commit", lambda _: "commit")


def _become_driver(fuse: str, log: str, arguments: list[str]) -> NoReturn:
    from gpuplane.cli.main import main

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        wire(Fuse(Path(fuse)))
        sys.argv[1:] = arguments
        main()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _fork_on_request() -> None:
    quiet_grpc()
    import agent.storage.cli
    import agent.storage.process  # noqa: F401

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        print(os.fork() or _become_driver(*json.loads(line)), flush=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _fork_on_request()
