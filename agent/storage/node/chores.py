"""An owner's slow work, beside its loop: trimming a frozen layer, and streaming into the head."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from agent.storage.catalog import owning
from agent.storage.catalog.model import Volume
from agent.storage.errors import Refusal
from agent.storage.export.outlet import size_of
from agent.storage.host import HostError
from agent.storage.lun.errors import LunError, NoSpace
from agent.storage.lun.group import Lease
from agent.storage.node.leases import Leases
from agent.storage.node.site import Site
from agent.storage.qsd.daemon import Daemon
from agent.storage.qsd.images import Image, used_bytes
from agent.storage.qsd.streaming import stop_streaming, stream

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
EXPECTED = (LunError, HostError, Refusal, OSError)


class Chores:
    def __init__(self, site: Site, volume_id: str, leases: Leases, wake: Callable[[], None]) -> None:
        self._site = site
        self._volume_id = volume_id
        self._leases = leases
        self._wake = wake
        self._trim: asyncio.Task[None] | None = None
        self._stream: asyncio.Task[None] | None = None
        self._absorbing: tuple[str, ...] = ()
        self._not_before = 0.0

    async def start(self, daemon: Daemon, chain: Sequence[Image], volume: Volume) -> None:
        """Whatever is due for the open chain, unless something is under way."""
        absorb = volume.absorb
        if self._absorbing not in ((), absorb):
            await self.stop_stream(daemon)
        if _is_running(self._trim) or _is_running(self._stream) or time.monotonic() < self._not_before:
            return
        exclusive = await self._leases.exclusive()
        if frozen := [image for image in chain[:-1] if image.name in exclusive]:
            self._trim = self._spawn(self._trim_layer(frozen[0]))
        elif absorb and absorb == tuple(image.name for image in chain[-len(absorb) - 1 : -1]):
            self._absorbing = absorb
            self._stream = self._spawn(self._absorb(daemon, chain, absorb, volume.absorb_room))

    async def stop_stream(self, daemon: Daemon) -> None:
        """Neither the chain nor its size can change while one runs. What it has copied stays."""
        await _cancel(self._stream)
        await stop_streaming(daemon)
        self._absorbing = ()

    async def finish_trim(self) -> None:
        """Nobody else would free that room."""
        if self._trim:
            await asyncio.wait([self._trim])

    async def cancel(self) -> None:
        await _cancel(self._trim)
        await _cancel(self._stream)

    async def _trim_layer(self, layer: Image) -> None:
        """Frees the room that was kept ahead of the writer, and then lets clones in."""
        group, holder = self._site.group, self._leases.holder
        try:
            await group.shrink(layer.name, await used_bytes(self._site.host, layer.device), holder)
        except HostError as error:
            log.warning("layer %s keeps its spare room: %s", layer.name, error)
        await group.activate(layer.name, Lease.SHARED, holder)

    async def _absorb(
        self, daemon: Daemon, chain: Sequence[Image], absorb: tuple[str, ...], room: int
    ) -> None:
        site, head = self._site, chain[-1]
        # The copy is faster than most writers, and is not to use up the room that is kept ahead of them.
        if size_of(head.device) < room:
            try:
                await site.group.extend(head.name, room)
            except NoSpace:
                # Within a step it is worth going on, as the layers that it frees may be all there is to free.
                if size_of(head.device) < room - site.options.growth.chunk:
                    raise
        await stream(site.host, daemon, chain, len(absorb))
        await site.keeper.change(lambda catalog: owning.streamed(catalog, self._volume_id, head.name, absorb))
        log.info("streamed %s into the head of volume %s", ", ".join(absorb), self._volume_id)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._not_before = time.monotonic() + RETRY_SECONDS
            trace = None if isinstance(error, EXPECTED) else error
            log.warning("tidying the layers of volume %s failed: %s", self._volume_id, error, exc_info=trace)
        self._wake()


def _is_running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()


async def _cancel(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
