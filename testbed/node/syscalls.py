"""The namespace calls that Python 3.11 lacks."""

import ctypes
import os
from pathlib import Path

NEW_MOUNT = 0x00020000
NEW_CGROUP = 0x02000000
NEW_UTS = 0x04000000
NEW_IPC = 0x08000000
NEW_PID = 0x20000000
NEW_NET = 0x40000000

BIND = 0x1000
RECURSIVE = 0x4000
PRIVATE = 0x40000
SHARED = 0x100000
_DETACH = 2

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces), "unshare")


def setns(descriptor: int, namespace: int) -> None:
    _check(_libc.setns(descriptor, namespace), "setns")


def mount(
    source: str | Path, target: str | Path, filesystem: str = "", flags: int = 0, options: str = ""
) -> None:
    source_, target_, filesystem_, options_ = map(os.fsencode, (source, target, filesystem, options))
    _check(_libc.mount(source_, target_, filesystem_, ctypes.c_ulong(flags), options_), f"mount {target}")


def detach(target: Path) -> None:
    """Unmount it, and all that is mounted below it."""
    _check(_libc.umount2(os.fsencode(target), _DETACH), f"unmount {target}")


def _check(result: int, call: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, f"{call}: {os.strerror(code)}")
