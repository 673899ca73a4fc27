"""A node, in the same words whichever kubelet runs it."""

import asyncio
import random
import tempfile
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from pathlib import Path

from agent.engines.device_plugin import DevicePluginEngine
from agent.engines.injection import VISIBLE_DEVICES, EnvironmentInjector
from agent.engines.interface import Serving, pool_tag
from agent.engines.plugin import DevicePlugin, parse_device_id
from agent.hardware.interface import Locality, Partition
from agent.kubelet import calls
from agent.kubelet.directory import KubeletDirectory
from agent.kubelet.link import GrpcKubeletLink
from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer
from fakes.kubelet.grpc_front import GrpcFront
from fakes.kubelet.kubelet import Kubelet
from fakes.kubelet.runtime import INIT_SECONDS, RUN_SECONDS
from fakes.nvml.machine import Machine
from fakes.nvml.models import MODELS
from fakes.scheduler import Scheduler
from gpuplane.api.core import NODE, POD
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, NotFound
from gpuplane.kube.transport import Request
from gpuplane.tasks import TaskScope
from simulator.live.programs import ProgramFailed
from testbed.node.images import BUSYBOX
from testbed.node.node import NODE_NAME
from testbed.waiting import eventually
from tests.kubelet.other_thread import OtherThread
from tests.support import manifests

NAMESPACE = "default"
RAW_NODE, RAW_POD = NODE.view(dict), POD.view(dict)

_SHOW = f"echo ${VISIBLE_DEVICES}"
# A container's first process gets only the signals that it asks for.
_SHOW_AND_STAY = f"trap exit TERM; {_SHOW}; sleep inf & wait"


def servings(resource, pool_uid, gpus, *, unhealthy=(), slices=1, near=None, pack=False):
    return tuple(
        Serving(gpu, pool_uid, resource, (Partition(gpu),), slices, gpu not in unhealthy)._replace(
            locality=(near or {}).get(gpu, Locality()), pack=pack
        )
        for gpu in gpus
    )


