"""The `KubeletLink` to a real kubelet."""

import asyncio
import logging
import time
from contextlib import suppress

from agent.engines.plugin import DevicePlugin, HeldDevices
from agent.kubelet import calls
from agent.kubelet.directory import KubeletDirectory, knock
from agent.kubelet.endpoint import Endpoint
from agent.kubelet.wire.podresources_pb2 import ListPodResourcesResponse
from gpuplane.kube.pacing import backoff
from gpuplane.tasks import TaskScope

log = logging.getLogger(__name__)

# The kubelet opens its stream as soon as it has accepted a registration.
WATCH_SECONDS = 5.0
# A kubelet that is back within this time has only restarted, which is not worth a write for every GPU.
PATIENCE_SECONDS = 15.0
# How long a kubelet that has just started may take to learn of its Pods.
WARM_UP_SECONDS = 30.0
# It then admits them again one by one, and is done when its list has stood still for this long.
SETTLE_SECONDS = 1.0
# As it does so, it fails a Pod whose finished init container had a device of a plugin that is not back
# yet. That leaves a few tenths of a second from when its socket appears.
KNOCK_SECONDS = 0.05


class GrpcKubeletLink:
    """Nothing polls while the kubelet listens. However it goes away, its stream ends, and that is the cue."""

    def __init__(self, directory: KubeletDirectory, scope: TaskScope, *, own_pod: str = "") -> None:
        self._own_pod = own_pod
        self._incomplete = False
        self._directory = directory
        self._scope = scope
        self._tasks: dict[DevicePlugin, asyncio.Task[object]] = {}
        # When the kubelet that last listed a Pod made its socket.
        self._listed_pods_since: float | None = None

    async def open(self, plugin: DevicePlugin) -> None:
        self._tasks[plugin] = self._scope.spawn(self._keep_registered(plugin))

    async def close(self, plugin: DevicePlugin) -> None:
        if task := self._tasks.pop(plugin, None):
            task.cancel()
            await asyncio.wait([task])

    async def held_devices(self) -> list[HeldDevices]:
        """A kubelet answers before it knows all of its Pods, and their GPUs would seem free."""
        answer = await calls.list_pods(self._directory)
        started = self._directory.pod_resources.stat().st_mtime
        young = time.time() - started < WARM_UP_SECONDS
        if self._own_pod:
            # Static Pods come first. The rest come together, and not while the API server is away.
            if not any(pod.name == self._own_pod for pod in answer.pod_resources):
                self._incomplete = True
                raise ConnectionError(f"it does not list the agent's own Pod {self._own_pod} yet")
            if self._incomplete or (young and self._listed_pods_since != started):
                answer = await self._settled(answer)
        elif young and self._listed_pods_since not in (None, started):
            answer = await self._settled(answer)
            if not answer.pod_resources:
                raise ConnectionError("it has restarted, and lists no Pod yet")
        if answer.pod_resources:
            self._listed_pods_since, self._incomplete = started, False
        return calls.held_in(answer)

    async def _settled(self, answer: ListPodResourcesResponse) -> ListPodResourcesResponse:
        listed = 0
        while len(answer.pod_resources) > listed:
            listed = len(answer.pod_resources)
            await asyncio.sleep(SETTLE_SECONDS)
            answer = await calls.list_pods(self._directory)
        if len(answer.pod_resources) < listed:
            raise ConnectionError("its list of Pods is still changing")
        return answer

    async def _keep_registered(self, plugin: DevicePlugin) -> None:
        loop = asyncio.get_running_loop()
        failures, patient_until, logged = 0, 0.0, ""
        while True:
            try:
                await self._serve_one_kubelet(plugin)
            except OSError as error:
                absent = isinstance(error, FileNotFoundError | ConnectionRefusedError)
                failures = 1 if absent else failures + 1
                pause = backoff(failures, first=KNOCK_SECONDS, most=2)
                if str(error) != logged:
                    logged = str(error)
                    log.warning("cannot register %s, and will keep trying: %s", plugin.resource_name, error)
                if loop.time() >= patient_until:
                    plugin.set_trouble(str(error))
            else:
                failures, patient_until, logged = 0, loop.time() + PATIENCE_SECONDS, ""
                # The kubelet tidies up after a stream by the resource's name, and would take a registration
                # that came too soon down with the old one.
                pause = 0.25
            await asyncio.sleep(pause)

    async def _serve_one_kubelet(self, plugin: DevicePlugin) -> None:
        directory = self._directory
        # A starting kubelet deletes the sockets before it listens, so one that is bound after this stays.
        knock(directory.registration)
        directory.require_writable()
        directory.remove_stale_endpoints()
        socket, endpoint = directory.new_endpoint(), Endpoint(plugin)
        try:
            async with endpoint.serving(socket):
                await calls.register(directory, plugin.resource_name, socket)
                with suppress(TimeoutError):
                    async with asyncio.timeout(WATCH_SECONDS):
                        await endpoint.watched.wait()
                if not endpoint.watched.is_set():
                    raise TimeoutError("the kubelet accepted the registration, but asked for no devices")
                log.info("registered %s with the kubelet, on %s", plugin.resource_name, socket.name)
                await endpoint.abandoned.wait()
                log.warning("the kubelet stopped watching %s", plugin.resource_name)
        except OSError as error:
            # The name differs with each attempt, and would make the same failure look new.
            raise OSError(str(error).replace(socket.name, "gpuplane-*.sock")) from error
