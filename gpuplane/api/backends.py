"""What each backend asks of a Pod, and how it counts the Pod's units."""

from typing import NamedTuple

from gpuplane.api import dra
from gpuplane.api.core import Pod, PodSpec
from gpuplane.api.pod_requests import pool_requests, summed_requests
from gpuplane.api.pool import Backend, PoolClaim


class Units(NamedTuple):
    """A Pod's request for one pool, counted both ways. They differ only with an init container that asks."""

    # Kubernetes' effective request, which a `requests.` quota counts too.
    effective: int
    summed: int


class PodRules(NamedTuple):
    # An init container's units do not pass to the containers after it.
    containers_add_up: bool = False
    most_units: int | None = None
    # The scheduler picks the units, and not the kubelet. A Node's allocatable then says nothing of them.
    scheduler_allocates: bool = False

    def count(self, units: Units) -> int:
        return units.summed if self.containers_add_up else units.effective


# Those of any extended resource.
PLAIN = PodRules()
POD_RULES = {
    Backend.DEVICE_PLUGIN: PLAIN,
    Backend.HAMI: PLAIN,
    Backend.DRA: PodRules(
        containers_add_up=True, most_units=dra.MOST_DEVICES_PER_CLAIM, scheduler_allocates=True
    ),
}


def units_asked(spec: PodSpec) -> dict[PoolClaim, Units]:
    effective = pool_requests(spec)
    summed = summed_requests(spec) if spec.init_containers else effective
    return {claim: Units(units, summed[claim]) for claim, units in effective.items()}


def units_held(pod: Pod) -> dict[PoolClaim, int]:
    """By the bound Pod alone, as its pool may have come back under another backend."""
    held = pool_requests(pod.spec)
    if (claimed := pod.status.extended_resource_claim_status) and pod.spec.init_containers:
        for claim, summed in summed_requests(pod.spec).items():
            resource = claim.resource_name
            requests = [
                each.request_name for each in claimed.request_mappings if each.resource_name == resource
            ]
            # After Kubernetes 1.34, an init container shares the requests of others.
            if requests and len(set(requests)) == len(requests):
                held[claim] = summed
    return held
