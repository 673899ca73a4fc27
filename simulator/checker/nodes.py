"""What must hold of a node's health and its allocatable, once it has got over a fault."""

from collections.abc import Iterator

from simulator.checker.harm import Harm
from simulator.checker.terms import NAMESPACED, Json, Snapshot


def node_violations(cluster: Snapshot, harm: Harm) -> Iterator[str]:
    for name, kubelet in cluster.kubelets.items():
        shown = cluster.node(name)["status"]["allocatable"]
        for resource, units in kubelet.devices.devices.items():
            if int(shown.get(resource, 0)) != (healthy := sum(units.values())):
                yield f"{name} shows {shown.get(resource, 0)} of {resource}, and its kubelet has {healthy}"
    for device in cluster.devices():
        if "hardware" in device.get("status", {}):
            yield from (f"GPUDevice {device['metadata']['name']} {text}" for text in _health(device, harm))


def _health(device: Json, harm: Harm) -> Iterator[str]:
    status = device["status"]
    places = {damage.place for damage in harm.damage.get(status["hardware"]["uuid"], ())}
    listed = {
        (fault["instance"]["profile"], fault["instance"]["start"])
        for fault in status.get("faults", ())
        if "instance" in fault
    }
    if None in places:
        if status["state"] != "Faulted":
            yield f"is {status['state']}, but the GPU has failed and nobody has repaired it"
    elif places != listed:
        failed = sorted(filter(None, places))
        yield f"lists faults in the MIG instances {sorted(listed)}, but these have failed: {failed}"
    elif not places and (status["state"] == "Faulted" or status.get("faults")):
        yield "shows a fault, but the GPU is sound"
    if (token := device["metadata"].get("annotations", {}).get(f"{NAMESPACED}recheck")) != status.get(
        "rechecked"
    ):
        yield f"has no answer to the recheck {token}"
