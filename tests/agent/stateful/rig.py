"""One node under the real controllers, and all that can be done to it. No action waits for its outcome."""

import asyncio
import hashlib
import logging
from contextlib import suppress
from datetime import UTC, datetime
from functools import wraps
from itertools import count
from logging.handlers import BufferingHandler

from agent.health.xids import APPLICATION_XIDS
from fakes.kubelet.runtime import INIT_SECONDS, RUN_SECONDS
from fakes.nvml.machine import Busy, FakeGpu, Machine, derived_uuid, slot_address
from fakes.nvml.models import MODELS
from gpuplane.api import names
from gpuplane.api.core import NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import PoolRef
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.kube.errors import ApiError
from gpuplane.tasks import forever
from tests.agent.stateful.lockstep import LockstepLoop
from tests.agent.stateful.process import AgentProcess, Driver, Trap
from tests.agent.stateful.watch import Watch
from tests.support import manifests
from tests.support.cluster import Cluster

# By slot: the model, and whether MIG is on before the agent comes.
CARDS = (("A100-80GB", False), ("H100-80GB", False), ("L4", False), ("A100-80GB", True))
LAYOUTS = {
    "card": {},
    "sliced": {"slices": 2},
    "mig": {"profile": "3g.40gb"},
    "sliced-mig": {"profile": "2g.20gb", "slices": 2},
}
# Each starts with the layout that it is named for.
POOLS = {name: PoolRef(name, "team-a" if "sliced" in name else "") for name in LAYOUTS}
PAUSE_LABEL = "nvidia.com/gpu.deploy.container-toolkit"
RESTART_SECONDS = 1.0


def action(method):
    """Runs it on the rig's loop, and fails if anything has gone wrong by then."""

    @wraps(method)
    def run(rig, *arguments, **options):
        result = rig.loop.run(method(rig, *arguments, **options))
        rig.verify()
        return result

    return run


