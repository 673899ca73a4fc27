"""One driver's view of a LUN, in this process or in another, which may be in a guest.

`python -m tests.storage.lun.peer SOCKET STATE file|shared NAME` serves one.
"""

import asyncio
import os
import pickle
import sys
import traceback
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

from agent.storage.host import Host
from agent.storage.lun.device_store import DirectDevice
from agent.storage.lun.errors import LunError
from agent.storage.lun.opening import open_file, open_shared

MODULE = "tests.storage.lun.peer"


class Peer:
    def __init__(self, lun):
        self.group, self.store = lun.group, lun.store

    async def write(self, device, offset, data):
        DirectDevice(device).write(offset, data)

    async def read(self, device, offset, length):
        return DirectDevice(device).read(offset, length)

    async def is_blank(self, device):
        """Through the page cache, which could still hold what the disk no longer does."""
        return not device.read_bytes().strip(b"\0")

    async def size(self, device):
        with device.open("rb") as opened:
            return opened.seek(0, os.SEEK_END)

    async def open(self, device):
        return os.open(device, os.O_RDONLY)

    async def close(self, descriptor):
        os.close(descriptor)


class _Served(Peer):
    def __init__(self, lun):
        super().__init__(lun)
        self.transactions = {}

    async def extent(self):
        return self.group.extent

    async def begin(self):
        stack = AsyncExitStack()
        transaction = await stack.enter_async_context(self.store.transaction())
        self.transactions[id(transaction)] = stack, transaction
        return id(transaction), transaction.record

    async def commit(self, key, payload):
        return await self.transactions[key][1].commit(payload)

    async def end(self, key):
        await self.transactions[key][0].aclose()

    async def answer(self, reader, writer):
        path, arguments = await _receive(reader)
        try:
            outcome = await reduce(getattr, path, self)(*arguments)
        except (LunError, ValueError) as error:
            outcome = error
        except Exception:
            outcome = RuntimeError(traceback.format_exc())
        _send(writer, outcome)
        writer.close()


class Remote:
    """Has the methods of a `Peer`."""

    def __init__(self, socket, path=()):
        self._socket, self._path = socket, path

    def __getattr__(self, name):
        return Remote(self._socket, (*self._path, name))

    async def __call__(self, *arguments):
        reader, writer = await asyncio.open_unix_connection(self._socket)
        with closing(writer):
            _send(writer, (self._path, arguments))
            outcome = await _receive(reader)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @asynccontextmanager
    async def transaction(self):
        peer = Remote(self._socket)
        key, record = await peer.begin()
        try:
            yield SimpleNamespace(record=record, commit=partial(peer.commit, key))
        finally:
            await peer.end(key)

    async def answers(self):
        try:
            return bool(await self.extent())
        except (OSError, asyncio.IncompleteReadError):
            return False


def _send(writer, value):
    body = pickle.dumps(value)
    writer.write(len(body).to_bytes(4) + body)


async def _receive(reader):
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))


async def _serve(socket, state, kind, name):
    if kind == "file":
        lun = await open_file(Host(), Path(name), state=Path(state), capacity=2**30)
    else:
        lun = await open_shared(Host(), name, state=Path(state))
    server = await asyncio.start_unix_server(_Served(lun).answer, socket)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
