"""What must hold at every moment of a run with faults, beyond exclusion."""

import asyncio
from collections.abc import Iterator

from fakes.apiserver.storage import Storage, key_of
from fakes.apiserver.table import decode
from fakes.kubelet.claims import NOT_PREPARED
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import FakeGpu, Process
from simulator.checker.exclusion import occupants
from simulator.checker.harm import Harm
from simulator.checker.pods import was_not_admitted
from simulator.checker.terms import CLUSTER, asked, devices_of, parse_id, pool_tag

# An agent needs no API server to stop offering a GPU that has failed.
FAULT_SECONDS = 1.0


class ConductCheck:
    def __init__(self, storage: Storage, harm: Harm) -> None:
        self.harm = harm
        self._storage = storage
        # By node: the containers last seen there.
        self._running: dict[str, dict[Process, None]] = {}
        self._excused: set[str] = set()

    def violations(self, kubelet: Kubelet) -> Iterator[str]:
        node = kubelet.machine.name
        before = self._running.get(node, {})
        now: dict[Process, None] = {}
        for gpu in kubelet.machine.gpus:
            for process, start in occupants(gpu):
                now[process] = None
                if process not in before:
                    where = f"Pod {process.owner} started on GPU {gpu.address} of {node}"
                    yield from (f"{where}, {why}" for why in self._bad_start(kubelet, gpu, start, process))
        self._running[node] = now
        for process in before:
            if process not in now and self._was_cut_short(process.owner):
                yield f"Pod {process.owner} was running on {node}, and was ended though no fault struck it"

    def total_changed(self, pool: str, before: int, after: int) -> Iterator[str]:
        if before != after and pool not in self.harm.pools:
            yield f"the total of pool {pool} went from {before} to {after}, though its members are the same"

    def excused(self) -> set[str]:
        """The Pods that may have failed: a kubelet fails one that arrives while its units are away."""
        pods = self._storage.tables["pods"]
        unprepared = (r for r in pods.where("status.phase=Pending") if NOT_PREPARED.encode() in r.raw)
        for record in (*pods.where("status.phase=Failed"), *unprepared):
            if record.key not in self._excused:
                pod = decode(record.raw)
                upset = was_not_admitted(pod) and pod["spec"].get("nodeName") in self.harm.nodes
                if upset or record.key in self.harm.killed:
                    self._excused.add(key_of(pod))
        return self._excused

    def _bad_start(
        self, kubelet: Kubelet, gpu: FakeGpu, start: int | None, process: Process
    ) -> Iterator[str]:
        harm, now = self.harm, asyncio.get_running_loop().time()
        here = next(((i.profile.name, i.start) for i in gpu.instances if i.start == start), None)
        holding = next(
            (h for h in kubelet.dra.holdings.values() if h.pod.metadata.key == process.owner), None
        )
        # The agent has no say after that, however long an init container runs on another GPU.
        given = holding.prepared_at if holding else now
        for since, place in harm.damage.get(gpu.uuid, ()):
            # Cut in any other way, any part of the GPU may have the bad memory.
            spared = place and here and place[0] == here[0] and place != here
            if not spared and given - since > FAULT_SECONDS:
                yield f"which had been faulted for {given - since:.1f} s"
        if gpu.uuid in harm.withdrawn and not harm.hindrances:
            # A claim that a kubelet had in time is honoured, however long it then takes to prepare.
            arrived = holding.admitted_at if holding else now
            late = arrived - max(harm.withdrawn[gpu.uuid], harm.unhindered_since)
            if late > harm.withdrawal_seconds and not self._belongs(kubelet.machine.name, gpu, process):
                yield f"which had been withdrawn from {process.resource} for {late:.1f} s"

    def _belongs(self, node: str, gpu: FakeGpu, process: Process) -> bool:
        devices = (decode(record.raw) for record in devices_of(self._storage, node))
        annotated = any(
            device.get("status", {}).get("hardware", {}).get("uuid") == gpu.uuid
            and asked(device) == [process.resource]
            for device in devices
        )
        table = self._storage.tables[
            "clustergpupools" if process.resource.startswith(CLUSTER) else "gpupools"
        ]
        pools = table.where(f"metadata.name={process.resource.partition('/')[2]}")
        tag = parse_id(process.ids[0]).tag
        return annotated and any(pool_tag(decode(pool.raw)).startswith(tag) for pool in pools)

    def _was_cut_short(self, key: str) -> bool:
        if key in self.harm.killed:
            return False
        record = self._storage.tables["pods"].records.get(key)
        if record is None:
            return True
        pod = decode(record.raw)
        # A restarted kubelet fails a Pod that is still in its init containers.
        failed = pod["status"]["phase"] == "Failed" and "initContainers" not in pod["spec"]
        return failed or "deletionTimestamp" in pod["metadata"]
