"""Prepares and unprepares claims, and keeps the record of them true."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from agent.cdi import names as cdi
from agent.engines.dra.allocations import Allocations
from agent.engines.dra.link import ClaimRef, ClaimRefused, DraLink, PreparedDevice
from agent.engines.dra.record import Entry, Grant, Record
from agent.engines.dra.stock import Stock
from agent.engines.dra.units import UnitKey
from agent.engines.injection import Part
from gpuplane.kube.errors import ApiError

log = logging.getLogger(__name__)

# A kubelet allows a call 45 s, and tries again only after a minute or more. So it pays to wait in the call.
WAIT_SECONDS = 30.0
# How long the kubelet gets to stop and unprepare a Pod that it no longer lists.
STALE_SECONDS = 60.0
_MOST_ENDED = 256

_MOVE_ON = "delete the Pod, so that its successor gets another"


class _NotYet(ClaimRefused):
    pass


class Claims:
    def __init__(
        self,
        link: DraLink,
        record: Record,
        stock: Stock,
        allocations: Allocations,
        *,
        boot_id: Callable[[], str],
        on_conflict: Callable[[], None],
    ) -> None:
        """`on_conflict` is called when a claim has to wait for another, which may be stale."""
        self._link = link
        self._record = record
        self._stock = stock
        self._allocations = allocations
        self._boot_id = boot_id
        self._on_conflict = on_conflict
        self._changed = asyncio.Event()
        # Unprepared claims, which the API server shows as allocated for a moment longer.
        self._ended: deque[str] = deque(maxlen=_MOST_ENDED)
        # Claims whose Pod's name has since come with another claim, as a StatefulSet's does.
        self._succeeded: dict[str, None] = {}

    def wake(self) -> None:
        """Something has changed that a claim may be waiting for."""
        self._changed.set()
        self._changed.clear()

    async def prepare(self, ref: ClaimRef) -> Sequence[PreparedDevice]:
        asked = await self._asked(ref)
        if not asked.grants:
            return ()
        for uid, other in self._record.entries.items():
            if uid != ref.uid and any(pod in asked.pods for pod in other.pods):
                self._succeeded[uid] = None
        loop = asyncio.get_running_loop()
        deadline = loop.time() + WAIT_SECONDS
        while True:
            try:
                entry = self._record.entries[ref.uid] = self._decide(asked)
                break
            except _NotYet:
                if deadline - loop.time() < 0.001:
                    raise
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()
        try:
            await self._record.save()
        except OSError as error:
            raise ClaimRefused(
                f"the agent cannot record the claim ({error}); check the node's disk"
            ) from None
        return list(_answer(entry))

    async def unprepare(self, ref: ClaimRef) -> None:
        """Nothing that fails here may keep a Pod from ending."""
        self._ended.append(ref.uid)
        await self._drop([ref.uid])

    def held(self) -> list[tuple[Entry, Grant]]:
        """After a reboot, a claim has nothing of a GPU that has not come back to its pool."""
        boot_id, back = self._boot_id(), self._stock.exists
        return [(e, grant) for e, grant in self._record.grants() if e.boot_id == boot_id or back(grant.key)]

    async def adopt(self, only: Collection[UnitKey] | None = None) -> None:
        """Record the claims of the node's Pods that are missing. Raises `OSError` and `ApiError`."""
        entries = self._record.entries
        recorded = {pod for uid, entry in entries.items() if uid not in self._succeeded for pod in entry.pods}
        pods = {pod: None for pod in sorted(await self._link.pods()) if pod not in recorded}
        for entry in await self._allocations.for_pods(pods):
            wanted = only is None or any(g.key in only and self._stock.exists(g.key) for g in entry.grants)
            if wanted and entry.claim.uid not in self._ended:
                entries.setdefault(entry.claim.uid, entry)
        await self._record.try_to_save()

    async def sweep(self) -> bool:
        """Drop the claims that no kubelet will unprepare, having lost or never had them. Whether any went."""
        try:
            if suspects := await self._abandoned(list(self._record.entries)):
                await asyncio.sleep(STALE_SECONDS)
                return await self._drop(await self._abandoned(suspects))
        except (OSError, ApiError) as error:
            log.debug("cannot look for stale claims: %s", error)
        return False

    async def _abandoned(self, uids: Sequence[str]) -> list[str]:
        """It takes both: a kubelet that has just started lists no Pod, and a claim can go before its Pod."""
        pods, abandoned = set(await self._link.pods()), []
        for uid in uids:
            entry = self._record.entries.get(uid)
            unlisted = entry and (uid in self._succeeded or pods.isdisjoint(entry.pods))
            if entry and unlisted and not await self._allocations.stands(entry.claim):
                abandoned.append(uid)
        return abandoned

    async def _drop(self, uids: Sequence[str]) -> bool:
        dropped = [uid for uid in uids if self._record.entries.pop(uid, None)]
        for uid in dropped:
            self._succeeded.pop(uid, None)
        if dropped:
            self.wake()
            await self._record.try_to_save()
        return bool(dropped)

    async def _asked(self, ref: ClaimRef) -> Entry:
        """As the API server has it, since a claim can be allocated anew. Failing that, as it was recorded."""
        try:
            asked = await self._allocations.of(ref)
            missing = "the claim is gone, or no longer allocated; delete the Pod"
        except ApiError as error:
            asked, missing = None, f"the agent cannot read the claim ({error}); the kubelet will try again"
        if asked := asked or self._record.entries.get(ref.uid):
            return asked
        raise ClaimRefused(missing)

    def _decide(self, asked: Entry) -> Entry:
        """It does not yield, so no withdrawal and no other claim comes between it and the record."""
        known = self._record.entries.get(asked.claim.uid)
        if known and known.allocation != asked.allocation:
            known = None
        if known and known.answered and known.boot_id == self._boot_id():
            for grant in known.grants:
                self._require_fit(grant.key)
            return replace(known, pods=asked.pods)
        grants = tuple(self._grant(asked.claim, grant, known) for grant in asked.grants)
        keys = {grant.key for grant in grants}
        pools = {key.place.gpu_uuid: key.pool for key in keys}
        for other, grant in self._record.grants():
            clashes = grant.key in keys or pools.get(grant.key.place.gpu_uuid, grant.pool) != grant.pool
            if clashes and other.claim != asked.claim and other.boot_id == self._boot_id():
                self._on_conflict()
                raise _NotYet(
                    f"{grant.device} is still held by an earlier Pod, and this one starts after that"
                )
        return replace(asked, boot_id=self._boot_id(), grants=grants)

    def _grant(self, claim: ClaimRef, grant: Grant, known: Entry | None) -> Grant:
        key, stock = grant.key, self._stock
        unit = stock.find(key)
        if unit is None or unit.serving.shaken:
            raise _not_ready(key)
        serving = unit.serving
        if serving.pool_namespace not in ("", claim.namespace):
            raise ClaimRefused(f"the GPUPool {serving.pool_name} is another namespace's; use one of your own")
        self._require_fit(key)
        if not (known or stock.is_in_flight(key) or (key in stock.served and unit.offered)):
            why = "is cordoned" if key in stock.served else f"has left the pool {serving.pool_name}"
            raise ClaimRefused(f"{serving.gpu_uuid} {why}; {_MOVE_ON}")
        return replace(grant, cdi_device=cdi.device_name(Part(serving.gpu_uuid, unit.partition)))

    def _require_fit(self, key: UnitKey) -> None:
        """Also of a claim that was answered before: a kubelet asks only when it is about to start the Pod."""
        if (unit := self._stock.find(key)) and not self._stock.fit(key):
            if unit.serving.shaken:
                raise _not_ready(key)
            raise ClaimRefused(f"{unit.serving.gpu_uuid} is out of order; {_MOVE_ON}")


def _not_ready(key: UnitKey) -> _NotYet:
    return _NotYet(f"the node does not have {key.device} ready in that pool; if that lasts, {_MOVE_ON}")


def _answer(entry: Entry) -> Iterator[PreparedDevice]:
    """A request gets each name once, or a runtime might apply it twice."""
    given: set[tuple[str, str]] = set()
    for grant in entry.grants:
        names = [name for name in (cdi.DRIVER, grant.cdi_device) if (grant.request, name) not in given]
        given.update((grant.request, name) for name in names)
        yield PreparedDevice(grant.request, grant.pool, grant.device, tuple(map(cdi.qualified, names)))
