"""A job's output that leads out of its tree: to a terminal, a pipe or a journal. No restore can reach those.

The restored job writes to a relay instead, which copies to a place of the user's choice.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.checkpoint.processes import GONE

_OUTPUTS = 1, 2
_SLAVE_MAJOR = 136
# Serial lines and virtual consoles, and pseudo-terminals' slave ends.
_TERMINAL_MAJORS = 4, _SLAVE_MAJOR
_MASTER = os.makedev(5, 2)


class Streams(NamedTuple):
    # As /proc and CRIU name them: `pipe:[7]`, `socket:[8]`.
    outputs: tuple[str, ...]
    # One that is outside the job.
    terminal: bool
    own_terminals: tuple[int, ...]


def survey(pids: Sequence[int]) -> Streams:
    """The root comes first."""
    held = list(_descriptors(pids))
    read = {each.target for each in held if each.readable}
    # What the root holds, it was given. Another pipe without a reader has lost it, and is restored as it is.
    given = [each for each in held if each.pid == pids[0]]
    outputs = {each.target for each in given if each.target.startswith("pipe:")} - read
    outputs |= {
        each.target for each in given if each.target.startswith("socket:") and each.number in _OUTPUTS
    }
    own = {number for each in held if each.device == _MASTER for number in _terminal_number(each)}
    terminals = {each.device for each in held if os.major(each.device) in _TERMINAL_MAJORS}
    terminals -= {os.makedev(_SLAVE_MAJOR, number) for number in own}
    return Streams(tuple(sorted(outputs)), bool(terminals), tuple(sorted(own)))


def external_sockets(streams: Streams) -> list[str]:
    """CRIU dumps half of a connection only if it is told to, and under another name."""
    return [name.replace("socket:", "unix") for name in streams.outputs if name.startswith("socket:")]


class _Descriptor(NamedTuple):
    pid: int
    number: int
    target: str
    readable: bool
    # 0 for all but a character device.
    device: int


def _terminal_number(master: _Descriptor) -> Iterator[int]:
    """Nothing if it has been closed meanwhile."""
    with suppress(*GONE):
        details = Path(f"/proc/{master.pid}/fdinfo/{master.number}").read_text()
        yield from map(int, re.findall(r"tty-index:\s*(\d+)", details))


def _descriptors(pids: Sequence[int]) -> Iterator[_Descriptor]:
    for pid in pids:
        with suppress(*GONE):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(*GONE):
                    file = link.stat()
                    yield _Descriptor(
                        pid,
                        int(link.name),
                        str(link.readlink()),
                        # The link's own mode tells how the file was opened.
                        readable=bool(link.lstat().st_mode & stat.S_IRUSR),
                        device=file.st_rdev if stat.S_ISCHR(file.st_mode) else 0,
                    )
