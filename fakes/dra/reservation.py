"""From a Pod's extended resources to the ResourceClaim that the scheduler generates for it."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from fakes.dra.inventory import Inventory
from fakes.dra.kinds import CLAIM, FINALIZER, GENERATED, Claim, DeviceKey, RequestMapping
from gpuplane.api.core import POD, Pod
from gpuplane.api.meta import Object
from gpuplane.api.pod_requests import whole_units
from gpuplane.kube.client import Client
from gpuplane.kube.errors import Conflict, Invalid, NotFound

MOST_DEVICES = 32

_POD = POD.view(Object)


class Pick(NamedTuple):
    request: RequestMapping
    devices: list[DeviceKey]


def first_fit(pod: Pod, free: Mapping[str, list[DeviceKey]]) -> list[Pick] | None:
    """A request for each container and resource in `free`. An init container's devices are not used again."""
    picks, taken = [], set[DeviceKey]()
    for index, container in enumerate((*pod.spec.init_containers, *pod.spec.containers)):
        for place, (resource, quantity) in enumerate(sorted((container.resources.requests or {}).items())):
            if resource in free and (count := whole_units(quantity)):
                devices = list(islice((device for device in free[resource] if device not in taken), count))
                taken.update(devices)
                if len(devices) < count or len(taken) > MOST_DEVICES:
                    return None
                name = f"container-{index}-request-{place}"
                picks.append(Pick(RequestMapping(name, resource, container.name), devices))
    return picks


class Reservation:
    """Devices that are set aside for one Pod. After an error, either method may be called again."""

    def __init__(self, client: Client, inventory: Inventory, pod: Pod, node: str, picks: list[Pick]) -> None:
        self._client = client
        self._inventory = inventory
        self._pod = pod.metadata
        self._node = node
        self._picks = picks
        self._classes = [inventory.class_of(pick.request.resource_name) for pick in picks]
        self._claim: Claim | None = None
        # Until the claim says so itself.
        self._assumed = [device for pick in picks for device in pick.devices]
        inventory.hold(self._assumed, +1)

    @property
    def outdated(self) -> bool:
        return not all(
            self._inventory.publishes(self._node, pick.request.resource_name, pick.devices)
            for pick in self._picks
        )

    def release(self) -> None:
        self._inventory.hold(self._assumed, -1)
        self._assumed = []

    async def record(self) -> None:
        """The real one's four writes, in its order."""
        pod = self._pod
        if self._claim is None:
            for leftover in self._inventory.claims_of(pod.uid):
                await self._delete(leftover)
            self._claim = await self._client.create(CLAIM, self._manifest())
        if FINALIZER not in self._claim.metadata.finalizers:
            self._claim = await self._patch(self._claim, {"metadata": {"finalizers": [FINALIZER]}})
        if self._claim.status.allocation is None:
            self._claim = await self._patch(self._claim, {"status": self._status()}, "status")
            self._inventory.claims.remember(self._claim)
            self.release()
        status = {
            "resourceClaimName": self._claim.metadata.name,
            "requestMappings": [pick.request for pick in self._picks],
        }
        patch = {"metadata": {"uid": pod.uid}, "status": {"extendedResourceClaimStatus": status}}
        await self._client.patch(_POD, pod.name, patch, namespace=pod.namespace, subresource="status")

    async def discard(self) -> None:
        if self._claim:
            await self._delete(self._claim)
            self._claim = None

    async def _delete(self, claim: Claim) -> None:
        with suppress(NotFound):
            await self._patch(claim, {"metadata": {"finalizers": None}})
            await self._client.delete(CLAIM, claim.metadata.name, claim.metadata.namespace)

    async def _patch(self, claim: Claim, patch: dict[str, Any], subresource: str = "") -> Claim:
        name, namespace = claim.metadata.name, claim.metadata.namespace
        try:
            return await self._client.patch(CLAIM, name, patch, namespace=namespace, subresource=subresource)
        except NotFound:
            self._claim = None
            raise
        except Invalid as error:
            if "being deleted" not in error.message:
                raise
            # With its Pod, most likely. If not, the next attempt makes another.
            self._claim = None
            raise Conflict(409, "Conflict", error.message) from error

    def _manifest(self) -> dict[str, Any]:
        pod = self._pod
        metadata = {
            "generateName": f"{pod.name}-extended-resources-",
            "annotations": {GENERATED: "true"},
            "ownerReferences": [{**POD.reference(pod), "controller": True, "blockOwnerDeletion": True}],
        }
        requests = [
            {
                "name": pick.request.request_name,
                "exactly": {"deviceClassName": name, "count": len(pick.devices)},
            }
            for pick, name in zip(self._picks, self._classes, strict=True)
        ]
        spec = {"devices": {"requests": requests}}
        return CLAIM.manifest("", namespace=pod.namespace, metadata=metadata, spec=spec)

    def _status(self) -> dict[str, Any]:
        results = [
            {"request": pick.request.request_name, **device._asdict()}
            for pick in self._picks
            for device in pick.devices
        ]
        here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self._node]}]}
        return {
            "allocation": {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [here]}},
            "reservedFor": [{"resource": "pods", "name": self._pod.name, "uid": self._pod.uid}],
        }
