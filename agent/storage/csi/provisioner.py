"""Makes volumes and snapshots: first the blank images, then one change of the catalog, then the wait."""

import asyncio
import logging
import time
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from agent.storage.catalog import provisioning
from agent.storage.catalog.keeper import Keeper
from agent.storage.catalog.model import Catalog, Snapshot, Volume
from agent.storage.catalog.provisioning import MAX_SIZE, UNIT, Blank, Order
from agent.storage.errors import Exhausted, Pending, Stale, Unavailable
from agent.storage.host import Host, HostError
from agent.storage.janitor.drafting import drafts, make_blank, trim
from agent.storage.janitor.eviction import evict_if_dead
from agent.storage.janitor.jobs import Job, Jobs
from agent.storage.lun.errors import HeldElsewhere, LunError, NoSpace, RecordFull, Unusable
from agent.storage.lun.group import VolumeGroup
from agent.storage.qsd.growth import Growth

log = logging.getLogger(__name__)

# How long a call waits for an owner to switch to a new head. A retry takes up the wait.
PATIENCE_SECONDS = 30.0
# A living owner has switched by then, so asking for its lease is worth the while.
_SUSPICION_SECONDS = 2.0


class Provisioner:
    def __init__(
        self,
        host: Host,
        group: VolumeGroup,
        keeper: Keeper,
        jobs: Jobs,
        growth: Growth,
        *,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        self._host = host
        self._group = group
        self._keeper = keeper
        self._jobs = jobs
        self._growth = growth
        self._patience_seconds = patience_seconds
        # By source volume. The rules would refuse all but one of its freezes, after their LVs were made.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def free(self) -> int:
        return (await self._group.capacity()).free

    def largest_volume(self, free: int) -> int:
        return UNIT * bisect(range(UNIT, MAX_SIZE + 1, UNIT), free, key=self._growth.initial)

    async def create_volume(self, order: Order) -> Volume:
        with _outcome_left_open():
            catalog = await self._make(
                order.from_volume,
                lambda catalog: provisioning.blanks_for_volume(catalog, order),
                lambda catalog, blanks: provisioning.create_volume(catalog, order, blanks),
            )
            volume = provisioning.existing_volume(catalog, order)
            assert volume is not None
            await self._until_frozen(lambda catalog: catalog.chain_of(volume.id)[:-1], sparing=volume.id)
        return volume

    async def create_snapshot(self, name: str, volume_id: str) -> Snapshot:
        """Returns once it is cut, as CSI requires: the caller may thaw its application then."""
        with _outcome_left_open():
            catalog = await self._make(
                volume_id,
                lambda catalog: provisioning.blanks_for_snapshot(catalog, name, volume_id),
                lambda catalog, blanks: provisioning.create_snapshot(
                    catalog, name, volume_id, time.time_ns(), blanks
                ),
            )
            snapshot = provisioning.existing_snapshot(catalog, name, volume_id)
            assert snapshot is not None
            await self._until_frozen(lambda catalog: catalog.chain(catalog.snapshot(snapshot.id).layer))
        return snapshot

    async def delete_volume(self, volume_id: str) -> None:
        volume = (await self._keeper.read()).volumes.get(volume_id)
        if volume and not volume.attachments:
            await evict_if_dead(self._keeper, self._jobs, volume)
        await self._keeper.change(lambda catalog: provisioning.delete_volume(catalog, volume_id))

    async def _make(
        self,
        source: str,
        plan: Callable[[Catalog], list[int]],
        rule: Callable[[Catalog, Sequence[Blank]], Catalog],
    ) -> Catalog:
        async with self._turns.setdefault(source, asyncio.Lock()) if source else asyncio.Lock():
            try:
                return await self._attempt(source, plan, rule)
            except Stale:
                pass
            except Pending:
                await self._until_frozen(lambda catalog: catalog.chain_of(source)[:-1])
            return await self._attempt(source, plan, rule)

    async def _attempt(
        self,
        source: str,
        plan: Callable[[Catalog], list[int]],
        rule: Callable[[Catalog, Sequence[Blank]], Catalog],
    ) -> Catalog:
        seen = await self._keeper.read()
        if not (sizes := plan(seen)):
            return await self._keeper.change(lambda catalog: rule(catalog, []))
        need, free = sum(map(self._growth.initial, sizes)), await self.free()
        if need > free:
            coming = "; more comes free as deleted layers are wiped" if seen.retired else ""
            raise Exhausted(
                f"the volume group has {free // UNIT} MiB free, and this needs {-(-need // UNIT)} "
                f"to start with{coming}"
            )
        async with self._jobs.start() as job, drafts(self._keeper, job, len(sizes)) as names:
            blanks = [Blank(name, size) for name, size in zip(names, sizes, strict=True)]
            for blank in blanks:
                room = self._growth.initial(blank.size)
                await make_blank(self._host, job, blank.name, size=blank.size, room=room)
                await self._group.deactivate(blank.name, job.name)
            if source and provisioning.needs_freezing(seen, seen.volume(source)):
                await self._trim_if_idle(job, seen.volume(source))
            return await self._keeper.change(lambda catalog: rule(catalog, blanks))

    async def _trim_if_idle(self, job: Job, volume: Volume) -> None:
        """An owner trims the head that it freezes. Failing to costs only room."""
        if volume.owner or volume.attachments:
            return
        try:
            await trim(self._host, job, volume.head)
        except HeldElsewhere:
            pass
        except (LunError, HostError) as error:
            log.warning("layer %s keeps its spare room: %s", volume.head, error)

    async def _until_frozen(self, layers_of: Callable[[Catalog], Sequence[str]], sparing: str = "") -> None:
        """`sparing` is a volume whose own snapshots are not what the caller waits for."""

        def writer(catalog: Catalog) -> Volume | None:
            layers = layers_of(catalog)
            others = (volume for volume in catalog.volumes.values() if volume.id != sparing)
            return next((each for each in others if each.owner and each.owner.chain[-1] in layers), None)

        deadline = time.monotonic() + self._patience_seconds
        while volume := writer(await self._keeper.read()):
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_SUSPICION_SECONDS, self._patience_seconds)):
                    await self._keeper.until(lambda catalog: writer(catalog) is None)
                    return
            await evict_if_dead(self._keeper, self._jobs, volume)
            if time.monotonic() >= deadline and (late := writer(await self._keeper.read())) and late.owner:
                raise Pending(
                    f"node {late.owner.node} has not frozen volume {late.id} yet, and still holds its lease: "
                    "see whether its driver runs, and what that logs"
                )


@contextmanager
def _outcome_left_open() -> Iterator[None]:
    """The sidecars take INTERNAL to mean that nothing was made, so they would never delete what was."""
    try:
        yield
    except (NoSpace, RecordFull, Unusable):
        raise
    except (LunError, HostError, OSError) as error:
        raise Unavailable(str(error)) from error
