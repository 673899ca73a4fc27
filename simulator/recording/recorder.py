"""Takes in the changes of a run, on virtual time or in a real cluster, and completes its report."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping

from fakes.apiserver.storage import Storage
from fakes.nvml.machine import Machine
from gpuplane.api import names
from gpuplane.api.core import Pod
from gpuplane.api.pool import Pool
from simulator.history import Curve, History, PoolHistory
from simulator.recording.gpus import Spells, fleet_map
from simulator.recording.queueing import Stays, area, queue_changes, queue_wait, use_changes
from simulator.recording.series import POINTS, Series, running_sum
from simulator.report import Report
from simulator.scenario.plan import Plan

# The pools' curves share this many points, so that the page stays small however many there are.
POOL_POINTS = 60_000
FEWEST_POINTS = 24


class Recorder:
    """It only listens: it sends no request, and draws no random number."""

    def __init__(self, plan: Plan, *, origin: float) -> None:
        """`origin` is the loop's time at which the run began."""
        self._plan = plan
        self._origin = origin
        self._time = asyncio.get_running_loop().time
        self._machines: dict[str, Machine] = {}
        self._phases: list[tuple[float, str]] = []
        self._work_ended: float | None = None
        self._stays = Stays()
        self._total_changes: dict[str, list[tuple[float, int]]] = {}
        self._discovered, self._assigned = Series(), Series()
        self._busy, self._faulted = Spells(), Spells()

    def now(self) -> float:
        return self._time() - self._origin

    def enter(self, phase: str) -> None:
        self._phases.append((round(self.now(), 3), phase))

    def end_work(self) -> None:
        """What follows is the simulator's own idle time, which would only dilute the use of pools."""
        self._work_ended = self.now()

    def add_machine(self, machine: Machine) -> None:
        self._machines[machine.name] = machine

    def count_gpus(self, *, discovered: int, assigned: int) -> None:
        now = self.now()
        self._discovered.add(now, discovered)
        self._assigned.add(now, assigned)

    def set_faulted(self, device: str, faulted: bool) -> None:
        self._faulted.set(device, faulted, self.now())
        self._faulted.take_count(self.now())

    def on_pool(self, old: Pool | None, new: Pool | None) -> None:
        change = (new.status.capacity.total if new else 0) - (old.status.capacity.total if old else 0)
        if change and (pool := new or old):
            self._total_changes.setdefault(pool.metadata.name, []).append((self.now(), change))

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        now = self.now()
        if self._stays.note(old, new, now):
            for pod in (
                (old, new) if old and new and old.spec.node_name != new.spec.node_name else (new or old,)
            ):
                if pod and (machine := self._machines.get(pod.spec.node_name)):
                    self._look_at(machine, now)

    def add_figures(self, report: Report, *, first_tries: Mapping[str, float]) -> None:
        """`first_tries` has the loop's time of each Pod's first submission, by namespace/name."""
        now, by_pool = self.now(), self._stays.by_pool()
        self._stays.backdate({key: time - self._origin for key, time in first_tries.items()})
        report.queue_wait = queue_wait(self._stays.all, now)
        report.peak_gpus_in_use = self._busy.peak
        period = self._workload()
        for name, pool in report.pools.items():
            stays = by_pool.get(name, [])
            pool.queue_wait = queue_wait(stays, now)
            if period and (room := area(self._total_changes.get(name, ()), *period)) > 0:
                pool.utilisation = round(area(use_changes(stays, name), *period) / room, 4)

    def history(self, storage: Storage, api: dict[str, dict[str, Curve]]) -> History:
        """After `add_figures`."""
        period = self._workload()
        busy = {}
        if period and (length := period[1] - period[0]) > 0:
            busy = {device: seconds / length for device, seconds in self._busy.seconds(period[1]).items()}
        counts = {
            "discovered": self._discovered,
            "assigned": self._assigned,
            "faulted": self._faulted.count,
            "busy": self._busy.count,
        }
        return History(
            description=self._plan.document.scenario.description,
            notes=self._plan.notes,
            phases=self._phases,
            workload=period,
            gpus={name: series.curve() for name, series in counts.items()},
            queue=running_sum(queue_changes(self._stays.all)),
            pools=dict(self._pool_histories(pool.ref.name for pool in self._plan.pools)),
            fleet=fleet_map(
                self._plan, storage, busy_share=busy, faulted_seconds=self._faulted.seconds(self.now())
            ),
            api=api,
        )

    def _look_at(self, machine: Machine, now: float) -> None:
        for gpu in machine.gpus:
            busy = bool(gpu.processes or (gpu.instances and gpu.all_processes()))
            self._busy.set(names.device_name(machine.name, gpu.address), busy, now)
        self._busy.take_count(now)

    def _workload(self) -> tuple[float, float] | None:
        if not (stays := self._stays.all):
            return None
        # Once the last Pod has ended, the wait for the cluster to settle would only dilute the use of pools.
        last = max(math.inf if stay.ended is None else stay.ended for stay in stays)
        return min(stay.submitted for stay in stays), min(last, self._work_ended or self.now())

    def _pool_histories(self, pools: Iterable[str]) -> Iterator[tuple[str, PoolHistory]]:
        by_pool = self._stays.by_pool()
        most = max(FEWEST_POINTS, min(POINTS, POOL_POINTS // max(1, len(self._plan.pools))))
        for name in pools:
            stays = by_pool.get(name, [])
            changes = self._total_changes.get(name, ()), use_changes(stays, name), queue_changes(stays)
            yield name, PoolHistory(*(running_sum(each, most) for each in changes))
