"""Keeps one staged volume served, as its owner or through its owner.

Each pass starts from the catalog and from what is running, so one pass serves for a first stage, a restart of
the driver, a dead daemon, a handover and a takeover. A daemon never changes its role: it is replaced, and the
export's stack holds the I/O back meanwhile.
"""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

from agent.storage.catalog.model import Catalog, Volume
from agent.storage.errors import Exhausted, Pending, WrongState
from agent.storage.export.plan import Plan
from agent.storage.export.stack import Stack
from agent.storage.host import HostError
from agent.storage.lun.errors import HeldElsewhere, NoSpace
from agent.storage.node import link
from agent.storage.node.chores import EXPECTED
from agent.storage.node.ownership import Ownership, is_owner
from agent.storage.node.room import RETRY_SECONDS
from agent.storage.node.site import Site
from agent.storage.qsd import chain
from agent.storage.qsd.daemon import Daemon, DaemonError, kill

log = logging.getLogger(__name__)

# For what no event tells of: a failed path, a dead relay, an owner's expired lease.
RECHECK_SECONDS = 5.0
# After a failure or a pause, passes begin this soon and slow down to that.
SOON_SECONDS = 0.1


class Tender:
    def __init__(self, site: Site, volume_id: str, plan: Plan) -> None:
        self._site = site
        self._volume_id = volume_id
        self._folder = site.volumes / volume_id
        self._woken = asyncio.Event()
        self._turn = asyncio.Lock()
        self._stack = Stack(site.host, self._folder, f"gpuplane-{volume_id}", plan)
        self._ownership = Ownership(site, volume_id, plan, self.wake)
        self._relay = link.Relay(site, self._folder)
        self._daemon: Daemon | None = None
        self._exposed: tuple[Daemon, int] | None = None
        self._next_try_for_lease = 0.0
        self._delay = RECHECK_SECONDS
        self._failure: type[Exception] | None = None
        self._closed = False
        self.room = self._ownership.room
        self.owns = False
        self.device: Path | None = None
        self.size = 0
        self.problem = ""
        self.restarts = 0

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        try:
            while not self._closed:
                self._woken.clear()
                self._delay = min(2 * self._delay, RECHECK_SECONDS)
                with suppress(Exception):
                    await self.tend()
                await self._rest()
        finally:
            await self._ownership.chores.cancel()
            if self._daemon:
                await self._daemon.disconnect()

    async def tend(self) -> Exception | None:
        """One pass. It raises what keeps the volume from being served, and returns what delays a change."""
        async with self._turn:
            try:
                held_up = None if self._closed else await self._tend()
            except Exception as error:
                self._note(error)
                raise
            self._note(held_up)
            return held_up

    async def close(self) -> None:
        """Remove the device, and give the volume up. A second node takes over without being asked."""
        await self._ownership.chores.finish_trim()
        async with self._turn:
            await self._find_daemon()
            await self._stop_if_deposed(await self._site.keeper.read())
            self._exposed = None
            await self._stack.close()
            await self._ownership.chores.cancel()
            if (daemon := self._daemon) and await chain.has_chain(daemon):
                await self._ownership.chores.stop_stream(daemon)
                await chain.flush(daemon)
                await self._relay.cut(daemon)
            await self._relay.cut(None)
            await self._end_daemon()
            await self._ownership.release()
            await self._stack.clear()
            self._closed = True
            self.wake()

    def _note(self, error: Exception | None) -> None:
        problem = (str(error) or type(error).__name__) if error else ""
        if error and problem != self.problem:
            level = logging.INFO if isinstance(error, Pending | HeldElsewhere) else logging.WARNING
            trace = None if isinstance(error, EXPECTED) else error
            log.log(level, "volume %s: %s", self._volume_id, problem, exc_info=trace)
        if error and type(error) is not self._failure:
            self._delay = SOON_SECONDS
        self.problem, self._failure = problem, type(error) if error else None

    async def _rest(self) -> None:
        waits: list[asyncio.Task[object]] = [asyncio.create_task(self._woken.wait())]
        if self._daemon and (self._daemon.connected or not self.problem):
            waits.append(asyncio.create_task(self._daemon.event()))
        try:
            await asyncio.wait(waits, timeout=self._delay, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def _tend(self) -> Exception | None:
        await self._find_daemon()
        catalog = await self._site.keeper.read()
        await self._stop_if_deposed(catalog)
        if not self.owns:
            volume = catalog.volumes.get(self._volume_id)
            if volume is None or self._site.options.name not in volume.attachments:
                await self._abandon()
                raise WrongState(
                    f"volume {self._volume_id} has been detached from this node: restart the Pod"
                )
            if (claimed := await self._try_to_claim(catalog, volume)) is None:
                await self._follow(volume)
                return None
            catalog = claimed
            await self._replace_daemon()
        return await self._own(catalog)

    async def _find_daemon(self) -> None:
        if self._daemon and self._daemon.connected:
            return
        lost, self.owns = self._daemon, False
        await self._forget_daemon()
        self._daemon = await Daemon.attach(self._folder)
        if self._daemon:
            self.owns = await chain.has_chain(self._daemon)
            if await chain.beneath_top(self._daemon) is None:
                # Its start was cut short, and it may have devices open.
                await self._end_daemon()
        elif lost:
            self.restarts += 1
            log.error("the storage daemon of volume %s has died: starting another", self._volume_id)

    async def _stop_if_deposed(self, catalog: Catalog) -> None:
        """The watchdog should have reset this node. At least, nothing more is written, not even a flush."""
        volume = catalog.volumes.get(self._volume_id)
        if self.owns and not (volume and is_owner(volume, self._site.options.name)):
            log.error("this node has lost the lease of volume %s: killing its daemon", self._volume_id)
            await self._end_daemon()
            await self._relay.cut(None)
            await self._ownership.leases.give_up()

    async def _abandon(self) -> None:
        """Nothing will serve the I/O that is waiting, and a process cannot even be killed while it waits."""
        if self._daemon is None or await chain.beneath_top(self._daemon) != chain.ERRORS:
            await self._relay.cut(None)
            await chain.serve_errors(await self._replace_daemon())
        assert self._daemon is not None
        await self._ownership.release()
        if self._exposed != (self._daemon, 0):
            await self._stack.fail(self._daemon)
            self._exposed = self._daemon, 0

    async def _try_to_claim(self, catalog: Catalog, volume: Volume) -> Catalog | None:
        """None while another node is the owner."""
        mine = is_owner(volume, self._site.options.name)
        if volume.owner and not mine and time.monotonic() < self._next_try_for_lease:
            return None
        if not mine:
            # One that this node is noted to have is from before another had it.
            await self._ownership.leases.give_up_exclusive()
        try:
            claimed = await self._ownership.claim(catalog)
        except HeldElsewhere:
            if mine or not volume.owner:
                raise
            self._next_try_for_lease = time.monotonic() + RECHECK_SECONDS / 2
            return None
        log.info("this node owns volume %s", volume.id)
        return claimed

    async def _follow(self, volume: Volume) -> None:
        owner, node = volume.owner, self._site.options.name
        assert owner is not None
        if not (owner.link and owner.link.peer == node):
            if owner.node in volume.attachments:
                raise Pending(
                    f"node {owner.node} owns volume {volume.id} and does not serve it to this node yet: "
                    "is its driver running, with a peer address?"
                )
            raise Pending(f"node {owner.node} has volume {volume.id} open, and its lease has not expired")
        daemon = self._daemon
        if daemon is None or await chain.beneath_top(daemon) != link.node_of(owner.link):
            daemon = await self._replace_daemon()
            await link.go_through(daemon, owner.link)
        await self._expose(daemon, owner.size)
        await self._stack.resume()
        await self._ownership.leases.share(owner.chain[:-1])
        # Only the owner learns that its head was full, and has grown.
        self._delay = min(self._delay, 1.0)

    async def _own(self, catalog: Catalog) -> Exception | None:
        daemon, ownership, volume = self._daemon, self._ownership, catalog.volume(self._volume_id)
        assert daemon is not None and volume.owner is not None
        held_up: Exception | None = None
        if volume.owner.size and (volume.owner.size < volume.size or not ownership.follows(catalog)):
            # A switch flushes and a resize writes, so neither can succeed on a head that is full.
            await ownership.keep_ahead(daemon, volume.owner.size)
        try:
            await ownership.switch(daemon, catalog)
        except (NoSpace, HeldElsewhere) as error:
            if not ownership.images:
                raise
            held_up = error
        self.owns = True
        size = volume.owner.size or await chain.size_of(daemon)
        await self.room.reserve(ownership.images[-1], size)
        if size < volume.size and not held_up:
            try:
                await ownership.resize(daemon, volume.size)
                size, self._exposed = volume.size, None
            except NoSpace as error:
                held_up = error
            except DaemonError as error:
                held_up, self._exposed = error, None
        await self._keep_writing(daemon, size)
        try:
            served = await self._relay.serve(daemon, volume, size)
        except (HostError, Exhausted) as error:
            served, held_up = None, error
        await ownership.report(size, served)
        await ownership.chores.start(daemon, ownership.images, volume)
        return held_up

    async def _keep_writing(self, daemon: Daemon, size: int) -> None:
        filling = await self._ownership.keep_ahead(daemon, size)
        await self._expose(daemon, size)
        resumed = not self.room.overrun and await self._stack.resume()
        if self.room.short:
            self._delay = min(self._delay, RETRY_SECONDS)
        elif filling or resumed:
            # A write that is failing may not have reached the kernel yet.
            self._delay = SOON_SECONDS

    async def _expose(self, daemon: Daemon, size: int) -> None:
        if self._exposed != (daemon, size) or not self._stack.is_whole:
            self.device = await self._stack.open(daemon, size)
            self._exposed, self.size = (daemon, size), size
            self.wake()

    async def _replace_daemon(self) -> Daemon:
        await self._end_daemon()
        self._daemon = await Daemon.start(self._site.host, self._folder)
        return self._daemon

    async def _end_daemon(self) -> None:
        await kill(self._folder)
        self.owns = False
        await self._forget_daemon()

    async def _forget_daemon(self) -> None:
        await self._ownership.chores.cancel()
        self._ownership.images = []
        if daemon := self._daemon:
            self._daemon = None
            await daemon.disconnect()
