"""The DRA engine by itself. The test plays the scheduler and the kubelet, in any order."""

import asyncio
import random
from contextlib import asynccontextmanager
from itertools import count
from types import SimpleNamespace

import pytest

from agent.engines.dra.engine import DraEngine
from agent.engines.dra.link import ClaimRef
from agent.engines.interface import Serving, pool_tag
from agent.engines.plugin import Checkpoint
from agent.hardware.interface import Gpu, Partition, Survey
from agent.health.ledger import FaultLedger
from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer
from gpuplane.api import dra
from gpuplane.api.core import NAMESPACE, NODE
from gpuplane.api.device import Hardware, Pci
from gpuplane.api.node_state import Report
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.tasks import TaskScope
from tests.support import manifests
from tests.support.claims import CLAIM, SLICE
from tests.support.opener import Opener

A, B = "GPU-aa", "GPU-bb"
DRIVER = "gpu.deckhouse.io/gpu=driver"


def serving(gpu=A, pool="p", *, slices=1, starts=(), **fields):
    partitions = tuple(Partition(f"MIG-{s}", s, profile="1g.10gb", memory_mib=9984) for s in starts)
    partitions = partitions or (Partition(gpu),)
    fields = {"pool_name": pool, "pci_address": gpu, **fields}
    return Serving(gpu, f"uid-{pool}", f"gpu.deckhouse.io/{pool}", partitions, slices, **fields)


CORDONED, FAULTED = serving(healthy=False, cordoned=True), serving(healthy=False)


class Link:
    def __init__(self):
        self.plugin = self.saved = self.disk_error = None
        self.answers = self.registers = True
        self.running, self.with_claims = [], False

    async def open(self, plugin):
        self.plugin = plugin
        plugin.set_registered(self.registers)

    async def close(self, plugin):
        self.plugin = None

    async def pods(self):
        if not self.answers:
            raise ConnectionRefusedError("no kubelet")
        return self.running

    async def lists_claims(self):
        await self.pods()
        return self.with_claims

    async def load(self):
        return self.saved

    async def save(self, content):
        if self.disk_error:
            raise self.disk_error
        self.saved = content


class Node:
    def __init__(self, scope, name="n1"):
        self.name, self.scope, self.link = name, scope, Link()
        self.server = ApiServer(clock=Clock(), rng=random.Random(1))
        self.admin = Client(self.server.connect(User("admin")), clock=Clock())
        self.wire = self.server.connect(User("agent"))
        self.traffic = self.server.traffic["agent"]
        self.monitor = SimpleNamespace(
            survey=Survey("boot-1", gpus=tuple(Gpu(Hardware(Pci(address=u), u)) for u in (A, B))),
            ledger=FaultLedger(Report(), (), ()),
            release=SimpleNamespace(halts_pods=False),
        )
        self.releases, self.plugin_resources = 0, {}
        self._numbers, self._life = count(), None

    async def restart(self, *servings, reboot=False):
        """An agent's first pass offers nothing, and then what it has configured."""
        if self._life:
            await self.engine.close()
            self._life.cancel()
        if reboot:
            self.monitor.survey = self.monitor.survey._replace(boot_id="boot-2")
        born = asyncio.Event()

        async def live():
            async with TaskScope() as scope:
                client = Client(self.wire, clock=Clock(rng=random.Random(1)))
                callbacks = {
                    "on_offered": lambda: None,
                    "on_release": self._on_release,
                    "checkpoint": self._checkpoint,
                }
                self.engine = DraEngine(self.link, client, self.name, self.monitor, scope=scope, **callbacks)
                born.set()
                await asyncio.Event().wait()

        self._life = self.scope.spawn(live())
        await born.wait()
        await self.offer()
        await self.offer(*servings)

    async def _checkpoint(self):
        return Checkpoint(offered=self.plugin_resources)

    def _on_release(self):
        self.releases += 1

    async def offer(self, *servings):
        await self.engine.offer(servings)
        await asyncio.sleep(1)

    async def slices(self):
        return sorted(await self.admin.list(SLICE), key=lambda one: one["metadata"]["name"])

    async def devices(self):
        return [device["name"] for one in await self.slices() for device in one["spec"]["devices"] or ()]

    async def allocate(self, *devices, pool="p", pod=None, namespace="a", device_class=None, **result):
        """A claim with one request, for a Pod that the kubelet lists."""
        name = f"claim-{next(self._numbers)}"
        pod = pod or name.replace("claim", "pod")
        request = {"name": "r", "exactly": {"deviceClassName": device_class or dra.class_name(pool)}}
        manifest = CLAIM.manifest(name, namespace=namespace, spec={"devices": {"requests": [request]}})
        claim = await self.admin.create(CLAIM, manifest)
        ours = {"request": "r", "driver": dra.DRIVER, "pool": f"n1/{pool}/{pool_tag(f'uid-{pool}')}"}
        results = [{**ours, "device": device, **result} for device in devices or ["gpu-aa"]]
        results.append({"request": "r", "driver": "example.com", "pool": "theirs", "device": "nic"})
        claim["status"] = {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "name": pod, "uid": name}],
        }
        await self.admin.update(CLAIM, claim, subresource="status")
        self.link.running.append(f"{namespace}/{pod}")
        return ClaimRef(namespace, name, claim["metadata"]["uid"])

    async def prepare(self, claim):
        return [name for device in await self.link.plugin.prepare(claim) for name in device.cdi_devices]

    async def run(self, *devices, **how):
        await self.prepare(claim := await self.allocate(*devices, **how))
        return claim

    async def vanish(self, claim):
        """As after a forced deletion."""
        await self.admin.delete(CLAIM, claim.name, claim.namespace)
        self.link.running.clear()

    async def holders(self):
        return [holder.name for holder in await self.engine.holders()]


@pytest.fixture
def node():
    @asynccontextmanager
    async def running():
        async with TaskScope() as scope:
            node = Node(scope)
            await node.admin.create(NODE, NODE.manifest(node.name))
            for namespace in "ab":
                await node.admin.create(NAMESPACE, manifests.namespace(namespace))
            await node.restart()
            yield node

    return Opener(running)
