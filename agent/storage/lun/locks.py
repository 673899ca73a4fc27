"""Locks between the processes of one machine, which the kernel frees when their holders die."""

import asyncio
import fcntl
import hashlib
import os
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

_POLL = 0.01


class Locks:
    """Each name is one byte of one file, so no lock file is ever left to remove."""

    def __init__(self, file: Path) -> None:
        self._file = file
        # Tasks of one process take turns, instead of all polling.
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[int]:
        """Yields a descriptor: a child that inherits it holds the lock too."""
        byte = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        request = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        async with self._queues.setdefault(name, asyncio.Lock()):
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                while True:
                    try:
                        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
                        break
                    except BlockingIOError:
                        await asyncio.sleep(_POLL)
                yield descriptor
            finally:
                os.close(descriptor)
