"""Makes, mounts and grows the file system on a volume."""

import logging
from collections.abc import Sequence
from pathlib import Path

from agent.storage import mounts
from agent.storage.catalog import owning
from agent.storage.catalog.model import Attachment, Volume
from agent.storage.csi.arguments import FILESYSTEMS
from agent.storage.errors import WrongState
from agent.storage.host import Host, HostError, ProgramFailed
from agent.storage.node.site import Site

log = logging.getLogger(__name__)

# Forced, since one that was cut short leaves a signature. A new volume has nothing to discard.
_MAKE = {"ext4": ("mkfs.ext4", "-q", "-F", "-m0", "-E", "nodiscard"), "xfs": ("mkfs.xfs", "-q", "-f", "-K")}
_HOUR = 3600


async def mount(
    site: Site, volume: Volume, attachment: Attachment, device: Path, path: Path, flags: Sequence[str]
) -> None:
    host = site.host
    kind = volume.contents.filesystem or (
        await _found_on(host, volume, device) if volume.contents.raw else ""
    )
    new = not kind
    if new:
        if attachment.read_only:
            raise WrongState(f"volume {volume.id} has no file system, and is attached read-only")
        kind = attachment.fs_type or FILESYSTEMS[0]
        await host.run(*_MAKE[kind], device, timeout=_HOUR)
    elif attachment.fs_type not in ("", kind):
        raise WrongState(f"volume {volume.id} holds {kind}, so it cannot be mounted as {attachment.fs_type}")
    await site.keeper.change(lambda catalog: owning.filesystem_made(catalog, volume.id, kind))
    if not mounts.is_mounted(path):
        if kind == "ext4" and not new and not attachment.read_only:
            # 1 and 2 say that it has repaired something.
            await host.run("e2fsck", "-p", device, ok=(0, 1, 2), timeout=_HOUR)
        # A clone has its source's UUID, and XFS would refuse to mount both.
        options = [*flags, *["nouuid"] * (kind == "xfs"), "ro" if attachment.read_only else ""]
        listed = ",".join(filter(None, options)) or "defaults"
        try:
            await host.run("mount", f"--types={kind}", f"--options={listed}", device, path, timeout=_HOUR)
        except ProgramFailed as failure:
            # Without the command: CSI allows for secrets among the flags.
            raise HostError(f"cannot mount volume {volume.id}: {' '.join(failure.stderr.split())}") from None
    if not new and not attachment.read_only and "ro" not in flags:
        # The volume may be larger than its source, or have been expanded while nobody had it.
        try:
            await grow(host, kind, device, path)
        except HostError as error:
            log.warning("the file system of volume %s is mounted at its old size: %s", volume.id, error)


async def grow(host: Host, kind: str, device: Path, path: Path) -> None:
    if kind == "xfs":
        await host.run("xfs_growfs", "-d", path, timeout=_HOUR)
    else:
        await host.run("resize2fs", device, timeout=_HOUR)


async def _found_on(host: Host, volume: Volume, device: Path) -> str:
    """Only a volume that nobody has had as a block device is known to be empty, and so is ever formatted."""
    found = await host.run("blkid", "--probe", "--output=value", "--match-tag=TYPE", device, ok=(0, 2, 8))
    if found.strip() not in FILESYSTEMS:
        raise WrongState(
            f"volume {volume.id} has been a block device and holds neither {' nor '.join(FILESYSTEMS)}: "
            "formatting it would destroy what it does hold"
        )
    return found.strip()
