"""Runs in a guest, and runs the commands that arrive over its serial line: a line of JSON each way."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from testbed.guests.channel import COMMANDS, Channel


async def main(line: int) -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await loop.connect_read_pipe(lambda: protocol, os.fdopen(line, "rb", 0))
    outgoing, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(os.dup(line), "wb", 0))
    channel = Channel(reader, asyncio.StreamWriter(outgoing, protocol, reader, loop))
    async with await asyncio.start_unix_server(_run, COMMANDS, limit=1 << 24):
        channel.announce()
        await channel.serve()


async def _run(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    command = json.loads(await reader.readline())
    # Not pipes, which a daemon that the command leaves behind would hold open.
    stdout, stderr = os.memfd_create("stdout"), os.memfd_create("stderr")
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
        ended, abandoned = asyncio.create_task(process.wait()), asyncio.create_task(reader.read())
        await asyncio.wait((ended, abandoned), return_when=asyncio.FIRST_COMPLETED)
        if not ended.done():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        answer = [await ended, _text(stdout), _text(stderr)]
    except OSError as error:
        answer = [127, "", str(error)]
    finally:
        os.close(stdout)
        os.close(stderr)
    writer.write(json.dumps(answer).encode() + b"\n")
    writer.close()


def _text(file: int) -> str:
    return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")


if __name__ == "__main__":
    [port] = Path("/dev").glob("vport*p1")
    asyncio.run(main(os.open(port, os.O_RDWR)))
