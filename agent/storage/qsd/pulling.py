"""Streams without a job, which cannot run while a writable FUSE export holds the right to resize.

A filter above the head copies into it whatever is read through the filter, in step with the writers.
"""

import asyncio
import mmap
import os
import secrets
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from agent.own_thread import on_own_thread
from agent.storage.host import Host
from agent.storage.qsd import exports
from agent.storage.qsd.chain import image_node, nodes
from agent.storage.qsd.daemon import Daemon
from agent.storage.qsd.images import MIB, Image, held_ranges

_PULL = "pull"


async def pull(host: Host, daemon: Daemon, layers: Sequence[Image], head: Image) -> None:
    """Copy all that `layers` decide, and the head does not, into the head."""
    ranges = [each for layer in layers for each in await held_ranges(host, layer.device)]
    file = daemon.folder / f"{exports.FUSE_PREFIX}{_PULL}-{secrets.token_hex(4)}"
    file.touch(mode=0o600)
    copying = {"driver": "copy-on-read", "node-name": _PULL, "file": image_node(head.name)}
    await daemon.call("blockdev-add", copying)
    options = {"node-name": _PULL, "writable": False, "mountpoint": str(file), "allow-other": "off"}
    await exports.add(daemon, "fuse", _PULL, options)
    unwanted = threading.Event()
    try:
        await asyncio.wrap_future(on_own_thread(partial(_read, file, ranges, unwanted)))
    finally:
        unwanted.set()
    await stop_pulling(daemon)
    file.unlink()


async def stop_pulling(daemon: Daemon) -> None:
    if _PULL in await nodes(daemon):
        await exports.remove(daemon, _PULL)
        await daemon.call("blockdev-del", {"node-name": _PULL})


def _read(file: Path, ranges: Sequence[tuple[int, int]], unwanted: threading.Event) -> None:
    descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    try:
        with mmap.mmap(-1, MIB) as buffer, memoryview(buffer) as view:
            for offset, length in ranges:
                end = offset + length
                while offset < end and not unwanted.is_set():
                    with view[: end - offset] as part:
                        if not (count := os.preadv(descriptor, [part], offset)):
                            raise OSError(f"{file} ends at {offset}, before a layer beneath it does")
                    offset += count
    finally:
        os.close(descriptor)