class Rig:
    def __init__(self, cards=CARDS, backend="DevicePlugin"):
        # That of each pool which is made without naming one.
        self.backend = backend
        self.loop, self.driver, self.machine = LockstepLoop(), Driver(), Machine("n1", MODELS["L4"], 0)
        self.slots, self.original_modes = [], {}
        # GPUs with a critical fault, heard or not; and devices that were taken from under the agent.
        self.damaged, self.pulled = {}, []
        self.agent = self._comeback = None
        self._numbers, self._pods = count(), []
        self._errors = BufferingHandler(1 << 30)
        self._errors.setLevel(logging.ERROR)
        logging.getLogger().addHandler(self._errors)
        for slot, (model, mig) in enumerate(cards):
            self.slots.append(self._insert(slot, model, mig))
        self.loop.run(self._begin())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        logging.getLogger().removeHandler(self._errors)
        self.loop.run(self._end())

    def verify(self):
        if self._life.done():
            self._life.result()
        assert not self._errors.buffer, [record.getMessage() for record in self._errors.buffer]
        assert self.watch.violations == {}, self.watch.violations

    @action
    async def wait(self, seconds):
        await asyncio.sleep(seconds)

    # The administrator.

    @action
    async def assign(self, slot, pool):
        annotations = {names.ASSIGNMENT: None, names.CLUSTER_ASSIGNMENT: None}
        if pool:
            annotations[POOLS[pool].claim.annotation] = pool
        if await self._mark(slot, annotations=annotations) and pool:
            self.watch.assigned.add(self.slots[slot])

    @action
    async def set_pool(self, name, layout, backend=None):
        """Delete it and, given a layout, make it anew."""
        ref = POOLS[name]
        with suppress(ApiError):
            await self.client.delete(ref.kind, name, ref.namespace)
        if layout:
            await self._create_pool(ref, layout, backend)

    @action
    async def cordon(self, slot, on):
        await self._mark(slot, annotations={names.CORDONED: "true" if on else None})

    @action
    async def ignore(self, slot, on):
        await self._mark(slot, labels={names.IGNORE_LABEL: "true" if on else None})

    @action
    async def recheck(self, slot):
        """It is the administrator's word that the GPU is repaired. No word brings one back on the bus."""
        gpu = self.slots[slot]
        if await self._mark(slot, annotations={names.RECHECK: str(next(self._numbers))}):
            self.watch.failed = [failed for failed in self.watch.failed if failed.gpu is not gpu or gpu.lost]

    @action
    async def release_driver(self, seconds):
        until = seconds and datetime.fromtimestamp(self.world.clock.now() + seconds, UTC).isoformat()
        await self.client.patch(
            GPU_NODE_STATE, "n1", {"metadata": {"annotations": {names.RELEASE_DRIVER: until}}}
        )

    @action
    async def pause_for_upgrade(self, on):
        labels = {PAUSE_LABEL: "paused-for-driver-upgrade" if on else "true"}
        await self.client.patch(NODE, "n1", {"metadata": {"labels": labels}})

    @action
    async def reset(self, slot):
        """Like `unload_driver`, it says whether the driver allowed it."""
        gpu = self.slots[slot]
        return self._under_the_agent([gpu], lambda: self.machine.reset(gpu))

    @action
    async def unload_driver(self):
        return self._under_the_agent(self.machine.gpus, self.machine.unload_driver)

    @action
    async def load_driver(self):
        if self.machine.driver_error:
            self.machine.load_driver()

    @action
    async def set_library(self, present):
        self.machine.hami_files.set_library(present)

    # The tenants.

    @action
    async def start_pod(self, pool, units=1, shape="app", seconds=None):
        """`shape` names the containers that ask for units. Ordinary init containers run for 15 seconds."""
        limits = {POOLS[pool].claim.resource_name: str(units)}
        first = [manifests.container(limits, "first")] if "init" in shape else []
        if "sidecar" in shape:
            first.append(manifests.container(limits, "beside", restartPolicy="Always"))
        annotations = {INIT_SECONDS: "15"} | ({RUN_SECONDS: str(seconds)} if seconds else {})
        pod = manifests.pod(
            f"job-{next(self._numbers)}",
            "team-a",
            limits if "app" in shape else None,
            metadata={"annotations": annotations},
            initContainers=first,
        )
        with suppress(ApiError):
            self._pods.append((await self.client.create(POD, pod)).metadata.name)

    @action
    async def end_pods(self, every=1):
        self._judge_failed_pods()
        for name in self._pods[::every]:
            await self.client.delete(POD, name, "team-a")
        del self._pods[::every]

    # The hardware.

    @action
    async def raise_xid(self, slot, xid, instance=None):
        gpu = self.slots[slot]
        hit = gpu.instances[instance % len(gpu.instances)] if gpu.instances and instance is not None else None
        if xid in APPLICATION_XIDS:
            self.machine.raise_xid(gpu, xid, hit)
        else:
            self._fail(
                slot, lambda: self.machine.raise_xid(gpu, xid, hit), hit and (hit.profile.name, hit.start)
            )

    @action
    async def raise_double_bit_error(self, slot):
        self._fail(slot, lambda: self.machine.raise_double_bit_error(self.slots[slot]))

    @action
    async def lose(self, slot):
        self._fail(slot, lambda: self.machine.lose(self.slots[slot]))

    @action
    async def reboot(self, down=5, slot=None, card=None):
        """While it is off, the card in `slot` is taken out, and a `card` of that model is put in."""
        self._kill(down)
        self.pulled += [device.uuid for gpu in self.machine.gpus for device in gpu.mig_devices()]
        self.machine.reboot()
        self.damaged.clear()
        self.watch.failed.clear()
        if slot is not None:
            old = self.slots[slot]
            self.pulled.append(old.uuid)
            self.machine.gpus[:] = [gpu for gpu in self.machine.gpus if gpu is not old]
            if card:
                self.slots[slot] = self._insert(slot, card, mig=False)
                if old in self.watch.assigned:  # An assignment is the slot's.
                    self.watch.assigned.add(self.slots[slot])
        # A kubelet would prepare their claims again, which the fake does only for a new Pod.
        kubelet = self.node.kubelet
        for uid in [uid for uid in kubelet.dra.holdings if uid in kubelet.devices.bookings]:
            kubelet.kill(uid, "the node went down")
        self._restart_kubelet()

    @action
    async def trap(self, after, **effect):
        self.driver.traps.append(trap := Trap(after, **effect))
        return trap

    # The processes.

    @action
    async def kill_agent(self, down=RESTART_SECONDS):
        self._kill(down)

    @action
    async def stop_agent(self, down=RESTART_SECONDS):
        """As by SIGTERM."""
        if self.agent.alive:
            await self.cluster.stop(self.agent.task)
        self._kill(down)

    @action
    async def restart_kubelet(self):
        self._restart_kubelet()

    @action
    async def connect(self, on):
        self.node.link.reconnect() if on else self.node.link.disconnect()

    async def _begin(self):
        ready = self.loop.create_future()

        async def live():
            async with Cluster.running(ControllerSettings()) as cluster:
                ready.set_result(cluster)
                await forever()

        self._life = self.loop.create_task(live())
        self.cluster = await ready
        self.world, self.client = self.cluster.world, self.cluster.client
        self.node = await self.world.add_node(self.machine, {})
        self.node.agent.cancel()  # Ours runs in its place.
        self.watch = Watch(self.loop, self.node.kubelet, self.world.server.storage)
        self._start()
        for name, ref in POOLS.items():
            await self._create_pool(ref, name)
        await asyncio.sleep(3)

    async def _end(self):
        self.agent.kill()
        if self._comeback:
            self._comeback.cancel()
        if not self._life.done():
            await self.cluster.stop(self._life)

    def _start(self):
        self.agent = AgentProcess(
            self.loop, self.world, self.node, driver=self.driver, watch=self.watch, on_killed=self._kill
        )

    def _kill(self, down=RESTART_SECONDS):
        self.agent.kill()
        if self._comeback:
            self._comeback.cancel()
        self._comeback = self.loop.call_later(down, self._start)

    def _restart_kubelet(self):
        kubelet = self.node.kubelet
        kubelet.dra.stop()
        kubelet.devices.restart()
        kubelet.dra.start()

    def _insert(self, slot, model, mig):
        uuid = f"GPU-{derived_uuid(next(self._numbers))}"
        gpu = FakeGpu(MODELS[model], slot_address(slot), uuid, mig_enabled=mig, mig_pending=mig, minor=slot)
        self.machine.gpus.append(gpu)
        self.original_modes[gpu] = mig
        return gpu

    async def _create_pool(self, ref, layout, backend=None):
        spec = {**LAYOUTS[layout], "backend": backend or self.backend}
        # The webhook may still take the name for taken.
        with suppress(ApiError):
            pool = await self.client.create(ref.kind, manifests.pool(ref.name, ref.namespace, **spec))
            tag = hashlib.sha256(pool.metadata.uid.encode()).hexdigest()[:8]
            self.watch.profiles[tag] = LAYOUTS[layout].get("profile")

    async def _mark(self, slot, **metadata):
        with suppress(ApiError):
            return await self.client.patch(GPU_DEVICE, self.cluster.device_name(slot), {"metadata": metadata})

    def _fail(self, slot, happen, place=None):
        gpu, machine, before = self.slots[slot], self.machine, len(self.driver.failures)
        happen()
        listening = any(heard is gpu and events.empty() for heard, _, events in machine.listeners)
        if gpu in machine.gpus:
            self.damaged[gpu] = None
        # A recheck that is still on its way cannot be told from one that was made after the fault.
        device = self.cluster.device(slot)
        overtaken = device.metadata.annotations.get(names.RECHECK) != device.status.rechecked
        garbled = any(name == "nvmlEventSetWait" for name, _ in self.driver.failures[before:])
        if listening and not (overtaken or garbled):
            self.watch.expect_withdrawal(gpu, place)

    def _under_the_agent(self, gpus, wipe):
        devices = [device.uuid for gpu in gpus for device in (gpu, *gpu.mig_devices())]
        try:
            wipe()
        except Busy:
            return False
        self.pulled += devices
        return True

    def _judge_failed_pods(self):
        """A kubelet refuses a Pod whose devices have just been withdrawn. One that it admits must start."""
        for pod in self.world.server.storage.objects(POD.plural):
            status = pod["status"]
            if status.get("reason") == "StartError" and not any(u in status["message"] for u in self.pulled):
                self.watch.object(f"{pod['metadata']['name']} could not start: {status['message']}")
