"""What must hold of the devices once the cluster has settled. A GPU is left out only for a true reason."""

from collections import Counter
from collections.abc import Iterator

from simulator.checker.grounds import Slot, backend_troubles, node_troubles, objections, other_owners, selects
from simulator.checker.ids import parse_id
from simulator.checker.slices import attribute_violations
from simulator.checker.terms import NAMESPACED, Json, PoolKey, Snapshot, asked, offers


class DeviceCheck:
    """Good for one pass, after which `totals` has each pool's true size."""

    def __init__(self, cluster: Snapshot, approval: Json) -> None:
        self.totals: Counter[PoolKey] = Counter()
        self._cluster = cluster
        self._approval = approval
        self._seats: dict[str, Counter[PoolKey]] = {node: Counter() for node in cluster.kubelets}
        self._listed: set[tuple[str, str]] = set()
        self._published: dict[str, dict[str, Counter[str]]] = {}
        self._takers = [
            (key, rules["autoApproveSelector"])
            for key, pool in cluster.pools.items()
            if any(
                (rules := pool["spec"].get("deviceAssignment", {})).get("autoApproveSelector", {}).values()
            )
            and not rules.get("requireAnnotation")
            and key.namespace in ("", *approval.get("namespaces", ()))
        ]

    def violations(self) -> Iterator[str]:
        # Whether a GPU is rightly left out depends on its neighbours, so those wait for a second round.
        left_out = []
        for device in self._cluster.devices():
            name, status = device["metadata"]["name"], device.get("status", {})
            kubelet = self._cluster.kubelets.get(status.get("nodeName"))
            if kubelet is None:
                yield f"GPUDevice {name} belongs to no node"
                continue
            address = status["hardware"]["pci"]["address"]
            self._listed.add((kubelet.machine.name, address))
            slot = Slot(
                device, kubelet, next((g for g in kubelet.machine.gpus if g.address == address), None)
            )
            yield from (f"GPUDevice {name} {text}" for text in self._agreement(slot))
            if status["state"] != "Assigned" and (self._takers or asked(device)):
                left_out.append(slot)
        for slot in left_out:
            check = self._held_back if asked(slot.device) else self._not_taken
            yield from (f"GPUDevice {slot.device['metadata']['name']} {text}" for text in check(slot))
        yield from self._nodes()

    def _nodes(self) -> Iterator[str]:
        for node, kubelet in self._cluster.kubelets.items():
            for gpu in () if kubelet.machine.driver_error else kubelet.machine.gpus:
                if not gpu.lost and (node, gpu.address) not in self._listed:
                    yield f"GPU {gpu.address} of {node} has no GPUDevice"
            yield from attribute_violations(self._cluster.storage, kubelet)
            for key, seats in self._seats[node].items():
                if seats > self._spec(key)["resource"].get("maxDevicesPerNode", seats):
                    yield f"pool {key.name} has {seats} GPUs on {node}, which is past its limit"
            if len({self._spec(key)["backend"] for key in self._seats[node]}) > 1:
                yield f"{node} has pools of more than one backend"

    def _spec(self, key: PoolKey) -> Json:
        spec: Json = self._cluster.pools[key]["spec"]
        return spec

    def _agreement(self, slot: Slot) -> Iterator[str]:
        """Whether the status is true of the card, the pool and the kubelet."""
        status, gpu = slot.device["status"], slot.gpu
        uuid = status["hardware"]["uuid"]
        if gpu and not gpu.lost and (gpu.uuid, gpu.model.product) != (uuid, status["hardware"]["product"]):
            yield f"describes {uuid}, but the slot holds {gpu.uuid}"
        expected: Counter[str] = Counter()
        if "poolRef" in status:
            key = PoolKey.of(status["poolRef"])
            if key not in self._cluster.pools or asked(slot.device) != [key.resource]:
                yield f"is a member of {key.name}, which is gone or is not the pool in its annotation"
                return
            yield from (
                f"is a member of {key.name} despite {why}" for why in objections(self._cluster, slot, key)
            )
            resource = self._spec(key)["resource"]
            profile = resource.get("migProfile")
            instances = slot.profiles.get(profile, 0) if profile else 1
            self.totals[key] += instances * resource["slicesPerUnit"]
            self._seats[slot.node][key] += 1
            if status["state"] == "Assigned":
                expected[key.resource] = instances * resource["slicesPerUnit"]
                usable = gpu and (gpu.mig_enabled, [i.profile.name for i in gpu.instances if i.computes])
                if usable != ((True, [profile] * instances) if profile else (False, [])):
                    yield f"is Assigned, but the GPU is not laid out as {resource}"
        cordoned = slot.device["metadata"].get("annotations", {}).get(f"{NAMESPACED}cordoned") == "true"
        failed = {
            (f["instance"]["profile"], f["instance"]["start"])
            for f in status.get("faults", ())
            if "instance" in f
        }
        if expected and not cordoned:
            expected[key.resource] -= len(failed) * resource["slicesPerUnit"]
            hit = {(i.profile.name, i.start) for i in gpu.instances} if gpu and gpu.raised else set()
            if not failed <= hit:
                yield f"keeps the MIG instances {sorted(failed - hit)} out of use, and they had no fault"
        in_slices: Counter[str] = Counter()
        if expected and self._spec(key)["backend"] == "DRA":
            # A slice cannot mark a unit, and so leaves a cordoned one out.
            in_slices, expected = Counter() if cordoned else expected, Counter()
        for where, due, there in (
            ("the kubelet has", expected, offers(slot.kubelet, uuid, healthy=not (cordoned and expected))),
            ("its ResourceSlices have", in_slices, self._in_slices(slot.node).get(uuid, Counter())),
        ):
            if there != due:
                yield f"is {status['state']}, which means {dict(due)}, but {where} {dict(there)}"

    def _in_slices(self, node: str) -> dict[str, Counter[str]]:
        """By GPU, then by resource."""
        if node not in self._published:
            found = self._published[node] = {}
            for text, resource in self._cluster.published(node):
                found.setdefault(parse_id(text).gpu, Counter())[resource] += 1
        return self._published[node]

    def _held_back(self, slot: Slot) -> Iterator[str]:
        status, named = slot.device["status"], asked(slot.device)
        condition = next((c for c in status.get("conditions", ()) if c["type"] == "Assigned"), None)
        if condition is None or not condition.get("message"):
            yield "is annotated and not Assigned, and no condition says why"
            return
        rivals = self._cluster.by_name.get(named[0].partition("/")[2], [])
        keys = [key for key in rivals if key.resource == named[0]]
        grounds = {why for key in keys for why in self._obstacles(slot, key)}
        if len(named) > 1:
            grounds.add("ConflictingAnnotations")
        if len(rivals) > 1 or not keys:
            grounds.add("PoolNotFound")
        if slot.device["metadata"]["labels"].get(f"{NAMESPACED}ignore") == "true":
            grounds.add("Ignored")
        if "poolRef" in status:
            grounds.update(node_troubles(slot))
            grounds.update(why for key in keys for why in backend_troubles(self._cluster, slot, key))
        if condition["reason"] not in grounds:
            yield f"is held back without cause: {condition['reason']}: {condition['message']}"

    def _not_taken(self, slot: Slot) -> Iterator[str]:
        metadata = slot.device["metadata"]
        labels = self._cluster.node_labels(slot.node) | metadata["labels"]
        selector = self._approval.get("selector", {})
        approved = {"Automatic": True, "Selector": any(selector.values()) and selects(selector, labels)}
        if (
            approved.get(self._approval.get("mode", ""))
            and metadata.get("annotations", {}).get(f"{NAMESPACED}auto-assign") != "false"
        ):
            for key, wanted in self._takers:
                if (
                    selects(wanted, labels)
                    and len(self._cluster.by_name[key.name]) == 1
                    and not any(self._obstacles(slot, key))
                ):
                    yield f"was not taken by the pool {key.name}, which asks for it"
                    return

    def _obstacles(self, slot: Slot, key: PoolKey) -> Iterator[str]:
        spec, seats = self._spec(key), self._seats[slot.node]
        yield from objections(self._cluster, slot, key)
        yield from other_owners(self._cluster, slot.node)
        if seats[key] >= spec["resource"].get("maxDevicesPerNode", seats[key] + 1):
            yield "MaxDevicesPerNode"
        if any(self._spec(other)["backend"] != spec["backend"] for other in seats):
            yield "BackendConflict"
        conditions = self._cluster.pools[key].get("status", {}).get("conditions", ())
        if any(condition["reason"] == "InvalidSelector" for condition in conditions):
            yield "InvalidSelector"
        if key.namespace and self._cluster.waiting_namespaces.get(key.resource, set()) - {key.namespace}:
            yield "StrayPods"
