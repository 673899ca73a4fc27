"""Copies layers into the one above them, so that a chain can skip them. Progress survives an interruption."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agent.storage.host import Host
from agent.storage.qsd import exports
from agent.storage.qsd.chain import image_node, open_chain
from agent.storage.qsd.daemon import Daemon, DaemonError, scratch_daemon
from agent.storage.qsd.images import Image
from agent.storage.qsd.pulling import pull, stop_pulling

_JOB = "stream"


async def stream(host: Host, daemon: Daemon, chain: Sequence[Image], count: int) -> None:
    """Copy the `count` layers beneath the open chain's head into it, flush, and close them. I/O goes on."""
    await stop_streaming(daemon)
    kept, head = chain[: -count - 1], chain[-1]
    if any(name.startswith(exports.FUSE_PREFIX) for name in await exports.listed(daemon)):
        await pull(host, daemon, chain[len(kept) : -1], head)
    else:
        job: dict[str, object] = {"job-id": _JOB, "device": image_node(head.name), "auto-dismiss": False}
        if kept:
            # The job insists on writing a name into the header. Nothing reads it.
            job |= {"base-node": image_node(kept[-1].name), "backing-file": kept[-1].name}
        await daemon.call("block-stream", job)
        if failure := await _conclusion(daemon):
            raise DaemonError(f"copying into layer {head.name} failed: {failure}")
    await open_chain(daemon, [*kept, head])


async def stop_streaming(daemon: Daemon) -> None:
    """A job outlives a cancelled `stream` and the driver, and the chain cannot change while it runs."""
    await stop_pulling(daemon)
    if await daemon.call("query-jobs"):
        # Refused if it has just ended.
        with suppress(DaemonError):
            await daemon.call("job-cancel", {"id": _JOB})
        await _conclusion(daemon)


async def stream_offline(host: Host, folder: Path, chain: Sequence[Image], count: int) -> None:
    """`stream` for a chain that nobody serves, in a daemon of its own. The top layer must have the room.

    With a newly formatted layer on top, this merges the layers beneath it and leaves them as they are.
    """
    async with scratch_daemon(host, folder) as daemon:
        await open_chain(daemon, chain)
        await stream(host, daemon, chain, count)


async def _conclusion(daemon: Daemon) -> str | None:
    delay = 0.005
    while (job := (await daemon.call("query-jobs"))[0])["status"] != "concluded":
        await asyncio.sleep(delay)
        delay = min(2 * delay, 0.5)
    await daemon.call("job-dismiss", {"id": _JOB})
    failure: str | None = job.get("error")
    return failure
