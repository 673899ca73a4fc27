"""A fake kube-scheduler. It honours resources, node selectors, required node affinity, taints and DRA.

Of preferences it knows one: a Pod with a preferred Pod affinity goes to the fullest node that fits,
and any other to the emptiest.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, islice
from typing import Any

import msgspec

from fakes.dra.inventory import Inventory
from fakes.dra.kinds import DeviceKey
from fakes.dra.reservation import MOST_DEVICES, Reservation, first_fit
from gpuplane.api.core import NODE, POD, Container, Node, Pod, PodSpec, Toleration
from gpuplane.api.pod_requests import effective_requests
from gpuplane.api.quantity import parse_quantity
from gpuplane.api.selectors import LabelSelector, Requirement
from gpuplane.kube.client import Client
from gpuplane.kube.errors import Conflict, NotFound
from gpuplane.kube.informer import Informer
from gpuplane.kube.queue import WorkQueue
from gpuplane.tasks import TaskScope

# Like the real one, it stops looking once it has enough nodes to choose from.
ENOUGH_NODES = 32
WORKERS = 16
USER = "system:kube-scheduler"
DEFAULT_NAME = "default-scheduler"


class _Spec(PodSpec, frozen=True):
    scheduler_name: str = DEFAULT_NAME
    node_selector: dict[str, str] | None = None
    tolerations: tuple[Toleration, ...] = ()
    affinity: dict[str, Any] | None = None


class _Pod(Pod, frozen=True):
    spec: _Spec = _Spec()


@dataclass(slots=True)
class _Host:
    node: Node | None = None
    # Allocatable less what is requested, in thousandths.
    free: Counter[str] = field(default_factory=Counter)
    # By resource, for those that DRA serves here: the free devices.
    devices: dict[str, list[DeviceKey]] = field(default_factory=dict)

    def room(self, resource: str) -> int:
        return 1000 * len(self.devices[resource]) if resource in self.devices else self.free[resource]


@dataclass(slots=True)
class _Claim:
    pod: _Pod
    requests: dict[str, int]
    arrival: int
    host: str = ""
    told_unschedulable: bool = False
    reservation: Reservation | None = None
    tried_to_bind: bool = False

    @property
    def scarcest(self) -> str:
        """The resource by which nodes are looked up for it."""
        return next((resource for resource in self.requests if "/" in resource), "pods")


class Scheduler:
    def __init__(self, client: Client, *, has_profile: Callable[[str], bool] = lambda _: False) -> None:
        """`has_profile` says which names it answers to besides the default. They share one cache."""
        self._client = client
        self._has_profile = has_profile
        self._inventory = Inventory(client, on_change=self._on_devices)
        self._hosts: dict[str, _Host] = {}
        self._claims: dict[str, _Claim] = {}
        # Both by resource: the nodes with some free, and the Pods that found no room, by size.
        self._roomy: dict[str, dict[str, _Host]] = {}
        self._waiting: dict[str, dict[int, dict[str, _Claim]]] = {}
        self._arrivals = count()
        self._queue: WorkQueue[str] = WorkQueue("scheduler", self._schedule)

    async def run(self) -> None:
        nodes, pods = Informer(self._client, NODE), Informer(self._client, POD.view(_Pod))
        nodes.on_change(self._on_node)
        pods.on_change(self._on_pod)
        async with TaskScope() as scope:
            scope.spawn(nodes.run())
            scope.spawn(pods.run())
            scope.spawn(self._inventory.run())
            await nodes.wait_synced()
            await pods.wait_synced()
            await self._queue.run(WORKERS)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) is None:
            return
        name = node.metadata.name
        self._hosts.setdefault(name, _Host()).node = new
        for seen, sign in ((old, -1), (new, 1)):
            if seen:
                self._adjust(name, {r: _milli(q) for r, q in seen.status.allocatable.items()}, sign)
        self._on_devices(name)

    def _on_devices(self, name: str) -> None:
        self._count_devices(name)
        self._fill(name)

    def _count_devices(self, name: str) -> None:
        host, free = self._hosts.setdefault(name, _Host()), self._inventory.free(name)
        if free or host.devices:
            # A Node that lists a resource, even as 0, is left to its device plugin.
            listed = host.node.status.allocatable if host.node else {}
            before, host.devices = (
                host.devices,
                {r: devices for r, devices in free.items() if r not in listed},
            )
            self._adjust(
                name, {r: 0 for r in before | host.devices if before.get(r) != host.devices.get(r)}, 1
            )

    def _on_pod(self, old: _Pod | None, new: _Pod | None) -> None:
        if old and (new is None or new.metadata.uid != old.metadata.uid or new.status.finished):
            self._drop(old.metadata.uid)
        if new is None or new.status.finished:
            return
        uid = new.metadata.uid
        if uid not in self._claims:
            self._claims[uid] = _Claim(
                new, {**effective_requests(new.spec, _requests), "pods": 1000}, next(self._arrivals)
            )
            profile = new.spec.scheduler_name
            if not new.spec.node_name and (profile == DEFAULT_NAME or self._has_profile(profile)):
                self._queue.add(uid)
        claim = self._claims[uid]
        claim.pod = new
        if new.spec.node_name and new.spec.node_name != claim.host:
            self._place(claim, new.spec.node_name)

    def _drop(self, uid: str) -> None:
        if claim := self._claims.pop(uid, None):
            host = claim.host
            self._place(claim, "")
            if host:
                self._fill(host)

    def _place(self, claim: _Claim, host: str) -> None:
        self._line(claim).pop(claim.pod.metadata.uid, None)
        if claim.host:
            self._adjust(claim.host, claim.requests, 1)
        if claim.reservation:
            claim.reservation.release()
            claim.reservation = None
            self._count_devices(claim.host)
        claim.host, claim.tried_to_bind = host, False
        if not host:
            return
        self._adjust(host, claim.requests, -1)
        free = self._hosts[host].devices
        if free and not claim.pod.spec.node_name and (picks := first_fit(claim.pod, free)):
            claim.reservation = Reservation(self._client, self._inventory, claim.pod, host, picks)
            self._count_devices(host)

    def _adjust(self, name: str, amounts: dict[str, int], sign: int) -> None:
        host = self._hosts.setdefault(name, _Host())
        for resource, amount in amounts.items():
            host.free[resource] += sign * amount
            roomy = self._roomy.setdefault(resource, {})
            # A node that was just used goes to the back, so that the next search starts elsewhere.
            roomy.pop(name, None)
            if host.room(resource) > 0:
                roomy[name] = host

    def _fill(self, name: str) -> None:
        """Give a node that has changed to the waiting Pods that now fit it."""
        host = self._hosts[name]
        for resource in [resource for resource in host.free if resource in self._waiting]:
            while host.free["pods"] > 0:
                lines = [
                    line for size, line in self._waiting[resource].items() if size <= host.room(resource)
                ]
                firsts = (
                    next((claim for claim in line.values() if not _misfit(claim, host)), None)
                    for line in lines
                )
                claim = min(filter(None, firsts), key=lambda claim: claim.arrival, default=None)
                if claim is None:
                    break
                self._place(claim, name)
                self._queue.add(claim.pod.metadata.uid)

    def _line(self, claim: _Claim) -> dict[str, _Claim]:
        by_size = self._waiting.setdefault(claim.scarcest, {})
        # A plain dict gets slow to start iterating once many of its first entries have been removed.
        return by_size.setdefault(claim.requests[claim.scarcest], OrderedDict())

    async def _schedule(self, uid: str) -> None:
        claim = self._claims.get(uid)
        if claim is None or claim.pod.spec.node_name:
            return
        if claim.tried_to_bind and claim.reservation and claim.reservation.outdated:
            await self._start_over(claim, claim.reservation)
            return
        if not claim.host and (host := self._best_host(claim)):
            self._place(claim, host)
        if claim.host:
            await self._bind(claim)
        else:
            await self._hold(claim)

    async def _start_over(self, claim: _Claim, reservation: Reservation) -> None:
        """Its devices were withdrawn between two attempts. The first may have landed with its answer lost."""
        metadata, host = claim.pod.metadata, claim.host
        pod = await self._client.find(POD, metadata.name, metadata.namespace)
        if pod and not pod.spec.node_name:
            await reservation.discard()
            self._place(claim, "")
            self._fill(host)
            self._queue.add(metadata.uid)

    def _best_host(self, claim: _Claim) -> str:
        resource = claim.scarcest
        roomy = self._roomy.get(resource, {})
        pack = "podAffinity" in (claim.pod.spec.affinity or ())
        names = reversed(roomy) if pack else iter(roomy)
        fitting = islice((name for name in names if not _misfit(claim, roomy[name])), ENOUGH_NODES)
        return (min if pack else max)(fitting, key=lambda name: roomy[name].room(resource), default="")

    def _why_unschedulable(self, claim: _Claim) -> str:
        resource, amount = claim.scarcest, claim.requests[claim.scarcest]
        for host in self._roomy.get(resource, {}).values():
            if host.room(resource) >= amount:
                return f"the nodes with free {resource} {_misfit(claim, host)}"
        return f"no node has {amount // 1000} of {resource} free"

    async def _bind(self, claim: _Claim) -> None:
        metadata, host, claim.tried_to_bind = claim.pod.metadata, claim.host, True
        if claim.reservation:
            await claim.reservation.record()
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": metadata.name, "uid": metadata.uid},
            "target": {"kind": "Node", "name": host},
        }
        await self._client.post(POD, metadata, "binding", binding)

    async def _hold(self, claim: _Claim) -> None:
        metadata = claim.pod.metadata
        self._line(claim)[metadata.uid] = claim
        if not claim.told_unschedulable:
            condition = {
                "type": "PodScheduled",
                "status": "False",
                "reason": "Unschedulable",
                "message": self._why_unschedulable(claim),
            }
            with suppress(Conflict, NotFound):  # The Pod has moved on. After any other error we try again.
                patch = {"status": {"conditions": [condition]}}
                await self._client.patch_unchanged(POD, metadata, patch, subresource="status")
            claim.told_unschedulable = True


@lru_cache(maxsize=1024)
def _milli(quantity: str | int | float) -> int:
    return math.ceil(parse_quantity(quantity) * 1000)


def _requests(container: Container) -> Iterator[tuple[str, int]]:
    amounts = (
        (resource, _milli(quantity)) for resource, quantity in (container.resources.requests or {}).items()
    )
    return (entry for entry in amounts if entry[1])


def _misfit(claim: _Claim, host: _Host) -> str:
    """What keeps the Pod off this node, or "" if it fits."""
    node, spec = host.node, claim.pod.spec
    for resource, amount in claim.requests.items():
        if host.room(resource) < amount:
            return "are at their limit of Pods" if resource == "pods" else f"have too little {resource} free"
    if host.devices and first_fit(claim.pod, host.devices) is None:
        return f"cannot give each of its containers devices of its own, {MOST_DEVICES} at most"
    if node is None or node.spec.unschedulable:
        return "are cordoned"
    labels = node.metadata.labels
    if not ((spec.node_selector or {}).items() <= labels.items() and _affinity_allows(spec, labels)):
        return "do not match its node selector or affinity"
    for taint in node.spec.taints:
        if taint.effect != "PreferNoSchedule" and not any(t.tolerates(taint) for t in spec.tolerations):
            return f"have the taint {taint.key}"
    return ""


def _affinity_allows(spec: _Spec, labels: dict[str, str]) -> bool:
    required = (
        (spec.affinity or {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    )
    if not required:
        return True
    terms = (
        msgspec.convert(term.get("matchExpressions", ()), tuple[Requirement, ...])
        for term in required["nodeSelectorTerms"]
    )
    return any(term and LabelSelector(match_expressions=term).matches(labels) for term in terms)
