"""HAMi-core's files on a node that has no disk."""

import asyncio
from collections.abc import Collection

from agent.engines.hami.files import LIBRARY_MISSING, ContainerFiles
from agent.obstacle import Obstacle

_ROOT = "/var/lib/gpuplane/hami"


class MemoryFiles:
    """A `HamiFiles`. Like a disk, it outlasts the agent and the boot."""

    def __init__(self) -> None:
        # By the cache's path.
        self.containers: dict[str, ContainerFiles] = {}
        self.has_library = True
        self._prepared = False
        self._created = 0
        self._lost: asyncio.Event | None = None

    def set_library(self, present: bool) -> None:
        self.has_library = present
        if self._lost and not present:
            self._lost.set()

    async def prepare(self) -> None:
        if not self.has_library:
            raise Obstacle(
                LIBRARY_MISSING, "the library is not on the node; put HAMi-core's libvgpu.so there"
            )
        self._prepared = True

    async def outdated(self) -> None:
        if self.has_library:
            self._lost = asyncio.Event()
            await self._lost.wait()

    def create(self) -> ContainerFiles:
        if not self._prepared:
            raise FileNotFoundError(f"there is no directory {_ROOT}")
        self._created += 1
        folder = f"{_ROOT}/containers/{self._created:016x}"
        files = ContainerFiles(
            f"{folder}/libvgpu.so",
            f"{folder}/ld.so.preload",
            f"{folder}/usage.cache",
            f"{_ROOT}/shared/vgpulock",
        )
        self.containers[files.cache] = files
        return files

    async def caches(self) -> list[str]:
        return list(self.containers)

    async def remove(self, caches: Collection[str]) -> None:
        for cache in caches:
            self.containers.pop(cache, None)
