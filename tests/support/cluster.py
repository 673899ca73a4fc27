"""The simulated world, in the words of its users. Each action returns once the cluster has settled."""

import asyncio
from contextlib import asynccontextmanager, suppress
from itertools import count

from fakes.nvml.machine import Machine, slot_address
from fakes.nvml.models import MODELS
from gpuplane.api import names
from gpuplane.api.conditions import find_condition
from gpuplane.api.core import EVENT, NAMESPACE, NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import PoolRef
from simulator.checker.terms import Snapshot
from simulator.world import World
from tests.support import manifests


class Cluster:
    def __init__(self, world):
        self.world = world
        self.client = world.admin
        self.settle = world.settle
        # For tests that end in a state that the checker rightly objects to.
        self.check_at_end = True
        self.disturbed = False
        self._refs = {}
        self._numbers = count()

    @classmethod
    @asynccontextmanager
    async def running(cls, settings):
        async with World.running(seed=1, settings=settings) as world:
            cluster = cls(world)
            for name in ("team-a", "team-b"):
                await world.admin.create(NAMESPACE, manifests.namespace(name))
            yield cluster
            if cluster.check_at_end:
                await world.settle()
                assert world.checker.violations(disturbed=cluster.disturbed) == []

    async def add_node(self, name="n1", model="H100-80GB", gpus=4, labels=None, prepare=None):
        machine = Machine(name, MODELS[model], gpus)
        if prepare:
            prepare(machine)
        node = await self.world.add_node(machine, labels or {})
        await self.settle()
        return node

    async def add_pool(self, name, namespace="", **spec):
        ref = self._refs[name] = PoolRef(name, namespace)
        await self.client.create(ref.kind, manifests.pool(name, namespace, **spec))
        await self.settle()

    async def serve(self, *slots, model="H100-80GB", prepare=None, **spec):
        """A node with these slots in the pool p."""
        node = await self.add_node(model=model, prepare=prepare)
        await self.add_pool("p", **spec)
        await self.assign("p", *slots)
        return node

    async def delete_pool(self, name):
        ref = self._refs[name]
        await self.client.delete(ref.kind, name, ref.namespace)
        await self.settle()

    async def edit_pool(self, name, **spec):
        ref = self._refs[name]
        await self.client.patch(ref.kind, name, {"spec": spec}, namespace=ref.namespace)
        await self.settle()

    async def assign(self, pool, *slots, node="n1"):
        """`pool` None takes the assignment away."""
        annotations = {names.ASSIGNMENT: None, names.CLUSTER_ASSIGNMENT: None}
        if pool:
            annotations[self._refs[pool].claim.annotation] = pool
        await self.mark_device(*slots, node=node, annotations=annotations)

    async def mark_device(self, *slots, node="n1", **metadata):
        for slot in slots:
            await self.client.patch(GPU_DEVICE, self.device_name(slot, node), {"metadata": metadata})
        await self.settle()

    async def edit_node(self, node="n1", subresource="", **patch):
        await self.client.patch(NODE, node, patch, subresource=subresource)
        await self.settle()

    async def recheck(self, slot=0):
        await self.mark_device(slot, annotations={names.RECHECK: str(next(self._numbers))})

    async def run_pod(self, pool, units=1, *, namespace=None, **fields):
        namespace = namespace or self._refs[pool].namespace or "team-a"
        limits = {self.resource(pool): str(units)}
        pod = await self.client.create(
            POD, manifests.pod(f"job-{next(self._numbers)}", namespace, limits, **fields)
        )
        await self.settle()
        return await self.refresh(pod)

    async def refresh(self, pod):
        return await self.client.get(POD, pod.metadata.name, pod.metadata.namespace)

    async def finish(self, pod):
        await self.client.delete(POD, pod.metadata.name, pod.metadata.namespace)
        await self.settle()

    async def stop(self, task):
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def restart_agent(self, node):
        await self.stop(node.agent)
        self.world.start_agent(node)
        await self.settle()

    def resource(self, pool):
        return self._refs[pool].claim.resource_name

    def device_name(self, slot, node="n1"):
        return names.device_name(node, slot_address(slot))

    def stored(self, kind, key):
        return kind.decode(self.world.server.storage.tables[kind.plural].records[key].raw)

    def device(self, slot, node="n1"):
        return self.stored(GPU_DEVICE, self.device_name(slot, node))

    def states(self, node="n1"):
        slots = range(len(self.world.nodes[node].machine.gpus))
        return [self.device(slot, node).status.state for slot in slots]

    def pool(self, name):
        return self.stored(self._refs[name].kind, self._refs[name].key)

    def capacity(self, name):
        capacity = self.pool(name).status.capacity
        return capacity.total, capacity.used, capacity.available

    def node_state(self, node="n1"):
        return self.stored(GPU_NODE_STATE, node)

    def taints(self, node="n1"):
        return [(taint.key, taint.value, taint.effect) for taint in self.stored(NODE, node).spec.taints]

    def allocatable(self, pool, node="n1"):
        return int(self.stored(NODE, node).status.allocatable.get(self.resource(pool), 0))

    def offered(self, pool, node="n1"):
        """The units that a scheduler sees, taken or not, under any backend."""
        published = Snapshot(self.world.server.storage, ()).published(node)
        return self.allocatable(pool, node) + sum(
            resource == self.resource(pool) for _, resource in published
        )

    def usable(self, pool, gpu, node="n1"):
        """Its healthy units, as the kubelet has them this moment. The Node's status follows later."""
        units = self.world.nodes[node].kubelet.devices.devices[self.resource(pool)]
        return sum(healthy for unit, healthy in units.items() if unit.startswith(gpu.uuid))

    def ids(self, pool, node="n1"):
        return list(self.world.nodes[node].kubelet.devices.devices[self.resource(pool)])

    def events(self):
        stored = self.world.server.storage.objects(EVENT.plural)
        return [(event["involvedObject"]["name"], event["reason"], event["count"]) for event in stored]


def condition(obj, type):
    """A condition's status and reason."""
    found = find_condition(obj.status.conditions, type)
    return found and (found.status, found.reason)


def message(obj, type):
    return find_condition(obj.status.conditions, type).message
