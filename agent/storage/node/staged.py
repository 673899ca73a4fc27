"""A volume that is staged on this node: its mounts, above the device that its tender keeps served."""

import asyncio
import errno
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from agent.storage import mounts
from agent.storage.catalog.model import Export, without
from agent.storage.errors import Pending, WrongState
from agent.storage.export import loop
from agent.storage.export.stack import read_only_view
from agent.storage.lun.errors import HeldElsewhere, NoSuchVolume
from agent.storage.node import filesystems, staging
from agent.storage.node.site import Site
from agent.storage.node.staging import Staging, Target
from agent.storage.node.tender import Tender


class Staged:
    """Nothing here holds up the tender: a mount or an unmount may need the volume to grow."""

    def __init__(self, site: Site, note: Staging) -> None:
        self._site = site
        self._folder = site.volumes / note.volume
        self._save(note)
        self.tender = Tender(site, note.volume, note.plan)

    @property
    def has_filesystem(self) -> bool:
        return not self.note.attachment.block and self.note.plan.export is not Export.VHOST_USER

    @property
    def trouble(self) -> str:
        """What the volume's user should know. Empty if all is well."""
        room = self.tender.room
        if self._is_cut_off:
            return "its storage daemon died, and nothing on this node could pause its I/O: restart the Pod"
        if self.tender.owns and room.short:
            return "the volume group is full, so " + (
                "writes cannot finish" if room.overrun else "it cannot grow"
            )
        return self.tender.problem

    def is_at(self, path: Path) -> bool:
        """The kubelet asks about a block volume at a bind mount of its own."""
        note = self.note
        if not note.device:
            return False
        if str(path) in (note.path, *note.targets):
            return True
        with suppress(OSError, ValueError):
            if note.attachment.block and path.is_absolute() and path.is_block_device():
                ours = filter(None, (Path(note.device), loop.on(Path(note.device))))
                return path.stat().st_rdev in [device.stat().st_rdev for device in ours]
        return False

    async def stage(self) -> None:
        site, path = self._site, Path(self.note.path)
        device = await self._served()
        if self._is_cut_off:
            if self.note.targets:
                raise WrongState(f"volume {self.note.volume} is unusable: {self.trouble}")
            await self._let_go()
        if self.has_filesystem and not (self.note.device and mounts.is_mounted(path)):
            volume = (await site.keeper.read()).volume(self.note.volume)
            path.mkdir(mode=0o750, exist_ok=True)  # noqa: ASYNC240
            await filesystems.mount(site, volume, self.note.attachment, device, path, self.note.flags)
        self._save(replace(self.note, device=str(device)))

    async def unstage(self) -> None:
        if published := [path for path in self.note.targets if mounts.is_mounted(Path(path))]:
            raise WrongState(f"volume {self.note.volume} is still published at {published[0]}")
        await self._let_go()
        await self.tender.close()
        staging.forget(self._folder)

    async def publish(self, path: Path, target: Target) -> None:
        host, note = self._site.host, self.note
        unmounted = self.has_filesystem and not mounts.is_mounted(Path(note.path))
        if self.tender.device is None or self._is_cut_off or unmounted:
            await self.stage()
        self._save(replace(self.note, targets={**self.note.targets, str(path): target}))
        source, read_only = Path(self.note.device), target.read_only or note.attachment.read_only
        try:
            if self.has_filesystem:
                source = Path(note.path)
            elif note.plan.export is Export.VHOST_USER:
                # A socket takes connections all the same, and the Pod can put nothing in its place.
                read_only = True
            elif read_only:
                source = await read_only_view(host, source)
            _make_target(path, folder=self.has_filesystem or note.plan.export is Export.VHOST_USER)
            await mounts.bind(host, source, path, [*target.flags, *["ro"] * read_only])
        except Exception:
            if str(path) not in note.targets:
                await self.unpublish(path)
            raise

    async def unpublish(self, path: Path) -> None:
        await mounts.unmount(self._site.host, path)
        remove_target(path)
        self._save(replace(self.note, targets=without(self.note.targets, str(path))))

    async def expand(self) -> int:
        """To the size in the catalog."""
        host, volume = self._site.host, (await self._site.keeper.read()).volume(self.note.volume)
        device = await self._served(volume.size)
        if view := loop.on(device):
            await loop.follow_size(host, view)
        if self.has_filesystem:
            await filesystems.grow(host, volume.contents.filesystem, device, Path(self.note.path))
        return self.tender.size

    @property
    def _is_cut_off(self) -> bool:
        return self.tender.device is not None and self.note.device not in ("", str(self.tender.device))

    async def _served(self, size: int = 1) -> Path:
        tender, options = self.tender, self._site.options
        deadline = time.monotonic() + options.patience_seconds
        while True:
            try:
                held_up = await tender.tend()
                if tender.device and tender.size >= size:
                    return tender.device
                raise held_up or Pending(f"the owner of volume {self.note.volume} has not expanded it yet")
            except (Pending, HeldElsewhere, NoSuchVolume):
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(options.poll_seconds)

    async def _let_go(self) -> None:
        """Of the device that was handed out."""
        if self.has_filesystem:
            await mounts.unmount(self._site.host, Path(self.note.path))
        if self.note.device:
            await loop.detach(self._site.host, Path(self.note.device))
        self._save(replace(self.note, device="", targets={}))

    def _save(self, note: Staging) -> None:
        staging.save(self._folder, note)
        self.note = note


def remove_target(path: Path) -> None:
    """Only what publishing makes: an empty folder or an empty file."""
    if mounts.is_mounted(path) or path.is_symlink():
        return
    with suppress(FileNotFoundError):
        if path.is_dir():
            try:
                path.rmdir()
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
        elif path.is_file() and not path.stat().st_size:
            path.unlink()


def _make_target(path: Path, *, folder: bool) -> None:
    if mounts.is_mounted(path):
        return
    if folder:
        path.mkdir(mode=0o750, exist_ok=True)
    else:
        path.touch(mode=0o600)
