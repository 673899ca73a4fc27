"""A checkpoint on disk. It is valid once it has its manifest, which appears last and at once."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from agent.checkpoint import manifest as manifests
from agent.checkpoint.errors import BadInput, CheckpointError, Damaged
from agent.checkpoint.manifest import DEVICE, HOST, File, Manifest
from agent.checkpoint.trust import require_private, resolve

MANIFEST = "manifest.json"
# Made first, and renamed to the manifest last. It shows a later save that what lies beside it is ours.
UNFINISHED = "unfinished"


class Checkpoint(NamedTuple):
    """One whose owners, modes, names and sizes are checked. Its checksums are not yet."""

    path: Path
    manifest: Manifest

    def require_checksum(self, file: File, found: str) -> None:
        if found != file.checksum:
            raise Damaged(f"{self.path / file.name} is damaged: its checksum is {found}, not {file.checksum}")


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        path = _private_directory(path)
        names = {entry.name for entry in path.iterdir()}
    except OSError as error:
        raise _unusable(path, error) from None
    if MANIFEST not in names:
        if UNFINISHED in names:
            raise Damaged(f"{path} is not a checkpoint: its save has not finished")
        raise Damaged(f"{path} is not a checkpoint: it has no {MANIFEST}")
    try:
        _size_of(path / MANIFEST)
        with (path / MANIFEST).open("rb") as stream:
            data = stream.read(manifests.MAX_BYTES + 1)
        try:
            manifest = manifests.decode(data)
        except CheckpointError as error:
            raise type(error)(f"{path}: {error}") from None
        _check_files(path, manifest)
    except OSError as error:
        raise Damaged(f"{error.filename or path}: {error.strerror}") from None
    return Checkpoint(path, manifest)


def _unusable(path: Path, error: OSError) -> CheckpointError:
    mistaken = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
    hint = "; run this as root" if error.errno == errno.EACCES and os.geteuid() else ""
    return (BadInput if mistaken else CheckpointError)(f"{error.filename or path}: {error.strerror}{hint}")


def _private_directory(path: Path) -> Path:
    path = resolve(path)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise BadInput(f"{path} is not a directory")
    require_private(path, status)
    return path


def _size_of(path: Path) -> int:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise Damaged(f"{path} is not a regular file")
    require_private(path, status)
    return status.st_size


def _check_files(path: Path, manifest: Manifest) -> None:
    for folder in HOST, DEVICE:
        listed = {file.name: file.size for file in manifest.files_in(folder)}
        # git and some archivers drop empty folders.
        if not listed and not os.path.lexists(path / folder):
            continue
        status = (path / folder).lstat()
        if not stat.S_ISDIR(status.st_mode):
            raise Damaged(f"{path / folder} is not a directory")
        require_private(path / folder, status)
        # CRIU reads whichever images it finds, listed or not.
        for found in (path / folder).iterdir():
            if f"{folder}/{found.name}" not in listed:
                raise Damaged(f"{found} is not in the manifest")
        for name, size in listed.items():
            if (actual := _size_of(path / name)) != size:
                raise Damaged(f"{path / name} is damaged: it has {actual:,} bytes, not {size:,}")


class Draft:
    """A checkpoint that is being written, into the folders `HOST` and `DEVICE` of `path`."""

    def __init__(self, path: Path, *, created: bool) -> None:
        self.path = path
        self._created = created
        self._identity = path.stat()

    def discard(self) -> None:
        """Removes it, unless it is published. It asks the disk, so a forked process may call it too."""
        # The failure that led here is the one to report.
        with suppress(OSError):
            # Once it is removed, the name may be another save's.
            if os.path.samestat(self.path.stat(), self._identity) and not (self.path / MANIFEST).exists():
                _clear(self.path)
                if self._created:
                    self.path.rmdir()

    def publish(self, manifest: Manifest) -> None:
        """When this returns, the checkpoint is valid and outlives a power cut."""
        data = manifests.encode(manifest)
        for file in manifest.files:
            with _opened(self.path / file.name) as descriptor:
                os.fchmod(descriptor, 0o600)
                os.fsync(descriptor)
        _check_files(self.path, manifest)
        (self.path / UNFINISHED).write_bytes(data)
        _sync(self.path / UNFINISHED, self.path / HOST, self.path / DEVICE, self.path, self.path.parent)
        (self.path / UNFINISHED).rename(self.path / MANIFEST)
        try:
            _sync(self.path)
        except OSError:
            (self.path / MANIFEST).rename(self.path / UNFINISHED)
            raise


@contextmanager
def draft(path: Path) -> Iterator[Draft]:
    """`path` is new, empty, or left by a save that was killed. Unless published, it is removed at the end."""
    created = False
    try:
        if not os.path.lexists(path):
            path = resolve(path.parent) / path.name
            path.mkdir(0o700)
            created = True
        path = _private_directory(path)
    except OSError as error:
        raise _unusable(path, error) from None
    with _opened(path) as descriptor:
        _claim(path, descriptor)
        result = Draft(path, created=created)
        try:
            _clear(path)
            path.chmod(0o700)
            (path / UNFINISHED).touch(0o600)
            for folder in HOST, DEVICE:
                (path / folder).mkdir(0o700)
            yield result
        finally:
            result.discard()


def _claim(path: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CheckpointError(f"another save is writing to {path}") from None
    names = set(os.listdir(descriptor))
    if MANIFEST in names:
        raise BadInput(f"{path} already holds a checkpoint; name a new directory")
    if names and not (UNFINISHED in names and names <= {UNFINISHED, HOST, DEVICE}):
        raise BadInput(f"{path} is not empty; name a new directory, such as one inside it")


def _clear(path: Path) -> None:
    """In an order that leaves, if it is cut short, something that the next save recognises."""
    for folder in HOST, DEVICE:
        with suppress(FileNotFoundError):
            shutil.rmtree(path / folder)
    (path / UNFINISHED).unlink(missing_ok=True)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)
