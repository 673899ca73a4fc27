"""Reads from the API server what the scheduler has allocated on this node."""

from collections.abc import Callable, Collection
from contextlib import aclosing, suppress

from agent.engines.dra.link import ClaimRef, ClaimRefused
from agent.engines.dra.record import Entry, Grant
from agent.engines.dra.units import place_of, pool_prefix
from gpuplane.api.dra import DRIVER, RESOURCE_CLAIM, ResourceClaim, class_name
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import NotFound

ASK_BY_LIMITS = "ask for the pool's resource in resources.limits instead"


class Allocations:
    """Every method raises `ApiError`."""

    def __init__(self, client: Client, node: str, boot_id: Callable[[], str]) -> None:
        self._client = client
        self._prefix = pool_prefix(node)
        self._boot_id = boot_id

    async def of(self, ref: ClaimRef) -> Entry | None:
        """None unless that very claim exists and is allocated. Raises `ClaimRefused`."""
        claim = await self._allocated(ref)
        return self._entry(claim) if claim else None

    async def stands(self, ref: ClaimRef) -> bool:
        return await self._allocated(ref) is not None

    async def for_pods(self, pods: Collection[str]) -> list[Entry]:
        """Claims cannot be selected by node, so this lists those of each Pod's namespace."""
        entries = []
        for namespace in dict.fromkeys(pod.partition("/")[0] for pod in pods):
            with suppress(NotFound):  # A cluster without DRA has no claims.
                async with aclosing(self._client.pages(RESOURCE_CLAIM, Scope(namespace))) as pages:
                    async for page in pages:
                        for claim in map(RESOURCE_CLAIM.decode, page.items or ()):
                            if any(pod in pods for pod in _pods(claim)):
                                with suppress(ClaimRefused):  # Then it was never prepared, and will not be.
                                    entries.append(self._entry(claim))
        return [entry for entry in entries if entry.grants]

    async def _allocated(self, ref: ClaimRef) -> ResourceClaim | None:
        claim = await self._client.find(RESOURCE_CLAIM, ref.name, ref.namespace)
        return claim if claim and claim.metadata.uid == ref.uid and claim.status.allocation else None

    def _entry(self, claim: ResourceClaim) -> Entry:
        """The admission policies keep out what is refused here, but a claim may be older than they are."""
        requests = claim.spec.devices.requests or ()
        classes = {r.name: r.exactly.device_class_name for r in requests if r.exactly}
        grants = []
        for result in claim.status.allocation.devices.results if claim.status.allocation else ():
            if result.driver != DRIVER:
                continue
            place = place_of(result.pool, result.device)
            if place is None or not result.pool.startswith(self._prefix):
                raise ClaimRefused(
                    f"{result.pool}/{result.device} is no device of this node; delete the Pod, and let the "
                    "scheduler place the next"
                )
            if result.admin_access:
                raise ClaimRefused(f"a pool's GPU cannot be had with adminAccess; {ASK_BY_LIMITS}")
            if classes.get(result.request) != class_name(place.pool_name):
                raise ClaimRefused(
                    f"the request {result.request} got a GPU of the pool {place.pool_name} without naming "
                    f"the DeviceClass {class_name(place.pool_name)}; {ASK_BY_LIMITS}"
                )
            grants.append(Grant(result.request, result.pool, result.device))
        metadata = claim.metadata
        ref = ClaimRef(metadata.namespace, metadata.name, metadata.uid)
        return Entry(ref, _pods(claim), self._boot_id(), tuple(grants))


def _pods(claim: ResourceClaim) -> tuple[str, ...]:
    return tuple(
        f"{claim.metadata.namespace}/{c.name}" for c in claim.status.reserved_for if c.resource == "pods"
    )
