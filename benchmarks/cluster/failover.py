"""How long the controllers are away when their leader is killed, or stopped."""

import signal
import time
from typing import NamedTuple

from benchmarks.cluster.fleet import Device, Fleet, device_names
from benchmarks.cluster.threads import in_thread
from benchmarks.cluster.usage import peak_bytes
from benchmarks.figure import MIB, Figure
from gpuplane.api import names
from gpuplane.api.core import LEASE
from gpuplane.api.device import DeviceState
from gpuplane.kube.client import Client
from simulator.live.installation import Installation, LocalPod
from testbed.waiting import eventually

ROUNDS = 2
LONGEST_SECONDS = 600


class _Handover(NamedTuple):
    lease: float
    first_reconcile: float
    # Until a change that was made at the signal has taken effect, behind the new leader's first pass.
    caught_up: float


async def measure(installation: Installation, client: Client, fleet: Fleet, leader: LocalPod) -> list[Figure]:
    probe = device_names(fleet.staying[-1])[0]
    disturbed: set[str] = set()
    peak = 0

    def note(old: Device | None, new: Device | None) -> None:
        if old and old.metadata.name != probe and (new is None or new.status != old.status):
            disturbed.add(old.metadata.name)

    async def holder() -> str:
        return (await client.get(LEASE, names.LEASE_NAME, installation.namespace)).spec.holder_identity

    async def hand_over(number: int, successor: LocalPod) -> _Handover:
        before, began = await holder(), time.perf_counter()
        leader.program.process.send_signal(number)
        await fleet.assign(probe, None)

        async def moved() -> bool:
            return await holder() not in ("", before)

        await eventually(moved)
        lease = time.perf_counter() - began
        await eventually(lambda: in_thread(_has_reconciled, successor), within=LONGEST_SECONDS)
        first_reconcile = time.perf_counter() - began
        await fleet.reaches(probe, DeviceState.READY)
        return _Handover(lease, first_reconcile, time.perf_counter() - began)

    fleet.devices.on_change(note)
    figures = []
    for title, number, limit in (("kill", signal.SIGKILL, 20), ("clean stop", signal.SIGTERM, 3)):
        rounds = []
        for round in range(ROUNDS):
            successor = installation.start_controller(f"controller-{number.name}-{round}")
            await in_thread(successor.wait_ready)
            rounds.append(await hand_over(number, successor))
            leader = successor
            await fleet.assign(probe, fleet.pool_of[probe].ref)
            await fleet.reaches(probe, DeviceState.ASSIGNED)
            peak = max(peak, peak_bytes(leader.program.process.pid))
        worst = _Handover(*map(max, zip(*rounds, strict=True)))
        figures += [
            Figure(f"After a {title}: the Lease moves, s", worst.lease, at_most=limit),
            Figure(f"After a {title}: first reconcile, s", worst.first_reconcile),
            Figure(f"After a {title}: a change made meanwhile is done, s", worst.caught_up),
        ]
    return [
        *figures,
        Figure("GPUs that changed pool or state across them", len(disturbed), at_most=0),
        Figure("A new leader: peak MiB", peak / MIB),
    ]


def _has_reconciled(replica: LocalPod) -> bool:
    lines = replica.get("/metrics")[1].splitlines()
    return any(line.startswith("gpuplane_reconciles_total") and float(line.split()[-1]) for line in lines)
