"""The `DraLink` to a real kubelet."""

import asyncio
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from agent.engines.dra.link import DraPlugin
from agent.kubelet import calls
from agent.kubelet.checkpoint import content_of
from agent.kubelet.directory import KubeletDirectory, knock
from agent.kubelet.link import KNOCK_SECONDS, PATIENCE_SECONDS
from gpuplane.api.dra import DRIVER
from gpuplane.kube.pacing import backoff
from gpuplane.tasks import TaskScope

log = logging.getLogger(__name__)

# What an HTTP/2 client opens with: the preface, and empty settings. Without it a server soon hangs up.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


class GrpcDraLink:
    """A kubelet keeps no stream to a DRA plugin. So this holds a connection to it, and awaits its end."""

    def __init__(self, directory: KubeletDirectory, scope: TaskScope) -> None:
        self._directory = directory
        self._scope = scope
        self._tasks: dict[DraPlugin, asyncio.Task[object]] = {}
        self._saving = asyncio.Lock()

    async def open(self, plugin: DraPlugin) -> None:
        self._tasks[plugin] = self._scope.spawn(self._keep_registered(plugin))

    async def close(self, plugin: DraPlugin) -> None:
        if task := self._tasks.pop(plugin, None):
            task.cancel()
            await asyncio.wait([task])

    async def pods(self) -> Collection[str]:
        return [
            f"{pod.namespace}/{pod.name}" for pod in (await calls.list_pods(self._directory)).pod_resources
        ]

    async def lists_claims(self) -> bool:
        return any(
            device.driver_name == DRIVER
            for pod in (await calls.list_pods(self._directory)).pod_resources
            for container in pod.containers
            for claim in container.dynamic_resources
            for device in claim.claim_resources
        )

    async def load(self) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (await asyncio.to_thread(content_of, self._directory.claims))[0]
        return None

    async def save(self, content: bytes) -> None:
        async def in_turn() -> None:
            async with self._saving:
                await asyncio.to_thread(_replace, self._directory.claims, content)

        # The thread goes on when the kubelet gives up on a call, and must not overtake a later one.
        await asyncio.shield(in_turn())

    async def _keep_registered(self, plugin: DraPlugin) -> None:
        loop = asyncio.get_running_loop()
        failures, patient_until, logged = 0, 0.0, ""
        while True:
            try:
                await self._serve_one_kubelet(plugin)
            except OSError as error:
                failures += 1
                if str(error) != logged:
                    logged = str(error)
                    log.warning("cannot register the DRA plugin, and will keep trying: %s", error)
                plugin.set_registered(False, str(error) if loop.time() >= patient_until else "")
                await asyncio.sleep(backoff(failures, first=KNOCK_SECONDS, most=1))
            else:
                failures, patient_until, logged = 0, loop.time() + PATIENCE_SECONDS, ""

    async def _serve_one_kubelet(self, plugin: DraPlugin) -> None:
        # Late, so that a node without DRA loads none of its messages.
        from agent.kubelet.dra_endpoint import DraEndpoint

        directory, endpoint = self._directory, DraEndpoint(plugin)

        async def await_verdict() -> None:
            while not endpoint.accepted.is_set():
                try:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await endpoint.accepted.wait()
                except TimeoutError:
                    ignored = f"it has not asked about the socket in {directory.registry}"
                    plugin.set_registered(False, endpoint.refusal or ignored)
            log.info("registered the DRA plugin with the kubelet, on %s", socket.name)
            plugin.set_registered(True)

        knock(directory.registration)
        kubelet = _identity(directory.registration)
        directory.require_writable(directory.registry)
        directory.remove_stale_endpoints(directory.registry)
        socket = directory.new_registry_socket()
        try:
            async with endpoint.serving(socket):
                async with TaskScope() as scope:
                    scope.spawn(await_verdict())
                    await _outlast(directory.registration, kubelet)
                log.warning("the kubelet has stopped, and forgets the DRA plugin")
                plugin.set_registered(False)
        except OSError as error:
            # The name differs with each attempt, and would make the same failure look new.
            raise OSError(str(error).replace(socket.name, "gpuplane-*.sock")) from error


def _identity(socket: Path) -> tuple[int, int]:
    found = socket.stat()
    return found.st_ino, found.st_mtime_ns


async def _outlast(socket: Path, identity: tuple[int, int]) -> None:
    """Returns once the server that made the socket has gone. It may also just drop an idle connection."""
    with suppress(OSError):
        while True:
            reader, writer = await asyncio.open_unix_connection(socket)
            try:
                if _identity(socket) != identity:
                    return
                writer.write(_GREETING)
                with suppress(ConnectionError):
                    while await reader.read(4096):
                        pass
            finally:
                writer.close()
            await asyncio.sleep(KNOCK_SECONDS)


def _replace(path: Path, content: bytes) -> None:
    """On the disk when it returns: the kubelet is about to start a container on the strength of it."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".new")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
