"""The checker's own reading of the public names, and of the cluster."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import decode
from fakes.kubelet.kubelet import Kubelet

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


class UnitId(NamedTuple):
    """A device id: `<GPU UUID>_<pool tag>[_m<placement>][_s<slice>]`."""

    gpu: str
    tag: str
    placement: int | None


@lru_cache(maxsize=8192)
def parse_id(text: str) -> UnitId:
    gpu, tag, part, *_ = *text.split("_"), "", ""
    return UnitId(gpu, tag, int(part[1:]) if part.startswith("m") else None)


def offers(kubelet: Kubelet, uuid: str, *, healthy: bool) -> Counter[str]:
    """A GPU's units of that health, by resource. What a plugin that has gone left behind is no offer."""
    return Counter(
        resource
        for resource in kubelet.devices.serving()
        for unit, health in kubelet.devices.devices.get(resource, {}).items()
        if health is healthy and unit.startswith(uuid)
    )


class Snapshot:
    def __init__(self, storage: Storage, kubelets: Sequence[Kubelet]) -> None:
        self.storage = storage
        self._nodes = storage.tables["nodes"].records
        self.kubelets = {k.machine.name: k for k in kubelets if k.machine.name in self._nodes}
        pools = [*storage.objects("gpupools"), *storage.objects("clustergpupools")]
        self.pools = {PoolKey.of(pool["metadata"]): pool for pool in pools}
        self.by_name: dict[str, list[PoolKey]] = {}
        for key in self.pools:
            self.by_name.setdefault(key.name, []).append(key)

    def node(self, name: str) -> Json:
        return decode(self._nodes[name].raw)

    def node_labels(self, name: str) -> dict[str, str]:
        return self._nodes[name].attributes

    def pods(self, phase: str) -> list[Json]:
        return [decode(record.raw) for record in self.storage.tables["pods"].where(f"status.phase={phase}")]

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
