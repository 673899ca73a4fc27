"""Brings the LUN into line with the catalog. A chore starts from what it finds, so a kill loses nothing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from agent.storage.catalog import layers
from agent.storage.catalog.keeper import Keeper
from agent.storage.errors import Refusal
from agent.storage.host import Host, HostError
from agent.storage.janitor.eviction import evict_if_dead, is_awaited
from agent.storage.janitor.folding import Folding
from agent.storage.janitor.jobs import Jobs
from agent.storage.lun.errors import HeldElsewhere, LunError, NoSuchVolume
from agent.storage.lun.group import Lease, VolumeGroup
from agent.storage.qsd.growth import Growth

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
# For what changes without a word in the catalog: leases and free room.
RECHECK_SECONDS = 5.0
STRAYS_SECONDS = 300.0
# A job on another host holds no lease for moments only. Taking its draft too soon costs it a retry.
FOREIGN_DRAFT_SECONDS = 120.0

_EXPECTED = (LunError, HostError, Refusal, OSError)


class Janitor:
    def __init__(
        self,
        host: Host,
        group: VolumeGroup,
        keeper: Keeper,
        jobs: Jobs,
        growth: Growth,
        *,
        foreign_draft_seconds: float = FOREIGN_DRAFT_SECONDS,
    ) -> None:
        self._group = group
        self._keeper = keeper
        self._jobs = jobs
        self._folding = Folding(host, group, keeper, jobs, growth)
        self._foreign_draft_seconds = foreign_draft_seconds
        self._first_seen: dict[str, float] = {}

    async def run(self) -> None:
        """Side by side, since a copy or a wipe can take an hour."""
        async with asyncio.TaskGroup() as chores:
            chores.create_task(self._repeat(self._clear_up, RECHECK_SECONDS, on_change=False))
            chores.create_task(self._repeat(self._retire_strays, STRAYS_SECONDS, on_change=False))
            for chore in (self._remove_retired, self._folding.direct_owners, self._folding.fold_one):
                chores.create_task(self._repeat(chore, RECHECK_SECONDS, on_change=True))

    async def _repeat(
        self, chore: Callable[[], Awaitable[object]], seconds: float, *, on_change: bool
    ) -> None:
        while True:
            try:
                seen = await self._keeper.read()
                await chore()
                due = time.monotonic() + seconds
                while on_change and time.monotonic() < due and await self._keeper.read() is seen:  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
                await asyncio.sleep(0 if on_change else seconds)
            except Exception as error:
                log.warning("clearing up failed: %s", error, exc_info=not isinstance(error, _EXPECTED))
                await asyncio.sleep(RECHECK_SECONDS)

    async def _clear_up(self) -> None:
        """After controllers that were killed, and nodes that have died."""
        await self._jobs.end_abandoned()
        catalog = await self._keeper.read()
        now = time.monotonic()
        self._first_seen = {name: self._first_seen.get(name, now) for name in catalog.drafts}
        for name, maker in catalog.drafts.items():
            if self._jobs.is_local(maker):
                abandoned = not self._jobs.is_running(maker)
            else:
                overdue = now - self._first_seen[name] >= self._foreign_draft_seconds
                abandoned = overdue and await self._is_free(name)
            if abandoned:
                await self._keeper.change(partial(layers.discard, names=[name]))
        for volume in catalog.volumes.values():
            if is_awaited(catalog, volume):
                await evict_if_dead(self._keeper, self._jobs, volume)

    async def _is_free(self, name: str) -> bool:
        async with self._jobs.start() as job:
            try:
                await job.take(name, Lease.EXCLUSIVE)
            except HeldElsewhere:
                return False
            except NoSuchVolume:
                pass
        return True

    async def _retire_strays(self) -> None:
        names = await self._group.volumes()
        await self._keeper.change(lambda catalog: layers.discard(catalog, layers.strays(catalog, names)))

    async def _remove_retired(self) -> None:
        for name in layers.removable(await self._keeper.read()):
            try:
                async with self._jobs.start() as job:
                    await self._group.remove(name, job.name)
            except HeldElsewhere:
                continue
            except (LunError, HostError, OSError) as error:
                log.warning("cannot remove %s yet: %s", name, error)
                continue
            await self._keeper.change(partial(layers.forget, name=name))
            log.info("wiped and removed %s", name)
