"""The checker's own reading of the public names."""

from collections import Counter

from fakes.kubelet.kubelet import Kubelet

NAMESPACED = "gpu.deckhouse.io/"
CLUSTER = "cluster.gpu.deckhouse.io/"


def resource_name(name: str, namespace: str) -> str:
    return (NAMESPACED if namespace else CLUSTER) + name


def offers(kubelet: Kubelet, *, healthy_only: bool) -> dict[str, Counter[str]]:
    """For each GPU's UUID, with which a device id starts: how many units under which resource."""
    found: dict[str, Counter[str]] = {}
    for resource, units in kubelet.devices.devices.items():
        counts = Counter(
            unit.partition("_")[0] for unit, healthy in units.items() if healthy or not healthy_only
        )
        for uuid, count in counts.items():
            found.setdefault(uuid, Counter())[resource] = count
    return found
