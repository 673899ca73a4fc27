"""What must hold at every moment: a GPU has one pool, a unit one holder, and a node one backend."""

from collections import Counter
from collections.abc import Iterable, Iterator

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import decode
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import FakeGpu, Process
from simulator.checker.ids import parse_id
from simulator.checker.shares import share_violations
from simulator.checker.slices import allocatable
from simulator.checker.terms import CLUSTER, NAMESPACED, Json, PoolKey, pool_tag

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
        backends: set[str] = set()
        for resource, units in kubelet.devices.devices.items():
            for unit in (parse_id(text) for text, healthy in units.items() if healthy):
                claims.setdefault(unit.gpu, set()).add((resource, unit.tag))
                self._learn(resource, unit.tag)
                if resource.startswith((NAMESPACED, CLUSTER)):
                    backends.add(unit.backend)
        for unit in map(parse_id, allocatable(self._storage, node)):
            self._learn(NAMESPACED + unit.pool, unit.tag)
            self._learn(CLUSTER + unit.pool, unit.tag)
            pool = self._pools.get(unit.tag)
            resource = PoolKey.of(pool["metadata"]).resource if pool else unit.pool
            claims.setdefault(unit.gpu, set()).add((resource, unit.tag))
            backends.add(unit.backend)
        occupied: dict[Process, list[Place]] = {}
        for gpu in kubelet.machine.gpus:
            for process, placement in occupants(gpu):
                occupied.setdefault(process, []).append((gpu.uuid, placement))
                unit = parse_id(process.ids[0])
                claims.setdefault(gpu.uuid, set()).add((process.resource, unit.tag))
                backends.add(unit.backend)
            if len(claims.get(gpu.uuid, ())) > 1:
                resources = sorted(resource for resource, _ in claims[gpu.uuid])
                yield f"GPU {gpu.address} of {node} is in two pools: offered or held as {resources}"
        yield from (f"{text} on {node}" for text in self._holdings(occupied))
        if len(backends) > 1:
            yield f"{node} offers or runs more than one backend: {' and '.join(sorted(backends))}"
        if "HAMi" in backends:
            shares = share_violations(kubelet.machine, self._hami_slices(occupied))
            yield from (f"{text}, on {node}" for text in shares)

    def _hami_slices(self, processes: Iterable[Process]) -> dict[Process, int]:
        units = ((process, parse_id(process.ids[0])) for process in processes)
        return {
            process: self._pools[unit.tag]["spec"]["resource"]["slicesPerUnit"]
            for process, unit in units
            if unit.backend == "HAMi" and unit.placement is None and unit.tag in self._pools
        }

    def _holdings(self, occupied: dict[Process, list[Place]]) -> Iterator[str]:
        """Judged by where containers really run, and not by what the kubelet believes it gave them."""
        load: Counter[Place] = Counter()
        room: dict[Place, int] = {}
        holders: Counter[str] = Counter()
        for process, places in occupied.items():
            units = [parse_id(text) for text in process.ids]
            pool = self._pools.get(units[0].tag)
            if pool is None:
                continue
            if units[0].backend != pool["spec"]["backend"]:
                yield f"Pod {process.owner} runs under {units[0].backend}, which is not its pool's backend"
            holders.update(process.ids)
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
        yield from (f"a unit is held twice: {text} has {n} holders" for text, n in holders.items() if n > 1)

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
