"""One test's stay in the shared cluster."""

import json
import random
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

from fakes.kubelet.grpc_front import GrpcFront
from fakes.kubelet.heartbeat import keep_alive
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import Machine, slot_address
from fakes.nvml.models import MODELS
from gpuplane.api import names
from gpuplane.api.core import LEASE, NAMESPACE, NODE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind, Object, ObjectMeta
from gpuplane.api.pool import PoolRef
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.tasks import TaskScope
from simulator.live.installation import AGENT_POD_LABEL, Installation, LocalPod
from testbed.waiting import eventually
from tests.e2e.observing import logged, metric, reaches, ready, running, stop, tracebacks
from tests.e2e.proxy import Proxy
from tests.support import manifests

SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts", Object, namespaced=True)
SECRET = Kind("v1", "Secret", "secrets", dict, namespaced=True)
GPUS = 4
# A second profile of the real scheduler.
BATCH_SCHEDULER = "batch"


class Site(NamedTuple):
    """What the tests share."""

    installation: Installation
    controller: LocalPod
    webhook: LocalPod
    # What the API server decided about each request of our service accounts.
    audit_log: Path


class Visit:
    """Its name is that of its namespace and its node, and is free for a pool."""

    def __init__(self, site, stack):
        self.installation, self.controller, self.webhook, self._audit_log = site
        self.plane = self.installation.plane
        self.stack = stack
        self.name = f"t{uuid.uuid4().hex[:12]}"
        self._own = []
        # In lines, as the last may be half written.
        self._audited = self._audit_log.read_bytes().count(b"\n")

    async def begin(self):
        self.client = self.connect()
        self.scope = await self.stack.enter_async_context(TaskScope())
        await self.add_namespace(self.name)
        if not running(self.controller):
            self.controller.start()
        if not running(self.webhook):
            await self.start_webhooks()
        await ready(self.controller)
        await reaches(self.controller, "gpuplane_cache_synced")

    async def check_rights(self):
        """Nothing that ran under the chart's service accounts was ever refused."""
        lines = self._audit_log.read_bytes().split(b"\n")[self._audited : -1]
        assert [
            f"{entry['user']['username']} {entry['verb']} {entry['requestURI']}"
            for entry in map(json.loads, lines)
            if entry.get("annotations", {}).get("authorization.k8s.io/decision") == "forbid"
        ] == []
        for pod in (self.controller, self.webhook, *self._own):
            assert logged(pod, "Unauthorized") == logged(pod, "forbidden") == []
            if running(pod) and logged(pod, "listening on") and pod.get("/healthz")[0]:
                for code in ("401", "403"):
                    assert await metric(pod, "gpuplane_api_requests_total", code=code) == 0
        assert tracebacks(self.controller) == tracebacks(self.webhook) == []

    def connect(self, token=None):
        transport = self.plane.transport({"Authorization": f"Bearer {token}"} if token else None)
        self.stack.push_async_callback(transport.close)
        return Client(transport, clock=Clock())

    async def token(self, account, namespace=None, **bound):
        spec = {"boundObjectRef": {"apiVersion": "v1", **bound}} if bound else {}
        target = ObjectMeta(account, namespace or self.installation.namespace)
        answer = await self.client.post(SERVICE_ACCOUNT, target, "token", {"spec": spec})
        return json.loads(answer)["status"]["token"]

    async def proxy(self):
        return await self.stack.enter_async_context(Proxy.before(self.plane))

    def own(self, pod):
        """A process under the chart's service accounts that ends with the test."""
        self._own.append(pod)
        self.stack.push_async_callback(self._end, pod)
        return pod

    async def _end(self, pod):
        try:
            await stop(pod)
        finally:
            pod.program.kill()

    def start_controller(self, *flags, server=""):
        return self.own(self.installation.start_controller(f"{self.name}-controller", *flags, server=server))

    async def hand_over_to(self, standby):
        """It becomes the leader, and the shared controller stands by."""
        await ready(standby)
        assert await stop(self.controller) == 0
        await eventually(lambda: logged(standby, " leads"))
        self.controller.start()

    async def lease(self):
        return (await self.client.get(LEASE, names.LEASE_NAME, self.installation.namespace)).spec

    async def stop_webhooks(self):
        assert await stop(self.webhook) == 0

    async def start_webhooks(self):
        self.webhook.start()
        await ready(self.webhook)

    async def add_namespace(self, name, *, enabled=True):
        await self.client.create(NAMESPACE, manifests.namespace(name, enabled=enabled))
        await eventually(lambda: self.client.find(SERVICE_ACCOUNT, "default", name))

    async def add_pool(self, name, namespace="", **spec):
        ref = PoolRef(name, namespace)
        await self.client.create(ref.kind, manifests.pool(name, namespace, **spec))
        return ref

    async def add_node(self, *, agent=True, labels=None):
        """A fake kubelet, with the agent's process behind its sockets."""
        machine = Machine(self.name, MODELS["H100-80GB"], GPUS)
        marks = dict.fromkeys((names.PRESENT_LABEL, AGENT_POD_LABEL), "true")
        labels = {**marks, "kubernetes.io/os": "linux", **(labels or {})}
        kubelet = Kubelet(machine, client=self.client, scope=self.scope, labels=labels, rng=random.Random(1))
        await kubelet.register()
        self.scope.spawn(keep_alive(self.client, self.name))
        self.stack.push_async_callback(self.client.delete, NODE, self.name)
        if agent:
            # Not pytest's folder, whose path is too long for a socket's.
            folder = self.stack.enter_context(tempfile.TemporaryDirectory(prefix="kubelet-"))
            await self.stack.enter_async_context(GrpcFront(kubelet.devices, Path(folder)))
            flags = "--hardware", f"fake:H100-80GB:{GPUS}", "--kubelet-dir", folder, "--host-root", folder
            self.own(self.installation.start_agent(self.name, *flags))
            for slot in range(GPUS):
                await self.shows(GPU_DEVICE, self.device(slot), lambda d: d.status.hardware)
        return machine

    def device(self, slot):
        return names.device_name(self.name, slot_address(slot))

    async def annotate(self, slot, ref):
        annotations = {names.ASSIGNMENT: None, names.CLUSTER_ASSIGNMENT: None}
        if ref:
            annotations[ref.claim.annotation] = ref.name
        await self.client.patch(GPU_DEVICE, self.device(slot), {"metadata": {"annotations": annotations}})

    async def serves(self, slot, ref):
        return await self.shows(
            GPU_DEVICE, self.device(slot), lambda d: (d.status.pool_ref, d.status.state) == (ref, "Assigned")
        )

    async def assign(self, ref, *slots):
        for slot in slots:
            await self.annotate(slot, ref)
        return [await self.serves(slot, ref) for slot in slots]

    async def capacity(self, ref, total, used=0):
        def matches(pool):
            return (pool.status.capacity.total, pool.status.capacity.used) == (total, used)

        await self.shows(ref.kind, ref.name, matches, ref.namespace)

    async def shows(self, kind, name, test, namespace=""):
        """The object, once it passes the test."""
        found = None

        async def passes():
            nonlocal found
            found = await self.client.find(kind, name, namespace)
            return found and test(found)

        try:
            await eventually(passes)
        except TimeoutError:
            raise AssertionError(f"{kind.name} {name} stays as it is: {found}") from None
        return found
