"""Makes the guests' folder and runs their emulators, and removes all once its standard input ends.

That input ends however its owner does, so even a test that is killed leaves nothing. The first line of
standard output names the folder. Requests come to `warden.sock` in it, a line of JSON each way.
"""

import asyncio
import json
import os
import socket
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from testbed.guests.channel import Channel
from testbed.guests.image import Image, python_settings
from testbed.guests.machine import NAMES, Machine, layer_tag


class Emulator:
    def __init__(self, machine: Machine, name: str) -> None:
        self._machine, self._name = machine, name
        self._folder = machine.folder / name
        self._folder.mkdir()
        self._forwarded: dict[str, Path] = {}
        self._process: asyncio.subprocess.Process | None = None
        self._channel: Channel | None = None
        self._life: asyncio.Task[str] | None = None

    async def boot(self) -> bool:
        """Whether it came up."""
        await self.kill()
        (self._folder / "link").unlink(missing_ok=True)
        (line, their_line), (events, their_events) = socket.socketpair(), socket.socketpair()
        with their_line, their_events, (self._folder / "console.log").open("a") as log:
            passed = their_line.fileno(), their_events.fileno()
            self._process = await asyncio.create_subprocess_exec(
                *("setpriv", "--pdeathsig", "KILL"),
                *self._machine.command(self._name, serial_line=passed[0], events=passed[1]),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=passed,
                # Linux may share a busy machine out by session, and then two guests would have one share.
                start_new_session=True,
            )
        self._channel = Channel(*await asyncio.open_unix_connection(sock=line))
        self._life = asyncio.create_task(_live(self._process, self._channel, events))
        ready = asyncio.create_task(self._channel.ready.wait())
        await asyncio.wait((ready, self._life), return_when=asyncio.FIRST_COMPLETED)
        ready.cancel()
        return not self._life.done()

    async def kill(self) -> None:
        if self._process and self._life:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._life

    async def ending(self) -> str | None:
        if not self._life:
            return "never booted"
        return self._life.result() if self._life.done() else None

    async def forward(self, path: str) -> str:
        if path not in self._forwarded:
            self._forwarded[path] = self._folder / f"{len(self._forwarded)}.sock"
            await asyncio.start_unix_server(partial(self._carry, path), self._forwarded[path])
        return str(self._forwarded[path])

    async def _carry(self, path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._channel and self._channel.ready.is_set():
            await self._channel.carry(path, reader, writer)
        writer.close()


async def _live(process: asyncio.subprocess.Process, channel: Channel, events: socket.socket) -> str:
    """Why the guest ended."""
    reader, writer = await asyncio.open_unix_connection(sock=events)
    writer.write(b'{"execute": "qmp_capabilities"}\n')
    serving = asyncio.create_task(channel.serve())
    seen = []
    with suppress(ConnectionError):
        async for line in reader:
            seen.append(json.loads(line).get("event"))
    writer.close()
    await serving
    await process.wait()
    return "watchdog" if "WATCHDOG" in seen else "shutdown" if "SHUTDOWN" in seen else "killed"


async def _answer(
    emulators: dict[str, Emulator], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    name, request, *arguments = json.loads(await reader.readline())
    writer.write(json.dumps(await getattr(emulators[name], request)(*arguments)).encode() + b"\n")
    writer.close()


async def main(plan: dict[str, Any]) -> None:
    # Short, because a Unix socket's path must be.
    with tempfile.TemporaryDirectory(prefix="gpuplane-guests-", dir="/tmp") as scratch:
        machine = Machine(Image(), Path(scratch), [*map(Path, plan["layers"])], plan["memory_mib"])
        _furnish(machine, plan["lun_bytes"])
        emulators = {name: Emulator(machine, name) for name in NAMES}
        try:
            await asyncio.start_unix_server(partial(_answer, emulators), machine.folder / "warden.sock")
            print(machine.folder, flush=True)
            await asyncio.to_thread(os.read, sys.stdin.fileno(), 1)
        finally:
            for emulator in emulators.values():
                await emulator.kill()


def _furnish(machine: Machine, lun_bytes: int) -> None:
    exchange = machine.folder / "exchange"
    exchange.mkdir()
    with (machine.folder / "lun").open("wb") as lun:
        lun.truncate(lun_bytes)
    layers = " ".join(map(layer_tag, range(len(machine.layers))))
    settings = {**python_settings(), "exchange": exchange, "layers": layers}
    machine.image.write_initramfs(machine.folder / "initramfs", settings)


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
