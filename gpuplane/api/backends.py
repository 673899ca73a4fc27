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


def units_taken(pod: Pod) -> dict[PoolClaim, Units]:
    """As asked, unless its scheduler let containers share units, as those after Kubernetes 1.34 do."""
    asked = units_asked(pod.spec)
    if claimed := pod.status.extended_resource_claim_status:
        for claim, units in asked.items():
            requests = [
                m.request_name for m in claimed.request_mappings if m.resource_name == claim.resource_name
            ]
            if len(set(requests)) < len(requests):
                asked[claim] = Units(units.effective, units.effective)
    return asked
