"""The true reasons for which a GPU may be kept out of a pool, or not be offered."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import FakeGpu
from simulator.checker.ids import parse_id
from simulator.checker.terms import NAMESPACED, Json, PoolKey, Snapshot


class Slot(NamedTuple):
    """A GPUDevice, with what is really there."""

    device: Json
    kubelet: Kubelet
    gpu: FakeGpu | None

    @property
    def node(self) -> str:
        return self.kubelet.machine.name

    @property
    def profiles(self) -> dict[str, int]:
        if self.gpu is None:  # A card that was taken out still counts, and only its record says for how much.
            return {t["name"]: t["count"] for t in self.device["status"]["hardware"]["mig"]["types"]}
        return {profile.name: profile.most for profile in self.gpu.model.profiles}


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    def holds(key: str, operator: str, values: list[str]) -> bool:
        found = labels.get(key) in values if operator in ("In", "NotIn") else key in labels
        return found == (operator in ("In", "Exists"))

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        holds(r["key"], r["operator"], r.get("values", [])) for r in selector.get("matchExpressions", ())
    )


def objections(cluster: Snapshot, slot: Slot, key: PoolKey) -> Iterator[str]:
    """Why this GPU cannot be a member of this pool, whatever the node's other GPUs do."""
    spec, labels = cluster.pools[key]["spec"], cluster.node_labels(slot.node)
    if labels.get(f"{NAMESPACED}enabled") == "false":
        yield "NodeDisabled"
    if slot.device["metadata"].get("labels", {}).get(f"{NAMESPACED}ignore") == "true":
        yield "Ignored"
    if "nodeSelector" in spec and not selects(spec["nodeSelector"], labels):
        yield "NodeSelectorMismatch"
    if "migProfile" in spec["resource"] and spec["resource"]["migProfile"] not in slot.profiles:
        yield "ProfileNotSupported"
    if selector := spec.get("deviceSelector"):
        included, excluded = (list(_matches(selector.get(side, {}), slot)) for side in ("include", "exclude"))
        if not all(included) or any(excluded):
            yield "DeviceSelectorMismatch"


def _matches(rules: Json, slot: Slot) -> Iterator[bool]:
    # The record's product and UUID are checked against the card elsewhere.
    hardware = slot.device["status"]["hardware"]
    has = {
        "inventoryIDs": {f"{slot.node}-{hardware['pci']['address']}"},
        "products": {hardware["product"]},
        "pciVendors": {"10de"},
        "pciDevices": {f"{slot.gpu.model.pci_device:04x}" if slot.gpu else hardware["pci"]["device"]},
        "migProfiles": set(slot.profiles),
    }
    for field, wanted in rules.items():
        if field == "migCapable":
            yield wanted == bool(slot.profiles)
        elif wanted:
            yield not has[field].isdisjoint(
                value.lower() if field.startswith("pci") else value for value in wanted
            )


def other_owners(cluster: Snapshot, node: str) -> Iterator[str]:
    labels = cluster.node_labels(node)
    if "nvidia.com/mig.config" in labels and labels.get("nvidia.com/gpu.deploy.mig-manager") != "false":
        yield "ForeignMigManager"
    if labels.get("nvidia.com/gpu.deploy.device-plugin", "false") != "false" or any(
        r.startswith("nvidia.com/") and n != "0"
        for r, n in cluster.node(node)["status"]["allocatable"].items()
    ):
        yield "ForeignDevicePlugin"


def node_troubles(slot: Slot) -> Iterator[str]:
    """Why the agent could not offer a member."""
    machine, devices, gpu = slot.kubelet.machine, slot.kubelet.devices, slot.gpu
    if machine.driver_error:
        yield from ("DriverMissing", "DriverNotLoaded", "DriverVersionMismatch", "NoPermission")
    if not machine.toolkit_installed:
        yield "ToolkitMissing"
    if not machine.mig_privilege:
        yield "NoPermission"
    if not devices.answering:
        yield "KubeletUnavailable"
    if not machine.clients:
        yield from ("DriverReleased", "DriverUpgrade")
    if gpu and gpu.raised:
        yield from ("XID", "DoubleBitECC", "GPULost")
    if gpu is None or gpu.lost:
        yield from ("Absent", "GPULost")
        return
    if gpu.uncorrected_errors:
        yield "DoubleBitECC"
    if gpu.remap_failed:
        yield "RowRemapFailure"
    if gpu.recovery_action:
        yield "RebootRequired"
    if gpu.recovery_action or not gpu.resettable:
        yield "ResetRequired"
    if gpu.all_processes():
        yield "InUse"
    uuids = (gpu.uuid, *(device.uuid for device in gpu.mig_devices()))
    if any(parse_id(unit).gpu.startswith(uuids) for unit in _held(slot.kubelet)):
        yield "Draining"


def backend_troubles(cluster: Snapshot, slot: Slot, key: PoolKey) -> Iterator[str]:
    """Why the agent could not offer a member through this pool's backend."""
    spec = cluster.pools[key]["spec"]
    if any(parse_id(unit).backend != spec["backend"] for unit in _held(slot.kubelet)):
        yield "BackendConflict"
    if spec["backend"] == "DRA" and cluster.storage.unserved:
        yield "DRAUnavailable"
    if spec["backend"] == "DRA" and slot.kubelet.devices.manages(key.resource):
        yield "StaleDevicePlugin"
    if spec["backend"] == "HAMi":
        if "migProfile" not in spec["resource"]:
            if not slot.kubelet.machine.hami_files.has_library:
                yield "HAMiLibraryMissing"
        elif spec["resource"]["slicesPerUnit"] > 1:
            yield "SlicedMigUnsupported"


def _held(kubelet: Kubelet) -> Iterator[str]:
    """The ids that its Pods have, under any backend."""
    for booking in kubelet.devices.bookings.values():
        yield from (unit for grant in booking.grants for unit in grant.ids)
    for holding in kubelet.dra.holdings.values():
        yield from holding.allocated
