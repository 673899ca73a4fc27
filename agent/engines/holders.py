"""Who holds a GPU, from three sources of which none is enough.

PodResources names Pods, but omits ordinary init containers, and a kubelet that has just started lists its
Pods bit by bit. The checkpoint has every container from the start, but keeps a Pod that has ended until it is
next written. And the kubelet knows an allocation only some time after we have answered it.

So whatever the checkpoint has counts as held, and only the kubelet takes it out. A PodResources call makes it
forget its ended Pods, though not before it knows all the others, and any list of devices makes it write.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence

from agent.engines.interface import Holder
from agent.engines.plugin import Checkpoint, KubeletLink, backend_in, parse_device_id, placement_in
from gpuplane.api import names
from gpuplane.api.pool import Backend

# How long an answered allocation may take to reach the kubelet's books. Until then we count it ourselves.
IN_FLIGHT_SECONDS = 10.0
# How long a kubelet gets to write its checkpoint, a registration included, and how often we look.
REWRITE_SECONDS = 2.0
LOOK_SECONDS = 0.02

STARTING = "a Pod that is starting"
INHERITED = "any Pod that was starting as the agent restarted"

_POOLS = (names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX)
# A GPU's UUID, a pool's tag, a MIG instance's placement, and the pool's backend.
_Key = tuple[str, str, int | None, Backend | None]


class Holders:
    def __init__(self, link: KubeletLink, *, send_list: Callable[[str], Awaitable[None]]) -> None:
        """`send_list` sends the kubelet any list of devices. It gets a pool's resource to use, or ""."""
        self._link = link
        self._send_list = send_list
        self._in_flight: dict[_Key, tuple[float, str]] = {}
        # When this agent began. None once it can no longer be confused with the one before it.
        self._began: float | None = asyncio.get_running_loop().time()
        self._resource = ""

    def note_plugin(self, resource: str) -> None:
        self._began, self._resource = None, resource

    def note_allocation(self, ids: Sequence[str]) -> None:
        now = asyncio.get_running_loop().time()
        for unit in ids:
            self._in_flight[_key(unit)] = now, STARTING

    async def find(self) -> list[Holder]:
        """Raises `OSError` if they cannot be known."""
        since = asyncio.get_running_loop().time() - IN_FLIGHT_SECONDS
        containers = await self._link.held_devices()
        listed = {(unit, f"{held.namespace}/{held.pod}"): None for held in containers for unit in held.ids}
        named = {unit for unit, _ in listed}
        checkpoint = await self._current_checkpoint(named, since)
        unlisted = _unlisted(checkpoint, named)
        pods = await self._link.pod_names([uid for _, uid in unlisted]) if unlisted else {}
        for unit, uid in unlisted:
            listed[unit, pods.get(uid) or f"the Pod with the UID {uid}"] = None
        found = {(_key(unit), name): None for unit, name in listed}
        booked = {key for key, _ in found}
        found.update({(key, name): None for key, (_, name) in self._in_flight.items() if key not in booked})
        return [Holder(uuid, tag, name, start, backend) for (uuid, tag, start, backend), name in found]

    async def unmounted(self, host_paths: Collection[str]) -> list[str]:
        """Those that no container in the kubelet's books mounts. Raises `OSError` if that cannot be known."""
        if not host_paths:
            return []
        named = {unit for held in await self._link.held_devices() for unit in held.ids}
        checkpoint = await self._link.checkpoint()
        # Only a file that is written after the question proves a container gone.
        if _unlisted(checkpoint, named) or _unmounted(checkpoint, host_paths):
            before, checkpoint = checkpoint, await self._rewritten(checkpoint)
            if checkpoint is before:
                raise OSError("it writes no new device checkpoint")
        return _unmounted(checkpoint, host_paths)

    async def _current_checkpoint(self, named: set[str], since: float) -> Checkpoint:
        """It also ends the allocations in flight that are older than `since`."""
        try:
            checkpoint = await self._link.checkpoint()
        except OSError:
            checkpoint = await self._rewritten(None)
        else:
            self._inherit(checkpoint, since)
            units = [*named, *(unit for entry in checkpoint.entries for unit in entry.ids)]
            booked = set(map(_key, units))
            # Two of the kubelet's writes can pass each other, and leave a file that lacks the latest Pod.
            lost = any(at <= since and key not in booked for key, (at, _) in self._in_flight.items())
            if lost or not checkpoint.intact or _unlisted(checkpoint, named):
                before, checkpoint = checkpoint, await self._rewritten(checkpoint)
                if checkpoint is before:
                    return checkpoint
        self._in_flight = {key: (at, name) for key, (at, name) in self._in_flight.items() if at > since}
        return checkpoint

    def _inherit(self, checkpoint: Checkpoint, since: float) -> None:
        """The agent before this one may have answered for any device that it offered, just as it ended."""
        began, self._began = self._began, None
        for resource, units in checkpoint.offered.items():
            if resource.startswith(_POOLS):
                if checkpoint.intact:
                    self._resource = self._resource or resource
                if began is not None and began > since:
                    self._in_flight.update(dict.fromkeys(map(_key, units), (began, INHERITED)))

    async def _rewritten(self, old: Checkpoint | None) -> Checkpoint:
        """What the kubelet writes now, whatever its checksum. Failing that, `old` if it is intact."""
        # After a damaged file, an empty list for a pool would make a starting kubelet fail its Pods.
        entries = old.entries if old and old.intact else ()
        ours = (entry.resource_name for entry in entries if entry.resource_name.startswith(_POOLS))
        await self._send_list(self._resource or next(ours, ""))
        loop = asyncio.get_running_loop()
        deadline = loop.time() + REWRITE_SECONDS
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            overdue = loop.time() >= deadline
            try:
                new = await self._link.checkpoint()
            except OSError:
                if overdue:
                    raise
                continue
            if old is None or new.version != old.version:
                return new
            if overdue:
                if old.intact:
                    return old
                raise OSError("its device checkpoint fails its checksum, and it writes no new one")


def _key(unit: str) -> _Key:
    return *parse_device_id(unit), placement_in(unit), backend_in(unit)


def _unmounted(checkpoint: Checkpoint, host_paths: Collection[str]) -> list[str]:
    mounted = {path for entry in checkpoint.entries for path in entry.host_paths}
    return [path for path in host_paths if path not in mounted]


def _unlisted(checkpoint: Checkpoint, named: set[str]) -> list[tuple[str, str]]:
    """The ids of GPUs that only the checkpoint has, each with its Pod's UID."""
    return [
        (unit, entry.pod_uid)
        for entry in checkpoint.entries
        for unit in entry.ids
        if unit not in named and unit.startswith(("GPU-", "MIG-"))
    ]
