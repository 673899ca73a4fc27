"""What a Pod asks for, counted as Kubernetes counts it."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

from gpuplane.api import names
from gpuplane.api.core import Container, PodSpec
from gpuplane.api.pool import PoolClaim
from gpuplane.api.quantity import parse_quantity

Amounts = Callable[[Container], Iterator[tuple[str, int]]]


def effective_requests(spec: PodSpec, amounts: Amounts) -> dict[str, int]:
    """App containers and sidecars add up. An ordinary init container runs beside earlier sidecars only."""
    running: dict[str, int] = {}
    peak: dict[str, int] = {}
    for container in spec.init_containers:
        book = running if container.restart_policy == "Always" else peak
        for resource, amount in amounts(container):
            book[resource] = max(book.get(resource, 0), running.get(resource, 0) + amount)
    for container in spec.containers:
        for resource, amount in amounts(container):
            running[resource] = running.get(resource, 0) + amount
    for resource, amount in running.items():
        peak[resource] = max(peak.get(resource, 0), amount)
    return peak


def pool_requests(spec: PodSpec) -> dict[PoolClaim, int]:
    """Units by pool. A request for none is no request."""
    return _by_pool(effective_requests(spec, _pool_units))


def summed_requests(spec: PodSpec) -> dict[PoolClaim, int]:
    """As if no container could have the units of an init container that has ended."""
    sums: dict[str, int] = {}
    for container in (*spec.init_containers, *spec.containers):
        for resource, units in _pool_units(container):
            sums[resource] = sums.get(resource, 0) + units
    return _by_pool(sums)


def _by_pool(amounts: dict[str, int]) -> dict[PoolClaim, int]:
    return {
        PoolClaim(resource.partition("/")[2], resource.startswith(names.CLUSTER_PREFIX)): units
        for resource, units in amounts.items()
    }


def _pool_units(container: Container) -> Iterator[tuple[str, int]]:
    # An extended resource always has a limit, and its request is equal to it.
    for resource, quantity in (container.resources.limits or {}).items():
        if resource.startswith((names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX)) and (
            units := whole_units(quantity)
        ):
            yield resource, units


@lru_cache(maxsize=1024)
def whole_units(quantity: str | int | float) -> int:
    """A mutating webhook sees `500m` and `-1` before the API server refuses them, so round them."""
    return max(0, math.ceil(parse_quantity(quantity)))
