"""Process trees and their ids, as /proc shows them."""

import ctypes
import os
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agent.checkpoint.errors import BadInput, CheckpointError
from agent.checkpoint.manifest import Process

# More ids than a restore uses up before CRIU has made the job. CRIU's first run after a boot takes most.
_HEADROOM = 256
# A job whose ids are spread over all that there are leaves no gap to be found.
_MOST_SPENT = 8192
_SET_CHILD_SUBREAPER = 36
GONE = FileNotFoundError, ProcessLookupError


def tree(root: int) -> Iterator[int]:
    """Parents before their children."""
    ahead = [root]
    for pid in ahead:
        yield pid
        with suppress(*GONE):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(*GONE):
                    ahead += map(int, (thread / "children").read_text().split())


def adopt_orphans(wanted: bool) -> None:
    """Whether a descendant whose parent ends becomes our child, and not init's."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (wanted, 0, 0, 0)))


def status(pid: int) -> dict[str, list[str]]:
    text = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return {name: value.split() for name, _, value in (line.partition(":") for line in text.split("\n"))}


def inner_pid(pid: int) -> int:
    """The id that the process sees itself by, which a restore keeps."""
    return int(status(pid)["NSpid"][-1])


def _command(pid: int) -> str:
    with Path(f"/proc/{pid}/cmdline").open("rb") as stream:
        return stream.read(1024).rstrip(b"\0").replace(b"\0", b" ").decode(errors="replace")


def require_job(pid: int) -> None:
    try:
        found = status(pid)
    except GONE:
        raise BadInput(f"there is no process {pid}") from None
    if found["Tgid"] != [str(pid)]:
        raise BadInput(f"{pid} is a thread; its process is {found['Tgid'][0]}")
    if found["State"][0] == "Z":
        raise BadInput(f"process {pid} has ended")
    if os.getpid() in tree(pid):
        raise BadInput(f"this command runs inside the tree of process {pid}, and cannot save itself")


def describe(pid: int, *, uses_gpu: bool) -> Process:
    threads = sorted(int(thread.name) for thread in Path(f"/proc/{pid}/task").iterdir())
    return Process(pid, inner_pid(pid), tuple(threads), uses_gpu, _command(pid))


def require_free_ids(processes: Sequence[Process]) -> None:
    for number in _needed_ids(processes):
        with suppress(*GONE):
            raise CheckpointError(f"the job needs process id {number}, {_held_by(status(number))}")


def step_past_ids(processes: Sequence[Process]) -> None:
    """Uses up ids until our own threads and children will get none of the job's.

    Ids are handed out in order, and two machines that booted alike are at much the same place.
    """
    needed = _needed_ids(processes)
    for _ in range(_MOST_SPENT):
        spent = _spend_id()
        if bisect_left(needed, spent) == bisect_left(needed, spent + _HEADROOM):
            return


def _needed_ids(processes: Sequence[Process]) -> list[int]:
    """CRIU gives each process and thread its old id: in a new PID namespace, if the job had its own."""
    if processes[0].inner_pid == 1:
        return []
    return sorted({number for process in processes for number in (process.pid, *process.threads)})


def _held_by(holder: dict[str, list[str]]) -> str:
    name = " ".join(holder["Name"])
    if holder["State"][0] == "Z":
        return f"which {name!r} holds: it has ended, but its parent {holder['PPid'][0]} has not waited for it"
    return (
        f"which {name!r} is using. If that is the job itself, end it first. "
        "A job that is started by `unshare --pid --fork setsid` needs no free ids"
    )


def _spend_id() -> int:
    thread = threading.Thread()
    thread.start()
    thread.join()
    assert thread.native_id is not None
    return thread.native_id
