"""Puts a checkpoint's files into the page cache, or out of it, and checks that this worked."""

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from agent.checkpoint.errors import BadInput, CheckpointError

_TOLERANCE = 0.01
# A virtual machine may hand its cache back to its host at any time.
_ATTEMPTS = 10
# The least that Linux hands back.
_BLOCK = 2 * 2**20


def evict(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(files) > _TOLERANCE:
        raise BadInput("--dir: its files stay in memory, as on a tmpfs; name a directory on a disk")


def load(files: Sequence[Path]) -> None:
    piece = bytearray(2**20)
    for _ in range(_ATTEMPTS):
        for path in files:
            with path.open("rb", buffering=0) as stream:
                while stream.readinto(piece):
                    pass
        if cached_share(files) >= 1 - _TOLERANCE:
            return
    raise CheckpointError("the checkpoint does not stay in the page cache; choose a smaller --size-mib")


@contextmanager
def warm_free_memory(size: int) -> Iterator[None]:
    """A virtual machine hands large free blocks back to its host within seconds, and pays for each page when
    it next uses one. That would slow some restores several times over, and the longer, sequential ones most.

    This pays beforehand, and keeps a page of each block, so that the rest is free and stays here.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            # Whole blocks, since the page cache takes large pieces and would pass over scattered pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = b"\1" * (size // mmap.PAGESIZE)
        for start in range(0, size, _BLOCK):
            # This splits a huge page, of which no part would be freed otherwise.
            memory.madvise(mmap.MADV_FREE, start + mmap.PAGESIZE, mmap.PAGESIZE)
            memory.madvise(mmap.MADV_DONTNEED, start + mmap.PAGESIZE, _BLOCK - mmap.PAGESIZE)
        # Or the kernel would fill the blocks again.
        with suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        yield


def cached_share(files: Sequence[Path]) -> float:
    pages = [_residency(path) for path in files if path.stat().st_size]
    return 1 - sum(each.count(0) for each in pages) / sum(map(len, pages))


def _residency(path: Path) -> bytes:
    """A byte for each page, zero unless it is cached."""
    # Writable, so that ctypes tells its address; private and never touched, so nothing is read or changed.
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) as memory:
        vector = ctypes.create_string_buffer(-(-len(memory) // mmap.PAGESIZE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        if ctypes.CDLL(None, use_errno=True).mincore(address, ctypes.c_size_t(len(memory)), vector):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return vector.raw