class Side:
    name = NODE_NAME

    def __init__(self, stack, scope):
        self.stack, self.scope = stack, scope
        self.machine = Machine(self.name, MODELS["H100-80GB"], 4)
        self.gpus = [gpu.uuid for gpu in self.machine.gpus]
        self.pods = []
        # The real node serves many tests, and never forgets a resource.
        self._names = (f"t{uuid.uuid4().hex[:8]}-{number}" for number in count())

    @classmethod
    @asynccontextmanager
    async def running(cls, *arguments):
        # Transports close last, after the tasks that use them.
        async with AsyncExitStack() as stack, TaskScope() as scope:
            side = cls(stack, scope)
            await side.start(*arguments)
            yield side

    def new_name(self):
        return next(self._names)

    async def open_plugin(self, gpus, *, resource=None, on_allocate=lambda ids: None, injector=None, **how):
        """Returns once the Node shows its devices."""
        resource = resource or f"example.com/{self.new_name()}"
        plugin = DevicePlugin(
            resource,
            injector=injector or EnvironmentInjector(),
            on_sent=lambda: None,
            on_allocate=on_allocate,
        )
        self.offer(plugin, gpus, **how)
        await self.link.open(plugin)
        units = len(gpus) * how.get("slices", 1)
        await self.shows(resource, capacity=units, allocatable=units - len(how.get("unhealthy", ())))
        return plugin

    def offer(self, plugin, gpus, **how):
        plugin.update(servings(plugin.resource_name, "pool", gpus, **how))

    @asynccontextmanager
    async def engine(self):
        """An agent's lifetime."""
        engine = DevicePluginEngine(self.link, EnvironmentInjector(), on_offered=lambda: None)
        try:
            yield engine
        finally:
            await engine.close()

    async def open_pool(self, engine, gpus):
        """Returns its resource, which is its UID too."""
        resource = f"cluster.gpu.deckhouse.io/{self.new_name()}"
        await engine.offer(servings(resource, resource, gpus))
        await self.shows(resource, capacity=len(gpus), allocatable=len(gpus))
        return resource

    async def holders(self, engine, resource):
        """The name of each holder under that pool, by GPU."""
        return {h.uuid: h.name for h in await engine.holders() if h.pool_tag == pool_tag(resource)}

    async def booked(self, resource):
        """The GPUs in the checkpoint."""
        entries = [e for e in (await self.link.checkpoint()).entries if e.resource_name == resource]
        return sorted(parse_device_id(unit)[0] for entry in entries for unit in entry.ids)

    def damage_checkpoint(self, damage):
        """`damage` maps its bytes to others, or to None."""
        path = self.directory.checkpoint
        if (content := damage(path.read_bytes())) is None:
            path.unlink()
        else:
            path.write_bytes(content)

    async def numa_nodes(self, resource):
        """Those of each held GPU, as PodResources shows them."""
        return {
            parse_device_id(unit)[0]: [node.ID for node in devices.topology.nodes]
            for pod in (await calls.list_pods(self.directory)).pod_resources
            for container in pod.containers
            for devices in container.devices
            for unit in devices.device_ids
            if devices.resource_name == resource
        }

    async def shows(self, resource, *, capacity, allocatable):
        async def amounts():
            status = (await self.client.get(RAW_NODE, self.name))["status"]
            return status["capacity"].get(resource), status["allocatable"].get(resource)

        await becomes(amounts, (str(capacity), str(allocatable)))

    async def create_pod(self, resource, *apps, sidecars=(), inits=(), ends=False, init_ends=True, **spec):
        """Each number is one container's units. Unless `spec` says so, no scheduler guards the node."""

        def containers(role, amounts, stays, **fields):
            command = ["sh", "-c", _SHOW_AND_STAY if stays else _SHOW]
            return [
                manifests.container(
                    {resource: str(units)} if units else {},
                    f"{role}-{index}",
                    image=BUSYBOX,
                    command=command,
                    **fields,
                )
                for index, units in enumerate(amounts)
            ]

        # The fake runs no commands, and goes by these.
        annotations = ({RUN_SECONDS: "0"} if ends else {}) | ({} if init_ends else {INIT_SECONDS: "inf"})
        spec = {
            "containers": containers("app", apps, not ends),
            "initContainers": [
                *containers("init", inits, not init_ends),
                *containers("sidecar", sidecars, True, restartPolicy="Always"),
            ],
            "nodeName": self.name,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            **spec,
        }
        self.pods.append(name := self.new_name())
        manifest = manifests.pod(name, NAMESPACE, metadata={"annotations": annotations}, **spec)
        await self.client.create(POD, manifest)
        return name

    async def run_pod(self, *arguments, **keywords):
        pod = await self.create_pod(*arguments, **keywords)
        status = await self.outcome(pod)
        assert status["phase"] == "Running", status
        return pod

    async def status(self, pod):
        return (await self.client.get(RAW_POD, pod, NAMESPACE)).get("status", {})

    async def phase(self, pod):
        return (await self.status(pod)).get("phase", "Pending")

    async def outcome(self, pod):
        """Its status once it has left Pending."""

        async def decided():
            return await self.phase(pod) != "Pending"

        await eventually(decided)
        return await self.status(pod)

    async def delete(self, pod):
        await self.client.delete(POD, pod, NAMESPACE)
        await becomes(lambda: self.client.find(POD, pod, NAMESPACE), None)

    async def held(self, resource):
        """By Pod, the GPU behind each id that PodResources lists."""
        held = {}
        for devices in await self.link.held_devices():
            if devices.resource_name == resource:
                assert devices.namespace == NAMESPACE
                held.setdefault(devices.pod, []).extend(parse_device_id(unit)[0] for unit in devices.ids)
        return {pod: sorted(gpus) for pod, gpus in held.items()}


