"""Paths that no other user can change.

Once every step of a path is such, nobody else can swap what it leads to. So a checked path may be used by
name afterwards, by CRIU too.
"""

import errno
import os
import stat
from pathlib import Path

from agent.checkpoint.errors import Untrusted

_MAX_LINKS = 40


def require_private(path: Path, status: os.stat_result, *, passing: bool = False) -> None:
    """`passing` is for a step on the way, which may be shared as /tmp is: there each entry is its owner's."""
    if status.st_uid not in (0, os.geteuid()):
        problem = f"belongs to user {status.st_uid}"
    elif stat.S_ISLNK(status.st_mode) or (passing and status.st_mode & stat.S_ISVTX):
        return
    # With an access control list, the group's bits are the most that it grants to anyone.
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        problem = f"is writable by other users (mode {stat.S_IMODE(status.st_mode):o})"
    else:
        return
    raise Untrusted(
        f"{path} {problem}. A restore runs a checkpoint as root, so only root may be able to change it "
        "and the directories above it"
    )


def resolve(path: Path) -> Path:
    """The path without links, each of its steps checked. Raises `OSError` where it leads nowhere."""
    here, links = Path("/"), 0
    ahead = list(reversed(path.absolute().parts))
    while ahead:
        name = ahead.pop()
        step = here.parent if name == ".." else here / name
        status = step.lstat()
        require_private(step, status, passing=True)
        if not stat.S_ISLNK(status.st_mode):
            here = step
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            ahead.extend(reversed(step.readlink().parts))
    return here
