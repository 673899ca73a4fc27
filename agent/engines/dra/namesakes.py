"""Resource names that the kubelet still takes for a device plugin's.

It forgets a plugin five minutes after that has gone. Until then, version 1.34 fails each Pod that asks for
the name, even one with a claim. That concerns a pool that is created again under another backend.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from agent.engines.plugin import Checkpoint
from gpuplane.api.node_state import Problem
from gpuplane.tasks import TaskScope

STALE_DEVICE_PLUGIN = "StaleDevicePlugin"
LOOK_SECONDS = 5.0


class Namesakes:
    def __init__(
        self,
        checkpoint: Callable[[], Awaitable[Checkpoint]],
        *,
        scope: TaskScope,
        on_change: Callable[[], None],
    ) -> None:
        # Each resource that is served, and whether it is free. None until that is known.
        self.resources: dict[str, bool | None] = {}
        self._checkpoint = checkpoint
        self._scope = scope
        self._on_change = on_change
        self._waiting: asyncio.Task[object] | None = None

    def follow(self, resources: Collection[str]) -> None:
        self.resources = {resource: self.resources.get(resource) for resource in resources}

    async def check(self) -> None:
        """Only a name that is new costs a look."""
        if None in self.resources.values():
            await self._look()
        if False in self.resources.values() and (self._waiting is None or self._waiting.done()):
            self._waiting = self._scope.spawn(self._wait())

    def problem(self, resource: str) -> Problem | None:
        if self.resources.get(resource) is not False:
            return None
        return Problem(
            STALE_DEVICE_PLUGIN,
            f"the kubelet still takes {resource} for a device plugin's, and would fail its Pods; the GPU "
            "joins five minutes after that plugin has gone, or at once under a pool of another name",
        )

    async def _wait(self) -> None:
        while False in self.resources.values():
            await asyncio.sleep(LOOK_SECONDS)
            await self._look()

    async def _look(self) -> None:
        try:
            taken: Collection[str] = (await self._checkpoint()).offered
        except OSError:
            taken = ()  # A kubelet that starts without it knows no plugin either.
        before = self.resources
        self.resources = {resource: free or resource not in taken for resource, free in before.items()}
        if self.resources != before:
            self._on_change()
