"""What must hold at every moment: a GPU is in one pool, and a unit has one holder."""

from collections import Counter
from collections.abc import Iterator

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import decode
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import FakeGpu, Process
from simulator.checker.terms import CLUSTER, Json, parse_id, pool_tag

# A whole card, or the MIG instance at a placement.
Place = tuple[str, int | None]


class ExclusionCheck:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # By tag, and kept: a pool may be deleted, or made anew, while its Pods run.
        self._pools: dict[str, Json] = {}

    def violations(self, kubelet: Kubelet) -> Iterator[str]:
        node = kubelet.machine.name
        claims: dict[str, set[tuple[str, str]]] = {}
        for resource, units in kubelet.devices.devices.items():
            for unit in (parse_id(text) for text, healthy in units.items() if healthy):
                claims.setdefault(unit.gpu, set()).add((resource, unit.tag))
                self._learn(resource, unit.tag)
        occupied: dict[Process, list[Place]] = {}
        for gpu in kubelet.machine.gpus:
            for process, placement in occupants(gpu):
                occupied.setdefault(process, []).append((gpu.uuid, placement))
                claims.setdefault(gpu.uuid, set()).add((process.resource, parse_id(process.ids[0]).tag))
            if len(claims.get(gpu.uuid, ())) > 1:
                resources = sorted(resource for resource, _ in claims[gpu.uuid])
                yield f"GPU {gpu.address} of {node} is in two pools: offered or held as {resources}"
        yield from (f"{text} on {node}" for text in self._holdings(occupied))

    def _holdings(self, occupied: dict[Process, list[Place]]) -> Iterator[str]:
        """Judged by where containers really run, and not by what the kubelet believes it gave them."""
        load: Counter[Place] = Counter()
        room: dict[Place, int] = {}
        for process, places in occupied.items():
            units = [parse_id(text) for text in process.ids]
            pool = self._pools.get(units[0].tag)
            if pool is None:
                continue
            granted = Counter((unit.gpu, unit.placement) for unit in units)
            if granted.keys() != set(places):
                yield f"Pod {process.owner} runs on other devices than the {len(units)} that it was granted"
            for place in places:
                load[place] += granted[place] or 1
                room[place] = pool["spec"]["resource"]["slicesPerUnit"]
            if pool["metadata"].get("namespace") not in (None, process.owner.partition("/")[0]):
                yield f"Pod {process.owner} runs on another namespace's GPUPool {pool['metadata']['name']}"
        for place, held in load.items():
            if held > room[place]:
                yield f"a unit is held twice: {place[0]} has {held} holders and room for {room[place]}"

    def _learn(self, resource: str, tag: str) -> None:
        if tag in self._pools:
            return
        table = self._storage.tables["clustergpupools" if resource.startswith(CLUSTER) else "gpupools"]
        for pool in (
            decode(record.raw) for record in table.where(f"metadata.name={resource.partition('/')[2]}")
        ):
            if pool_tag(pool).startswith(tag):
                self._pools[tag] = pool


def occupants(gpu: FakeGpu) -> Iterator[tuple[Process, int | None]]:
    yield from ((process, None) for process in gpu.processes if process.ids)
    for device in gpu.mig_devices():
        yield from ((process, device.parent.start) for process in device.processes if process.ids)
