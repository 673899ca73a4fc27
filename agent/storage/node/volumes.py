"""The volumes that are staged on this node, each with its tender at work."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from agent.storage.catalog import owning
from agent.storage.catalog.model import Catalog
from agent.storage.janitor.jobs import Jobs
from agent.storage.node import staging
from agent.storage.node.chores import EXPECTED
from agent.storage.node.ownership import is_owner
from agent.storage.node.site import Site
from agent.storage.node.staged import Staged

log = logging.getLogger(__name__)

ABANDONED_JOBS_SECONDS = 10.0
REGISTER_SECONDS = 10.0


class Volumes:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._staged: dict[str, Staged] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def staged(self) -> Mapping[str, Staged]:
        return self._staged

    async def start(self) -> None:
        """Take up what an earlier driver left running, and disown what a restart of the node has ended."""
        site, node = self._site, self._site.options.name
        notes = staging.recover(site.volumes)
        catalog = await self._register()
        for volume in catalog.volumes.values():
            if is_owner(volume, node) and all(note.volume != volume.id for note in notes):
                await site.keeper.change(partial(owning.release, volume_id=volume.id, node=node))
        for note in notes:
            self.add(note)
        self._keep(asyncio.create_task(self._watch_catalog()))
        self._keep(asyncio.create_task(self._stay_registered()))
        self._keep(asyncio.create_task(self._end_abandoned_jobs()))

    async def stop(self) -> None:
        """The daemons, and so all I/O, carry on."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def add(self, note: staging.Staging) -> Staged:
        staged = self._staged[note.volume] = Staged(self._site, note)
        self._keep(asyncio.create_task(staged.tender.run()))
        return staged

    async def remove(self, staged: Staged) -> None:
        await staged.unstage()
        del self._staged[staged.note.volume]

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _register(self) -> Catalog:
        return await self._site.keeper.change(partial(owning.register, node=self._site.options.name))

    async def _stay_registered(self) -> None:
        """Newer nodes push this one's name out. Until they do, this only reads."""
        while True:
            await asyncio.sleep(REGISTER_SECONDS)
            try:
                await self._register()
            except EXPECTED as error:
                log.warning("cannot see to it that the catalog names this node: %s", error)

    async def _watch_catalog(self) -> None:
        seen: Catalog | None = None
        while True:
            await asyncio.sleep(self._site.options.poll_seconds)
            try:
                catalog = await self._site.keeper.read() if self._staged else seen
            except EXPECTED:
                # Each tender reads it too, and reports that.
                continue
            if catalog is not None and catalog is not seen:
                for volume_id, staged in self._staged.items():
                    if seen is None or _concerning(seen, volume_id) != _concerning(catalog, volume_id):
                        staged.tender.wake()
                seen = catalog

    async def _end_abandoned_jobs(self) -> None:
        """A controller that was killed here may have come back on another node, and its leases have not."""
        jobs = Jobs(self._site.group, self._site.options.state)
        while True:
            try:
                await jobs.end_abandoned()
            except EXPECTED as error:
                log.warning("cannot clear up after a controller: %s", error)
            await asyncio.sleep(ABANDONED_JOBS_SECONDS)


def _concerning(catalog: Catalog, volume_id: str) -> object:
    volume = catalog.volumes.get(volume_id)
    return volume and (volume, catalog.chain(volume.head))
