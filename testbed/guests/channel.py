"""Carries many connections over one serial line, each to a Unix socket in the guest.

Both ends run this module, so it uses the standard library alone.
"""

import asyncio
import itertools
import struct
from contextlib import suppress
from enum import IntEnum

COMMANDS = "/run/commands.sock"
_HEADER = struct.Struct("!BII")


class _Frame(IntEnum):
    READY = 0
    OPEN = 1
    DATA = 2
    CLOSE = 3


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.ready = asyncio.Event()
        self._reader, self._writer = reader, writer
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._numbers = itertools.count()

    def announce(self) -> None:
        self._send(_Frame.READY, 0)

    async def carry(self, path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Join a connection to the socket at `path` on the other side, until either closes."""
        number = next(self._numbers)
        self._connections[number] = writer
        self._send(_Frame.OPEN, number, path.encode())
        await self._pump(number, reader)

    async def serve(self) -> None:
        """Returns when the line ends, having closed every connection."""
        async with asyncio.TaskGroup() as pumps:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    frame, number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                    await self._receive(frame, number, await self._reader.readexactly(size), pumps)
            self.ready.clear()
            for connection in self._connections.values():
                connection.close()

    async def _receive(self, frame: int, number: int, body: bytes, pumps: asyncio.TaskGroup) -> None:
        match frame:
            case _Frame.READY:
                self.ready.set()
            case _Frame.OPEN:
                try:
                    reader, self._connections[number] = await asyncio.open_unix_connection(body.decode())
                except OSError:
                    self._send(_Frame.CLOSE, number)
                else:
                    pumps.create_task(self._pump(number, reader))
            case _Frame.DATA if number in self._connections:
                self._connections[number].write(body)
            case _Frame.CLOSE if number in self._connections:
                self._connections[number].close()

    async def _pump(self, number: int, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                self._send(_Frame.DATA, number, data)
        self._connections.pop(number).close()
        self._send(_Frame.CLOSE, number)

    def _send(self, frame: _Frame, number: int, body: bytes = b"") -> None:
        if not self._writer.is_closing():
            self._writer.write(_HEADER.pack(frame, number, len(body)) + body)
