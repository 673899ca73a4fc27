"""Zeroes extents before they are freed, so that no later volume holds a tenant's bytes."""

from pathlib import Path

from agent.storage.host import Host, ProgramFailed

# Bytes a second. Zeroing that is slower is taken to hang.
_SLOWEST = 5 * 2**20
_STEP = 256 * 2**20


async def zero(host: Host, device: Path, start: int, end: int, lock: int) -> None:
    """The programs inherit `lock`: one that outlives the driver must not go on behind the next writer."""
    timeout = 120 + (end - start) / _SLOWEST
    span = (f"--offset={start}", f"--length={end - start}", device)
    try:
        # On a block device this either reads back as zeroes or fails; a plain discard promises neither.
        await host.run("fallocate", "--punch-hole", *span, timeout=timeout, keep=[lock])
    except ProgramFailed:
        # Forced, or it would probe the tenant's bytes for signatures. In steps, so that it can be killed.
        options = ("--zeroout", "--force", f"--step={_STEP}")
        await host.run("blkdiscard", *options, *span, timeout=timeout, keep=[lock])
    await host.run("sync", device, timeout=timeout)
