"""Carries out the folds of `catalog.merging`, or has the owners do so."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial

from agent.storage.catalog import merging, owning
from agent.storage.catalog.keeper import Keeper
from agent.storage.catalog.merging import Merge, Stream
from agent.storage.catalog.model import Catalog
from agent.storage.errors import Stale
from agent.storage.host import Host, HostError
from agent.storage.janitor.drafting import drafts, make_blank, trim
from agent.storage.janitor.jobs import Job, Jobs
from agent.storage.janitor.measuring import needless_to_copy, virtual_size
from agent.storage.janitor.room import Room
from agent.storage.lun.errors import HeldElsewhere, NoSpace, NoSuchVolume
from agent.storage.lun.group import Lease, VolumeGroup
from agent.storage.qsd.growth import MIN_CHUNK, Growth
from agent.storage.qsd.images import Image, full_size, used_bytes
from agent.storage.qsd.streaming import stream_offline

log = logging.getLogger(__name__)

# A failed copy may have written and wiped gigabytes, and a damaged layer fails each time.
RETRY_SECONDS = 300.0
ROOM_CHECK_SECONDS = 2.0

# Somebody else was quicker, which the next look takes into account.
_OVERTAKEN = (Stale, HeldElsewhere, NoSuchVolume)


class Folding:
    def __init__(self, host: Host, group: VolumeGroup, keeper: Keeper, jobs: Jobs, growth: Growth) -> None:
        self._host = host
        self._group = group
        self._keeper = keeper
        self._jobs = jobs
        self._growth = growth
        # Of frozen layers, which never change.
        self._used: dict[str, int] = {}
        self._not_before: dict[Merge | Stream, float] = {}
        self._told: set[Merge | Stream] = set()
        # Of those that were short of room. Measuring again would take leases, and keep nodes from them.
        self._needs: dict[Merge | Stream, int] = {}

    async def fold_one(self) -> bool:
        """One of those that need no owner. False if none can be done now."""
        catalog = await self._keeper.read()
        folds = [fold for fold in self._due(catalog) if isinstance(fold, Merge) or _is_idle(catalog, fold)]
        self._needs = {fold: self._needs[fold] for fold in folds if fold in self._needs}
        if not folds:
            return False
        room = await self._room(catalog)
        for fold in folds:
            if not room.allows(self._needs.get(fold, 0)):
                continue
            try:
                await (self._merge(fold, room) if isinstance(fold, Merge) else self._stream(fold, room))
            except _OVERTAKEN as reason:
                log.debug("putting off the fold of %s: %s", _names(fold), reason)
                room = await self._room(await self._keeper.read())
            except NoSpace:
                self._tell_of_no_room(fold)
                if room.allows(self._needs.get(fold, 0)):
                    # LVM or the writers stopped it. Its own draft would bring the next look at once.
                    self._not_before[fold] = time.monotonic() + RETRY_SECONDS
            except HostError as error:
                self._failed(fold, error)
            else:
                log.info("folded %s", _names(fold))
                return True
        return False

    async def direct_owners(self) -> None:
        """Order the streams for which there is room, and call off those that would take the writers'."""
        catalog = await self._keeper.read()
        standing = merging.ordered(catalog)
        wanted: dict[str, Stream] = {}
        for fold in self._due(catalog):
            if (
                isinstance(fold, Stream)
                and (volume := catalog.volume(fold.volume)).owner
                and not volume.absorb
            ):
                wanted.setdefault(volume.id, fold)
        if not (standing or wanted):
            return
        room, promised = await self._room(catalog), 0
        for stream in standing:
            # An owner takes the room first, to within a step. From then on, calling it off would give
            # nothing back and keep the layers too.
            goal = catalog.volume(stream.volume).absorb_room
            need = goal - self._growth.chunk - room.sizes.get(stream.head, 0)
            if need > 0 and room.allows(promised + need):
                promised += need
            elif need > 0:
                self._tell_of_no_room(stream)
                await self._keeper.change(partial(merging.call_off, stream=stream))
        for stream in wanted.values():
            try:
                need = min(
                    await self._data_in(stream.layers), room.growth_left(catalog.volume(stream.volume))
                )
            except _OVERTAKEN:
                continue
            except HostError as error:
                self._failed(stream, error)
                continue
            if need and not room.allows(promised + need):
                self._tell_of_no_room(stream)
                continue
            promised += need
            goal = room.sizes.get(stream.head, 0) + need
            await self._keeper.change(partial(merging.order, stream=stream, room=goal))

    async def _merge(self, merge: Merge, room: Room) -> None:
        data = await self._data_in(merge.layers)
        async with self._jobs.start() as job:
            [top] = await job.share(merge.layers[-1:])
            size = await virtual_size(self._host, top)
            need = min(data, full_size(size))
            self._require(merge, room, need)
            chain = await self._share_chain(job, merge)
            async with drafts(self._keeper, job, 1) as [name]:
                copy = await make_blank(self._host, job, name, size=size, room=need)
                await self._copy(job, merge, [*chain, copy])
                # First, since owners reopen onto it as soon as they see it.
                await trim(self._host, job, name)
                await self._keeper.change(lambda catalog: merging.merged(catalog, merge, name))

    async def _stream(self, stream: Stream, room: Room) -> None:
        data = await self._data_in(stream.layers)
        async with self._jobs.start() as job:
            chain = await self._share_chain(job, stream)
            head = await job.take(stream.head, Lease.EXCLUSIVE)
            catalog = await self._keeper.read()
            if _is_obsolete(catalog, stream):
                raise Stale("the volume is wanted")
            used = await used_bytes(self._host, head.device)
            data -= await needless_to_copy(self._host, chain[-len(stream.layers) :], head)
            full = full_size(catalog.volume(stream.volume).size)
            # Clusters that crashes have leaked can take an image past its full size.
            need = min(used + data, max(full, used + MIN_CHUNK))
            self._require(stream, room, need - room.sizes.get(stream.head, 0))
            # For a node that comes to want the volume. It goes on from here, with a step more for its writer.
            goal = min(need + self._growth.chunk, full)
            await self._keeper.change(partial(merging.order, stream=stream, room=goal))
            await self._group.extend(stream.head, need)
            await self._copy(job, stream, [*chain, head])
            await self._keeper.change(
                lambda catalog: owning.streamed(catalog, stream.volume, stream.head, stream.layers)
            )

    async def _share_chain(self, job: Job, fold: Merge | Stream) -> list[Image]:
        """Only a layer that is still in the tree once it is leased is sure not to have been wiped."""
        catalog = await self._keeper.read()
        if _is_obsolete(catalog, fold):
            raise Stale("its layers have changed")
        names = catalog.chain(fold.layers[-1])
        images = await job.share(names)
        if not (await self._keeper.read()).layers.keys() >= set(names):
            raise Stale("its layers have changed")
        return images

    async def _copy(self, job: Job, fold: Merge | Stream, chain: Sequence[Image]) -> None:
        """Gives way at once to a node that wants the volume, and to writers that want the room."""
        tasks: list[asyncio.Task[object]] = [
            asyncio.create_task(stream_offline(self._host, job.folder, chain, len(fold.layers))),
            asyncio.create_task(self._keeper.until(lambda catalog: _is_obsolete(catalog, fold))),
        ]
        if isinstance(fold, Merge):
            tasks.append(asyncio.create_task(self._watch_room()))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()
        if tasks[0] not in done:
            raise Stale("its layers have changed, or its volume is wanted")

    async def _watch_room(self) -> None:
        while True:
            await asyncio.sleep(ROOM_CHECK_SECONDS)
            if (await self._room(await self._keeper.read())).is_short:
                raise NoSpace

    async def _data_in(self, layers: Sequence[str]) -> int:
        """No less than what a copy of them takes. Their LVs' sizes would count all the headroom too."""
        used = {name: self._used[name] for name in layers if name in self._used}
        if unknown := [name for name in layers if name not in used]:
            async with self._jobs.start() as job:
                for image in await job.share(unknown):
                    used[image.name] = await used_bytes(self._host, image.device)
            self._used |= used
        return sum(used.values())

    def _due(self, catalog: Catalog) -> list[Merge | Stream]:
        folds = merging.folds(catalog)
        self._used = {name: used for name, used in self._used.items() if name in catalog.layers}
        self._not_before = {fold: at for fold, at in self._not_before.items() if at > time.monotonic()}
        self._told.intersection_update(folds)
        return [fold for fold in folds if fold not in self._not_before]

    async def _room(self, catalog: Catalog) -> Room:
        return await Room.measure(self._group, catalog, self._growth)

    def _require(self, fold: Merge | Stream, room: Room, more: int) -> None:
        if not room.allows(more):
            self._needs[fold] = more
            raise NoSpace

    def _failed(self, fold: Merge | Stream, error: HostError) -> None:
        self._not_before[fold] = time.monotonic() + RETRY_SECONDS
        log.error("cannot fold %s, and will try again in %g s: %s", _names(fold), RETRY_SECONDS, error)

    def _tell_of_no_room(self, fold: Merge | Stream) -> None:
        if fold not in self._told:
            self._told.add(fold)
            log.warning("the merge of %s waits for more free room in the volume group", _names(fold))


def _is_idle(catalog: Catalog, stream: Stream) -> bool:
    volume = catalog.volumes[stream.volume]
    return not volume.attachments and volume.owner is None


def _is_obsolete(catalog: Catalog, fold: Merge | Stream) -> bool:
    return not merging.stands(catalog, fold) or (isinstance(fold, Stream) and not _is_idle(catalog, fold))


def _names(fold: Merge | Stream) -> str:
    return ", ".join(fold.layers)
