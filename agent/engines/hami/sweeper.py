"""Removes a container's files once the kubelet can no longer start it.

An allocation names no Pod, and nothing tells a device plugin that one has ended. But the kubelet keeps our
answer in its checkpoint for the Pod's life, and mounts the same paths again after any restart or reboot.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from agent.engines.hami.files import HamiFiles
from gpuplane.tasks import TaskScope

log = logging.getLogger(__name__)

# Files go when two looks this far apart find them unused. That outlasts an answer on its way to the kubelet's
# books, and the containers of a Pod that was deleted by force, which the kubelet forgets before they stop.
SWEEP_SECONDS = 30.0


class Sweeper:
    """No timer runs while no container has files."""

    def __init__(
        self,
        files: HamiFiles,
        unmounted: Callable[[Collection[str]], Awaitable[list[str]]],
        *,
        scope: TaskScope,
    ) -> None:
        self._files = files
        self._unmounted = unmounted
        self._scope = scope
        self._running = False
        self._woken = False
        # Removed, or due to be. One that will not go is no reason to trouble the kubelet again.
        self._condemned: list[str] = []

    def wake(self) -> None:
        """There may be files that it has not seen."""
        self._woken = True
        if not self._running:
            self._running = True
            self._scope.spawn(self._run())

    async def _run(self) -> None:
        suspects: Collection[str] = ()
        while True:
            self._woken = False
            if not await self._files.caches() and not self._woken:
                self._running = False
                return
            await asyncio.sleep(SWEEP_SECONDS)
            suspects = await self._sweep(suspects)

    async def _sweep(self, suspects: Collection[str]) -> Collection[str]:
        caches, condemned = await self._files.caches(), set(self._condemned)
        try:
            unused = await self._unmounted([cache for cache in caches if cache not in condemned])
        except OSError as error:
            log.debug("no HAMi files are removed while the kubelet does not answer: %s", error)
            return ()
        condemned.update(cache for cache in unused if cache in suspects)
        self._condemned = [cache for cache in caches if cache in condemned]
        await self._files.remove(self._condemned)
        return frozenset(unused)
