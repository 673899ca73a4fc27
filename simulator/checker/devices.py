"""What must hold once the cluster has settled: statuses agree with the hardware and the Pods."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fakes.apiserver.storage import Storage
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import FakeGpu
from simulator.checker.terms import CLUSTER, NAMESPACED, offers, resource_name

Json = dict[str, Any]
# A pool's name and namespace.
PoolKey = tuple[str, str]


class StatusCheck:
    """Good for one pass over the cluster."""

    def __init__(self, storage: Storage, kubelets: Sequence[Kubelet]) -> None:
        self._storage = storage
        nodes = storage.tables["nodes"].records
        self._kubelets = {
            kubelet.machine.name: kubelet for kubelet in kubelets if kubelet.machine.name in nodes
        }
        self._pools = {
            (pool["metadata"]["name"], pool["metadata"].get("namespace", "")): pool
            for plural in ("gpupools", "clustergpupools")
            for pool in storage.objects(plural)
        }
        self._by_resource = {resource_name(*key): pool for key, pool in self._pools.items()}
        self._totals: Counter[PoolKey] = Counter()
        self._seats: Counter[tuple[str, PoolKey]] = Counter()
        self._listed: set[tuple[str, str]] = set()
        self._offers: tuple[str, dict[str, Counter[str]], dict[str, Counter[str]]] = ("", {}, {})

    def violations(self) -> Iterator[str]:
        for device in self._storage.objects("gpudevices"):
            yield from (f"GPUDevice {device['metadata']['name']} {text}" for text in self._device(device))
        for name, kubelet in self._kubelets.items():
            machine = kubelet.machine
            for gpu in () if machine.driver_error else machine.gpus:
                if not gpu.lost and (name, gpu.address) not in self._listed:
                    yield f"GPU {gpu.address} of {name} has no GPUDevice"
        for (node, key), seats in self._seats.items():
            if seats > self._pools[key]["spec"]["resource"].get("maxDevicesPerNode", seats):
                yield f"pool {key[0]} has {seats} GPUs on {node}, which is past its limit"
        yield from self._capacities()

    def _device(self, device: Json) -> Iterator[str]:
        status = device.get("status", {})
        node, hardware = status.get("nodeName"), status.get("hardware", {})
        if node not in self._kubelets:
            yield "belongs to no node"
            return
        address = hardware["pci"]["address"]
        self._listed.add((node, address))
        gpu = next((gpu for gpu in self._kubelets[node].machine.gpus if gpu.address == address), None)
        if gpu and not gpu.lost and (gpu.uuid, gpu.model.product) != (hardware["uuid"], hardware["product"]):
            yield f"describes {hardware['uuid']}, but the slot holds {gpu.uuid}"
        annotations = device["metadata"].get("annotations", {})
        asked = [
            p + annotations[f"{p}assignment"]
            for p in (NAMESPACED, CLUSTER)
            if annotations.get(f"{p}assignment")
        ]

        expected: Counter[str] = Counter()
        if ref := status.get("poolRef"):
            key = ref["name"], ref.get("namespace", "")
            if key not in self._pools or asked != [resource_name(*key)]:
                yield f"is a member of {ref}, but is annotated for {asked} or that pool does not exist"
                return
            resource = self._pools[key]["spec"]["resource"]
            units = _instances(gpu, hardware, resource.get("migProfile")) * resource["slicesPerUnit"]
            self._totals[key] += units
            self._seats[node, key] += 1
            if status["state"] == "Assigned":
                expected[asked[0]] = units
                if gpu is None or not _laid_out(gpu, resource.get("migProfile")):
                    yield f"is Assigned, but the GPU is not laid out as {resource}"
        offered = self._offered(node, hardware["uuid"], healthy_only=not expected)
        if offered != expected:
            yield f"is {status['state']}, which means {dict(expected)}, but the kubelet has {dict(offered)}"
        if asked and status["state"] != "Assigned":
            yield from self._excuse(status, self._by_resource.get(asked[0]))

    def _offered(self, node: str, uuid: str, *, healthy_only: bool) -> Counter[str]:
        # Devices come sorted by name, and so mostly node by node.
        if self._offers[0] != node:
            kubelet = self._kubelets[node]
            self._offers = node, offers(kubelet, healthy_only=False), offers(kubelet, healthy_only=True)
        _, listed, healthy = self._offers
        return (healthy if healthy_only else listed).get(uuid, Counter())

    def _excuse(self, status: Json, pool: Json | None) -> Iterator[str]:
        """A GPU may be held back, but only for a cause that it names and that its pool can give."""
        condition = next((c for c in status.get("conditions", ()) if c["type"] == "Assigned"), None)
        if condition is None or not condition.get("message"):
            yield "is annotated and not Assigned, and no condition says why"
            return
        spec = pool["spec"] if pool else {"resource": {}}
        groundless = {
            "AwaitingAgent": True,
            "MaxDevicesPerNode": "maxDevicesPerNode" not in spec["resource"],
            "NodeSelectorMismatch": "nodeSelector" not in spec,
            "DeviceSelectorMismatch": "deviceSelector" not in spec,
            "BackendUnavailable": spec.get("backend") == "DevicePlugin",
        }
        if groundless.get(condition["reason"]):
            yield f"is stuck: {condition['reason']}: {condition['message']}"

    def _capacities(self) -> Iterator[str]:
        used: Counter[PoolKey] = Counter()
        for kubelet in self._kubelets.values():
            for booking in kubelet.devices.bookings.values():
                for resource, _ in {(grant.resource, unit) for grant in booking.grants for unit in grant.ids}:
                    used[
                        resource.partition("/")[2], "" if resource.startswith(CLUSTER) else booking.namespace
                    ] += 1
        for key, pool in self._pools.items():
            total = self._totals[key]
            truth = {"total": total, "used": used[key], "available": max(0, total - used[key])}
            shown = pool.get("status", {}).get("capacity")
            if shown != truth:
                yield f"pool {key[0]} shows {shown}, but its hardware and Pods give {truth}"


def _instances(gpu: FakeGpu | None, last_seen: Json, profile: str | None) -> int:
    if profile is None:
        return 1
    if gpu is None:  # A card that was taken out still counts, and only its record says for how much.
        return sum(t["count"] for t in last_seen["mig"]["types"] if t["name"] == profile)
    known = gpu.model.profile(profile)
    return known.most if known else 0


def _laid_out(gpu: FakeGpu, profile: str | None) -> bool:
    if profile is None:
        return not gpu.mig_enabled
    usable = [instance.profile.name for instance in gpu.instances if instance.computes]
    return usable == [profile] * _instances(gpu, {}, profile)