class FakeSide(Side):
    async def start(self):
        self.client = Client(await self._start_cluster(self.scope), clock=Clock())
        self.link = self.kubelet.devices

    async def _start_cluster(self, scope):
        transport = ApiServer(clock=Clock(), rng=random.Random(1)).connect(User("admin", None))
        client = Client(transport, clock=Clock())
        self.kubelet = Kubelet(self.machine, client=client, scope=scope, labels={}, rng=random.Random(1))
        await self.kubelet.register()
        scope.spawn(Scheduler(client).run())
        return transport

    async def restart_kubelet(self):
        self.kubelet.stop()
        self.kubelet.start()

    def damage_checkpoint(self, damage):
        self.kubelet.devices.checkpoint_damage = "its device checkpoint is damaged"

    async def numa_nodes(self, resource):
        nodes = self.kubelet.devices.numa_nodes[resource]
        held = [unit for devices in await self.link.held_devices() for unit in devices.ids]
        return {parse_device_id(unit)[0]: [] if nodes[unit] is None else [nodes[unit]] for unit in held}

    async def visible(self, pod):
        """The GPUs in the environments of its running containers."""
        return sorted(gpu for gpu, _ in self._processes(pod))

    async def containers(self, pod):
        """Equal only for as long as none of them has stopped."""
        return [(id(process), process) for _, process in self._processes(pod)]

    def _processes(self, pod):
        owner = f"{NAMESPACE}/{pod}"
        return [(gpu.uuid, p) for gpu in self.machine.gpus for p in list(gpu.processes) if p.owner == owner]


class GrpcSide(FakeSide):
    """The kubelet has a thread of its own, because it blocks its loop while it waits for an allocation."""

    damage_checkpoint, numa_nodes = Side.damage_checkpoint, Side.numa_nodes

    async def start(self):
        root = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuplane-", dir="/tmp")))
        self._thread = await self.stack.enter_async_context(OtherThread.running())

        @asynccontextmanager
        async def cluster():
            async with TaskScope() as scope:
                transport = await self._start_cluster(scope)
                async with GrpcFront(self.kubelet.devices, root) as self._front:
                    yield transport

        transport = await self.stack.enter_async_context(self._thread.hosting(cluster()))
        self.client = Client(self._thread.transport(transport), clock=Clock())
        self.directory = self._front.directory
        self.link = GrpcKubeletLink(self.directory, self.scope)

    async def restart_kubelet(self):
        await self._thread.call(self._front.restart())


class RealSide(Side):
    async def start(self, real):
        self._real = real
        self._transport = real.plane.transport()
        self.stack.push_async_callback(self._transport.close)
        self.stack.push_async_callback(self._remove_pods)
        self.client = Client(self._transport, clock=Clock())
        self.directory = KubeletDirectory(real.kubelet_dir, host_root=real.sandbox.path("/"))
        self.link = GrpcKubeletLink(self.directory, self.scope)

    async def restart_kubelet(self):
        await asyncio.to_thread(self._real.restart_kubelet)

    async def visible(self, pod):
        lines = [await eventually(lambda c=c: self._log(pod, c["name"])) for c in await self._running(pod)]
        return sorted(gpu for line in lines for gpu in line.replace(",", " ").split())

    async def containers(self, pod):
        return [container["containerID"] for container in await self._running(pod)]

    async def end_container(self, pod):
        """Its first process gets a SIGTERM."""

        async def inside(script):
            # A new kubelet may not know the Pod yet, and the container's end may take the shell too.
            with suppress(ProgramFailed):
                command = "kubectl", "exec", pod, "--", "sh", "-c", script
                return await asyncio.to_thread(self._real.plane.run, *command)

        await eventually(lambda: inside("echo here"))
        await inside("kill 1")

    async def _running(self, pod):
        status = await self.status(pod)
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        return [container for container in containers if "running" in container["state"]]

    async def _log(self, pod, container):
        request = Request("get", POD, NAMESPACE, pod, "log", query={"container": container})
        with suppress(ApiError):  # The kubelet is starting.
            return (await self._transport.send(request)).decode()

    async def _remove_pods(self):
        for pod in self.pods:
            with suppress(NotFound):
                await self.client.delete(POD, pod, NAMESPACE, now=True)


async def becomes(observe, expected, *, within=60):
    """Like `eventually`, but a failure shows what was seen last."""
    seen = "nothing"

    async def matches():
        nonlocal seen
        return (seen := await observe()) == expected

    try:
        await eventually(matches, within=within)
    except TimeoutError:
        raise AssertionError(f"expected {expected}, and last saw {seen}") from None
