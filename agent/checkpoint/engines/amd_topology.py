"""AMD's GPUs as the kernel describes them, and the rules by which CRIU's plugin pairs old ones with new.

The plugin has the last word, and also compares NUMA nodes. These rules give the reason before anything
starts, and refuse nothing that it accepts.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from agent.checkpoint.errors import Incompatible
from agent.checkpoint.manifest import Gpu

_VRAM_PUBLIC, _VRAM_PRIVATE = 1, 2
_XGMI = 11

_EQUAL = (
    *("vendor_id", "device_id", "simd_count", "simd_per_cu", "simd_arrays_per_engine", "cu_per_simd_array"),
    *("array_count", "max_waves_per_simd", "wave_front_size", "max_slots_scratch_cu", "lds_size_in_kb"),
    *("num_sdma_engines", "num_sdma_xgmi_engines", "num_sdma_queues_per_engine", "num_cp_queues"),
    *("mem_banks_count", "io_links_count", "vram_public", "capability"),
)
_AT_LEAST = "vram_size", "num_gws", "caches_count", "fw_version", "sdma_fw_version", "xgmi_peers"
# The plugin's own variables, each of which turns one rule off.
_SWITCHES = {
    "capability": "KFD_CAPABILITY_CHECK",
    "vram_size": "KFD_VRAM_SIZE_CHECK",
    "num_gws": "KFD_NUM_GWS_CHECK",
    "caches_count": "KFD_CACHES_COUNT_CHECK",
    "fw_version": "KFD_FW_VER_CHECK",
    "sdma_fw_version": "KFD_SDMA_FW_VER_CHECK",
}


class Node(msgspec.Struct):
    id: str
    properties: dict[str, int]

    def __getitem__(self, name: str) -> int:
        return self.properties.get(name, 0)

    @property
    def gpu(self) -> Gpu:
        return Gpu(self.id, f"AMD {self['vendor_id']:04x}:{self['device_id']:04x}", self["vram_size"])


def read_nodes(folder: Path) -> list[Node]:
    found = {}
    for path in _numbered(folder):
        try:
            # A CPU's is 0.
            if gpu_id := int((path / "gpu_id").read_text()):
                found[int(path.name)] = path, gpu_id
        except PermissionError:
            # A device cgroup hides this GPU from us, and so from the plugin.
            continue
    return [_node(path, gpu_id, set(found)) for path, gpu_id in found.values()]


def _node(path: Path, gpu_id: int, visible: set[int]) -> Node:
    properties = _properties(path)
    for bank in map(_properties, _numbered(path / "mem_banks")):
        if bank.get("heap_type") in (_VRAM_PUBLIC, _VRAM_PRIVATE):
            properties["vram_size"] = bank["size_in_bytes"]
            properties["vram_public"] = int(bank["heap_type"] == _VRAM_PUBLIC)
            break
    links = map(_properties, _numbered(path / "io_links"))
    properties["xgmi_peers"] = len({k.get("node_to") for k in links if k.get("type") == _XGMI} & visible)
    return Node(f"0x{gpu_id:04x}", {name: properties.get(name, 0) for name in (*_EQUAL, *_AT_LEAST)})


def _numbered(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*"), key=lambda path: int(path.name))


def _properties(folder: Path) -> dict[str, int]:
    try:
        lines = (folder / "properties").read_text().splitlines()
    except PermissionError:
        return {}
    return {name: int(value) for name, value in map(str.split, lines)}


def require_match(saved: Sequence[Node], here: Sequence[Node]) -> None:
    if len(saved) != len(here):
        raise Incompatible(
            f"an AMD job needs as many GPUs as it could see when it was saved: {len(saved)}, not {len(here)}"
        )
    guests: dict[str, Node] = {}

    def place(old: Node, tried: set[str]) -> bool:
        """Moves those placed earlier if that makes room, as firmware may differ from GPU to GPU."""
        for new in here:
            if new.id not in tried and not any(_differences(old, new)):
                tried.add(new.id)
                if new.id not in guests or place(guests[new.id], tried):
                    guests[new.id] = old
                    return True
        return False

    for old in saved:
        if not place(old, set()):
            free = (new for new in here if new.id not in guests)
            nearest = min(free, key=lambda new: len(list(_differences(old, new))))
            reasons = "; ".join(_differences(old, nearest))
            raise Incompatible(f"no GPU is left that can replace {old.id}. On {nearest.id}, {reasons}")


def _differences(old: Node, new: Node) -> Iterator[str]:
    for name in (*_EQUAL, *_AT_LEAST):
        switch = _SWITCHES.get(name)
        if switch and os.environ.get(switch, "").lower() in ("0", "no"):
            continue
        if new[name] < old[name] or (name in _EQUAL and new[name] != old[name]):
            relation = "not" if name in _EQUAL else "below"
            yield f"{name} is {new[name]}, {relation} {old[name]}"
