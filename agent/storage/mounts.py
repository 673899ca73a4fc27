"""The node's mounts. The driver's Pod sees them, at the same paths, through mount propagation."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from agent.storage.host import Host, ProgramFailed
from agent.storage.lun.errors import StillOpen

_OF_ONE_MOUNT = ("ro", "nosuid", "nodev", "noexec", "noatime", "nodiratime", "relatime", "strictatime")


def is_mounted(path: Path) -> bool:
    """It does not touch what is mounted there, which may be paused or dead."""
    wanted = os.fsencode(_real(path))
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        if re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4]) == wanted:
            return True
    return False


async def bind(host: Host, source: Path, target: Path, flags: Sequence[str]) -> None:
    """Flags that concern the whole file system are for its first mount, and have no effect here."""
    if not is_mounted(target):
        await host.run("mount", "--bind", source, target)
    if own := [flag for flag in flags if flag in _OF_ONE_MOUNT]:
        # Also if it was mounted already: a kill may have come between the two.
        await host.run("mount", f"--options=remount,bind,{','.join(own)}", target)


async def unmount(host: Host, path: Path) -> None:
    while is_mounted(path):
        try:
            await host.run("umount", "--no-canonicalize", _real(path))
        except ProgramFailed as failure:
            if "busy" in failure.stderr:
                raise StillOpen(f"{path} is still in use on this node") from None
            raise


def _real(path: Path) -> Path:
    return path.parent.resolve() / path.name
