"""Where the node's GPUs sit: their NUMA nodes, and their links to each other."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import pynvml

from agent.hardware import host as host_facts
from agent.hardware.host import HostFiles
from agent.hardware.interface import Locality

# One NVLink outweighs any number of PCIe neighbours.
NVLINK = 10_000
# An NVSwitch joins all of its GPUs at full speed, so their links need no counting.
NVSWITCH = NVLINK * 18
# By the nearest thing that two GPUs share. The link between two sockets counts for nothing.
PCIE = {
    pynvml.NVML_TOPOLOGY_INTERNAL: 5,
    pynvml.NVML_TOPOLOGY_SINGLE: 4,
    pynvml.NVML_TOPOLOGY_MULTIPLE: 3,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: 2,
    pynvml.NVML_TOPOLOGY_NODE: 1,
}

_SWITCH = "switch"


def read_localities(nvml: Any, host: HostFiles, cards: Mapping[str, tuple[Any, str]]) -> dict[str, Locality]:
    """`cards` has each GPU's handle and PCI address, by UUID. What cannot be read is left out."""
    numa = {uuid: host_facts.numa_node(host, address) for uuid, (_, address) in cards.items()}
    links = {uuid: _nvlinks(nvml, handle) for uuid, (handle, _) in cards.items()} if len(cards) > 1 else {}
    near: dict[str, list[tuple[str, int]]] = {uuid: [] for uuid in cards}
    # Equal entries are one object, as a simulation keeps 700,000 of them.
    entries: dict[tuple[str, int], tuple[str, int]] = {}
    for (a, (handle_a, address_a)), (b, (handle_b, address_b)) in combinations(cards.items(), 2):
        try:
            closeness = PCIE.get(nvml.nvmlDeviceGetTopologyCommonAncestor(handle_a, handle_b), 0)
        except pynvml.NVMLError:
            closeness = PCIE[pynvml.NVML_TOPOLOGY_NODE] if numa[a] is not None and numa[a] == numa[b] else 0
        if _SWITCH in links[a] and _SWITCH in links[b]:
            closeness += NVSWITCH
        else:
            closeness += NVLINK * max(links[a].get(address_b, 0), links[b].get(address_a, 0))
        if closeness:
            near[a].append(entries.setdefault((b, closeness), (b, closeness)))
            near[b].append(entries.setdefault((a, closeness), (a, closeness)))
    return {uuid: Locality(numa[uuid], tuple(near[uuid])) for uuid in cards}


def _nvlinks(nvml: Any, handle: Any) -> dict[str, int]:
    """How many working links lead to each PCI address. The first that leads to a switch ends the count."""
    ends: dict[str, int] = {}
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            if nvml.nvmlDeviceGetNvLinkState(handle, link) != pynvml.NVML_FEATURE_ENABLED:
                continue
            if _leads_to_switch(nvml, handle, link):
                ends[_SWITCH] = 1
                break
            far = nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link)
            address = f"{far.domain:04x}:{far.bus:02x}:{far.device:02x}.0"
            ends[address] = ends.get(address, 0) + 1
        except pynvml.NVMLError as error:
            # Any other error is this link's own: a card may lack its first links, and have later ones.
            if error.value in (pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_GPU_IS_LOST):
                break
    return ends


def _leads_to_switch(nvml: Any, handle: Any, link: int) -> bool:
    """A switch need not have a PCI address that NVML knows, so only this question finds it."""
    try:
        kind: int = nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link)
    except pynvml.NVMLError:
        return False
    return bool(kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH)
