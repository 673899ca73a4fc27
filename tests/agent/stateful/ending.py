"""How every history must end, once nothing goes wrong any more."""

import asyncio
import re
from collections import Counter

from fakes.kubelet.devices import GRACE_SECONDS
from gpuplane.api import names
from gpuplane.api.core import NODE
from gpuplane.api.device import GPU_DEVICE
from simulator.checker.ids import parse_id
from simulator.checker.slices import published
from tests.agent.stateful.process import Trap
from tests.agent.stateful.rig import POOLS, action
from tests.support.cluster import condition

# Longer than the agent's slowest poll, an informer's longest back-off, or a call that hangs.
PATIENCE_SECONDS = 100


def converge(rig):
    """The agent is not restarted for this, and only what is damaged is repaired: either would hide a lot."""
    _calm_down(rig)
    _repair(rig)
    _use_everything(rig)
    _give_everything_back(rig)


@action
async def settle(rig):
    await rig.world.settle()
    if rig.node.kubelet.dra.had_plugin and rig.node.kubelet.devices.devices:
        # Until then the kubelet keeps a name that was a device plugin's from DRA.
        await asyncio.sleep(GRACE_SECONDS + PATIENCE_SECONDS)
        await rig.world.settle()


def _calm_down(rig):
    rig.driver.traps.clear()
    rig.driver.outage = Trap(0), 0
    rig.connect(True)
    rig.load_driver()
    rig.set_library(True)
    rig.release_driver(None)
    rig.pause_for_upgrade(False)
    rig.wait(PATIENCE_SECONDS)
    settle(rig)
    # Pods that could not start are judged one by one, as they are deleted. DRA leaves one Pending.
    violations = [
        text for text in rig.world.checker.violations() if not re.search("(could |can)not start", text)
    ]
    assert violations == [], violations
    for slot, gpu in enumerate(rig.slots):
        if gpu.lost or (gpu.uncorrected_errors and not gpu.mig_enabled):
            assert rig.watch.offered(gpu) == []
        elif gpu in rig.machine.gpus and gpu not in rig.damaged:
            assert condition(rig.cluster.device(slot), "Healthy")[0] == "True"


def _repair(rig):
    rig.end_pods()
    damaged = [slot for slot, gpu in enumerate(rig.slots) if gpu in rig.damaged]
    if damaged:
        rig.release_driver(600)
        rig.wait(10)
    for slot in damaged:
        rig.slots[slot].lost = False
        assert rig.reset(slot)
    for slot, gpu in enumerate(rig.slots):
        metadata = rig.cluster.device(slot).metadata
        if gpu not in rig.machine.gpus:
            rig.loop.run(rig.client.delete(GPU_DEVICE, metadata.name))
        if slot in damaged:
            rig.recheck(slot)
        if names.CORDONED in metadata.annotations:
            rig.cordon(slot, False)
        if names.IGNORE_LABEL in metadata.labels:
            rig.ignore(slot, False)
    settle(rig)
    assert not (violations := rig.world.checker.violations()), violations


def _use_everything(rig):
    allocatable, totals = rig.cluster.stored(NODE, "n1").status.allocatable, {}
    storage = rig.world.server.storage
    in_slices = Counter(parse_id(unit).pool for unit in published(storage, "n1"))
    for pool in (*storage.objects("gpupools"), *storage.objects("clustergpupools")):
        name, total = pool["metadata"]["name"], pool["status"]["capacity"]["total"]
        if condition(rig.cluster.stored(POOLS[name].kind, POOLS[name].key), "Supported")[0] == "False":
            total = 0
        assert int(allocatable.get(POOLS[name].claim.resource_name, 0)) + in_slices[name] == total, name
        if total:
            totals[name] = total
            rig.start_pod(name, total)
    rig.wait(2)
    assert [pod["status"]["phase"] for pod in storage.objects("pods")] == ["Running"] * len(totals)
    assert {gpu for gpu, _, _ in rig.machine.listeners} == set(rig.machine.gpus)
    rig.end_pods()


def _give_everything_back(rig):
    for slot in range(len(rig.slots)):
        rig.assign(slot, None)
    settle(rig)
    assert rig.world.checker.violations() == []
    for gpu in rig.machine.gpus:
        mode = rig.original_modes[gpu]
        assert (gpu.mig_enabled, gpu.mig_pending, gpu.instances) == (mode, mode, []), gpu.address
    if rig.machine.hami_files.containers:
        rig.wait(PATIENCE_SECONDS)
        assert rig.machine.hami_files.containers == {}
    before = rig.world.ledger.other_than("leases"), rig.driver.calls
    rig.wait(PATIENCE_SECONDS)
    assert (rig.world.ledger.other_than("leases"), rig.driver.calls) == before
