"""What must hold of the Pods, and of the pools' figures, once the cluster has settled."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator

from fakes.apiserver.storage import key_of
from fakes.dra.reservation import MOST_DEVICES
from fakes.kubelet.claims import NOT_PREPARED
from fakes.kubelet.kubelet import MAX_PODS, Kubelet
from simulator.checker.terms import CLUSTER, NAMESPACED, Json, PoolKey, Snapshot


def _held(kubelet: Kubelet) -> Iterator[tuple[str, str]]:
    """The resource and the namespace of each unit in use."""
    for booking in kubelet.devices.bookings.values():
        units = {unit: grant.resource for grant in booking.grants for unit in grant.ids}
        yield from ((resource, booking.namespace) for resource in units.values())
    for holding in kubelet.dra.holdings.values():
        if not holding.abandoned:
            yield from ((resource, holding.pod.metadata.namespace) for resource in holding.units().elements())


def units_in_use(kubelets: Iterable[Kubelet]) -> Counter[PoolKey]:
    return Counter(
        PoolKey(resource.partition("/")[2], "" if resource.startswith(CLUSTER) else namespace)
        for kubelet in kubelets
        for resource, namespace in _held(kubelet)
    )


def capacity_violations(
    cluster: Snapshot, totals: Counter[PoolKey], shared: Collection[str]
) -> Iterator[str]:
    used = units_in_use(cluster.kubelets.values())
    for key, pool in cluster.pools.items():
        truth = {"total": totals[key], "used": used[key], "available": max(0, totals[key] - used[key])}
        shown = pool.get("status", {}).get("capacity")
        if key.name in shared:
            if (shown or {}).get("total", 0) < totals[key]:
                yield f"pool {key.name} shows {shown}, but its hardware here alone gives {totals[key]}"
        elif shown != truth:
            yield f"pool {key.name} shows {shown}, but its hardware and Pods give {truth}"


def class_violations(cluster: Snapshot) -> Iterator[str]:
    """Without its DeviceClass a DRA pool serves no Pod, and one that is left over keeps the name taken."""
    supported = {
        key.resource: any(
            (c["type"], c["status"]) == ("Supported", "True")
            for c in pool.get("status", {}).get("conditions", ())
        )
        for key, pool in cluster.pools.items()
        if pool["spec"]["backend"] == "DRA"
    }
    for resource, claimed in supported.items():
        if (
            claimed
            and len(cluster.by_name[resource.partition("/")[2]]) == 1
            and resource not in cluster.class_resources
        ):
            yield f"no DeviceClass serves {resource}, and its pool shows Supported"
    for resource in sorted(cluster.class_resources - supported.keys()):
        yield f"a DeviceClass serves {resource}, which is no DRA pool's"


def pod_violations(cluster: Snapshot, *, disturbed: bool, excused: Container[str] = ()) -> Iterator[str]:
    for pod in cluster.pods("Failed"):
        if key_of(pod) not in excused and not (disturbed and was_not_admitted(pod)):
            yield f"{_named(pod)} could not start: {pod['status']['message']}"
    for pod in cluster.pods("Pending"):
        if was_not_admitted(pod) and key_of(pod) not in excused and not disturbed:
            yield f"{_named(pod)} cannot start: {pod['status']['message']}"
    yield from needless_waits(cluster, cluster.unbound_pods)


def was_not_admitted(pod: Json) -> bool:
    """Under DRA such a Pod does not fail, but stays Pending."""
    return pod["status"].get("reason") in ("UnexpectedAdmissionError", NOT_PREPARED)


def needless_waits(cluster: Snapshot, unbound: list[Json]) -> Iterator[str]:
    room = _most_room(cluster) if unbound else {}
    for pod in unbound:
        for resource, units in _plain_request(pod["spec"], cluster.schedulers):
            if room.get(resource, 0) >= units:
                yield f"{_named(pod)} waits, though a node has {units} of {resource} free"


def _named(pod: Json) -> str:
    return f"Pod {key_of(pod)}"


def _plain_request(spec: Json, schedulers: Container[str]) -> Iterator[tuple[str, int]]:
    """Nothing, unless the Pod asks for units of one pool and has no other cause to wait."""
    demanding = (
        "nodeSelector" in spec or "initContainers" in spec or "nodeAffinity" in spec.get("affinity", {})
    )
    requests = [item for c in spec["containers"] for item in c["resources"].get("requests", {}).items()]
    if len(requests) == 1 and not demanding and spec["schedulerName"] in schedulers:
        yield from ((resource, int(units)) for resource, units in requests if units.isdecimal())


def _most_room(cluster: Snapshot) -> dict[str, int]:
    """By resource, on any one node that has no taints but ours."""
    room: dict[str, int] = {}
    for name, kubelet in cluster.kubelets.items():
        node = cluster.node(name)
        spec, ours = (
            node.get("spec", {}),
            node["metadata"].get("annotations", {}).get(f"{NAMESPACED}owned-taints", ""),
        )
        closed = spec.get("unschedulable") or any(
            f"{taint['key']}=" not in ours for taint in spec.get("taints", ())
        )
        if not closed and len(kubelet.devices.bookings) < MAX_PODS:
            held = Counter(resource for resource, _ in _held(kubelet))
            for resource, units in kubelet.devices.devices.items():
                room[resource] = max(room.get(resource, 0), sum(units.values()) - held[resource])
            free = Counter(
                resource for text, resource in cluster.published(name) if text not in cluster.allocated
            )
            for resource, count in free.items():
                if resource in cluster.class_resources:
                    room[resource] = max(room.get(resource, 0), min(count, MOST_DEVICES))
    return room
