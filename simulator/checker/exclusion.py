"""What must hold at every moment: a GPU is in one pool, and a unit has one holder."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fakes.apiserver.storage import Storage
from fakes.apiserver.table import decode
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import ComputeInstance, FakeGpu, Process
from simulator.checker.terms import CLUSTER, offers


class _Terms(NamedTuple):
    """The pool under which a process started. It may be deleted, or made anew, while the process runs."""

    pool_uid: str
    slices: int


class ExclusionCheck:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._terms: dict[str, dict[Process, _Terms | None]] = {}

    def violations(self, kubelet: Kubelet) -> Iterator[str]:
        node = kubelet.machine.name
        running = {gpu: [p for p in gpu.all_processes() if p.resource] for gpu in kubelet.machine.gpus}
        known = self._terms.get(node, {})
        terms = self._terms[node] = {
            p: known[p] if p in known else self._look_up(p)
            for processes in running.values()
            for p in processes
        }
        offered = offers(kubelet, healthy_only=True)
        for gpu, processes in running.items():
            resources = {*offered.get(gpu.uuid, ()), *(process.resource for process in processes)}
            pools = {t.pool_uid for process in processes if (t := terms[process])}
            if len(resources) > 1 or len(pools) > 1:
                yield f"GPU {gpu.address} of {node} is in two pools: offered or held as {sorted(resources)}"
            if processes:
                yield from _overcrowded(gpu, node, terms)
        bookings = kubelet.devices.bookings.values()
        held = Counter(
            key for b in bookings for key in {(g.resource, unit) for g in b.grants for unit in g.ids}
        )
        for resource, unit in sorted(key for key, holders in held.items() if holders > 1):
            yield f"a unit is held twice: {unit} of {resource} on {node}"

    def _look_up(self, process: Process) -> _Terms | None:
        name = process.resource.partition("/")[2]
        if process.resource.startswith(CLUSTER):
            record = self._storage.tables["clustergpupools"].records.get(name)
        else:
            record = self._storage.tables["gpupools"].records.get(f"{process.owner.partition('/')[0]}/{name}")
        if record is None:
            return None
        pool = decode(record.raw)
        return _Terms(pool["metadata"]["uid"], pool["spec"]["resource"]["slicesPerUnit"])


def _overcrowded(gpu: FakeGpu, node: str, terms: dict[Process, _Terms | None]) -> Iterator[str]:
    devices: list[FakeGpu | ComputeInstance] = [gpu, *gpu.mig_devices()]
    for device in devices:
        slices = [t.slices for process in device.processes if (t := terms.get(process))]
        if slices and len(slices) > min(slices):
            owners = sorted(process.owner for process in device.processes)
            yield f"a unit is held twice: {device.uuid} on {node} takes {min(slices)}, and runs {owners}"
