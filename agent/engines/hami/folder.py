"""HAMi-core's files on a real node's disk."""

import asyncio
import logging
import os
import re
import secrets
import shutil
import stat
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from agent.engines.hami import contract
from agent.engines.hami.files import FILES_UNAVAILABLE, LIBRARY_MISSING, ContainerFiles
from agent.hardware.host import resolve_below
from agent.obstacle import Obstacle
from agent.own_thread import on_own_thread

log = logging.getLogger(__name__)

LOOK_SECONDS = 5.0
PREPARE_SECONDS = 10.0
# HAMi-core takes about 1 MiB. This keeps a wrong path from filling the disk.
LARGEST_LIBRARY = 64 << 20

_LIBRARY, _PRELOAD, _CACHE = "libvgpu.so", "ld.so.preload", "usage.cache"
_CONTAINER = re.compile(r"[0-9a-f]{16}")

# Differs when the file does.
_Stamp = tuple[int, int, int]


class HamiFolder:
    """Containers get hard links to a copy of the library, and never the administrator's own file.

    Writing over that file would crash the processes that have it mapped. And if it were gone as a container
    restarts, the runtime would mount an empty folder in its place, and the container would have no limits.
    """

    def __init__(self, root: Path, *, library: Path, host_root: Path = Path("/")) -> None:
        """`root` is the same path here and on the node. `library` is on the node, below `host_root`."""
        self.root = root
        self.library = library
        self._host_root = host_root
        self._containers = root / "containers"
        # Our copy is not in `root` itself, which may be where the administrator keeps the library.
        self._shared = root / "shared"
        self._locks = self._shared / "vgpulock"
        self._copied: _Stamp | None = None
        self._work: Future[None] | None = None

    async def prepare(self) -> None:
        # A call that has not returned may yet write, so no second one is started beside it.
        if self._work is None or self._work.done():
            work = self._work = on_own_thread(self._prepare)
            with suppress(TimeoutError):
                async with asyncio.timeout(PREPARE_SECONDS):
                    return await asyncio.wrap_future(work)
        raise Obstacle(
            FILES_UNAVAILABLE, f"copying {self.library} to {self.root} hangs; check the node's file systems"
        )

    async def outdated(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if not await asyncio.wrap_future(on_own_thread(self._is_current)):
                return

    def create(self) -> ContainerFiles:
        folder = self._containers / secrets.token_hex(8)
        try:
            folder.mkdir()
            for name in (_LIBRARY, _PRELOAD):
                (folder / name).hardlink_to(self._shared / name)
            # The file is mounted and not its folder, so a container can leave nothing else behind.
            (folder / _CACHE).touch()
            (folder / _CACHE).chmod(0o666)
        except OSError:
            self._copied = None  # The next `prepare` writes again, and so finds what is wrong.
            raise
        library, preload, cache = (str(folder / name) for name in (_LIBRARY, _PRELOAD, _CACHE))
        return ContainerFiles(library, preload, cache, str(self._locks))

    async def caches(self) -> list[str]:
        try:
            names = await asyncio.to_thread(os.listdir, self._containers)
        except OSError:
            return []
        return [str(self._containers / name / _CACHE) for name in sorted(names) if _CONTAINER.fullmatch(name)]

    async def remove(self, caches: Collection[str]) -> None:
        for cache in caches:
            try:
                await asyncio.to_thread(shutil.rmtree, Path(cache).parent)
            except OSError as error:
                log.warning("cannot remove an ended container's HAMi files: %s", error)

    def read_library(self) -> tuple[bytes, _Stamp]:
        """Blocks, and changes nothing. Raises `Obstacle`."""
        path = resolve_below(self._host_root, self.library)
        try:
            found = path.stat()
            if not stat.S_ISREG(found.st_mode):
                raise self._no_library("is not a plain file")
            if found.st_size > LARGEST_LIBRARY:
                raise self._no_library(f"is larger than {LARGEST_LIBRARY >> 20} MiB")
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise self._no_library("is not on the node") from None
        except OSError as error:
            raise self._no_library(f"cannot be read ({error.strerror})") from None
        # The loader skips what it cannot load, which would leave the container without limits.
        if not is_whole_library(content):
            raise self._no_library("is not a whole 64-bit shared library")
        return content, _stamp(found)

    def require_writable(self) -> None:
        """Blocks, and changes nothing. Raises `Obstacle`."""
        nearest = next(path for path in (self.root, *self.root.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK, effective_ids=True)):
            raise self._unwritable(f"{nearest} is no writable directory")

    def _is_current(self) -> bool:
        try:
            stamp = _stamp(resolve_below(self._host_root, self.library).stat())
        except OSError:
            return False
        ours = (self._shared / _LIBRARY, self._shared / _PRELOAD, self._containers, self._locks)
        return stamp == self._copied and all(map(os.path.exists, ours))

    def _prepare(self) -> None:
        if self._is_current():
            return
        self._copied = None
        content, stamp = self.read_library()
        try:
            self._containers.mkdir(parents=True, exist_ok=True)
            self._locks.mkdir(parents=True, exist_ok=True)
            # Any user in a container may write to what is in these, so no user of the node may reach it.
            for folder in (self._containers, self._shared):
                folder.chmod(0o700)
            # Not sticky: with fs.protected_regular, one user's lock file would then shut out the next user.
            self._locks.chmod(0o777)
            _replace(self._shared / _LIBRARY, content)
            _replace(self._shared / _PRELOAD, f"{contract.LIBRARY}\n".encode())
        except OSError as error:
            raise self._unwritable(error.strerror or str(error)) from None
        self._copied = stamp

    def _no_library(self, trouble: str) -> Obstacle:
        return Obstacle(
            LIBRARY_MISSING,
            f"{self.library} {trouble}; put HAMi-core's libvgpu.so there, or correct the chart's "
            "agent.hami.library (--hami-library)",
        )

    def _unwritable(self, cause: str) -> Obstacle:
        return Obstacle(
            FILES_UNAVAILABLE,
            f"cannot write to {self.root}: {cause}; check the disk, and the chart's agent.hami.dir "
            "(--hami-dir)",
        )


def is_whole_library(content: bytes) -> bool:
    """A little-endian ELF64 shared object. Its section table comes last, so a cut-off copy lacks that."""

    def number(start: int, size: int) -> int:
        return int.from_bytes(content[start : start + size], "little")

    table_end = number(40, 8) + number(58, 2) * number(60, 2)
    return content[:6] == b"\x7fELF\x02\x01" and number(16, 2) == 3 and len(content) >= max(64, table_end)


def _stamp(found: os.stat_result) -> _Stamp:
    return found.st_ino, found.st_size, found.st_ctime_ns


def _replace(path: Path, content: bytes) -> None:
    """By a new file, since containers have links to the old. Synced, since they need it after a power cut."""
    draft = path.with_name(f"{path.name}.new")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), 0o644)
        os.fsync(file.fileno())
    draft.replace(path)
