"""The administrator of a cluster with faults, who keeps at each change until it has been made."""

import asyncio
from collections import Counter
from collections.abc import Mapping

from fakes.apiserver.table import Record, decode
from gpuplane.api import names
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Object
from gpuplane.api.pool import PoolRef
from gpuplane.kube.errors import ApiError, NotFound
from simulator.checker.harm import Harm
from simulator.checker.terms import Json, asked, devices_of
from simulator.retries import is_passing
from simulator.scenario.plan import Plan
from simulator.world import NotSettling, World

RETRY_SECONDS = 1.0
# Past the end of the last fault.
PATIENCE_SECONDS = 3600.0

_DEVICE = GPU_DEVICE.view(Object)

# A node, and a PCI address in it.
Slot = tuple[str, str]


class Administrator:
    """Faults of the API server spare it, but those of the webhook do not."""

    def __init__(self, world: World, plan: Plan, harm: Harm) -> None:
        self.pools = {pool.ref.name: pool.ref for pool in plan.pools}
        # Pools that are deleted now, and will be back.
        self._deleted: dict[str, asyncio.Event] = {}
        self._world = world
        self._harm = harm
        self._storage = world.server.storage
        ends = ((fault.until or fault.at) + (fault.lasts or 0) for fault in plan.document.scenario.faults)
        self._deadline = asyncio.get_running_loop().time() + max(ends) + PATIENCE_SECONDS
        # By node, then by address: the assignments that have yet to be made.
        self._owed: dict[str, dict[str, PoolRef]] = {}

    def members(self, pool: str) -> list[Slot]:
        """The GPUs that are annotated for it."""
        mark = b'/assignment":"%b"' % pool.encode()
        records = self._storage.tables[GPU_DEVICE.plural].records.values()
        return sorted(
            slot for record in records if mark in record.raw and (slot := _slot(decode(record.raw)))
        )

    def remember_node(self, node: str) -> None:
        """Its GPUDevices are about to go, and their annotations with them."""
        for device in (decode(record.raw) for record in devices_of(self._storage, node)):
            self._note_leaving(device)
            for resource in asked(device):
                if (slot := _slot(device)) and (ref := self.pools.get(resource.partition("/")[2])):
                    self._owed.setdefault(node, {}).setdefault(slot[1], ref)

    async def assign(self, wanted: Mapping[Slot, PoolRef]) -> Counter[str]:
        """Returns what admission refused, by cause. A GPU that has no GPUDevice now is left to `catch_up`."""
        for (node, address), ref in wanted.items():
            self._owed.setdefault(node, {})[address] = ref
        refused: Counter[str] = Counter()
        for node in dict.fromkeys(node for node, _ in wanted):
            refused += await self.catch_up(node)
        return refused

    async def catch_up(self, node: str, *, wait: bool = False) -> Counter[str]:
        """With `wait`, also for GPUDevices that are to appear."""
        owed, refused = self._owed.get(node, {}), Counter[str]()
        for address in list(owed):
            while ref := owed.get(address):
                try:
                    await self._annotate((node, address), ref)
                except NotFound:
                    if not (wait and self._is_there(node, address)):
                        break
                    await self._pause()
                    continue
                except ApiError as error:
                    if is_passing(error) or "create the pool first" in error.message:
                        await self._pause()
                        continue
                    refused[error.message.rpartition("cannot be assigned: ")[2]] += 1
                if owed.get(address) == ref:
                    del owed[address]
        return refused

    async def recheck(self, slot: Slot, token: str) -> None:
        """A new node's GPU may fail before it has a GPUDevice, which is then waited for."""
        patch = {"metadata": {"annotations": {names.RECHECK: token}}}
        while self._is_there(*slot):
            try:
                await self._world.admin.patch(_DEVICE, names.device_name(*slot), patch)
                return
            except ApiError as error:
                if not (is_passing(error) or isinstance(error, NotFound)):
                    raise
            await self._pause()

    async def churn(self, name: str, seconds: float) -> None:
        """Delete the pool, and create it again as it was."""
        while back := self._deleted.get(name):
            await back.wait()
        back, ref = self._deleted.setdefault(name, asyncio.Event()), self.pools[name]
        pool = decode(self._storage.tables[ref.kind.plural].records[ref.key].raw)
        self._harm.pools.add(name)
        await self._world.admin.delete(ref.kind, ref.name, ref.namespace)
        for slot in self.members(name):
            if record := self._record(slot):
                self._note_leaving(decode(record.raw))
        await asyncio.sleep(seconds)
        marks = {key: pool["metadata"][key] for key in ("labels", "annotations") if key in pool["metadata"]}
        manifest = ref.kind.manifest(ref.name, namespace=ref.namespace, metadata=marks, spec=pool["spec"])
        while True:
            try:
                await self._world.admin.create(ref.kind, manifest)
                break
            except ApiError as error:
                # A webhook whose cache is behind takes the pool for a duplicate of itself.
                if not (is_passing(error) or error.code == 403):
                    raise
            await self._pause()
        self._deleted.pop(name).set()

    async def _pause(self) -> None:
        if asyncio.get_running_loop().time() > self._deadline:
            raise NotSettling(
                "an hour after the last fault, a change to a pool or a GPU still cannot be made"
            )
        await asyncio.sleep(RETRY_SECONDS)

    async def _annotate(self, slot: Slot, ref: PoolRef) -> None:
        annotations = {names.ASSIGNMENT: None, names.CLUSTER_ASSIGNMENT: None, ref.claim.annotation: ref.name}
        before = self._record(slot)
        await self._world.admin.patch(
            _DEVICE, names.device_name(*slot), {"metadata": {"annotations": annotations}}
        )
        self._harm.pools.add(ref.name)
        self._harm.nodes[slot[0]] = None
        if before:
            self._note_leaving(decode(before.raw))

    def _note_leaving(self, device: Json) -> None:
        if slot := _slot(device):
            # A neighbour that it kept out of a pool may now get in.
            neighbours = (decode(record.raw) for record in devices_of(self._storage, slot[0]))
            held_back = (other for other in neighbours if "poolRef" not in other["status"])
            resources = (resource for one in (device, *held_back) for resource in asked(one))
            self._harm.pools.update(resource.partition("/")[2] for resource in resources)
            self._harm.nodes[slot[0]] = None
            self._harm.withdrawn[device["status"]["hardware"]["uuid"]] = asyncio.get_running_loop().time()

    def _record(self, slot: Slot) -> Record | None:
        return self._storage.tables[GPU_DEVICE.plural].records.get(names.device_name(*slot))

    def _is_there(self, node: str, address: str) -> bool:
        gpus = self._world.nodes[node].machine.gpus
        return node in self._storage.tables["nodes"].records and any(
            gpu.address == address and not gpu.lost for gpu in gpus
        )


def _slot(device: Json) -> Slot | None:
    status = device.get("status", {})
    return (status["nodeName"], status["hardware"]["pci"]["address"]) if "hardware" in status else None
