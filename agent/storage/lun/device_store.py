"""The catalog's store, on a block device that other hosts write too."""

import asyncio
import errno
import mmap
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from agent.own_thread import on_own_thread
from agent.storage.host import to_the_end
from agent.storage.lun.errors import LunError, RecordFull
from agent.storage.lun.slots import Slots
from agent.storage.lun.store import Record, Transaction

T = TypeVar("T")


class DirectDevice:
    """Goes round the page cache, which would hide another host's writes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, offset: int, length: int) -> bytes:
        # Direct I/O needs aligned memory, which a mapping is.
        with mmap.mmap(-1, length) as buffer:
            self._transfer(os.preadv, os.O_RDONLY, buffer, offset)
            return buffer[:]

    def write(self, offset: int, data: bytes) -> None:
        with mmap.mmap(-1, len(data)) as buffer:
            buffer[:] = data
            self._transfer(os.pwritev, os.O_WRONLY | os.O_DSYNC, buffer, offset)

    def _transfer(
        self, call: Callable[[int, list[mmap.mmap], int], int], flags: int, buffer: mmap.mmap, offset: int
    ) -> None:
        descriptor = os.open(self._path, flags | os.O_DIRECT)
        try:
            if call(descriptor, [buffer], offset) != len(buffer):
                raise OSError(errno.EIO, "the device is too short", str(self._path))
        finally:
            os.close(descriptor)


class DeviceStore:
    def __init__(self, device: Path, mutex: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._slots = Slots(DirectDevice(device))
        self._mutex = mutex

    async def initialise(self) -> None:
        """For a new LUN; the caller holds the mutex."""
        await to_the_end(_off_the_loop(self._slots.initialise))

    async def generation(self) -> int:
        return await _off_the_loop(self._slots.generation)

    async def read(self) -> Record:
        return await _off_the_loop(self._slots.read)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        async with self._mutex():
            transaction = _Transaction(self._slots, await to_the_end(_off_the_loop(self._slots.recover)))
            try:
                yield transaction
            finally:
                transaction.open = False


class _Transaction:
    def __init__(self, slots: Slots, record: Record) -> None:
        self._slots = slots
        self.record = record
        self.open = True

    async def commit(self, payload: bytes) -> Record:
        if not self.open:
            raise LunError("this transaction has ended, or a write in it failed: start another")
        if payload != self.record.payload:
            record = Record(self.record.generation + 1, payload)
            try:
                await to_the_end(_off_the_loop(partial(self._slots.write, record)))
            except RecordFull:
                raise
            except BaseException:
                # One copy may be torn, and the next write could tear the other.
                self.open = False
                raise
            self.record = record
        return self.record


async def _off_the_loop(call: Callable[[], T]) -> T:
    try:
        return await asyncio.wrap_future(on_own_thread(call))
    except OSError as error:
        raise LunError(f"cannot reach the catalog on the LUN: {error}") from error
