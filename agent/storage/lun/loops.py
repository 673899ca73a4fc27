"""Loop devices on parts of a file, each with a label. losetup can neither label one nor move its end."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agent.storage.lun.errors import StillOpen, Unusable

_CLEAR, _SET_STATUS, _GET_STATUS, _CONFIGURE, _GET_FREE = 0x4C01, 0x4C04, 0x4C05, 0x4C0A, 0x4C82
# struct loop_info64: the file's device and inode, offset, size limit, flags, and a name that is ours to use.
_STATUS = struct.Struct("=QQ8xQQ12xI64s112x")
_SECTOR = 512
# udev opens a device for a moment after each change to it.
_DETACH_TRIES, _DETACH_PAUSE = 25, 0.02


@dataclass(frozen=True)
class Loop:
    device: Path
    file: tuple[int, int]
    offset: int
    size: int
    label: str


def attach(file: Path, *, offset: int, size: int, label: str) -> Path:
    """A `size` of 0 reaches to the file's end."""
    control = Path("/dev/loop-control")
    if not os.access(control, os.W_OK):
        raise Unusable(f"a volume group in a file needs loop devices and root: cannot open {control}")
    with _opened(control) as allocator, _opened(file, os.O_RDWR) as backing:
        request = struct.pack("=II", backing, _SECTOR) + _status(offset, size, label) + bytes(64)
        while True:
            device = Path(f"/dev/loop{fcntl.ioctl(allocator, _GET_FREE)}")
            try:
                with _opened(device, os.O_RDWR) as loop:
                    fcntl.ioctl(loop, _CONFIGURE, request)
                return device
            except OSError as error:
                # Another process was given the same free device.
                if error.errno not in (errno.EBUSY, errno.ENXIO):
                    raise


def on(file: Path, *, offset: int | None = None) -> list[Loop]:
    if not file.exists():
        return []
    status, found = file.stat(), []
    for folder in sorted(Path("/sys/block").glob("loop*/loop")):
        # Any device may be detached while we look.
        with suppress(OSError, ValueError):
            if offset is not None and int((folder / "offset").read_text()) != offset:
                continue
            # The path may be one of another mount namespace, so it only spares strangers' devices an open.
            backing = Path((folder / "backing_file").read_text().removesuffix("\n"))
            if backing.name != file.name or (backing.exists() and not backing.samefile(file)):
                continue
            device = Path("/dev", folder.parent.name)
            with _opened(device) as descriptor:
                loop = _describe(device, descriptor)
            if loop and loop.file == (status.st_dev, status.st_ino) and offset in (None, loop.offset):
                found.append(loop)
    return found


def change(loop: Loop, *, size: int, label: str) -> None:
    with _opened(loop.device) as descriptor:
        fcntl.ioctl(descriptor, _SET_STATUS, _status(loop.offset, size, label))


def detach(loop: Loop) -> None:
    """Blocks for a moment if the device is open, then leaves it as it was."""
    for _ in range(_DETACH_TRIES):
        with _if_attached(loop) as descriptor:
            if descriptor is None:
                return
            fcntl.ioctl(descriptor, _CLEAR)
        with _if_attached(loop) as descriptor:
            if descriptor is None:
                return
        time.sleep(_DETACH_PAUSE)
    with _if_attached(loop) as descriptor:
        if descriptor is None:
            return
        # The kernel has only marked it to go at the last close. Setting no flags takes that back.
        fcntl.ioctl(descriptor, _SET_STATUS, _status(loop.offset, loop.size, loop.label))
    raise StillOpen(f"{loop.device} is in use")


@contextmanager
def _if_attached(loop: Loop) -> Iterator[int | None]:
    try:
        descriptor = os.open(loop.device, os.O_RDONLY)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        yield None
        return
    try:
        yield descriptor if _describe(loop.device, descriptor) == loop else None
    finally:
        os.close(descriptor)


def _describe(device: Path, descriptor: int) -> Loop | None:
    try:
        status = fcntl.ioctl(descriptor, _GET_STATUS, bytes(_STATUS.size))
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None
    filesystem, inode, offset, size, _, label = _STATUS.unpack(status)
    return Loop(device, (filesystem, inode), offset, size, label.rstrip(b"\0").decode(errors="replace"))


def _status(offset: int, size: int, label: str) -> bytes:
    return _STATUS.pack(0, 0, offset, size, 0, label.encode())


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
