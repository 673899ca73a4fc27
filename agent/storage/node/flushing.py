"""Spares a daemon the flushes that the kernel would drop, because the LUN has no volatile cache.

QCOW2 flushes after each write of a write-through export, and only one flush runs at a time.
"""

import logging
from contextlib import suppress
from pathlib import Path

from agent.storage.export.outlet import in_sysfs
from agent.storage.host import Host
from agent.storage.qsd import chain
from agent.storage.qsd.daemon import Daemon, DaemonError
from agent.storage.qsd.images import Image

log = logging.getLogger(__name__)


def needs_flushes(device: Path) -> bool:
    """A logical volume does if any disk beneath it does. When in doubt, yes."""
    try:
        return (in_sysfs(device) / "queue/write_cache").read_text().strip() != "write through"
    except OSError:
        return True


async def follow_cache(host: Host, daemon: Daemon, head: Image) -> None:
    """Repeat it, since a logical volume can grow or be moved onto another disk."""
    needed = needs_flushes(head.device)
    if needed == await chain.passes_flushes(daemon, head.name):
        return
    await chain.pass_flushes(daemon, head, wanted=needed)
    if needed:
        log.warning("layer %s is now on a disk with a volatile cache: flushing it from here on", head.name)
        # The daemon takes what it was asked to flush meanwhile for flushed.
        await host.run("sync", head.device)
        # A reopened device forgets that it is direct, and would then never recover from a failed flush.
        # This reminds it, unless the head is full.
        with suppress(DaemonError):
            await chain.flush(daemon)
