"""Runs `gpuplane`, and kills it at a chosen point: `python -m testbed.storage.mortal FUSE csi node ...`.

A step is a program, a QMP command or a commit of the catalog that may change something. There is a point
before each and one after. While the file FUSE exists, the points are counted and appended to FUSE.steps. It
holds the number of the one to die at, or the start of its name; that name is then written to FUSE.blown.
"""

import functools
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

_READING_PROGRAMS = frozenset(("stat", "blkid", "findmnt", "dumpe2fs", "cat"))
_READING_VERBS = frozenset(
    ("lvs", "vgs", "pvs", "fullreport", "config", "map", "check", "info", "status", "table", "--list")
)


class Fuse:
    """The test's end."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.steps_file = file.with_name(f"{file.name}.steps")
        self.blown_file = file.with_name(f"{file.name}.blown")

    def arm(self, point: int | str) -> None:
        """0 only lists the points."""
        self.steps_file.write_text("")
        self.blown_file.unlink(missing_ok=True)
        draft = self.file.with_name(f"{self.file.name}.draft")
        draft.write_text(str(point))
        draft.replace(self.file)

    def disarm(self) -> None:
        self.file.unlink(missing_ok=True)

    def steps(self) -> list[str]:
        return self.steps_file.read_text().splitlines() if self.steps_file.exists() else []

    def blown(self) -> str | None:
        return self.blown_file.read_text() if self.blown_file.exists() else None


def _pass(fuse: Fuse, point: str) -> None:
    try:
        wanted = fuse.file.read_text().strip()
    except FileNotFoundError:
        return
    with fuse.steps_file.open("a") as steps:
        print(point, file=steps)
    if len(fuse.steps()) == int(wanted) if wanted.isdigit() else point.startswith(wanted):
        fuse.disarm()
        fuse.blown_file.write_text(point)
        os.kill(os.getpid(), signal.SIGKILL)


def _wrap(fuse: Fuse, owner: type, method: str, describe: Callable[..., str | None]) -> None:
    original: Callable[..., Awaitable[Any]] = getattr(owner, method)

    @functools.wraps(original)
    async def wrapped(self: object, *arguments: Any, **keywords: Any) -> Any:
        if (step := describe(*arguments)) is None:
            return await original(self, *arguments, **keywords)
        _pass(fuse, f"before {step}")
        result = await original(self, *arguments, **keywords)
        _pass(fuse, f"after {step}")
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


if __name__ == "__main__":
    from agent.options import quiet_grpc
    from gpuplane.cli.main import main

    quiet_grpc()
    wire(Fuse(Path(sys.argv.pop(1))))
    main()
