"""The checker's own reading of the public names, and of the cluster."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import Record, decode
from fakes.dra.kinds import CLAIM
from fakes.kubelet.kubelet import Kubelet
from simulator.checker.ids import parse_id as parse_id
from simulator.checker.slices import published

Json = dict[str, Any]

NAMESPACED = "gpu.deckhouse.io/"
CLUSTER = "cluster.gpu.deckhouse.io/"


class PoolKey(NamedTuple):
    name: str
    namespace: str

    @classmethod
    def of(cls, named: Json) -> "PoolKey":
        """From an object's metadata, or a `poolRef`."""
        return cls(named["name"], named.get("namespace", ""))

    @property
    def resource(self) -> str:
        return (NAMESPACED if self.namespace else CLUSTER) + self.name


def pool_tag(pool: Json) -> str:
    """A device id holds the start of this."""
    return hashlib.sha256(pool["metadata"]["uid"].encode()).hexdigest()


def asked(device: Json) -> list[str]:
    """The resources of the pools that its annotations name."""
    annotations = device["metadata"].get("annotations", {})
    return [
        prefix + name for prefix in (NAMESPACED, CLUSTER) if (name := annotations.get(f"{prefix}assignment"))
    ]


def devices_of(storage: Storage, node: str) -> list[Record]:
    return storage.tables["gpudevices"].where(f"status.nodeName={node}")


def offers(kubelet: Kubelet, uuid: str, *, healthy: bool) -> Counter[str]:
    """A GPU's units of that health, by resource. What a plugin that has gone left behind is no offer."""
    return Counter(
        resource
        for resource in kubelet.devices.serving()
        for unit, health in kubelet.devices.devices.get(resource, {}).items()
        if health is healthy and unit.startswith(uuid)
    )


class Snapshot:
    def __init__(self, storage: Storage, kubelets: Iterable[Kubelet]) -> None:
        self.storage = storage
        self._nodes = storage.tables["nodes"].records
        self.kubelets = self._registered(kubelets)
        self._whole = True
        pools = [*storage.objects("gpupools"), *storage.objects("clustergpupools")]
        self.pools = {PoolKey.of(pool["metadata"]): pool for pool in pools}
        self.by_name: dict[str, list[PoolKey]] = {}
        for key in self.pools:
            self.by_name.setdefault(key.name, []).append(key)

    def only(self, kubelets: Iterable[Kubelet]) -> "Snapshot":
        """The same moment, with just these nodes and their devices."""
        part = copy(self)
        part.kubelets, part._whole = self._registered(kubelets), False
        return part

    def _registered(self, kubelets: Iterable[Kubelet]) -> dict[str, Kubelet]:
        return {k.machine.name: k for k in kubelets if k.machine.name in self._nodes}

    def devices(self) -> Iterator[Json]:
        if self._whole:
            return self.storage.objects("gpudevices")
        return (decode(record.raw) for node in self.kubelets for record in devices_of(self.storage, node))

    def node(self, name: str) -> Json:
        return decode(self._nodes[name].raw)

    def node_labels(self, name: str) -> dict[str, str]:
        return self._nodes[name].attributes

    def pods(self, phase: str) -> list[Json]:
        return [decode(record.raw) for record in self.storage.tables["pods"].where(f"status.phase={phase}")]

    def published(self, node: str) -> Iterator[tuple[str, str]]:
        """The id and the resource of each unit in its ResourceSlices. A pool that is gone has only a name."""
        for text in published(self.storage, node):
            unit = parse_id(text)
            keys = (
                k for k in self.by_name.get(unit.pool, ()) if pool_tag(self.pools[k]).startswith(unit.tag)
            )
            yield text, next((key.resource for key in keys), unit.pool)

    @cached_property
    def allocated(self) -> set[str]:
        """The ids that ResourceClaims hold."""
        claims = (
            CLAIM.decode(record.raw) for record in self.storage.tables["resourceclaims"].records.values()
        )
        return {f"{device.pool}/{device.device}" for claim in claims for device in claim.devices}

    @cached_property
    def class_resources(self) -> set[str]:
        """Those of pools' names that a DeviceClass serves."""
        served = (c["spec"].get("extendedResourceName", "") for c in self.storage.objects("deviceclasses"))
        return {resource for resource in served if resource.startswith((NAMESPACED, CLUSTER))}

    @cached_property
    def schedulers(self) -> set[str]:
        """The names that some scheduler answers to."""
        named = (pool["spec"].get("scheduling", {}).get("schedulerName") for pool in self.pools.values())
        return {"default-scheduler", *filter(None, named)}

    @cached_property
    def unbound_pods(self) -> list[Json]:
        return [pod for pod in self.pods("Pending") if "nodeName" not in pod["spec"]]

    @cached_property
    def waiting_namespaces(self) -> dict[str, set[str]]:
        """By resource: the namespaces with a Pod that waits for it."""
        found: dict[str, set[str]] = {}
        for pod in self.unbound_pods:
            for container in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())):
                for resource in container["resources"].get("limits", ()):
                    found.setdefault(resource, set()).add(pod["metadata"]["namespace"])
        return found
