"""The kubelet's side of the API: it registers its Node, publishes allocatable, and runs its Pods."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from agent.debounce import Debouncer
from agent.engines.plugin import AllocationRefused
from fakes.dra.kinds import CLAIMING_POD, ClaimingPod
from fakes.kubelet.claims import NOT_PREPARED, ClaimManager
from fakes.kubelet.devices import DeviceManager, Grant
from fakes.kubelet.runtime import ResolveCdi, RunningPod, StartError, resolve_by_name
from fakes.nvml.machine import Machine
from gpuplane.api.core import EVENT, NODE, POD, Pod, Taint
from gpuplane.api.meta import Object, ObjectMeta
from gpuplane.api.names import node_label_value
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import AlreadyExists, ApiError, Conflict, NotFound
from gpuplane.kube.informer import Informer
from gpuplane.tasks import TaskScope

MAX_PODS = 110
BASE_RESOURCES = {"cpu": "128", "memory": "1Ti", "pods": str(MAX_PODS)}
RETRY_SECONDS = 1.0
HOSTNAME_LABEL = "kubernetes.io/hostname"
READY = {"type": "Ready", "status": "True"}

_NOT_READY = {"conditions": None, "containerStatuses": None}
_NODE = NODE.view(Object)


class Kubelet:
    def __init__(
        self,
        machine: Machine,
        *,
        client: Client,
        scope: TaskScope,
        labels: Mapping[str, str],
        rng: random.Random,
        taints: Sequence[Taint] = (),
        only_pods: str = "",
        hostname_label: bool = True,
    ) -> None:
        """`only_pods` is a label selector. Other Pods that are bound to the node never start."""
        self.machine = machine
        self.devices = DeviceManager(scope, rng=rng, on_change=self._on_devices)
        self.dra = ClaimManager(machine.name, self.devices, client=client, scope=scope)
        # Called whenever a plugin's list arrives or a container starts.
        self.observer: Callable[[Kubelet], None] | None = None
        self.resolve_cdi: ResolveCdi = partial(resolve_by_name, machine)
        self._client = client
        self._scope = scope
        self._labels = (
            {HOSTNAME_LABEL: node_label_value(machine.name), **labels} if hostname_label else labels
        )
        self._taints = taints
        self._pod_scope = Scope(labels=only_pods, fields=f"spec.nodeName={machine.name}")
        self._status_due = Debouncer(quiet=0.1, at_most=1)
        # Set once the running process has written its node's status.
        self.reported = asyncio.Event()
        self._pods: dict[str, asyncio.Task[object]] = {}
        self._process: tuple[asyncio.Task[object], ...] = ()
        # While it is stopped: what its Pods wait for. And the Pods that it had when it last stopped.
        self._back: asyncio.Event | None = None
        self._inherited: tuple[str, ...] = ()

    async def register(self) -> None:
        """Create the Node, and keep working in the scope."""
        name = self.machine.name
        status = {
            "capacity": BASE_RESOURCES,
            "allocatable": BASE_RESOURCES,
            "conditions": [READY],
        }
        manifest = NODE.manifest(
            name,
            metadata={"labels": dict(self._labels)},
            status=status,
        )
        if self._taints:
            manifest["spec"] = {"taints": self._taints}
        await _persist(lambda: self._client.create(_NODE, manifest))
        self._begin()

    def stop(self) -> None:
        """As if it were killed. Containers run on, and the API server hears nothing until `start`."""
        self._back = self._back or asyncio.Event()
        self.reported.clear()
        self._inherited = tuple(dict.fromkeys((*self._inherited, *self._pods)))
        for task in self._process:
            task.cancel()
        self.devices.stop()
        self.dra.stop()

    def start(self) -> None:
        """After `stop`."""
        back, self._back = self._back, None
        if back:
            back.set()
            self.devices.restart()
            self.dra.start()
            self._status_due.poke()
            self._begin()

    def kill(self, uid: str, message: str) -> None:
        """The containers of a booked Pod die, and it fails."""
        booking = self.devices.bookings[uid]
        pod = Pod(ObjectMeta(booking.pod, namespace=booking.namespace, uid=uid))
        self._stop(pod)
        failure = self._end(pod, phase="Failed", reason="Error", message=message)
        self._pods[uid] = self._scope.spawn(failure)

    def _begin(self) -> None:
        pods = Informer(self._client, CLAIMING_POD, self._pod_scope, from_server_cache=True)
        pods.on_change(self._on_pod)
        if self._inherited:
            pods.on_synced(lambda: self._drop_deleted({pod.metadata.uid for pod in pods.values()}))
        self._process = self._scope.spawn(pods.run()), self._scope.spawn(self._publish_allocatable())

    def _drop_deleted(self, listed: set[str]) -> None:
        inherited, self._inherited = self._inherited, ()
        for uid in inherited:
            if uid not in listed and (task := self._pods.pop(uid, None)):
                self.dra.abandon(uid)
                task.cancel()

    def _observe(self) -> None:
        if self.observer:
            self.observer(self)

    def _on_devices(self) -> None:
        self._status_due.poke()
        self._observe()

    async def _publish_allocatable(self) -> None:
        published = None
        emptied: list[str] = []
        while True:
            await self._status_due.wait()
            devices = self.devices.devices
            status = {
                "capacity": {resource: str(len(units)) for resource, units in devices.items()},
                "allocatable": {resource: str(sum(units.values())) for resource, units in devices.items()},
            }
            if status != published:
                published = status
                # It says once that a resource is gone. Someone else may then take the 0 off the Node.
                news = {
                    side: {r: n for r, n in has.items() if devices[r] or r not in emptied}
                    for side, has in status.items()
                }
                emptied = [resource for resource, units in devices.items() if not units]
                await self._patch_node({"status": news})
                self.reported.set()

    async def _patch_node(self, patch: dict[str, Any]) -> None:
        await _persist(lambda: self._client.patch(_NODE, self.machine.name, patch, subresource="status"))

    def _on_pod(self, old: ClaimingPod | None, new: ClaimingPod | None) -> None:
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            self._stop(old)
            self.dra.abandon(old.metadata.uid)
            old = None
        if new is None:
            return
        if new.metadata.deletion_timestamp:
            if not (old and old.metadata.deletion_timestamp):
                self._stop(new)
                self._scope.spawn(self._finish_deletion(new))
        elif new.status.finished:
            self._stop(new)
            self.dra.abandon(new.metadata.uid)
        elif old is None and new.metadata.uid not in self._inherited:
            self._pods[new.metadata.uid] = self._scope.spawn(self._run(new))

    def _stop(self, pod: Pod) -> None:
        if task := self._pods.pop(pod.metadata.uid, None):
            task.cancel()

    async def _finish_deletion(self, pod: Pod) -> None:
        metadata = pod.metadata
        await self.dra.wait_released(metadata.uid)
        await _persist(
            lambda: self._client.delete(POD, metadata.name, metadata.namespace, uid=metadata.uid, now=True)
        )

    async def _run(self, pod: ClaimingPod) -> None:
        holding = self.dra.admit(pod)
        runner = RunningPod(
            pod,
            self.machine,
            self.devices,
            on_start=self._observe,
            resolve_cdi=self.resolve_cdi,
            holding=holding,
        )
        try:
            with ExitStack() as running:
                if holding:
                    running.callback(self.dra.release, holding)
                running.enter_context(runner.admitted())
                if holding:
                    await self.dra.prepare(holding, on_failure=partial(self._tell_unprepared, pod))
                await runner.start(running)
                await self._set_status(pod, phase="Running", **self._readiness(pod, runner.given))
                await runner.finish()
        except (AllocationRefused, StartError) as error:
            reason = "StartError" if isinstance(error, StartError) else "UnexpectedAdmissionError"
            await self._end(pod, phase="Failed", reason=reason, message=str(error))
        else:
            await self._end(pod, phase="Succeeded")
        self._pods.pop(pod.metadata.uid, None)

    async def _end(self, pod: Pod, **status: object) -> None:
        await self.dra.wait_released(pod.metadata.uid)
        await self._set_status(pod, **status, **_NOT_READY)

    async def _tell_unprepared(self, pod: Pod, cause: str) -> None:
        """The real one has only the Event. The status is for a run's report."""
        metadata = pod.metadata
        await self._set_status(pod, reason=NOT_PREPARED, message=cause)
        event = EVENT.manifest(
            "",
            namespace=metadata.namespace,
            metadata={"generateName": f"{metadata.name}."},
            involvedObject={**POD.reference(metadata), "namespace": metadata.namespace},
            type="Warning",
            reason=NOT_PREPARED,
            message=f"Failed to prepare dynamic resources: {cause}",
            count=1,
        )
        with suppress(ApiError):
            await self._client.create(EVENT, event)

    def _readiness(self, pod: Pod, grants: list[Grant]) -> dict[str, Any]:
        """For kubectl and Kubernetes' controllers. The message stands in for a log, as there is none."""
        started = {"startedAt": self._client.clock.timestamp()}
        given = [f"{key}={value}" for grant in grants for key, value in grant.envs.items()]
        return {
            "conditions": [READY],
            "reason": None,
            "containerStatuses": [
                {"name": container.name, "ready": True, "state": {"running": started}}
                for container in pod.spec.containers
            ],
            "message": " ".join([*given, *(name for grant in grants for name in grant.cdi_devices)]) or None,
        }

    async def _set_status(self, pod: Pod, **status: object) -> None:
        metadata = pod.metadata
        patch = {"metadata": {"uid": metadata.uid}, "status": status}

        async def write() -> None:
            while self._back:
                await self._back.wait()
            await self._client.patch(
                POD, metadata.name, patch, namespace=metadata.namespace, subresource="status"
            )

        await _persist(write)


async def _persist(write: Callable[[], Awaitable[object]]) -> None:
    """Try until the write lands or has become moot."""
    while True:
        try:
            await write()
        except (NotFound, Conflict, AlreadyExists):
            pass
        except ApiError as error:
            if error.code in (403, 422):
                raise
            await asyncio.sleep(RETRY_SECONDS)
            continue
        return
